"""The records that readers produce, and the report of what they skip."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from hf_codenet.errors import InvalidFileError

logger = logging.getLogger(__name__)

SPLIT_NAMES = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, NO_SPLIT, DROPPED = range(len(SPLIT_NAMES) + 2)
_PROBLEM_ID = re.compile(r"(?:^|/)(p\d+)[_/]")


class DocumentKind(IntEnum):
    C_FILE = 0
    TOKEN_LINE = 1
    TABLE_ROW = 2
    CODENET_SUBMISSION = 3


class Location(NamedTuple):
    """Everything that can give a document its split. Readers record it, and never interpret it."""

    kind: DocumentKind
    path: str  # of the table or token file, or of a C file's directory, relative to the source
    label: str = ""  # the value of the split column
    is_class_label: bool = False  # whether `label` was stored as an integer
    split_key: str = ""  # the key in a `DatasetDict`


class Document(NamedTuple):
    """One program: a C file, a line of a token file or a table row."""

    name: str
    group: str  # its problem or directory
    text: str
    is_c: bool  # false for class tokens
    location: Location


class UnreadFile(NamedTuple):
    """A file that gave no programs, and could be a split."""

    name: str
    reason: str
    is_data_table: bool = False  # whether its format or its header shows that it is a table of programs


@dataclass(frozen=True)
class ReaderOptions:
    """How to read a source. `load_corpus` documents each field."""

    column: str | None = None
    group_column: str | None = None
    encoding: str | None = None
    glob: str | None = None
    config: str | None = None
    revision: str | None = None

    def with_defaults(self, defaults: "ReaderOptions") -> "ReaderOptions":
        return ReaderOptions(**{name: value or getattr(defaults, name) for name, value in vars(self).items()})


@dataclass
class ReadLog:
    """Counts the skipped files and rows by reason."""

    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    unread_files: list[UnreadFile] = field(default_factory=list)

    def count_skipped(self, reason: str, count: int = 1) -> None:
        if count:
            self.skipped[reason] += int(count)

    def report_invalid(self, error: InvalidFileError) -> None:
        logger.warning("skipped %s", error)
        self.count_skipped(error.reason)


def parse_group(name: str) -> str:
    """Return the problem id in a file's path, or else its directory."""
    problem_id = _PROBLEM_ID.search(name)
    return problem_id[1] if problem_id else name.rpartition("/")[0]
