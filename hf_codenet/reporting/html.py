"""The HTML report of `check` and `score`: one page for one file, or an index and a page for each file."""

import base64
import hashlib
import heapq
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from hf_codenet.errors import InvalidFileError, UserError, sanitize_line
from hf_codenet.files import write_atomically
from hf_codenet.inference.findings import CheckedFile
from hf_codenet.inference.scoring import ScoredFile
from hf_codenet.reporting.text import format_count, format_error_probability
from hf_codenet.tokenization.lexer import LineIndex

_MAX_LISTED_FINDINGS = 500
_MAX_SHADED_PROBABILITY = 0.5
_MAX_NEGATIVE_LOG10_PROBABILITY = 4  # at the darkest shade
_PAGE_PATTERN = "source-[0-9]*.html"
_SCRIPT = (Path(__file__).parent / "navigation.js").read_text()


class _Mark(NamedTuple):
    """A highlighted token. It is a finding if it has a `rank_key`."""

    start: int
    end: int
    line: int
    column: int
    intensity: float | None  # from 0 to 1; `None` for a token outside the vocabulary
    expected: str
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

    def __init__(self, path: Path, title: str, description: str) -> None:
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise UserError(f"`html` ({path}) must name an .html file")
        self._path = path
        self._page_directory = path.with_name(f"{path.stem}_files")
        self._files: list[_FileEntry] = []
        self._findings: list[_ListedFinding] = []
        self._first_file: tuple[str, str, list[_Mark]] | None = None
        self.skipped: list[InvalidFileError] = []
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
        )
        environment.filters |= {"count": format_count, "line": sanitize_line}
        script_hash = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
        shared = {
            "title": title,
            "description": description,
            "script": Markup(_SCRIPT),
            "script_hash": script_hash,
        }
        self._template = environment.get_template("report.html.jinja", globals=shared)

    def __enter__(self) -> Self:
        self._temporary_directory = Path(tempfile.mkdtemp())
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._publish()
        finally:
            shutil.rmtree(self._temporary_directory)

    def add_checked_file(self, file: CheckedFile) -> None:
        marks = [
            _Mark(
                f.start,
                f.end,
                f.line,
                f.column,
                0.45,
                f.expected,
                format_error_probability(f),
                -f.probability,
            )
            for f in file.findings
        ]
        self._add_file(file.path, file.source, marks, None)

    def add_scored_file(self, file: ScoredFile) -> None:
        flagged_offsets, marks = {token.start for token in file.surprises}, []
        for token in file.iter_tokens(max(_MAX_SHADED_PROBABILITY, file.threshold)):
            intensity, note = None, "not in the model's vocabulary"
            if token.probability is not None:
                negative_log10 = -math.log10(max(token.probability, 10**-_MAX_NEGATIVE_LOG10_PROBABILITY))
                intensity = 0.8 * negative_log10 / _MAX_NEGATIVE_LOG10_PROBABILITY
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
        page = self._build_source_page(page_number, path, source, marks)
        self._render(
            self._temporary_directory / f"source-{page_number}.html",
            index_url=f"../{quote(self._path.name)}",
            **page,
        )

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
        for stale_page in self._page_directory.glob(_PAGE_PATTERN):
            stale_page.unlink()
        if self._first_file:
            page = self._build_source_page(1, *self._first_file)
        else:
            shutil.copytree(self._temporary_directory, self._page_directory, dirs_exist_ok=True)
            page = {
                "files": sorted(self._files, key=lambda file: (-(file.perplexity or 0), -file.finding_count)),
                "findings": self._findings,
                "finding_count": sum(file.finding_count for file in self._files),
                "page_url_prefix": f"{quote(self._page_directory.name)}/source-",
            }
        with write_atomically(self._path) as temporary_path:
            self._render(temporary_path, skipped=self.skipped, **page)

    def _render(self, path: Path, **variables: Any) -> None:
        with path.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(self._template.generate(**variables))


def _list_findings(page_number: int, path: str, source: str, marks: Iterable[_Mark]) -> list[_ListedFinding]:
    ranked_marks = [(mark.rank_key, mark) for mark in marks if mark.rank_key is not None]
    line_index, findings = LineIndex(source if ranked_marks else ""), []
    for rank_key, mark in heapq.nsmallest(_MAX_LISTED_FINDINGS, ranked_marks):
        text_before, text_from_token = line_index.split_line(mark.start)
        length = mark.end - mark.start
        findings.append(
            _ListedFinding(
                rank_key,
                page_number,
                mark,
                path,
                text_from_token[:length],
                text_before.lstrip(),
                text_from_token[length:],
            )
        )
    return findings


def _iter_source_lines(source: str, marks: list[_Mark]) -> Iterator[list[tuple[str, _Mark | None]]]:
    """Yield each line as (text, mark) segments. A token that spans lines is marked on its first."""
    line_index = LineIndex(source.rstrip("\r\n"))
    marks_by_line = defaultdict(list)
    for mark in marks:
        marks_by_line[mark.line].append(mark)
    for line in range(1, len(line_index) + 1):
        text, line_offset, offset = line_index.get_text(line), line_index.start_offsets[line - 1], 0
        segments: list[tuple[str, _Mark | None]] = []
        for mark in marks_by_line.pop(line, ()):
            start, end = mark.start - line_offset, mark.end - line_offset
            segments += [(text[offset:start], None), (text[start:end], mark)]
            offset = end
        yield [*segments, (text[offset:], None)]
