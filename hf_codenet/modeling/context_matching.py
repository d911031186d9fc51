"""Context matching: mix a lexeme model's prediction with the lexemes that have a similar context in the file.

Code repeats itself, mostly beyond the model's window. As in a nearest-neighbour language model, the best
matches vote for their lexemes, and the better they match, the more their votes weigh against the model.

Shapes: T targets, M matches for each, V vocabulary size.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hf_codenet.modeling.calibration import MatchingWeights
from hf_codenet.modeling.predictor import MaskedLMPredictor, PredictionBatch
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.slots import NO_LEXEME

_MATCH_COUNT = 16
_SEARCH_RADIUS = 8_192  # in lexemes; this bounds the cost of a target in a file of any size
_CONTEXT_LENGTH = 12  # on each side
_DISTANCES = np.arange(1, _CONTEXT_LENGTH + 1)
_OFFSETS = np.stack([-_DISTANCES, _DISTANCES])[..., None]  # (side, distance, 1)
_DISTANCE_WEIGHTS = 0.8 ** (_DISTANCES[:, None] - 1)
_NEVER_EQUAL = NO_LEXEME - 1
_MIN_LOG_PROBABILITY = -40.0


class ContextMatches(NamedTuple):
    """The best matches of each target, with shape (T, M). `lexeme_ids` is padded with `NO_LEXEME`.

    A similarity sums the rarity of the equal context lexemes, discounted by their distance from the target.
    A contiguous one stops at the first unequal lexeme on each side.
    """

    lexeme_ids: np.ndarray
    similarities: np.ndarray
    contiguous_similarities: np.ndarray
    distances: np.ndarray


@dataclass(frozen=True, kw_only=True)
class MatchedPredictionBatch(PredictionBatch):
    """`log_probabilities` has M more columns, for the matched lexemes that have no token in the window."""

    out_of_view_ids: np.ndarray  # (T, M); NO_LEXEME in unused columns

    def to_token_ids(self, lexeme_ids: np.ndarray) -> np.ndarray:
        is_equal = self.out_of_view_ids == lexeme_ids[:, None]
        extra_columns = len(self.vocabulary) + is_equal.argmax(1)
        return np.where(is_equal.any(1), extra_columns, super().to_token_ids(lexeme_ids))

    def to_lexeme_ids(self, token_ids: np.ndarray) -> np.ndarray:
        match_indices = token_ids - len(self.vocabulary)
        out_of_view_ids = np.take_along_axis(self.out_of_view_ids, np.maximum(match_indices, 0), 1)
        return np.where(match_indices >= 0, out_of_view_ids, super().to_lexeme_ids(token_ids))


def find_context_matches(files: TokenSequences, positions: np.ndarray, mask_token_id: int) -> ContextMatches:
    """Search `files[i]` for the context of `positions[i]`. The lexeme at that position is never read."""
    shape = len(positions), _MATCH_COUNT
    matches = ContextMatches(np.full(shape, NO_LEXEME), np.zeros(shape), np.zeros(shape), np.ones(shape))
    spans, centers = files.center_windows(positions, 2 * _SEARCH_RADIUS)
    padding = np.full(_CONTEXT_LENGTH, NO_LEXEME, np.int32)
    for row, (start, length, center) in enumerate(zip(spans.start_offsets, spans.lengths, centers)):
        ids = np.concatenate([padding, spans.ids[start : start + length], padding])
        ids[ids == mask_token_id] = ids[_CONTEXT_LENGTH + center] = NO_LEXEME
        for array, values in zip(matches, _search_span(ids, _CONTEXT_LENGTH + center)):
            array[row, : len(values)] = values
    return matches


def _search_span(ids: np.ndarray, position: int) -> ContextMatches:
    """Return one target's matches. Only positions with an equal immediate neighbour are compared."""
    context = ids[position + _OFFSETS]
    context[context == NO_LEXEME] = _NEVER_EQUAL
    has_equal_neighbor = (ids[:-2] == context[0, 0]) | (ids[2:] == context[1, 0])
    indices = np.flatnonzero(has_equal_neighbor & (ids[1:-1] != NO_LEXEME)) + 1

    counts = np.count_nonzero(ids == context, axis=2, keepdims=True)
    weights = (np.log(len(ids) / np.maximum(counts, 1)) * _DISTANCE_WEIGHTS).astype(np.float32).ravel()
    is_equal = ids[indices + _OFFSETS] == context  # (side, distance, match)
    is_contiguous = np.logical_and.accumulate(is_equal, axis=1)
    similarities = np.einsum("c,cm->m", weights, is_equal.reshape(len(weights), -1))
    contiguous_similarities = np.einsum("c,cm->m", weights, is_contiguous.reshape(len(weights), -1))
    distances = np.abs(indices - position)
    best = np.lexsort((distances, -(similarities + contiguous_similarities)))[:_MATCH_COUNT]
    return ContextMatches(
        ids[indices[best]], similarities[best], contiguous_similarities[best], distances[best]
    )


def mix_context_matches(
    batch: PredictionBatch, matches: ContextMatches, weights: MatchingWeights
) -> MatchedPredictionBatch:
    """Return the mixture of the model's distribution and the matches' votes, if a target has any."""
    vocabulary = batch.vocabulary
    lexeme_ids, is_match = matches.lexeme_ids, matches.lexeme_ids != NO_LEXEME
    token_ids = batch.to_token_ids(np.where(is_match, lexeme_ids, vocabulary.unk_token_id))
    is_out_of_view = (token_ids != lexeme_ids) & np.isin(token_ids, vocabulary.placeholder_ids)
    scores = (
        weights.similarity * matches.similarities
        + weights.contiguous_similarity * matches.contiguous_similarities
        + weights.log_distance * np.log(matches.distances)
        + weights.log_probability * np.maximum(batch.get_log_probabilities(token_ids), _MIN_LOG_PROBABILITY)
        + weights.out_of_view * is_out_of_view
    )
    votes = np.exp(scores) * is_match
    vote_sums = np.maximum(votes.sum(1, keepdims=True), np.finfo(float).tiny)
    votes *= vote_sums ** (weights.score_scale - 1) * np.exp(weights.score_bias)

    # The votes for an out-of-view lexeme all go to the extra column of its first match.
    first_matches = (lexeme_ids[:, :, None] == lexeme_ids[:, None]).argmax(2)
    columns = np.where(is_out_of_view, len(vocabulary) + first_matches, token_ids)
    masses = np.zeros((len(columns), len(vocabulary) + _MATCH_COUNT), np.float32)
    inverse_temperatures = np.where(is_match.any(1, keepdims=True), weights.inverse_temperature, 1)
    masses[:, : len(vocabulary)] = np.exp(inverse_temperatures.astype(np.float32) * batch.log_probabilities)
    np.add.at(masses, (np.arange(len(columns))[:, None], columns), votes)
    with np.errstate(divide="ignore"):
        log_probabilities = np.log(masses / masses.sum(1, keepdims=True))
    has_extra_column = is_out_of_view & (first_matches == np.arange(_MATCH_COUNT))
    return MatchedPredictionBatch(
        **vars(batch) | {"log_probabilities": log_probabilities},
        out_of_view_ids=np.where(has_extra_column, lexeme_ids, NO_LEXEME),
    )


def apply_context_matching(
    batch: PredictionBatch, files: TokenSequences, positions: np.ndarray, model: MaskedLMPredictor
) -> PredictionBatch:
    """`files` and `positions` locate all requested targets, of which `batch` has some.

    A file of at most `model.max_length` lexemes gains nothing, since the model sees all of it.
    """
    files, positions = files[batch.target_indices], positions[batch.target_indices]
    if files.lengths.max() <= model.max_length:
        return batch
    matches = find_context_matches(files, positions, batch.vocabulary.mask_token_id)
    matches.lexeme_ids[files.lengths <= model.max_length] = NO_LEXEME
    return mix_context_matches(batch, matches, model.calibration.matching_weights)
