"""The compact record that recognizes training programs, also after a small edit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_codenet.corpus.dataset import get_file_indices
from hf_codenet.corpus.duplicates import (
    SIGNATURE_SIZE,
    compute_signatures,
    find_edited_copies,
    hash_column,
    pack_signatures,
)
from hf_codenet.corpus.rows import take_rows
from hf_codenet.errors import UserError
from hf_codenet.files import write_atomically

_BATCH_SIZE = 1_000
_NO_SIGNATURES = np.empty((0, SIGNATURE_SIZE // 2), np.uint8)


@dataclass(frozen=True)
class TrainingHashes:
    """Eight bytes for each row and 16 for each file, both computed from class tokens."""

    row_hashes: np.ndarray
    file_signatures: np.ndarray

    @classmethod
    def from_table(cls, table: pa.Table) -> "TrainingHashes":
        return cls(hash_column(table["text"]), _compute_file_signatures(table))

    @classmethod
    def concatenate(cls, records: Sequence["TrainingHashes"]) -> "TrainingHashes":
        return cls(
            np.concatenate([np.empty(0, np.uint64), *(record.row_hashes for record in records)]),
            np.concatenate([_NO_SIGNATURES, *(record.file_signatures for record in records)]),
        )

    @classmethod
    def load(cls, path: Path) -> "TrainingHashes":
        """The file is two consecutive NumPy arrays. Without the second, it recognizes only equal rows."""
        try:
            with path.open("rb") as file:
                return cls(np.load(file), np.load(file) if file.peek(1) else _NO_SIGNATURES)
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is damaged ({error})") from error

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, np.unique(self.row_hashes))
            np.save(file, np.unique(self.file_signatures, axis=0))

    def find_trained_rows(self, table: pa.Table, match_edited_files: bool) -> np.ndarray:
        """Return a mask of the recorded rows, and of all rows of a file that is mostly recorded."""
        file_indices = get_file_indices(table)
        is_trained_row = np.isin(hash_column(table["text"]), self.row_hashes)
        is_trained_file = 2 * np.bincount(file_indices, is_trained_row) >= np.bincount(file_indices)
        if match_edited_files and len(self.file_signatures):
            is_trained_file |= find_edited_copies(_compute_file_signatures(table), self.file_signatures)
        return is_trained_row | is_trained_file[file_indices]


def _compute_file_signatures(table: pa.Table) -> np.ndarray:
    """Return one packed signature for each file. It does not depend on where the file's windows start."""
    texts, signatures = _iter_file_texts(table), [_NO_SIGNATURES]
    while batch := list(islice(texts, _BATCH_SIZE)):
        signatures.append(pack_signatures(compute_signatures(batch)))
    return np.concatenate(signatures)


def _iter_file_texts(table: pa.Table) -> Iterator[str]:
    file_indices, rows = get_file_indices(table), table.select(["text"])
    if (np.diff(file_indices) < 0).any():  # the rows were shuffled
        rows = take_rows(rows, np.argsort(file_indices, kind="stable"))
    texts = (text for batch in rows.to_batches(_BATCH_SIZE) for text in batch["text"].to_pylist())
    for _, file_rows in groupby(zip(np.sort(file_indices).tolist(), texts), itemgetter(0)):
        yield " ".join(text for _, text in file_rows)
