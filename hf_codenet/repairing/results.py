"""The results of `repair`."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from hf_codenet.checking.edits import Edit
from hf_codenet.errors import InvalidFileError

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class FailedTest:
    name: str
    input: str
    expected_output: str
    output: str
    failure: str | None  # "timeout", "output limit" or "crash"; `None` for a wrong output


@dataclass(frozen=True)
class RepairedFile:
    """`status` says whether the file passes as it is, was repaired, or still fails."""

    path: str
    status: Literal["passed", "repaired", "failed"]
    code: str = field(repr=False)
    edits: tuple[Edit, ...] = ()
    repaired_code: str | None = field(default=None, repr=False)
    attempt_count: int = 0
    seconds: float = 0
    test_count: int = 0
    passed_count: int = 0  # by the file as it was submitted
    compile_error: str | None = None  # the first one of the file as it was submitted
    failed_test: FailedTest | None = None  # likewise
    closest_edits: tuple[Edit, ...] = ()  # for a file that still fails
    closest_passed_count: int = 0
    has_byte_order_mark: bool = field(default=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        document = {
            "path": self.path,
            "status": self.status,
            "edits": [edit.to_dict() for edit in self.edits],
            "repaired_code": self.repaired_code,
            "attempt_count": self.attempt_count,
            "test_count": self.test_count,
            "passed_count": self.passed_count,
            "compile_error": self.compile_error,
            "failed_test": self.failed_test and vars(self.failed_test),
            "closest_edits": [edit.to_dict() for edit in self.closest_edits],
        }
        return dict(_replace_undecoded_bytes(document))


@dataclass(frozen=True)
class RepairResult:
    files: list[RepairedFile]
    skipped: list[InvalidFileError]

    def to_dict(self) -> dict[str, Any]:
        return {
            "files": [file.to_dict() for file in self.files],
            "skipped": [error.to_dict() for error in self.skipped],
        }


def _replace_undecoded_bytes(value: Any) -> Any:
    """JSON cannot hold bytes that are not UTF-8."""
    if isinstance(value, dict):
        return {key: _replace_undecoded_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_undecoded_bytes, value))
    return _UNDECODED_BYTE.sub("\ufffd", value) if isinstance(value, str) else value
