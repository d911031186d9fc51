"""Token sequences as spans of one flat id array, and the one scheme that splits them into windows."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np


class Windows(NamedTuple):
    """Each token is *owned* by exactly one window. The rest of a window is context."""

    sequences: "TokenSequences"
    sequence_indices: np.ndarray  # the sequence that each window is part of
    owned_starts: np.ndarray  # the first owned position, relative to the window
    owned_lengths: np.ndarray

    def locate_owned_tokens(self, is_selected: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the window index, position and flat index of each selected token, in order."""
        window_indices, offsets = expand_ragged_indices(self.owned_lengths)
        positions = self.owned_starts[window_indices] + offsets
        flat_indices = self.sequences.start_offsets[window_indices] + positions
        is_kept = is_selected[flat_indices]
        return window_indices[is_kept], positions[is_kept], flat_indices[is_kept]

    def split_into_chunks(self, window_count: int) -> list["Windows"]:
        """Per-token arrays for one chunk at a time keep memory bounded."""
        chunks = (slice(start, start + window_count) for start in range(0, len(self.sequences), window_count))
        return [
            Windows(
                self.sequences[chunk],
                self.sequence_indices[chunk],
                self.owned_starts[chunk],
                self.owned_lengths[chunk],
            )
            for chunk in chunks
        ]


@dataclass(frozen=True)
class TokenSequences:
    ids: np.ndarray
    start_offsets: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_lengths(cls, ids: np.ndarray, lengths: np.ndarray) -> "TokenSequences":
        return cls(ids, lengths.cumsum() - lengths, lengths)

    @classmethod
    def from_lists(cls, sequences: Sequence[Sequence[int]]) -> "TokenSequences":
        ids = np.fromiter(chain.from_iterable(sequences), np.int32)
        return cls.from_lengths(ids, np.array([len(sequence) for sequence in sequences], np.int64))

    @classmethod
    def from_batches(cls, batches: Iterable[tuple[np.ndarray, np.ndarray]], dtype: type) -> "TokenSequences":
        """Concatenate (ids, lengths) pairs in a memory-mapped temporary file."""
        lengths = []
        with tempfile.TemporaryFile() as file:
            for batch_ids, batch_lengths in batches:
                file.write(batch_ids.astype(dtype).tobytes())
                lengths.append(batch_lengths)
            file.flush()
            ids: np.ndarray = np.asarray(np.memmap(file, dtype, "r"))
        return cls.from_lengths(ids, np.concatenate(lengths, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, indices: np.ndarray | slice) -> "TokenSequences":
        return TokenSequences(self.ids, self.start_offsets[indices], self.lengths[indices])

    def slice_sequences(self, offsets: np.ndarray | int, max_lengths: np.ndarray | int) -> "TokenSequences":
        lengths = np.minimum(max_lengths, self.lengths - offsets)
        return TokenSequences(self.ids, self.start_offsets + offsets, lengths)

    def center_windows(self, positions: np.ndarray, size: int) -> tuple["TokenSequences", np.ndarray]:
        """Return a window of each sequence centred on its position, and the positions within the windows."""
        offsets = np.clip(positions - size // 2, 0, np.maximum(self.lengths - size, 0))
        return self.slice_sequences(offsets, size), positions - offsets

    def split_into_windows(self, size: int, margin: int = 0) -> Windows:
        """Cover each sequence with the fewest windows of `size` tokens.

        Owned tokens are at least `margin` tokens from any window edge that is not a sequence edge.
        """
        window_counts = np.where(
            self.lengths > size, divide_rounding_up(self.lengths, size - 2 * margin), self.lengths > 0
        )
        sequence_indices, window_numbers = expand_ragged_indices(window_counts)
        lengths, counts = self.lengths[sequence_indices], window_counts[sequence_indices]
        owned_offsets = window_numbers * lengths // counts
        owned_lengths = (window_numbers + 1) * lengths // counts - owned_offsets
        windows, centers = self[sequence_indices].center_windows(owned_offsets + owned_lengths // 2, size)
        return Windows(windows, sequence_indices, centers - owned_lengths // 2, owned_lengths)

    def split_with_context(self, size: int) -> Windows:
        """The windows for inference, in which every token has some context on both sides."""
        return self.split_into_windows(size, margin=size // 16)

    def pad_to_array(self, pad_token_id: int, multiple: int = 1) -> np.ndarray:
        """Return a (sequence_count, length) array whose length is rounded up to `multiple`."""
        positions = np.arange(round_up(self.lengths.max(), multiple))
        ids = self.ids.take(self.start_offsets[:, None] + positions, mode="clip").astype(np.int64)
        return np.where(positions < self.lengths[:, None], ids, pad_token_id)

    def iter_length_batches(self, max_token_count: int) -> Iterator[np.ndarray]:
        """Yield sequence indices in batches of similar length, each with at least one sequence."""
        order = np.argsort(-self.lengths, kind="stable")
        while len(order):
            batch_size = max(max_token_count // self.lengths[order[0]], 1)
            yield order[:batch_size]
            order = order[batch_size:]


def expand_ragged_indices(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows with `counts` items, return each item's row index and its index within that row."""
    row_indices = np.repeat(np.arange(len(counts)), counts)
    return row_indices, np.arange(len(row_indices)) - (counts.cumsum() - counts)[row_indices]


def divide_rounding_up(dividends: np.ndarray, divisor: int) -> np.ndarray:
    return (dividends + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return (int(number) + multiple - 1) // multiple * multiple
