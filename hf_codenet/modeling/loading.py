"""Load a model for inference, from a directory, the Hub or memory."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from hf_codenet.constants import CONFIG_NAME, PRETRAINED_DIRECTORY, StrPath
from hf_codenet.errors import UserError, validate_range
from hf_codenet.files import read_json
from hf_codenet.modeling.directory import find_model_directory
from hf_codenet.modeling.onnx_backend import OnnxBackend, is_export_current
from hf_codenet.modeling.predictor import MaskedLMPredictor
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
        model: A directory, a Hub id, a `BertForMaskedLM`, or `None` for the shipped model.
        tokenizer: The tokenizer of a `BertForMaskedLM`.
        threads: The number of CPU threads. Default: one for each core.

    Returns:
        A predictor that runs on onnxruntime if the directory has a current export, and otherwise on torch.

    Raises:
        UserError: If the model is missing, damaged, not a BERT model, or does not match its tokenizer.
    """
    if threads is not None:
        validate_range("threads", threads, 1)
    is_in_memory = not (model is None or isinstance(model, str | PathLike | MaskedLMPredictor))
    if is_in_memory != (tokenizer is not None):
        raise UserError(
            f"`tokenizer` is needed exactly when `model` ({type(model).__name__}) is a BertForMaskedLM"
        )
    if isinstance(model, MaskedLMPredictor):
        return model
    if model is None:
        model = PRETRAINED_DIRECTORY
    if not isinstance(model, str | PathLike):
        assert tokenizer is not None
        return _wrap_torch_model(model, extract_vocabulary(tokenizer), threads)

    directory = find_model_directory(model)
    vocabulary = load_vocabulary(directory)
    if is_export_current(directory):
        config = read_json(directory / CONFIG_NAME)
        backend = OnnxBackend(directory, threads)
        return MaskedLMPredictor(
            backend, vocabulary, config["num_hidden_layers"], config["max_position_embeddings"], directory
        )

    from hf_codenet.modeling.persistence import load_weights
    from hf_codenet.modeling.torch_backend import get_default_device

    torch_model = load_weights(directory)
    torch_model.to(get_default_device())
    return _wrap_torch_model(torch_model, vocabulary, threads)


def _wrap_torch_model(
    model: "BertForMaskedLM", vocabulary: Vocabulary, threads: int | None
) -> MaskedLMPredictor:
    from transformers import BertForMaskedLM

    from hf_codenet.modeling.torch_backend import TorchBackend

    if not isinstance(model, BertForMaskedLM):
        raise UserError(f"`model` must be a path, a Hub id or a BertForMaskedLM, not {type(model).__name__}")
    config = model.config
    if len(vocabulary) > config.vocab_size:
        raise UserError(
            f"the tokenizer has {len(vocabulary)} tokens, but the model has only {config.vocab_size}"
        )
    backend = TorchBackend(model, vocabulary.mask_token_id, threads)
    directory = Path(model.name_or_path) if model.name_or_path else None
    return MaskedLMPredictor(
        backend, vocabulary, config.num_hidden_layers, config.max_position_embeddings, directory
    )
