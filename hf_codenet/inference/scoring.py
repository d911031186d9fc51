"""Give each class token of C source its probability when it is masked."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hf_codenet.errors import validate_range
from hf_codenet.inference.inputs import Paths, SkipCallback, SourceSet, Texts
from hf_codenet.inference.masked_probabilities import TokenScores, score_sequences
from hf_codenet.modeling.loading import ModelSource, load_model
from hf_codenet.tokenization.lexer import Token, iter_tokens, lex_class_tokens
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.sources import validate_encoding

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFAULT_SCORE_THRESHOLD = 0.002  # chosen on validation programs with benchmarks/studies.py


class ScoredToken(NamedTuple):
    """A `Token` with its probability, which is `None` if the token is not in the model's vocabulary."""

    token: str
    spelling: str
    start: int
    end: int
    line: int
    column: int
    probability: float | None
    expected: str
    expected_probability: float

    def to_dict(self) -> dict[str, Any]:
        return {
            **Token(self.token, self.spelling, self.start, self.end, self.line, self.column).to_dict(),
            "probability": self.probability,
            "expected": self.expected,
            "expected_probability": self.expected_probability,
        }


@dataclass(frozen=True)
class ScoredFile:
    path: str
    source: str = field(repr=False)
    scores: TokenScores = field(repr=False)
    threshold: float
    vocabulary_tokens: tuple[str, ...] = field(repr=False)

    @property
    def token_count(self) -> int:
        return len(self.scores.log_probabilities)

    @property
    def unknown_count(self) -> int:
        return int(np.isnan(self.scores.log_probabilities).sum())

    @property
    def perplexity(self) -> float | None:
        """The pseudo-perplexity over the known tokens, or `None` if there are none."""
        if self.unknown_count == self.token_count:
            return None
        return float(np.exp(-np.nanmean(self.scores.log_probabilities, dtype=np.float64)))

    @cached_property
    def surprises(self) -> list[ScoredToken]:
        """The tokens less probable than the threshold, least probable first."""
        flagged_tokens = (
            token for token in self.iter_tokens(self.threshold) if token.probability is not None
        )
        return sorted(
            (t for t in flagged_tokens if t.token != t.expected), key=lambda token: token.probability or 0
        )

    def tokens(self) -> Iterator[ScoredToken]:
        """Yield every token, in source order."""
        return self.iter_tokens(np.inf)

    def iter_tokens(self, max_probability: float) -> Iterator[ScoredToken]:
        """Yield the tokens that are unknown or less probable than `max_probability`, in source order."""
        probabilities = np.exp(self.scores.log_probabilities)
        token_indices = np.flatnonzero(~(probabilities >= max_probability))
        for index, token in zip(token_indices, iter_tokens(self.source, map(int, token_indices))):
            probability = float(probabilities[index])
            yield ScoredToken(
                *token,
                probability=None if np.isnan(probability) else probability,
                expected=self.vocabulary_tokens[self.scores.expected_ids[index]],
                expected_probability=float(self.scores.expected_probabilities[index]),
            )


def score(
    paths: Paths = (),
    model: ModelSource = None,
    *,
    texts: Texts = (),
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    threshold: float = DEFAULT_SCORE_THRESHOLD,
    screen: bool | None = None,
    encoding: str | None = None,
    threads: int | None = None,
    on_skip: SkipCallback | None = None,
) -> Iterator[ScoredFile]:
    """Compute each class token's probability when it is masked, a few files at a time.

    Args:
        paths: C files, directories or `-`. A string with `;`, `{` or a newline that names no file is
            source text.
        model: Any `model` of `load_model`, or its result.
        texts: Source texts, or a mapping from names to texts. These are never taken for paths.
        tokenizer: The tokenizer of a `BertForMaskedLM`.
        threshold: Tokens less probable than this are a file's `surprises`.
        screen: With several layers, `False` runs one pass for each token, which is exact and slow.
            By default many tokens share a pass, and the improbable ones are then scored again.
        encoding: The encoding of the files. Default: UTF-8, tolerating invalid bytes.
        threads: The number of CPU threads.
        on_skip: Called with an `InvalidFileError` for each file that is skipped. Those are also logged.

    Returns:
        An iterator with one result for each file or text.

    Raises:
        UserError: If an argument or the model is invalid, a path is missing, or the only file is unreadable.
    """
    validate_range("threshold", threshold, 0, 1)
    validate_encoding(encoding)
    sources = SourceSet.collect(paths, texts)
    predictor = load_model(model, tokenizer, threads=threads)
    vocabulary = predictor.vocabulary

    def iter_results() -> Iterator[ScoredFile]:
        for chunk in sources.iter_chunks(encoding, on_skip):
            sequences = TokenSequences.from_lists(
                [vocabulary.encode_tokens(lex_class_tokens(text)) for _, text in chunk]
            )
            scores = score_sequences(predictor, sequences, threshold, is_exact=screen is False)
            for (path, text), start, length in zip(chunk, sequences.start_offsets, sequences.lengths):
                file_scores = TokenScores(*(array[start : start + length] for array in scores))
                yield ScoredFile(path, text, file_scores, threshold, vocabulary.tokens)

    return iter_results()
