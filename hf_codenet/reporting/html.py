"""The HTML report of `check` and `score`: one page for one file, or an index and a page for each file."""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hf_codenet.errors import InvalidFileError
from hf_codenet.reporting.pages import PageSet
from hf_codenet.reporting.text import format_error_probability
from hf_codenet.tokenization.lexer import LineIndex

if TYPE_CHECKING:
    from hf_codenet.checking.findings import CheckedFile
    from hf_codenet.inference.scoring import ScoredFile

_HEADINGS = {
    "check": ("Probable mistakes", "A finding is a language model's suggestion, and can be false."),
    "score": (
        "Surprising tokens",
        "Darker tokens are less probable when masked. An improbable token is not necessarily wrong.",
    ),
}
_MAX_LISTED_FINDINGS = 500
_MAX_SHADED_PROBABILITY = 0.5
_MAX_NEGATIVE_LOG10_PROBABILITY = 4  # at the darkest shade
_MIN_INTENSITY, _MAX_INTENSITY = 0.06, 0.8
_EXCERPT_BEFORE = re.compile(r"(?s)(?<!\w).{0,30}\Z|\Z")
_EXCERPT_AFTER = re.compile(r"(?s).{0,24}(?!\w)|")


class _Mark(NamedTuple):
    """A highlighted token. It is a finding if it has a `rank_key`."""

    start: int
    end: int
    line: int
    column: int
    intensity: float | None  # from 0 to 1; `None` for a token outside the vocabulary
    expected: str  # empty for an extra token
    note: str
    rank_key: float | None  # lowest first


class _ListedFinding(NamedTuple):
    rank_key: float
    page_number: int
    mark: _Mark
    path: str
    found: str
    text_before: str
    text_after: str


class _FileEntry(NamedTuple):
    page_number: int
    path: str
    finding_count: int
    perplexity: float | None


class HtmlReport:
    """A context manager that renders each file when it is added, and publishes the pages on exit."""

    def __init__(self, path: Path, command: str) -> None:
        title, description = _HEADINGS[command]
        self._pages = PageSet(path, "report.html.jinja", title=title, description=description)
        self._files: list[_FileEntry] = []
        self._findings: list[_ListedFinding] = []
        self._first_file: tuple[str, str, list[_Mark]] | None = None
        self.skipped: list[InvalidFileError] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._publish()
        finally:
            self._pages.close()

    def add_checked_file(self, file: "CheckedFile") -> None:
        marks = []
        for finding in file.findings:
            intensity = _MIN_INTENSITY + (_MAX_INTENSITY - _MIN_INTENSITY) * finding.probability
            notes = [f"or {other.message} at {other.line}:{other.column}" for other in finding.alternatives]
            note = "; ".join([format_error_probability(finding), *notes])
            location = finding.start, finding.end, finding.line, finding.column
            marks.append(_Mark(*location, intensity, finding.expected.strip(), note, -finding.probability))
        self._add_file(file.path, file.source, marks, None)

    def add_scored_file(self, file: "ScoredFile") -> None:
        flagged_offsets, marks = {token.start for token in file.surprises}, []
        for token in file.iter_tokens(max(_MAX_SHADED_PROBABILITY, file.threshold)):
            intensity, note = None, "not in the model's vocabulary"
            if token.probability is not None:
                negative_log10 = -math.log10(max(token.probability, 10**-_MAX_NEGATIVE_LOG10_PROBABILITY))
                intensity = _MAX_INTENSITY * negative_log10 / _MAX_NEGATIVE_LOG10_PROBABILITY
                note = f"probability {token.probability:.2g} against {token.expected_probability:.2f}"
            rank_key = token.probability if token.start in flagged_offsets else None
            marks.append(
                _Mark(
                    token.start,
                    token.end,
                    token.line,
                    token.column,
                    intensity,
                    token.expected,
                    note,
                    rank_key,
                )
            )
        self._add_file(file.path, file.source, marks, file.perplexity)

    def _add_file(self, path: str, source: str, marks: list[_Mark], perplexity: float | None) -> None:
        page_number = len(self._files) + 1
        findings = _list_findings(page_number, path, source, marks)
        self._files.append(
            _FileEntry(page_number, path, sum(m.rank_key is not None for m in marks), perplexity)
        )
        if findings:
            self._findings = heapq.nsmallest(_MAX_LISTED_FINDINGS, [*self._findings, *findings])
        if page_number == 1:  # it is the only page, unless another file follows
            self._first_file = path, source, marks
            return
        if self._first_file:
            self._write_source_page(1, *self._first_file)
            self._first_file = None
        self._write_source_page(page_number, path, source, marks)

    def _write_source_page(self, page_number: int, path: str, source: str, marks: list[_Mark]) -> None:
        self._pages.add_page(page_number, **self._build_source_page(page_number, path, source, marks))

    def _build_source_page(
        self, page_number: int, path: str, source: str, marks: list[_Mark]
    ) -> dict[str, Any]:
        return {
            "file": self._files[page_number - 1],
            "findings": _list_findings(page_number, path, source, marks),
            "finding_count": self._files[page_number - 1].finding_count,
            "lines": _iter_source_lines(source, marks),
        }

    def _publish(self) -> None:
        if self._first_file:
            self._pages.publish(skipped=self.skipped, **self._build_source_page(1, *self._first_file))
            return
        findings_by_page = defaultdict(list)  # the file with the best finding comes first
        for finding in self._findings:
            findings_by_page[finding.page_number].append(finding)
        self._pages.publish(
            skipped=self.skipped,
            files=sorted(self._files, key=lambda file: (-(file.perplexity or 0), -file.finding_count)),
            findings=[finding for findings in findings_by_page.values() for finding in findings],
            finding_count=sum(file.finding_count for file in self._files),
        )


def _list_findings(page_number: int, path: str, source: str, marks: Iterable[_Mark]) -> list[_ListedFinding]:
    ranked_marks = [(mark.rank_key, mark) for mark in marks if mark.rank_key is not None]
    line_index, findings = LineIndex(source if ranked_marks else ""), []
    for rank_key, mark in heapq.nsmallest(_MAX_LISTED_FINDINGS, ranked_marks):
        text_before, text_from_token = line_index.split_line(mark.start)
        found, text_after = text_from_token[: mark.end - mark.start], text_from_token[mark.end - mark.start :]
        excerpts = _shorten(_EXCERPT_BEFORE, text_before.lstrip()), _shorten(_EXCERPT_AFTER, text_after)
        findings.append(_ListedFinding(rank_key, page_number, mark, path, found, *excerpts))
    return findings


def _shorten(pattern: re.Pattern[str], text: str) -> str:
    """Keep what `pattern` finds, which ends at no name's middle, and mark each cut with an ellipsis."""
    match = pattern.search(text)
    assert match
    return "…" * (match.start() > 0) + match[0] + "…" * (match.end() < len(text))


def _iter_source_lines(source: str, marks: list[_Mark]) -> Iterator[list[tuple[str, _Mark | None]]]:
    """Yield each line as (text, mark) segments. A token that spans lines is marked on its first."""
    line_index = LineIndex(source.rstrip("\r\n"))
    marks_by_line = defaultdict(list)
    for mark in marks:
        marks_by_line[mark.line].append(mark)
    for line in range(1, len(line_index) + 1):
        text, line_offset, offset = line_index.get_text(line), line_index.start_offsets[line - 1], 0
        segments: list[tuple[str, _Mark | None]] = []
        for mark in sorted(marks_by_line.pop(line, ()), key=lambda mark: (mark.start, mark.end)):
            start, end = max(mark.start - line_offset, offset), mark.end - line_offset  # edits can overlap
            segments += [(text[offset:start], None), (text[start:end], mark)]
            offset = end
        yield [*segments, (text[offset:], None)]
