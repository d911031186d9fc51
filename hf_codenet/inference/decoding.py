"""Fill masks jointly: in each round, fix the most confident predictions and predict the rest again."""

from typing import NamedTuple

import numpy as np

from hf_codenet.modeling.context_matching import apply_context_matching
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.tokenization.schemes import (
    Tokenization,
)
from hf_codenet.tokenization.sequences import TokenSequences

# A text with few masks gets one answer per round. In any other, only adjacent masks wait for each other,
# and later rounds read shorter windows.
_MAX_SEQUENTIAL_MASKS = 12
_INTERACTION_DISTANCE = 2
_MAX_PARALLEL_ROUNDS = 4
_LATER_ROUND_LENGTH = 128


class MaskCandidates(NamedTuple):
    """For each mask, its most probable tokens in the round that fixed it. Shape (mask_count, top_k)."""

    ids: np.ndarray  # token ids, or extended ids
    probabilities: np.ndarray


def decode_masks(
    model: MaskedLMPredictor,
    sequences: TokenSequences,
    tokenization: Tokenization,
    top_k: int,
    match_context: bool = False,
) -> MaskCandidates:
    """This overwrites masks in `sequences`. Masks are numbered in the order of the flat id array."""
    flat_indices = np.flatnonzero(sequences.ids == model.vocabulary.mask_token_id)
    text_indices = np.searchsorted(sequences.start_offsets, flat_indices, side="right") - 1
    is_sequential = np.bincount(text_indices)[text_indices] <= _MAX_SEQUENTIAL_MASKS
    shape = len(flat_indices), min(top_k, len(model.vocabulary.token_to_id))
    candidates = MaskCandidates(np.empty(shape, np.int32), np.empty(shape, np.float32))

    pending = np.arange(len(flat_indices))
    round_count = 0
    while len(pending):
        round_count += 1
        for uses_short_windows in (False, True):
            masks = pending[(~is_sequential[pending] & (round_count > 1)) == uses_short_windows]
            if not len(masks):
                continue
            size = min(model.max_length, _LATER_ROUND_LENGTH) if uses_short_windows else model.max_length
            windows = _build_shared_windows(sequences, text_indices[masks], flat_indices[masks], size)
            texts = sequences[text_indices[masks]]
            positions = flat_indices[masks] - texts.start_offsets
            for batch in model.predict_positions(*windows, tokenization=tokenization):
                if match_context:
                    batch = apply_context_matching(batch, texts, positions, model)
                token_ids = batch.get_top_k_ids(top_k)
                candidates.ids[masks[batch.target_indices]] = batch.to_lexeme_ids(token_ids)
                candidates.probabilities[masks[batch.target_indices]] = np.exp(
                    batch.get_log_probabilities(token_ids)
                )

        if len(pending) == 1:
            break
        # Masks compete within a text, or within a run of adjacent masks.
        is_separate = ~is_sequential[pending][1:] & (np.diff(flat_indices[pending]) > _INTERACTION_DISTANCE)
        groups = np.cumsum([0, *((np.diff(text_indices[pending]) > 0) | is_separate)])
        order = np.lexsort((-candidates.probabilities[pending, 0], groups))
        is_fixed = ~is_sequential[pending] & (round_count == _MAX_PARALLEL_ROUNDS)
        is_fixed[order[np.unique(groups, return_index=True)[1]]] = True
        sequences.ids[flat_indices[pending[is_fixed]]] = candidates.ids[pending[is_fixed], 0]
        pending = pending[~is_fixed]
    return candidates


def _build_shared_windows(
    sequences: TokenSequences, text_indices: np.ndarray, flat_indices: np.ndarray, size: int
) -> tuple[TokenSequences, np.ndarray, np.ndarray]:
    """Centre one window on each cluster of masks. Return the windows, and each mask's position and window."""
    max_span = size - size // 8
    first_masks = [0]
    texts, offsets = text_indices.tolist(), flat_indices.tolist()
    for index in range(1, len(offsets)):
        first = first_masks[-1]
        needs_windows = sequences.lengths[texts[index]] > size
        if texts[index] != texts[first] or (needs_windows and offsets[index] - offsets[first] >= max_span):
            first_masks.append(index)
    mask_counts = np.diff([*first_masks, len(offsets)])
    window_texts = sequences[text_indices[first_masks]]
    centers = (flat_indices[first_masks] + flat_indices[mask_counts.cumsum() - 1] + 1) // 2
    windows, _ = window_texts.center_windows(centers - window_texts.start_offsets, size)
    window_indices = np.repeat(np.arange(len(windows)), mask_counts)
    return windows, flat_indices - windows.start_offsets[window_indices], window_indices
