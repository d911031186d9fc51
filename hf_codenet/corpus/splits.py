"""Assign rows to splits. A given split is kept, and a missing one is held out by hash."""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from hf_codenet.corpus.documents import (
    DROPPED,
    SPLIT_NAMES,
    TEST,
    TRAIN,
    VALIDATION,
    DocumentKind,
    ReadLog,
    parse_group,
)
from hf_codenet.corpus.duplicates import (
    cluster_near_duplicates,
    find_cross_split_duplicates,
    find_duplicates,
    hash_text,
    hash_texts,
)
from hf_codenet.corpus.given_splits import find_given_splits
from hf_codenet.corpus.rows import LexedDocuments
from hf_codenet.errors import UserError, validate_choice, validate_range

VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_ROWS = 1_500
# Holding out a larger group would distort the splits. Five equal groups are below this, and four above.
_MAX_GROUP_FRACTION = 0.22


@dataclass(frozen=True)
class SplitOptions:
    """How to hold out missing splits. `load_corpus` documents each field."""

    split_by: str = "group"
    test_size: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        validate_choice("split_by", self.split_by, ("group", "within"))
        validate_range("seed", self.seed, 0, 2**32 - 1)
        if not 0 < self.test_size < 1:
            raise UserError(f"`test_size` ({self.test_size}) must be above 0 and below 1")


class SplitAssignment(NamedTuple):
    row_splits: np.ndarray  # each row's split or `DROPPED`
    row_order: np.ndarray  # by hash, so that the same programs give the same run in any layout
    has_given_splits: bool  # whether the source gave a test or validation split

    def get_row_indices(self) -> dict[str, np.ndarray]:
        ordered_splits = self.row_splits[self.row_order]
        return {name: self.row_order[ordered_splits == split] for split, name in enumerate(SPLIT_NAMES)}


def assign_splits(lexed: LexedDocuments, options: SplitOptions, log: ReadLog) -> SplitAssignment:
    splits, root_depths = find_given_splits(lexed, log)
    return complete_splits(_hash_relative_names(lexed, root_depths), splits, options, log)


def complete_splits(
    lexed: LexedDocuments, splits: np.ndarray, options: SplitOptions, log: ReadLog
) -> SplitAssignment:
    """Drop duplicates and hold out missing splits. `splits` has each document's given split or `DROPPED`."""
    documents = lexed.documents
    has_given_splits = VALIDATION in splits or TEST in splits
    if not has_given_splits:
        candidates = np.flatnonzero(splits == TRAIN)
        is_duplicate = find_duplicates(
            documents["content_hash"][candidates], documents["key_hash"][candidates]
        )
        log.count_skipped("the same class tokens as another program", is_duplicate.sum())
        splits[candidates[is_duplicate]] = DROPPED
    _hold_out_missing_splits(documents, splits, options, log)

    row_splits = np.repeat(splits, documents["row_count"])
    is_repeated = find_cross_split_duplicates(lexed.rows["text_hash"].to_numpy(), row_splits)
    if has_given_splits and (documents["kind"] == DocumentKind.TOKEN_LINE).all():
        # Split token files are a published benchmark, so they stay complete.
        if is_repeated.any():
            log.notes.append(
                f"{is_repeated.sum():,} programs have duplicates in a later split; test figures exclude those"
            )
    else:
        _count_repeated_rows(is_repeated, documents["row_count"], log)
        row_splits[is_repeated] = DROPPED
    row_order = np.argsort(np.repeat(documents["content_hash"], documents["row_count"]), kind="stable")
    return SplitAssignment(row_splits, row_order, has_given_splits)


def _hash_relative_names(lexed: LexedDocuments, root_depths: np.ndarray) -> LexedDocuments:
    """Hash each file's path without its first `root_depths` directories, whose names decide nothing."""
    documents = lexed.documents.copy()
    indices = np.flatnonzero(root_depths)
    first_rows = documents["row_count"].cumsum() - documents["row_count"]
    names = lexed.rows["name"].take(first_rows[indices]).to_pylist()
    paths = [name.split("/", depth)[-1] for name, depth in zip(names, root_depths[indices].tolist())]
    groups = map(parse_group, paths)
    documents["group_hash"][indices] = np.array(
        [hash_text(group) if group else 0 for group in groups], np.uint64
    )
    is_c_file = documents["kind"][indices] == DocumentKind.C_FILE
    documents["key_hash"][indices[is_c_file]] = hash_texts(compress(paths, is_c_file))
    return lexed._replace(documents=documents)


def _count_repeated_rows(is_repeated: np.ndarray, row_counts: np.ndarray, log: ReadLog) -> None:
    document_indices = np.repeat(np.arange(len(row_counts)), row_counts)
    repeated_counts = np.bincount(document_indices[is_repeated], minlength=len(row_counts))
    is_complete = (repeated_counts == row_counts) & (row_counts > 0)
    log.count_skipped("the same class tokens as a program in another split", is_complete.sum())
    if window_count := repeated_counts[~is_complete].sum():
        log.notes.append(f"dropped {window_count:,} windows of long files that also occur in a later split")


def _hold_out_missing_splits(
    documents: np.ndarray, splits: np.ndarray, options: SplitOptions, log: ReadLog
) -> None:
    """Move documents from `TRAIN` to each empty split, in place."""
    missing_splits = [split for split in (TEST, VALIDATION) if split not in splits]
    pool = np.flatnonzero(splits == TRAIN)
    if not missing_splits or not len(pool):
        return
    pool = pool[np.argsort(documents["content_hash"][pool], kind="stable")]
    keys, by_group = _get_split_keys(documents["key_hash"][pool], documents["group_hash"][pool], options)
    if options.split_by == "group" and not by_group.all():
        log.notes.append(
            f"split by file: {(~by_group).sum():,} programs with no problem or directory, or a very large one"
        )
    quantiles = _hash_to_unit_interval(keys, options.seed)
    quantiles = quantiles[cluster_near_duplicates(documents["signature"][pool])]

    # Halving, unlike dividing by the row count, moves no document when a few are added.
    validation_fraction = VALIDATION_FRACTION
    while validation_fraction * documents["row_count"][pool].sum() > _MAX_VALIDATION_ROWS:
        validation_fraction /= 2
    # The two splits take opposite ends of the interval, so that neither depends on the other's size.
    for split in missing_splits:
        distances, fraction = (
            (quantiles, options.test_size) if split == TEST else (1 - quantiles, validation_fraction)
        )
        is_available = splits[pool] == TRAIN
        is_selected = is_available & (distances <= max(fraction, distances[is_available].min()))
        if is_selected.sum() < is_available.sum():
            splits[pool[is_selected]] = split


def _get_split_keys(
    key_hashes: np.ndarray, group_hashes: np.ndarray, options: SplitOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash that decides each document's split, and whether it is its group's."""
    _, group_indices, group_sizes = np.unique(group_hashes, return_inverse=True, return_counts=True)
    is_small_group = group_sizes[group_indices] <= _MAX_GROUP_FRACTION * len(group_hashes)
    by_group = (group_hashes != 0) & is_small_group & (options.split_by == "group")
    return np.where(by_group, group_hashes, key_hashes), by_group


def _hash_to_unit_interval(keys: np.ndarray, seed: int) -> np.ndarray:
    odd_multiplier = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    return (keys * odd_multiplier) / 2.0**64
