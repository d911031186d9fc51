"""One vector for each text: the mean of the last layer over all its tokens."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_codenet.constants import CONFIG_NAME, MAX_FILE_BYTES, PRETRAINED_DIRECTORY, StrPath
from hf_codenet.errors import UserError
from hf_codenet.files import read_json
from hf_codenet.modeling.directory import find_model_directory
from hf_codenet.modeling.loading import ModelSource, load_encoder
from hf_codenet.sources.decoding import TOO_LARGE_REASON
from hf_codenet.tokenization.lexer import is_class_text, lex_lexemes
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHUNK_TOKEN_COUNT = 1 << 18


def embed(
    texts: str | Iterable[str],
    model: ModelSource = None,
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    threads: int | None = None,
) -> np.ndarray:
    """Embed C texts of any length. A long one is read in equal parts, and one without tokens gives zeros.

    Args:
        texts: C source texts, or one. An iterator is read a chunk at a time.
        model: Any `model` of `load_model`, or its result; a `BertModel`; or a directory that
            sentence-transformers saved with mean pooling.
        tokenizer: The tokenizer of a model in memory.
        threads: The number of CPU threads.

    Returns:
        A float32 array of shape (text_count, hidden_size). Compare its rows by cosine similarity.

    Raises:
        UserError: If the model is invalid, or a text is not a string or is larger than 16 MiB.
    """
    encoder = load_encoder(model, tokenizer, threads)
    is_normalized = _has_normalization(encoder.directory)
    chunks = [np.empty((0, encoder.hidden_size), np.float32)]
    for sequences in _iter_chunks([texts] if isinstance(texts, str) else texts, encoder.vocabulary):
        sums = encoder.sum_hidden_states(sequences)
        divisors = np.linalg.norm(sums, axis=1) if is_normalized else sequences.lengths.astype(np.float32)
        chunks.append(sums / np.maximum(divisors, np.float32(1e-12))[:, None])
    return np.concatenate(chunks)


def load_sentence_transformer(model: StrPath | None = None, **options: Any) -> Any:
    """Load a lexeme model in sentence-transformers, which must be installed, with mean pooling and slots.

    Args:
        model: A directory or Hub id, also one that sentence-transformers saved. Default: the shipped model.
        **options: Keywords of `SentenceTransformer`.

    Returns:
        A stock `SentenceTransformer` with a `LexemeTokenizer`. It truncates a text to the model's length.

    Raises:
        UserError: If the model is invalid.
    """
    from sentence_transformers import SentenceTransformer

    from hf_codenet.tokenization.lexeme_tokenizer import LexemeTokenizer

    directory = find_model_directory(PRETRAINED_DIRECTORY if model is None else model)
    sentence_transformer = SentenceTransformer(str(directory), **options)
    sentence_transformer[0].processor = LexemeTokenizer.from_pretrained(directory)
    return sentence_transformer


def _iter_chunks(texts: Iterable[str], vocabulary: Vocabulary) -> Iterator[TokenSequences]:
    rows: list[list[int]] = []
    token_count = 0
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UserError(f"`texts[{index}]` must be a string, not {type(text).__name__}")
        if len(text) > MAX_FILE_BYTES:
            raise UserError(f"`texts[{index}]` is {TOO_LARGE_REASON}")
        is_c = not is_class_text(text)
        rows.append(
            vocabulary.encode_text(lex_lexemes(text)).ids if is_c else vocabulary.encode_tokens(text.split())
        )
        token_count += len(rows[-1]) + 1
        if token_count >= _CHUNK_TOKEN_COUNT:
            yield TokenSequences.from_lists(rows)
            rows, token_count = [], 0
    if rows:
        yield TokenSequences.from_lists(rows)


def _has_normalization(directory: Path | None) -> bool:
    """Read the modules that sentence-transformers saved. Any that `embed` would ignore is an error."""
    if directory is None or not (directory / "modules.json").is_file():
        return False
    modules = json.loads((directory / "modules.json").read_bytes())
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    pooling = read_json(directory / paths["Pooling"] / CONFIG_NAME) if "Pooling" in paths else {}
    modes = [key for key, value in pooling.items() if key.startswith("pooling_mode_") and value]
    has_mean_pooling = pooling.get("pooling_mode") == "mean" or modes == ["pooling_mode_mean_tokens"]
    if not (has_mean_pooling and paths.keys() <= {"Transformer", "Pooling", "Normalize"}):
        raise UserError(f"{directory} has modules other than mean pooling; use `load_sentence_transformer`")
    return "Normalize" in paths
