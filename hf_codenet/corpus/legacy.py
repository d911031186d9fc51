"""Everything that is particular to the runs and corpora of versions 0.1 (format 1) and 0.2.

Their split rules are frozen here. A run's recorded digest verifies the result.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from datasets import load_from_disk

from hf_codenet.corpus.dataset import compute_digest
from hf_codenet.corpus.documents import (
    DROPPED,
    NO_SPLIT,
    SPLIT_NAMES,
    TEST,
    TRAIN,
    VALIDATION,
    DocumentKind,
    Location,
    ReadLog,
)
from hf_codenet.corpus.duplicates import find_cross_split_duplicates, find_duplicates, hash_column
from hf_codenet.corpus.rows import LexedDocuments
from hf_codenet.corpus.splits import SplitAssignment, SplitOptions, complete_splits
from hf_codenet.tokenization.sequences import TokenSequences, divide_rounding_up, expand_ragged_indices

_FORMAT1_KEYWORDS = {"train": TRAIN, "test": TEST} | dict.fromkeys(("validation", "valid", "val"), VALIDATION)
_FORMAT2_KEYWORDS = (
    _FORMAT1_KEYWORDS
    | {"training": TRAIN, "dev": VALIDATION}
    | dict.fromkeys(("testing", "eval", "evaluation"), TEST)
)


def upgrade_run_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that an earlier `run.json` lacks."""
    started_as_format1 = stored.get("format") == 1 or stored.get("format1_splits")
    return {
        "run_id": None,
        "runtime": {},
        "output": {},
        "legacy_format": 1 if started_as_format1 else 2,
    } | stored


def upgrade_training_rows(rows: TokenSequences, legacy_format: int | None, max_length: int) -> TokenSequences:
    """Format 1 trained on slices that start at multiples of `max_length`. Each is now one row."""
    if legacy_format != 1:
        return rows
    row_indices, slice_numbers = expand_ragged_indices(divide_rounding_up(rows.lengths, max_length))
    return rows[row_indices].center_windows(slice_numbers * max_length + max_length // 2, max_length)[0]


def upgrade_corpus_manifest(
    stored: dict[str, Any], directory: Path, checksums: dict[str, str]
) -> dict[str, Any]:
    """Format 1 stored no checksums. Add the current `checksums` if the rows match the stored digest."""
    if stored["format"] > 1:
        return stored
    splits = load_from_disk(str(directory))
    tables = {name: splits[name].data.table for name in SPLIT_NAMES}
    for table in tables.values():
        table.validate(full=True)  # damaged offsets would make reading crash
    if (
        compute_digest({name: hash_column(table["text"]) for name, table in tables.items()})
        != stored["digest"]
    ):
        raise ValueError("its digest differs")
    return stored | {"checksums": checksums}


def restore_splits(
    lexed: LexedDocuments, source: Path | None, digest: str, log: ReadLog
) -> SplitAssignment | None:
    """Return the earlier assignment that gives `digest`, or `None` if this is not that run's data."""
    format2_log = ReadLog(unread_files=log.unread_files)
    assignment = _assign_format2_splits(lexed, format2_log)
    if lexed.compute_digest(assignment.get_row_indices()) == digest:
        log.skipped += format2_log.skipped
        log.notes += format2_log.notes
        return assignment
    row_order = np.argsort(lexed.rows["text_hash"].to_numpy(), kind="stable")
    assignment = SplitAssignment(_assign_format1_splits(lexed, source), row_order, has_given_splits=True)
    return assignment if lexed.compute_digest(assignment.get_row_indices()) == digest else None


def _find_keyword(words: list[str], keywords: dict[str, int]) -> int:
    return next((keywords[word] for word in words if word in keywords), NO_SPLIT)


def _assign_format2_splits(lexed: LexedDocuments, log: ReadLog) -> SplitAssignment:
    """The first keyword in the split column or anywhere in the path decided, and the default was `train`."""
    damaged_paths = {file.name for file in log.unread_files if file.is_data_table}

    def parse_split(location: Location) -> int:
        text = f"{'' if location.is_class_label else location.label}/{location.path}"
        split = _find_keyword(re.split(r"[-._ 0-9/]", text.lower()), _FORMAT2_KEYWORDS)
        return DROPPED if location.path in damaged_paths else split

    documents = lexed.documents
    splits = np.array(list(map(parse_split, lexed.locations)), np.int8)[documents["location_index"]]
    splits[documents["row_count"] == 0] = DROPPED
    if NO_SPLIT in splits and TRAIN not in splits:
        splits[(documents["kind"] == DocumentKind.C_FILE) & (splits < NO_SPLIT)] = NO_SPLIT
    is_unlabelled = splits == NO_SPLIT
    has_several_splits = TRAIN in splits and (VALIDATION in splits or TEST in splits)
    is_minority = is_unlabelled.sum() < (splits < NO_SPLIT).sum()
    splits[is_unlabelled] = DROPPED if has_several_splits and is_minority else TRAIN
    return complete_splits(lexed, splits, SplitOptions(), log)


def _assign_format1_splits(lexed: LexedDocuments, source: Path | None) -> np.ndarray:
    """Held-out groups were drawn with a seeded generator, and so depended on the complete source."""
    row_counts = lexed.documents["row_count"]
    kinds, is_c, location_indices = (
        np.repeat(lexed.documents[name], row_counts) for name in ("kind", "is_c", "location_index")
    )
    names, groups = (hash_column(lexed.rows[column]) for column in ("name", "group"))
    contents = lexed.rows["text_hash"].to_numpy()
    location_splits = [_parse_format1_split(location, source) for location in lexed.locations]
    splits = np.array(location_splits, np.int8)[location_indices]
    if (kinds != DocumentKind.TABLE_ROW).any():
        splits[kinds == DocumentKind.TABLE_ROW] = DROPPED  # tables beside other files were not read

    def hold_out(split: int, fraction: float) -> None:
        pool = np.flatnonzero(splits == TRAIN)
        splits[pool[_select_holdout_rows(groups[pool], names[pool], fraction)]] = split

    is_split_tokens = (~is_c & (splits < NO_SPLIT)).any()
    if is_split_tokens:
        splits[splits == NO_SPLIT] = DROPPED
    elif NO_SPLIT in splits or TRAIN not in splits or TEST not in splits:
        pool = np.flatnonzero(splits != DROPPED)
        splits[pool] = np.where(find_duplicates(contents[pool], names[pool]), DROPPED, TRAIN)
        hold_out(TEST, 0.1)
    if TRAIN in splits and VALIDATION not in splits:
        hold_out(VALIDATION, min(0.1, 1_000 / (splits == TRAIN).sum()))
    if not is_split_tokens:
        splits[find_cross_split_duplicates(contents, splits)] = DROPPED
    return splits


def _parse_format1_split(location: Location, source: Path | None) -> int:
    if location.kind == DocumentKind.CODENET_SUBMISSION:
        return SPLIT_NAMES.index(location.label)
    directory = Path(location.path) if location.kind == DocumentKind.C_FILE else Path(location.path).parent
    if source and any((source / parent).is_symlink() for parent in [directory, *directory.parents][:-1]):
        return DROPPED  # links to directories were not followed
    if location.kind == DocumentKind.TABLE_ROW:
        return _find_keyword(re.split(r"[/._:-]", location.path.lower()), _FORMAT1_KEYWORDS)
    return _find_keyword([part.lower() for part in directory.parts], _FORMAT1_KEYWORDS)


def _select_holdout_rows(groups: np.ndarray, names: np.ndarray, fraction: float) -> np.ndarray:
    target_row_count = fraction * len(groups)
    rng = np.random.default_rng(0)
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(group_sizes) >= 5:
        is_selected, row_count = np.zeros(len(group_sizes), bool), 0
        for group_index in rng.permutation(len(group_sizes)):
            if row_count >= target_row_count:
                break
            if row_count + group_sizes[group_index] <= max(1.5 * target_row_count, 1):
                is_selected[group_index] = True
                row_count += group_sizes[group_index]
        if row_count >= target_row_count / 2:
            return is_selected[group_indices]

    # Otherwise, evenly spaced files in an order that keeps each group's files adjacent.
    _, first_rows, file_indices = np.unique(names, return_index=True, return_inverse=True)
    order = np.lexsort((rng.random(len(first_rows)), groups[first_rows]))
    file_count = min(max(round(fraction * len(order)), 1), len(order) - 1)
    ranks = (np.arange(file_count) + 0.5) * len(order) / max(file_count, 1)
    return np.isin(file_indices, order[ranks.astype(int)])
