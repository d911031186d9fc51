"""Give each class token of C source its probability when it is masked."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hf_codenet.inference.masked_probabilities import TokenScores, get_rescoring_threshold, score_sequences
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.sources.cache import ResultCache
from hf_codenet.sources.inputs import SkipCallback, SourceSet, SourceText
from hf_codenet.tokenization.lexer import iter_tokens, lex_class_tokens
from hf_codenet.tokenization.sequences import TokenSequences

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
        return self._asdict()


@dataclass(frozen=True)
class ScoredFile:
    path: str
    source: str = field(repr=False)
    scores: TokenScores = field(repr=False)
    threshold: float
    vocabulary_tokens: tuple[str, ...] = field(repr=False)
    max_surprise_count: int | None = None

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
        unexpected_tokens = (token for token in flagged_tokens if token.token != token.expected)
        return sorted(unexpected_tokens, key=lambda token: token.probability or 0)[: self.max_surprise_count]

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


def iter_scored_files(
    model: MaskedLMPredictor,
    sources: SourceSet,
    *,
    threshold: float,
    is_exact: bool,
    cache: bool,
    on_skip: SkipCallback | None,
) -> Iterator[ScoredFile]:
    def score_sources(chunk: list[SourceText]) -> list[TokenScores]:
        encoded_texts = [model.vocabulary.encode_tokens(lex_class_tokens(source.text)) for source in chunk]
        sequences = TokenSequences.from_lists(encoded_texts)
        scores = score_sequences(model, sequences, threshold, is_exact)
        return list(map(TokenScores, *(np.split(array, sequences.start_offsets[1:]) for array in scores)))

    result_cache: ResultCache[TokenScores] = ResultCache(
        model.get_cache_key() if cache else None,
        ["score", get_rescoring_threshold(threshold), is_exact],
        TokenScores.to_bytes,
        lambda data, _: TokenScores.from_bytes(data),
    )
    for source, scores in result_cache.iter_results(sources, score_sources, on_skip):
        yield ScoredFile(source.path, source.text, scores, threshold, model.vocabulary.tokens)
