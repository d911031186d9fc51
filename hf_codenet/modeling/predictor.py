"""A loaded model that predicts masked tokens in NumPy, whether torch or onnxruntime runs it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from hf_codenet.modeling.calibration import Calibration
from hf_codenet.tokenization.schemes import (
    CLASS_TOKENIZATION,
    LEXEME_TOKENIZATION,
    Tokenization,
    get_native_tokenization,
)
from hf_codenet.tokenization.sequences import TokenSequences, expand_ragged_indices
from hf_codenet.tokenization.slots import SlotAssignment
from hf_codenet.tokenization.vocabulary import Vocabulary

Result = TypeVar("Result")


class Backend(Protocol):
    """Runs the passes of `forward.py` on NumPy arrays."""

    max_batch_tokens: int
    concurrent_batch_count: int

    def compute_target_logits(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, positions: np.ndarray, is_concurrent: bool
    ) -> np.ndarray: ...

    def compute_all_position_logits(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, is_concurrent: bool
    ) -> np.ndarray: ...

    def compute_hidden_states(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, is_concurrent: bool
    ) -> np.ndarray: ...


@dataclass(frozen=True)
class PredictionBatch:
    """Predictions for some of the requested targets."""

    target_indices: np.ndarray
    log_probabilities: np.ndarray  # (target_count, vocabulary_size)
    vocabulary: Vocabulary
    slots: SlotAssignment | None = None
    row_indices: np.ndarray | None = None  # each target's row in `slots`

    def to_token_ids(self, lexeme_ids: np.ndarray) -> np.ndarray:
        """Return the columns of `log_probabilities` that stand for each target's lexeme or lexemes."""
        return self.vocabulary.to_token_ids(lexeme_ids, self.slots, self.row_indices)

    def to_lexeme_ids(self, token_ids: np.ndarray) -> np.ndarray:
        """Replace the slots in `token_ids` (target_count, k) with the extended ids that they stand for."""
        if self.slots is None or self.row_indices is None:
            return token_ids
        slot_ids = self.vocabulary.slot_token_ids
        slot_indices = np.clip(token_ids - slot_ids[0], 0, len(slot_ids) - 1)
        extended_ids = np.take_along_axis(self.slots.get_slot_contents(self.row_indices), slot_indices, 1)
        return np.where(slot_ids[slot_indices] == token_ids, extended_ids, token_ids)

    def get_log_probabilities(self, token_ids: np.ndarray) -> np.ndarray:
        """Select one column (target_count,) or several (target_count, k) for each target."""
        columns = token_ids.reshape(len(token_ids), -1)
        return np.take_along_axis(self.log_probabilities, columns, 1).reshape(token_ids.shape)

    def get_top_k_ids(self, k: int) -> np.ndarray:
        """Return the most probable non-special tokens, best first, with shape (target_count, k)."""
        costs = -self.log_probabilities
        costs[:, list(self.vocabulary.special_token_ids)] = np.inf
        if k == 1:
            return costs.argmin(1)[:, None]
        k = min(k, len(self.vocabulary.token_to_id))
        top_ids = np.argpartition(costs, k - 1, axis=1)[:, :k]
        return np.take_along_axis(top_ids, np.take_along_axis(costs, top_ids, 1).argsort(1), 1)


@dataclass
class MaskedLMPredictor:
    """The result of `load_model`. Pass it as `model` to avoid loading a model on each call."""

    backend: Backend
    vocabulary: Vocabulary
    layer_count: int
    max_position_embeddings: int
    hidden_size: int
    directory: Path | None = None
    calibration: Calibration = field(default_factory=Calibration)
    fingerprint: str | None = None  # of its files; `None` for a model in memory, which can change

    def get_cache_key(self) -> list[Any] | None:
        return [self.fingerprint, asdict(self.calibration)] if self.fingerprint else None

    @property
    def max_length(self) -> int:
        return (
            self.max_position_embeddings - len(self.vocabulary.prefix_ids) - len(self.vocabulary.suffix_ids)
        )

    def predict_positions(
        self,
        windows: TokenSequences,
        positions: np.ndarray,
        window_indices: np.ndarray | None = None,
        *,
        tokenization: Tokenization = CLASS_TOKENIZATION,
    ) -> Iterator[PredictionBatch]:
        """Predict target `i`, at `positions[i]` of window `window_indices[i]` (by default window `i`).

        `window_indices` is sorted. All targets of a window are masked together.
        """
        return self._predict(windows, positions, window_indices, tokenization, None)

    def predict_unmasked(
        self, windows: TokenSequences, positions: np.ndarray, window_indices: np.ndarray, min_margin: float
    ) -> Iterator[PredictionBatch]:
        """Predict lexemes that stay visible. A target is left out unless it could be wrong.

        That is, unless some other token's logit exceeds its own by `min_margin`, which is usually negative.
        """
        return self._predict(windows, positions, window_indices, LEXEME_TOKENIZATION, min_margin)

    def _predict(
        self,
        windows: TokenSequences,
        positions: np.ndarray,
        window_indices: np.ndarray | None,
        tokenization: Tokenization,
        min_margin: float | None,
    ) -> Iterator[PredictionBatch]:
        target_counts = (
            np.ones(len(windows), int)
            if window_indices is None
            else np.bincount(window_indices, minlength=len(windows))
        )
        targets_by_window = TokenSequences.from_lengths(
            positions + len(self.vocabulary.prefix_ids), target_counts
        )
        used_indices = np.flatnonzero(target_counts)

        def predict_batch(batch_indices: np.ndarray, is_concurrent: bool) -> PredictionBatch:
            targets = targets_by_window[used_indices[batch_indices]]
            input_ids, attention_mask = self._build_inputs(windows[used_indices[batch_indices]])
            padded_positions = targets.pad_to_array(0)
            rows, columns = expand_ragged_indices(targets.lengths)
            if min_margin is None:
                input_ids[rows, padded_positions[rows, columns]] = self.vocabulary.mask_token_id
            input_ids, slots = tokenization.convert_inputs(self.vocabulary, input_ids)
            logits = self.backend.compute_target_logits(
                input_ids, attention_mask, padded_positions, is_concurrent
            )
            if min_margin is not None:
                margins = _compute_margins(logits, np.take_along_axis(input_ids, padded_positions, 1))
                is_kept = margins[rows, columns] >= min_margin
                rows, columns = rows[is_kept], columns[is_kept]
            log_probabilities = tokenization.normalize_logits(
                self.vocabulary, logits[rows, columns], slots, rows
            )
            return PredictionBatch(
                targets.start_offsets[rows] + columns, log_probabilities, self.vocabulary, slots, rows
            )

        return self._map_batches(
            predict_batch, windows[used_indices].iter_length_batches(self.backend.max_batch_tokens)
        )

    def predict_all_positions(self, sequences: TokenSequences) -> Iterator[PredictionBatch]:
        """Predict each class token with only that token masked. Target indices span all sequences."""
        if self.layer_count > 1:
            sequence_indices, positions = expand_ragged_indices(sequences.lengths)
            return self.predict_positions(sequences[sequence_indices], positions)
        first_target_indices = sequences.lengths.cumsum() - sequences.lengths

        def predict_batch(batch_indices: np.ndarray, is_concurrent: bool) -> PredictionBatch:
            batch = sequences[batch_indices]
            logits = self.backend.compute_all_position_logits(*self._build_inputs(batch), is_concurrent)
            rows, positions = expand_ragged_indices(batch.lengths)
            target_logits = logits[rows, positions + len(self.vocabulary.prefix_ids)]
            log_probabilities = CLASS_TOKENIZATION.normalize_logits(
                self.vocabulary, target_logits, None, rows
            )
            return PredictionBatch(
                first_target_indices[batch_indices][rows] + positions, log_probabilities, self.vocabulary
            )

        return self._map_batches(
            predict_batch, sequences.iter_length_batches(self.backend.max_batch_tokens // 2)
        )

    def sum_hidden_states(self, texts: TokenSequences) -> np.ndarray:
        """Return the last layer's output summed over each text, with shape (text_count, hidden_size)."""
        windows, tokenization = (
            texts.split_into_windows(self.max_length),
            get_native_tokenization(self.vocabulary),
        )
        parts = windows.sequences.slice_sequences(windows.owned_starts, windows.owned_lengths)  # no overlap

        def sum_batch(indices: np.ndarray, is_concurrent: bool) -> tuple[np.ndarray, np.ndarray]:
            ids, attention_mask = self._build_inputs(parts[indices])
            input_ids, _ = tokenization.convert_inputs(self.vocabulary, ids)
            hidden_states = self.backend.compute_hidden_states(input_ids, attention_mask, is_concurrent)
            positions = np.arange(ids.shape[1]) - len(self.vocabulary.prefix_ids)
            weights = ((positions >= 0) & (positions < parts.lengths[indices, None])).astype(np.float32)
            return windows.sequence_indices[indices], np.einsum("blh,bl->bh", hidden_states, weights)

        sums = np.zeros((len(texts), self.hidden_size), np.float32)
        batches = parts.iter_length_batches(self.backend.max_batch_tokens)
        for text_indices, window_sums in self._map_batches(sum_batch, batches):
            np.add.at(sums, text_indices, window_sums)
        return sums

    def _build_inputs(self, sequences: TokenSequences) -> tuple[np.ndarray, np.ndarray]:
        input_ids, lengths = sequences.pad_to_array(self.vocabulary.pad_token_id), sequences.lengths[:, None]
        prefix_ids, suffix_ids = self.vocabulary.prefix_ids, self.vocabulary.suffix_ids
        if prefix_ids or suffix_ids:
            input_ids = np.pad(input_ids, ((0, 0), (len(prefix_ids), len(suffix_ids))))
            input_ids[:, : len(prefix_ids)] = prefix_ids
            lengths = lengths + len(prefix_ids)
            np.put_along_axis(input_ids, lengths + np.arange(len(suffix_ids)), np.array(suffix_ids, int), 1)
        return input_ids, np.arange(input_ids.shape[1]) < lengths + len(suffix_ids)

    def _map_batches(
        self, predict_batch: Callable[[np.ndarray, bool], Result], batches: Iterable[np.ndarray]
    ) -> Iterator[Result]:
        """With enough batches, one per core is faster than all cores on each."""
        thread_count = self.backend.concurrent_batch_count
        batches = iter(batches)
        first_batches = list(islice(batches, 2 * thread_count))
        if thread_count == 1 or len(first_batches) < 2 * thread_count:
            yield from (predict_batch(batch, False) for batch in chain(first_batches, batches))
            return
        with ThreadPoolExecutor(thread_count) as pool:
            pending: deque[Future[Result]] = deque()
            for batch in chain(first_batches, batches):
                pending.append(pool.submit(predict_batch, batch, True))
                if len(pending) > 2 * thread_count:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)


def _compute_margins(logits: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """Return how far the best other logit is above that of each of `token_ids` (batch, targets)."""
    own_logits = np.take_along_axis(logits, token_ids[..., None], 2)
    np.put_along_axis(logits, token_ids[..., None], -np.inf, 2)
    margins = logits.max(2) - own_logits[..., 0]
    np.put_along_axis(logits, token_ids[..., None], own_logits, 2)
    return margins
