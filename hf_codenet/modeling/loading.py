"""Load a model for inference, from a directory, the Hub or memory."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from hf_codenet.constants import (
    CALIBRATION_NAME,
    CONFIG_NAME,
    ONNX_DIRECTORY_NAME,
    PRETRAINED_DIRECTORY,
    WEIGHTS_NAME,
    StrPath,
)
from hf_codenet.errors import UserError, require_full_install, validate_range
from hf_codenet.files import read_json
from hf_codenet.modeling.calibration import Calibration
from hf_codenet.modeling.directory import compute_model_fingerprint, find_model_directory
from hf_codenet.modeling.onnx_backend import (
    HIDDEN_STATE_GRAPH_NAME,
    OnnxBackend,
    has_architecture,
    is_export_current,
)
from hf_codenet.modeling.predictor import Backend, MaskedLMPredictor
from hf_codenet.tokenization.tokenizer import extract_vocabulary, load_vocabulary
from hf_codenet.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import BertForMaskedLM, PreTrainedTokenizerBase

ModelSource: TypeAlias = "StrPath | MaskedLMPredictor | BertForMaskedLM | None"


def load_model(
    model: ModelSource = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    *,
    threads: int | None = None,
) -> MaskedLMPredictor:
    """Load a model once, for many calls to `fill`, `score`, `check` or `evaluate`.

    Args:
        model: A directory, a Hub id, a `BertForMaskedLM` or its `PeftModel`, or `None` for the shipped model.
        tokenizer: The tokenizer of a `BertForMaskedLM`.
        threads: The number of CPU threads. Default: one for each core.

    Returns:
        A predictor that runs on onnxruntime if the directory has a current export, and otherwise on torch.

    Raises:
        UserError: If the model is missing, damaged, not a BERT model, or does not match its tokenizer.
    """
    return _load_predictor(model, tokenizer, threads, needs_head=True)


def load_encoder(
    model: Any, tokenizer: "PreTrainedTokenizerBase | None", threads: int | None
) -> MaskedLMPredictor:
    """Like `load_model`, for hidden states alone. The model need not have its output head."""
    return _load_predictor(model, tokenizer, threads, needs_head=False)


def load_fastest_model(model: "BertForMaskedLM", tokenizer: "PreTrainedTokenizerBase") -> MaskedLMPredictor:
    """Like `load_model`, but a model on the CPU that equals its directory's export runs on onnxruntime.

    The result can then miss later changes to `model`.
    """
    from hf_codenet.modeling.persistence import has_saved_weights

    predictor = load_model(model, tokenizer)
    directory = predictor.directory
    if not (directory and model.device.type == "cpu" and is_export_current(directory)):
        return predictor
    exported = load_model(directory)
    is_equal = (
        exported.vocabulary == predictor.vocabulary
        and has_architecture(model.config.to_dict(), directory)
        and has_saved_weights(model, directory)
    )
    return exported if is_equal else predictor


def _load_predictor(
    model: Any, tokenizer: "PreTrainedTokenizerBase | None", threads: int | None, needs_head: bool
) -> MaskedLMPredictor:
    if threads is not None:
        validate_range("threads", threads, 1)
    is_in_memory = not (model is None or isinstance(model, str | PathLike | MaskedLMPredictor))
    if is_in_memory != (tokenizer is not None):
        raise UserError(
            f"`tokenizer` is needed exactly when `model` ({type(model).__name__}) is a BERT model in memory"
        )
    if isinstance(model, MaskedLMPredictor):
        return model
    if tokenizer is not None:
        return _wrap_model_in_memory(model, extract_vocabulary(tokenizer), threads, needs_head)

    directory = find_model_directory(PRETRAINED_DIRECTORY if model is None else model)
    vocabulary, fingerprint = load_vocabulary(directory), compute_model_fingerprint(directory)
    config = read_json(directory / CONFIG_NAME)
    shape = _get_shape(config)
    layer_count = shape[0]
    has_graph = needs_head or (directory / ONNX_DIRECTORY_NAME / HIDDEN_STATE_GRAPH_NAME).is_file()
    backend: Backend
    if has_graph and is_export_current(directory, fingerprint):
        backend = OnnxBackend(directory, directory / ONNX_DIRECTORY_NAME, layer_count, threads)
    elif not needs_head and _can_use_shipped_graph(config, directory):
        backend = OnnxBackend(directory, PRETRAINED_DIRECTORY / ONNX_DIRECTORY_NAME, layer_count, threads)
    else:
        with require_full_install(f"{model} has no ONNX export (see `hf-codenet export`), so it"):
            from hf_codenet.modeling.persistence import load_weights
            from hf_codenet.modeling.torch_backend import TorchBackend, get_default_device

        torch_model = load_weights(directory, needs_head)
        torch_model.to(get_default_device())
        backend = TorchBackend(torch_model, vocabulary, threads)
    return MaskedLMPredictor(backend, vocabulary, *shape, directory, Calibration.load(directory), fingerprint)


def _can_use_shipped_graph(config: dict[str, Any], directory: Path) -> bool:
    """A graph has no weights, so the shipped one runs any encoder of the same architecture."""
    return has_architecture(config, PRETRAINED_DIRECTORY) and (directory / WEIGHTS_NAME).is_file()


def _wrap_model_in_memory(
    model: Any, vocabulary: Vocabulary, threads: int | None, needs_head: bool
) -> MaskedLMPredictor:
    from hf_codenet.modeling.persistence import has_saved_weights
    from hf_codenet.modeling.torch_backend import TorchBackend, convert_to_masked_lm

    model = convert_to_masked_lm(model, needs_head)
    directory = Path(model.name_or_path) if model.name_or_path else None
    # A model that was trained after it was loaded no longer matches its directory's calibration.
    is_calibrated = (
        directory and (directory / CALIBRATION_NAME).is_file() and has_saved_weights(model, directory)
    )
    calibration = Calibration.load(directory if is_calibrated else None)
    backend, shape = TorchBackend(model, vocabulary, threads), _get_shape(vars(model.config))
    return MaskedLMPredictor(backend, vocabulary, *shape, directory, calibration)


def _get_shape(config: dict[str, Any]) -> tuple[int, int, int]:
    """A key that is missing has `BertConfig`'s default."""
    return (
        config.get("num_hidden_layers", 12),
        config.get("max_position_embeddings", 512),
        config.get("hidden_size", 768),
    )
