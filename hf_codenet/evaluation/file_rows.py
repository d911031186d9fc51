"""Group the rows of a corpus by file, since a file is the unit of every figure."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hf_codenet.corpus.dataset import get_file_indices
from hf_codenet.evaluation.predictions import Targets
from hf_codenet.tokenization.sequences import expand_ragged_indices


@dataclass(frozen=True)
class FileRows:
    """The rows of each file, in order. Their tokens are numbered consecutively."""

    row_indices: np.ndarray
    row_boundaries: np.ndarray  # the offset of each file in `row_indices`, and then its length
    token_boundaries: np.ndarray  # the number of each row's first token, and then the token count

    @classmethod
    def from_table(cls, table: pa.Table, row_lengths: np.ndarray) -> "FileRows":
        """No position is selected in a row whose length is 0."""
        file_indices = get_file_indices(table)
        row_indices = np.argsort(file_indices, kind="stable")
        row_boundaries = np.concatenate([[0], np.bincount(file_indices).cumsum()])
        return cls(row_indices, row_boundaries, np.concatenate([[0], row_lengths[row_indices].cumsum()]))

    def __len__(self) -> int:
        return len(self.row_boundaries) - 1

    def draw_positions(self, draw_count: int, seed: int) -> np.ndarray:
        """Return positions drawn uniformly from each file, with shape (file_count, draw_count)."""
        lengths = np.diff(self.token_boundaries[self.row_boundaries])
        return np.random.default_rng(seed).integers(lengths[:, None], size=(len(self), draw_count))

    def select_targets(self, file_indices: np.ndarray, positions: np.ndarray | None) -> Targets:
        """Select the given rows of `positions`, or every position of those files if it is `None`."""
        starts, ends = (self.token_boundaries[self.row_boundaries[file_indices + step]] for step in (0, 1))
        counts = ends - starts if positions is None else np.full(len(file_indices), positions.shape[1])
        selection, offsets = expand_ragged_indices(counts)
        token_numbers = starts[selection] + (
            offsets if positions is None else positions[file_indices].ravel()
        )
        rows = np.searchsorted(self.token_boundaries, token_numbers, side="right") - 1
        return Targets(
            self.row_indices[rows], token_numbers - self.token_boundaries[rows], counts, positions is None
        )

    def split_into_chunks(self, file_indices: np.ndarray, row_count: int) -> list[np.ndarray]:
        """Split `file_indices` into chunks of about `row_count` rows."""
        chunk_numbers = (np.diff(self.row_boundaries)[file_indices].cumsum() - 1) // row_count
        return np.split(file_indices, np.flatnonzero(np.diff(chunk_numbers)) + 1)
