"""Masked probabilities for every token, in as few forward passes as the model allows."""

from typing import NamedTuple

import numpy as np

from hf_codenet.modeling.predictor import MaskedLMPredictor, PredictionBatch
from hf_codenet.tokenization.sequences import TokenSequences, Windows, expand_ragged_indices


class MaskingPass(NamedTuple):
    """Tokens at least `spacing` apart are masked together, in windows of `window_size`."""

    spacing: int
    window_size: int


SCREENING_PASS = MaskingPass(spacing=5, window_size=256)
RESCORING_PASS = MaskingPass(spacing=8, window_size=256)
_RESCORE_THRESHOLD = 0.02
_WINDOWS_PER_CHUNK = 512
_SCORE_TYPES = (np.float32, np.int32, np.float32)


class TokenScores(NamedTuple):
    """Arrays with one element for each token."""

    log_probabilities: np.ndarray  # NaN for a token that is not in the vocabulary
    expected_ids: np.ndarray
    expected_probabilities: np.ndarray

    @classmethod
    def from_bytes(cls, data: bytes) -> "TokenScores":
        rows = np.frombuffer(bytearray(data), np.int32).reshape(len(_SCORE_TYPES), -1)
        return cls(*(row.view(dtype) for row, dtype in zip(rows, _SCORE_TYPES)))

    def to_bytes(self) -> bytes:
        return b"".join(array.tobytes() for array in self)


def score_sequences(
    model: MaskedLMPredictor, sequences: TokenSequences, threshold: float, is_exact: bool
) -> TokenScores:
    """Score contiguous sequences of class tokens."""
    token_count = len(sequences.ids)
    scores = TokenScores(*(np.zeros(token_count, dtype) for dtype in _SCORE_TYPES))
    every_token = np.ones(token_count, bool)
    if model.layer_count == 1:
        _score_in_single_pass(model, sequences, scores)
    elif is_exact:
        score_spaced_tokens(
            model, sequences, every_token, MaskingPass(model.max_length, model.max_length), scores
        )
    else:
        score_spaced_tokens(model, sequences, every_token, SCREENING_PASS, scores)
        is_improbable = np.exp(scores.log_probabilities) < get_rescoring_threshold(threshold)
        score_spaced_tokens(model, sequences, is_improbable, RESCORING_PASS, scores)
    return scores


def get_rescoring_threshold(threshold: float) -> float:
    return max(_RESCORE_THRESHOLD, threshold)


def score_spaced_tokens(
    model: MaskedLMPredictor,
    sequences: TokenSequences,
    is_selected: np.ndarray,
    masking_pass: MaskingPass,
    scores: TokenScores,
) -> None:
    """Store the scores of the selected tokens. Each window is copied as often as their density requires."""
    for windows in _split_into_windows(sequences, min(masking_pass.window_size, model.max_length)):
        window_indices, positions, flat_indices = windows.locate_owned_tokens(is_selected)

        # If at most n targets lie within `spacing` tokens, then every nth target can share a copy.
        keys = window_indices * 2 * model.max_length + positions
        nearby_counts = np.searchsorted(keys, keys + min(masking_pass.spacing, model.max_length)) - np.arange(
            len(keys)
        )
        copy_counts = np.zeros(len(windows.sequences), int)
        np.maximum.at(copy_counts, window_indices, nearby_counts)
        target_numbers = np.arange(len(keys)) - np.searchsorted(window_indices, window_indices)
        first_copies = copy_counts.cumsum() - copy_counts
        copy_indices = first_copies[window_indices] + target_numbers % copy_counts[window_indices]

        order = np.argsort(copy_indices, kind="stable")
        copies = windows.sequences[expand_ragged_indices(copy_counts)[0]]
        for batch in model.predict_positions(copies, positions[order], copy_indices[order]):
            _store_scores(scores, sequences, flat_indices[order[batch.target_indices]], batch)


def _score_in_single_pass(model: MaskedLMPredictor, sequences: TokenSequences, scores: TokenScores) -> None:
    for windows in _split_into_windows(sequences, model.max_length):
        window_indices, positions = expand_ragged_indices(windows.sequences.lengths)
        flat_indices = windows.sequences.start_offsets[window_indices] + positions
        owned_offsets = positions - windows.owned_starts[window_indices]
        is_owned_by_window = (owned_offsets >= 0) & (owned_offsets < windows.owned_lengths[window_indices])
        for batch in model.predict_all_positions(windows.sequences):
            is_owned = is_owned_by_window[batch.target_indices]
            owned = PredictionBatch(
                batch.target_indices[is_owned], batch.log_probabilities[is_owned], batch.vocabulary
            )
            _store_scores(scores, sequences, flat_indices[owned.target_indices], owned)


def _split_into_windows(sequences: TokenSequences, size: int) -> list[Windows]:
    return sequences.split_with_context(size).split_into_chunks(_WINDOWS_PER_CHUNK)


def _store_scores(
    scores: TokenScores, sequences: TokenSequences, flat_indices: np.ndarray, batch: PredictionBatch
) -> None:
    token_ids = sequences.ids[flat_indices]
    is_known = token_ids != batch.vocabulary.unk_token_id
    expected_ids = batch.get_top_k_ids(1)[:, 0]
    scores.log_probabilities[flat_indices] = np.where(
        is_known, batch.get_log_probabilities(token_ids), np.nan
    )
    scores.expected_ids[flat_indices] = expected_ids
    scores.expected_probabilities[flat_indices] = np.exp(batch.get_log_probabilities(expected_ids))
