"""Training batches that depend only on the seed and the step.

A resumed run therefore needs no loader state, and any number of processes see the same global batch.
"""

import math
from dataclasses import dataclass

import numpy as np

from hf_codenet.tokenization.sequences import TokenSequences

_FRAGMENT_LENGTHS = (8, 16, 24, 32, 48, 96, 256)
_FRAGMENT_TOKENS_PER_ROW = 96  # a batch of shorter fragments has more rows
_EPOCH_STREAM, _STEP_STREAM = range(2)


@dataclass
class StepBatchSampler:
    """Selects each step's windows. The last batch of an epoch is filled with repeated windows."""

    sequences: TokenSequences
    max_length: int
    batch_size: int
    seed: int
    group_by_length: bool = False
    shuffle: bool = True
    drop_last: bool = False
    fragment_fraction: float = 0.0
    # Whether sequences are complete files: windows then move between epochs, and fragments stay in one file.
    has_documents: bool = False
    # Tokens to read beyond a document's window. They refill it, so its length reveals no omission.
    lookahead: int = 0

    def __post_init__(self) -> None:
        self._windows = self.sequences.split_into_windows(self.max_length)
        self.window_count = len(self._windows.sequences)
        round_batches = math.floor if self.drop_last else math.ceil
        self.steps_per_epoch = max(round_batches(self.window_count / self.batch_size), 1)
        self._cached_epoch = -1
        self._batch_indices: np.ndarray = np.empty(0)

    def sample(self, step: int) -> tuple[TokenSequences, np.random.Generator]:
        """Return the step's global batch, and the generator for its masks."""
        rng = np.random.default_rng([self.seed, _STEP_STREAM, step])
        if rng.random() < self.fragment_fraction:
            return self._sample_fragments(rng), rng
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        window_indices = self._get_batch_indices(epoch)[batch_index]
        batch = self._windows.sequences[window_indices]
        if self.has_documents:
            documents = self.sequences[self._windows.sequence_indices[window_indices]]
            centers = batch.start_offsets - documents.start_offsets + rng.integers(batch.lengths)
            batch, positions = documents.center_windows(centers, self.max_length)
            batch = documents.slice_sequences(centers - positions, self.max_length + self.lookahead)
        return batch, rng

    def _get_batch_indices(self, epoch: int) -> np.ndarray:
        """Return the epoch's window indices, with shape (steps_per_epoch, batch_size)."""
        if epoch != self._cached_epoch:
            rng = np.random.default_rng([self.seed, _EPOCH_STREAM, epoch])
            indices = rng.permutation(self.window_count) if self.shuffle else np.arange(self.window_count)
            indices = np.resize(indices, self.steps_per_epoch * self.batch_size)
            if self.group_by_length:
                indices = indices[np.argsort(self._windows.sequences.lengths[indices], kind="stable")]
            batches = indices.reshape(self.steps_per_epoch, -1)
            self._cached_epoch, self._batch_indices = (
                epoch,
                rng.permutation(batches) if self.shuffle else batches,
            )
        return self._batch_indices

    def _sample_fragments(self, rng: np.random.Generator) -> TokenSequences:
        """Return spans that start at any token, like the snippets that users type."""
        ids = self.sequences.ids
        max_length = min(int(rng.choice(_FRAGMENT_LENGTHS)), self.max_length, len(ids))
        row_count = self.batch_size * max(_FRAGMENT_TOKENS_PER_ROW // max_length, 1)
        lengths = rng.integers(max_length - max_length // 3, max_length + 1, row_count)
        if not self.has_documents:  # spans cross program boundaries, as in a window of a long file
            return TokenSequences(ids, rng.integers(len(ids) - lengths + 1), lengths)
        windows = self._windows.sequences[rng.integers(self.window_count, size=row_count)]
        return windows.slice_sequences(rng.integers(np.maximum(windows.lengths - lengths, 0) + 1), lengths)
