"""Select the positions to evaluate, and record a model's prediction at each."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hf_codenet.corpus.dataset import get_file_indices
from hf_codenet.corpus.encoding import encode_rows
from hf_codenet.modeling.context_matching import apply_context_matching
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.tokenization.schemes import (
    Tokenization,
)
from hf_codenet.tokenization.sequences import TokenSequences, expand_ragged_indices
from hf_codenet.tokenization.vocabulary import Vocabulary

MISS_RANK = np.iinfo(np.int32).max


class Targets(NamedTuple):
    """Positions to mask, one at a time, ordered by program."""

    row_indices: np.ndarray
    positions: np.ndarray  # within the row
    counts: np.ndarray  # for each program
    is_exhaustive: bool


@dataclass(frozen=True)
class EncodedRows:
    """The rows of a corpus, and the context in which each is read."""

    rows: TokenSequences
    contexts: TokenSequences  # for class tokens the row itself, and for lexemes its complete file
    tokenization: Tokenization
    truncated: np.ndarray  # whether each row was longer than the model's positions

    @classmethod
    def from_table(
        cls, table: pa.Table, vocabulary: Vocabulary, tokenization: Tokenization, max_length: int
    ) -> "EncodedRows":
        rows = encode_rows(table, vocabulary, tokenization)
        # Without spellings, a program is truncated as in the notebook.
        read_rows = rows if tokenization.has_spellings else rows.slice_sequences(0, max_length)
        contexts, context_indices = tokenization.get_contexts(read_rows, get_file_indices(table))
        return cls(read_rows, contexts[context_indices], tokenization, rows.lengths > read_rows.lengths)

    def draw_positions(self, draw_count: int, seed: int) -> np.ndarray:
        """Return uniformly drawn positions, with shape (row_count, draw_count)."""
        return np.random.default_rng(seed).integers(
            self.rows.lengths[:, None], size=(len(self.rows), draw_count)
        )

    def select_targets(self, row_indices: np.ndarray, positions: np.ndarray | None) -> Targets:
        """Select the given rows of `positions`, or every position of those rows if it is `None`."""
        counts = (
            self.rows.lengths[row_indices]
            if positions is None
            else np.full(len(row_indices), positions.shape[1])
        )
        selection, offsets = expand_ragged_indices(counts)
        target_positions = offsets if positions is None else positions[row_indices].ravel()
        return Targets(row_indices[selection], target_positions, counts, positions is None)

    def get_contexts(self, targets: Targets) -> tuple[TokenSequences, np.ndarray]:
        """Return each target's context, and its position in it."""
        contexts = self.contexts[targets.row_indices]
        row_offsets = self.rows.start_offsets[targets.row_indices] - contexts.start_offsets
        return contexts, row_offsets + targets.positions

    def get_windows(self, targets: Targets, max_length: int) -> tuple[TokenSequences, np.ndarray]:
        """Return a window around each target, and the target's position in it."""
        contexts, positions = self.get_contexts(targets)
        return contexts.center_windows(positions, max_length)


@dataclass(frozen=True)
class MaskedPredictions:
    """Arrays with one element for each target."""

    labels: np.ndarray  # a slot, or a placeholder for a lexeme that is neither in view nor in the vocabulary
    predicted_ids: np.ndarray
    is_predicted: np.ndarray  # whether the prediction is right, even if it is only a placeholder
    ranks: np.ndarray  # of the label, from 0; MISS_RANK if the model cannot spell it
    confidences: np.ndarray  # the probability of the predicted id
    predicted_class_ids: np.ndarray


def predict_masked_tokens(
    model: MaskedLMPredictor, encoded: EncodedRows, targets: Targets, match_context: bool = False
) -> MaskedPredictions:
    """Predict each target with only that token masked. `match_context` requires lexemes."""
    vocabulary, tokenization = model.vocabulary, encoded.tokenization
    if targets.is_exhaustive and not tokenization.has_spellings:
        batches = model.predict_all_positions(encoded.rows[targets.row_indices[targets.positions == 0]])
    else:
        contexts, positions = encoded.get_contexts(targets)
        batches = model.predict_positions(
            *contexts.center_windows(positions, model.max_length), tokenization=tokenization
        )

    original_ids = encoded.rows.ids[
        encoded.rows.start_offsets[targets.row_indices] + targets.positions
    ].astype(np.int32)
    labels, predicted_ids, predicted_class_ids, ranks = np.empty((4, len(original_ids)), np.int32)
    confidences, is_predicted = np.empty(len(original_ids), np.float32), np.empty(len(original_ids), bool)
    unspellable_ids = tokenization.get_unspellable_ids(vocabulary)
    for batch in batches:
        indices = batch.target_indices
        labels[indices] = label_columns = batch.to_token_ids(original_ids[indices])
        class_scores = batch.log_probabilities
        if tokenization.has_spellings:
            class_scores = vocabulary.sum_by_class(np.exp(class_scores))
            batch.log_probabilities[:, list(vocabulary.special_token_ids)] = -np.inf  # `fill` never gives one
        predicted_class_ids[indices] = class_scores.argmax(1)

        predicted_ids[indices] = predicted_columns = batch.log_probabilities.argmax(1)
        if match_context:
            matched_batch = apply_context_matching(batch, contexts, positions, model)
            label_columns = matched_batch.to_token_ids(original_ids[indices])
            predicted_columns = matched_batch.log_probabilities.argmax(1)
            predicted_ids[indices] = batch.to_token_ids(
                matched_batch.to_lexeme_ids(predicted_columns[:, None])[:, 0]
            )
            batch = matched_batch
        is_less_probable = batch.log_probabilities < batch.get_log_probabilities(label_columns[:, None])
        label_ranks = np.count_nonzero(~is_less_probable, axis=1) - 1  # a tie or a NaN counts against it
        ranks[indices] = np.where(np.isin(label_columns, unspellable_ids), MISS_RANK, label_ranks)
        is_predicted[indices] = predicted_columns == label_columns
        confidences[indices] = np.exp(batch.get_log_probabilities(predicted_columns))
    return MaskedPredictions(labels, predicted_ids, is_predicted, ranks, confidences, predicted_class_ids)
