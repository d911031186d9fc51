"""The records that readers produce, and the report of what they skip."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

from hf_codenet.errors import InvalidFileError

logger = logging.getLogger(__name__)

SPLIT_NAMES = ("train", "validation", "test")
_SPLIT_BY_KEYWORD = {keyword: str(split) for split, words in SPLIT_KEYWORDS.items() for keyword in words}
_KEYWORD_SEPARATOR = re.compile(f"[{NON_WORDS_CHARS}]")


class DocumentKind(IntEnum):
    C_FILE = 0
    TOKEN_LINE = 1
    TABLE_ROW = 2
    CODENET_SUBMISSION = 3


class Document(NamedTuple):
    """One program: a C file, a line of a token file or a table row."""

    name: str
    group: str  # its problem or directory
    split: str | None  # the split that the source gives it
    text: str
    is_c: bool  # false for class tokens
    kind: DocumentKind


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

    def to_dict(self) -> dict[str, Any]:
        return {
            "column": self.column,
            "group_column": self.group_column,
            "encoding": self.encoding,
            "glob": self.glob,
            "config": self.config,
            "revision": self.revision,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ReaderOptions":
        return cls(**stored)


@dataclass
class ReadLog:
    """Counts the skipped files and rows by reason."""

    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def count_skipped(self, reason: str, count: int = 1) -> None:
        if count:
            self.skipped[reason] += int(count)

    def report_invalid(self, error: InvalidFileError) -> None:
        logger.warning("skipped %s", error)
        self.count_skipped(error.reason)


def parse_split_name(*names: str) -> str | None:
    """Return the split named by the first of `names` that contains one of `datasets`' split keywords."""
    for name in names:
        for word in _KEYWORD_SEPARATOR.split(name.lower()):
            if word in _SPLIT_BY_KEYWORD:
                return _SPLIT_BY_KEYWORD[word]
    return None
