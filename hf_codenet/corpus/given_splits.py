"""The rule for given splits: only sibling files or directories, data set keys or a column name them.

What might be a split and cannot be read is an error, never `train`. docs/data.md states the complete rule.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

import numpy as np
from datasets.data_files import SPLIT_KEYWORDS

from hf_codenet.corpus.documents import (
    DROPPED,
    NO_SPLIT,
    SPLIT_NAMES,
    TRAIN,
    DocumentKind,
    Location,
    ReadLog,
    UnreadFile,
)
from hf_codenet.corpus.rows import LexedDocuments
from hf_codenet.corpus.table_formats import remove_table_suffix
from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.tokenization.class_text import TOKEN_FILE_SUFFIX

_SPLIT_BY_KEYWORD = {
    keyword + suffix: SPLIT_NAMES.index(str(split))
    for split, keywords in SPLIT_KEYWORDS.items()
    for keyword in keywords
    for suffix in ("", "set", "data")
}
_WORD = re.compile("[a-z]+")
_MAX_STRAY_FRACTION = 0.05
_LOOSE_C_FILES = ""  # the entry for the C files of a directory, whose names are never splits
_EXPECTED_NAMES = "train, validation or test"


@dataclass
class _Part:
    """The programs that have the same location."""

    location: Location
    components: list[str]
    program_count: int
    split: int = NO_SPLIT
    root_depth: int = 0  # the number of leading components that name the source or the split

    @property
    def is_table(self) -> bool:
        return self.location.kind == DocumentKind.TABLE_ROW

    @property
    def is_c_directory(self) -> bool:
        return self.location.kind == DocumentKind.C_FILE


def find_given_splits(lexed: LexedDocuments, log: ReadLog) -> tuple[np.ndarray, np.ndarray]:
    """Return each document's split or `DROPPED`, and the `root_depth` of each file.

    In a source without given splits, every document is in `TRAIN`.
    """
    documents = lexed.documents
    location_indices, is_empty = documents["location_index"], documents["row_count"] == 0
    log.count_skipped("no tokens", is_empty.sum())
    program_counts, statement_counts = (
        np.bincount(location_indices[mask], minlength=len(lexed.locations)).tolist()
        for mask in (~is_empty, documents["has_statement"])
    )
    parts = [
        _Part(location, _split_path(location), count)
        for location, count in zip(lexed.locations, program_counts)
    ]
    _drop_unrelated_tables(parts, statement_counts, log)
    _assign_parts([part for part in parts if part.program_count and part.split != DROPPED], log)

    splits = np.array([part.split for part in parts], np.int8)[location_indices]
    splits[is_empty] = DROPPED
    root_depths = np.array([0 if part.is_table else part.root_depth for part in parts], int)[location_indices]
    return splits, np.where(splits == DROPPED, 0, root_depths)


def _split_path(location: Location) -> list[str]:
    components = location.path.split("/") if location.path else []
    return [*components, _LOOSE_C_FILES] if location.kind == DocumentKind.C_FILE else components or [""]


def _drop_unrelated_tables(parts: list[_Part], statement_counts: list[int], log: ReadLog) -> None:
    """Drop the rows before the damage in a table, and beside source files a `code` column that is not C."""
    has_files = any(part.program_count and not part.is_table for part in parts)
    damaged_paths = {file.name for file in log.unread_files}
    unrelated_parts = []
    for part, statement_count in zip(parts, statement_counts):
        if part.is_table and part.location.path in damaged_paths:
            part.split = DROPPED
        elif part.is_table and has_files and 2 * statement_count < part.program_count:
            unrelated_parts.append(part)
    _skip_tables(unrelated_parts, "its code column is not C", log)
    log.unread_files += [
        UnreadFile(part.location.path, "its code column is not C") for part in unrelated_parts
    ]


def _skip_tables(parts: list[_Part], reason: str, log: ReadLog) -> None:
    log.count_skipped(f"table beside source files: {reason}", len({part.location.path for part in parts}))
    for part in parts:
        part.split = DROPPED


def _assign_parts(parts: list[_Part], log: ReadLog) -> None:
    root_depth = _get_root_depth(parts)
    if any(part.location.split_key for part in parts):
        _apply_split_keys(parts)
    else:
        _apply_sibling_names(parts, root_depth)
    _validate_unread_files(parts, log.unread_files)

    if _is_project(parts, root_depth):
        fixtures = [part for part in parts if part.is_table and len(part.components) > root_depth + 1]
        _skip_tables(fixtures, "it is in a subdirectory of a C project", log)
        parts = [part for part in parts if part.split != DROPPED]
        for part in parts:
            part.split = NO_SPLIT
    for part in parts:
        _apply_label(part)

    if any(part.split != NO_SPLIT for part in parts):
        _drop_strays(parts, log)
    else:
        root_depth = _get_root_depth(parts)
        for part in parts:
            part.split, part.root_depth = TRAIN, root_depth


def _get_root_depth(parts: list[_Part]) -> int:
    """Count the directories that contain every program, such as the one at the top of an archive."""
    return _get_common_prefix_length(part.components[:-1] for part in parts)


def _get_common_prefix_length(sequences: Iterable[list[str]]) -> int:
    return len(list(takewhile(lambda elements: len(set(elements)) == 1, zip(*sequences))))


def _count_programs(parts: Iterable[_Part]) -> int:
    return sum(part.program_count for part in parts)


def _split_words(name: str) -> list[str]:
    return _WORD.findall(name.lower())


def _find_splits(words: Iterable[str]) -> set[int]:
    return {_SPLIT_BY_KEYWORD[word] for word in words if word in _SPLIT_BY_KEYWORD}


def _parse_words(words: Iterable[str]) -> int:
    """Return the split that `words` name, or `NO_SPLIT` if they name none or several."""
    splits = _find_splits(words)
    return splits.pop() if len(splits) == 1 else NO_SPLIT


@lru_cache(maxsize=256)
def _parse_name(name: str) -> int:
    return _parse_words(_split_words(name))


def _parse_sibling_names(names: Collection[str]) -> dict[str, int]:
    """Words that all siblings begin with name the source, so a name without siblings gives no split."""
    word_lists = [_split_words(remove_table_suffix(name).removesuffix(TOKEN_FILE_SUFFIX)) for name in names]
    prefix_length, word_counts = _get_common_prefix_length(word_lists), list(map(len, word_lists))
    if min(word_counts, default=0) == prefix_length < max(word_counts, default=0):
        prefix_length = 0  # a complete name, such as `train` beside `train_test`
    return {name: _parse_words(words[prefix_length:]) for name, words in zip(names, word_lists)}


def _group_by_entry(parts: list[_Part], depth: int) -> dict[str, list[_Part]]:
    entries = defaultdict(list)
    for part in parts:
        entries[part.components[depth]].append(part)
    return entries


def _apply_split_keys(parts: list[_Part]) -> None:
    keys = {part.location.split_key for part in parts}
    for part in parts:
        part.split = _parse_name(part.location.split_key)
        if part.split == NO_SPLIT and len(keys) > 1 and not part.location.label:
            raise UserError(
                f"the split {part.location.split_key!r} is not {_EXPECTED_NAMES}; rename or remove it"
            )


def _apply_sibling_names(parts: list[_Part], depth: int) -> None:
    """Assign the splits that the entries of one directory name, or else those within each subdirectory."""
    entries = _group_by_entry(parts, depth)
    named = {name: split for name, split in _parse_sibling_names(entries).items() if split != NO_SPLIT}
    # C projects have directories such as test/ and dev/ for other purposes.
    has_several_splits = len(set(named.values())) > 1 and (
        TRAIN in named.values() or len(named) == len(entries)
    )
    for name, entry_parts in entries.items():
        is_directory = len(entry_parts[0].components) > depth + 1
        if is_directory and not (has_several_splits and name in named):
            _apply_sibling_names(
                [part for part in entry_parts if len(part.components) > depth + 1], depth + 1
            )
        if name not in named or any(part.split != NO_SPLIT for part in entry_parts):
            continue
        is_data = not any(part.is_c_directory for part in entry_parts)
        is_main_directory = named[name] == TRAIN and 2 * _count_programs(entry_parts) > _count_programs(parts)
        if has_several_splits or is_data or is_main_directory:
            for part in entry_parts:
                part.split, part.root_depth = named[name], depth + is_directory


def _is_project(parts: list[_Part], root_depth: int) -> bool:
    """Whether most programs are C files outside any split, and no top-level entry is plainly a split."""

    def is_top_level_split(part: _Part) -> bool:
        if part.is_c_directory:
            return part.split == TRAIN and part.components[root_depth].lower() in _SPLIT_BY_KEYWORD
        return part.split != NO_SPLIT and len(part.components) == root_depth + 1

    file_count = _count_programs(part for part in parts if part.is_c_directory and part.split == NO_SPLIT)
    return 2 * file_count > _count_programs(parts) and not any(map(is_top_level_split, parts))


def _apply_label(part: _Part) -> None:
    """A split column can divide a table, but never moves a row from a held-out table into `train`."""
    path, label = part.location.path, part.location.label
    if not label:
        return
    split = _parse_name(label)
    if split == NO_SPLIT:
        raise UserError(f"{path}: the label {label!r} in the split column is not {_EXPECTED_NAMES}")
    if split == TRAIN and part.split not in (TRAIN, NO_SPLIT):
        raise UserError(
            f"{path} is the {SPLIT_NAMES[part.split]} split, but has the label {label!r}; "
            "remove the split column or move those rows"
        )
    part.split = split


def _drop_strays(parts: list[_Part], log: ReadLog) -> None:
    """Skip a few files beside given splits. Anything larger, or any table, can be a split itself."""
    strays = [part for part in parts if part.split == NO_SPLIT]
    given_parts = [part for part in parts if part.split != NO_SPLIT]
    stray_count, given_count = _count_programs(strays), _count_programs(given_parts)
    # The C files in a parent of a split, such as a shared header, are not in a directory of their own.
    parents = {
        tuple(part.components[:depth]) for part in given_parts for depth in range(len(part.components))
    }
    for part in sorted(strays, key=lambda part: -part.program_count):
        path = part.location.path
        if any(other.location.path == path for other in given_parts if part.is_table):
            raise UserError(f"{path}: the split column is empty in {part.program_count:,} of its rows")
        is_loose = part.is_c_directory and tuple(part.components[:-1]) in parents
        max_count = given_count if is_loose else _MAX_STRAY_FRACTION * (given_count + stray_count)
        if part.is_table or stray_count > max_count:
            raise UserError(
                f"{path or 'the top directory'} has programs beside given splits, but is not named "
                f"{_EXPECTED_NAMES}; rename it, or move it into a split or out of the source"
            )
        part.split = DROPPED
    log.count_skipped("outside the train, validation and test splits", stray_count)


def _validate_unread_files(parts: list[_Part], unread_files: list[UnreadFile]) -> None:
    """Raise `UserError` for a file that gave no programs, if it could be a split or a part of one."""
    program_count = _count_programs(parts)
    is_tabular = 2 * _count_programs(part for part in parts if part.is_table) >= program_count
    # For each directory, the program counts of the splits that its entries name.
    named_counts: dict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
    for part in parts if unread_files else ():
        for depth, name in enumerate(part.components):
            if (split := _parse_name(name)) != NO_SPLIT:
                named_counts[tuple(part.components[:depth])][split] += part.program_count

    for file in unread_files:
        if file.is_data_table and is_tabular:
            raise InvalidFileError(file.name, file.reason)
        components = file.name.split("/")
        for depth, name in enumerate(components):
            sibling_counts = named_counts.get(tuple(components[:depth]), Counter())
            splits = _find_splits(_split_words(name))
            is_table_name = file.is_data_table and depth == len(components) - 1
            # A metadata file, such as test/labels.csv, does not matter if its split has programs.
            lost_splits = splits if is_table_name else splits - sibling_counts.keys()
            is_dataset = is_tabular or TRAIN in splits or TRAIN in sibling_counts
            if lost_splits and is_dataset and 2 * sibling_counts.total() > program_count:
                reason = f"it is named as a split, but cannot be read: {file.reason}"
                raise InvalidFileError(file.name, reason)
