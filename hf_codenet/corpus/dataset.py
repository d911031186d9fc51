"""The `Corpus` that loading returns, and its description."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import DatasetDict

from hf_codenet.constants import TokenizationName
from hf_codenet.corpus.documents import SPLIT_NAMES
from hf_codenet.errors import UserError, replace_control_characters, sanitize_line

IN_MEMORY_SOURCE = "a data set in memory"


@dataclass(frozen=True)
class CorpusInfo:
    """What a corpus contains and where it came from."""

    source: str  # `codenet`, `sample`, an absolute path, a redacted URL, a Hub id or IN_MEMORY_SOURCE
    sha256: str  # of the source file; for other sources, the same as `digest`
    digest: str  # of the rows in each split, independent of the source's layout
    program_counts: dict[str, int]
    row_counts: dict[str, int]  # a long file has several rows
    skipped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tokenization: TokenizationName = "class"
    has_given_splits: bool = True
    origin: str | None = None  # for `codenet`, the URL or Hub id that was used

    def to_dict(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "sha256": self.sha256,
            "digest": self.digest,
            "programs": self.program_counts,
            "rows": self.row_counts,
            "skipped": self.skipped,
            "notes": self.notes,
            "tokenization": self.tokenization,
            "has_given_splits": self.has_given_splits,
            "origin": self.origin,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "CorpusInfo":
        return cls(
            source=stored["source"],
            sha256=stored["sha256"],
            digest=stored["digest"],
            program_counts=stored["programs"],
            row_counts=stored.get("rows", stored["programs"]),
            skipped=stored["skipped"],
            notes=stored["notes"],
            tokenization=stored.get("tokenization", "class"),
            has_given_splits=stored.get("has_given_splits", True),
            origin=stored.get("origin"),
        )

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in self.program_counts.items())
        source = sanitize_line(self.source) + (f" (from {self.origin})" if self.origin else "")
        skipped = [f"skipped {count:,}: {reason}" for reason, count in self.skipped.items()]
        return replace_control_characters(
            "\n  ".join([f"{source}: {counts} programs", *skipped, *self.notes])
        )


class Corpus(DatasetDict):
    """A `DatasetDict` whose rows have `name`, `group`, class tokens as `text`, and optionally `lexemes`."""

    report: CorpusInfo

    def get_table(self, *split_names: str) -> pa.Table:
        """Return the rows of these splits. Raise `UserError` if one is empty."""
        for name in split_names:
            if not len(self.get(name, ())):
                raise UserError(f"the {name} split of {self.report.source} is empty")
        # Unlike `Dataset.data`, this applies any `shuffle` or `select`.
        return pa.concat_tables(self[name].with_format("arrow")[:] for name in split_names)

    def count_programs(self) -> dict[str, int]:
        """Count the files in each split. The rows of a file have the same name."""
        return {
            name: pc.count_distinct(rows.with_format("arrow")[:]["name"]).as_py()
            for name, rows in self.items()
        }

    def get_nonempty_split_names(self) -> list[str]:
        return [name for name in SPLIT_NAMES if len(self.get(name, ()))]


def get_file_indices(table: pa.Table) -> np.ndarray:
    """Return the file of each row. Files are numbered in the order of their first rows."""
    return np.asarray(table["name"].combine_chunks().dictionary_encode().indices.to_numpy())


def compute_digest(split_hashes: Mapping[str, np.ndarray]) -> str:
    """Hash the row hashes of each split, in order."""
    digest = hashlib.sha256()
    for name, row_hashes in split_hashes.items():
        digest.update(name.encode() + row_hashes.tobytes())
    return digest.hexdigest()
