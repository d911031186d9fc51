"""Find a model directory, and validate it before anything is loaded."""

import hashlib
import re
from pathlib import Path

from hf_codenet.constants import (
    CALIBRATION_NAME,
    CONFIG_NAME,
    METRICS_NAME,
    ONNX_DIRECTORY_NAME,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    StrPath,
)
from hf_codenet.errors import UserError
from hf_codenet.files import compute_sha256, expand_path, read_json

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+")
_SHARD_GLOB = "model-*-of-*.safetensors"
_LFS_POINTER_PREFIX = b"version https://git-lfs"


def find_model_directory(model: StrPath) -> Path:
    """Return the directory of a BERT model given as a path or a Hub id."""
    directory = locate_model(model)
    missing_files = [name for name in list_model_files(directory) if not (directory / name).is_file()]
    if missing_files:
        raise UserError(f"Model directory {model} is missing required files: {', '.join(missing_files)}")
    for name in list_model_files(directory):
        with (directory / name).open("rb") as file:
            if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
                raise UserError(f"{directory / name} is a Git LFS pointer, not the file; run `git lfs pull`")
    config = read_json(directory / CONFIG_NAME)
    is_stock_encoder = (
        not config.get("is_decoder") and config.get("position_embedding_type", "absolute") == "absolute"
    )
    if config.get("model_type") != "bert" or not is_stock_encoder:
        raise UserError(f"`model` ({model}) is not a stock BertForMaskedLM")
    return directory


def locate_model(model: StrPath) -> Path:
    """Return a local directory, downloading the model's data files if it is a Hub id."""
    directory = expand_path(model)
    if directory.is_dir():
        return directory
    # `runs/typo` has the form of a Hub id, but an existing `runs` directory shows that it is a path.
    if not (isinstance(model, str) and HUB_ID_PATTERN.fullmatch(model)) or directory.parent.is_dir():
        raise UserError(f"{model}: no such model directory")

    from huggingface_hub import snapshot_download

    patterns = [CONFIG_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME, _SHARD_GLOB, METRICS_NAME]
    patterns += [TOKENIZER_NAME, TOKENIZER_CONFIG_NAME, "special_tokens_map.json", "vocab.*", "merges.txt"]
    patterns += ["modules.json", "*_Pooling/config.json", "*sentence*.json"]  # of sentence-transformers
    # Of an export, only this package's graphs. The stock one is a second copy of the weights.
    patterns += [
        CALIBRATION_NAME,
        *(
            f"{ONNX_DIRECTORY_NAME}/{name}.*"
            for name in ("export", "at_targets", "everywhere", "hidden_states")
        ),
    ]
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the HTTP library's errors are not wrapped
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{model}: no such model directory, and no such model on the Hub ({reason})"
        ) from error


def list_model_files(directory: Path) -> list[str]:
    """Return the names of the files that determine the model's predictions."""
    weight_names = [WEIGHTS_NAME]
    if not (directory / WEIGHTS_NAME).is_file() and (directory / WEIGHTS_INDEX_NAME).is_file():
        shard_names = read_json(directory / WEIGHTS_INDEX_NAME).get("weight_map", {}).values()
        weight_names = [WEIGHTS_INDEX_NAME, *sorted({Path(name).name for name in shard_names})]
    return [CONFIG_NAME, *weight_names, TOKENIZER_NAME, TOKENIZER_CONFIG_NAME]


def compute_model_fingerprint(directory: Path) -> str:
    checksums = "".join(compute_sha256(directory / name) for name in list_model_files(directory))
    return hashlib.sha256(checksums.encode()).hexdigest()
