"""Read the rows of a user's data set: as sequences for step batches, or as windows for a stock loader."""

from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import Dataset

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.tokenization.sequences import TokenSequences

_ARROW_BATCH_SIZE = 10_000


def extract_sequences(dataset: Any, pad_token_id: int) -> TokenSequences | None:
    """Return the `input_ids` of stored rows, unless another column affects what the collator returns."""
    column_names = _get_column_names(dataset)
    if "input_ids" not in column_names or column_names & {"labels", "position_ids"}:
        return None
    for columns in _iter_token_columns(dataset, column_names & {"attention_mask", "token_type_ids"}):
        input_ids, _ = columns["input_ids"]
        expected = {"attention_mask": input_ids != pad_token_id, "token_type_ids": np.zeros_like(input_ids)}
        if not all(np.array_equal(columns[name][0], expected[name]) for name in columns.keys() & expected):
            return None
    batches = (columns["input_ids"] for columns in _iter_token_columns(dataset, set()))
    return TokenSequences.from_batches(batches, np.int32)


def split_long_rows(dataset: Any, max_length: int) -> Any:
    """Return `dataset` itself, unless it stores a row of more than `max_length` tokens."""
    if "input_ids" not in _get_column_names(dataset):
        return dataset
    lengths = np.concatenate([columns["input_ids"][1] for columns in _iter_token_columns(dataset, set())])
    return _WindowDataset(dataset, lengths, max_length) if lengths.max() > max_length else dataset


class _WindowDataset(Dataset[dict[str, Any]]):
    """Slices every column that has a value for each token. Where windows overlap, one has the labels."""

    def __init__(self, dataset: Any, lengths: np.ndarray, max_length: int) -> None:
        self._dataset = dataset
        rows = TokenSequences(np.empty(0), np.zeros(len(lengths), np.int64), lengths.astype(np.int64))
        self._windows = rows.split_into_windows(max_length)

    def __len__(self) -> int:
        return len(self._windows.sequences)

    def __getitem__(self, index: int) -> dict[str, Any]:
        windows = self._windows
        row = self._dataset[int(windows.sequence_indices[index])]
        start, length = windows.sequences.start_offsets[index], windows.sequences.lengths[index]
        window = dict(row)
        for name, value in row.items():
            is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
            if is_sequence and len(value) == len(row["input_ids"]):
                window[name] = value[start : start + length]
        if "labels" in window:
            offsets = np.arange(length) - windows.owned_starts[index]
            is_owned = (offsets >= 0) & (offsets < windows.owned_lengths[index])
            window["labels"] = np.where(is_owned, window["labels"], IGNORE_INDEX)
        return window


def _get_column_names(dataset: Any) -> set[str]:
    """Return the columns of an Arrow data set or a list, or none if its rows can be computed on access."""
    if type(dataset) is datasets.Dataset and len(dataset) and dataset.format["type"] != "custom":
        return set(
            dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
        )
    if type(dataset) in (list, tuple) and all(isinstance(row, Mapping) for row in dataset):
        distinct_columns = {frozenset(row) for row in dataset}
        return set(*distinct_columns) if len(distinct_columns) == 1 else set()
    return set()


def _iter_token_columns(
    dataset: Any, other_names: set[str]
) -> Iterator[dict[str, tuple[np.ndarray, np.ndarray]]]:
    """For each batch of rows, yield the concatenated values and lengths of `input_ids` and `other_names`."""
    names = ["input_ids", *other_names]
    if isinstance(dataset, datasets.Dataset):
        for table in dataset.with_format("arrow", columns=names).iter(_ARROW_BATCH_SIZE):
            yield {name: _flatten_column(table[name].combine_chunks()) for name in names}
    else:
        sequences = {name: TokenSequences.from_lists([row[name] for row in dataset]) for name in names}
        yield {name: (column.ids, column.lengths) for name, column in sequences.items()}


def _flatten_column(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    return column.flatten().to_numpy(zero_copy_only=False), pc.list_value_length(column).to_numpy()
