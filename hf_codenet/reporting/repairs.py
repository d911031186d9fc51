"""The results of `repair` as text, as a unified diff, and as an HTML report."""

import difflib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Postfix, Prefix

from hf_codenet.checking.edits import Edit
from hf_codenet.errors import replace_control_characters, sanitize_line
from hf_codenet.repairing.results import FailedTest, RepairedFile, RepairResult
from hf_codenet.repairing.versions import Version
from hf_codenet.reporting.pages import PageSet
from hf_codenet.reporting.text import format_count, format_edit
from hf_codenet.tokenization.lexer import LineIndex

_MAX_EXCERPT_LINES = 8
_MAX_EXCERPT_WIDTH = 160
_MAX_FREQUENT_EDITS = 15
_FAILURES = {"timeout": "exceeds the time limit", "output limit": "prints too much", "crash": "crashes"}
_GIT_LINE = re.compile(r"[^\n]*\n|[^\n]+")


def describe_status(file: RepairedFile) -> str:
    tests, attempts = format_count(file.test_count, "test"), format_count(file.attempt_count, "attempt")
    goal = f"passes {file.test_count:,} of {tests}" if file.test_count else "compiles"
    if file.status == "passed":
        return f"{goal} as it is"
    before = "does not compile" if file.compile_error else f"passes {file.passed_count:,} of {tests}"
    if file.status == "failed":
        return f"{before}; no repair found in {attempts}"
    before = f" (before: {'a compile error' if file.compile_error else file.passed_count})" * bool(
        file.test_count
    )
    return f"repaired with {format_count(len(file.edits), 'edit')} in {attempts}; {goal}{before}"


def describe_closest(file: RepairedFile) -> str:
    if not file.failed_test:
        return "The edits that came closest remove some errors"
    tests = format_count(file.test_count, "test")
    return f"The edits that came closest pass {file.closest_passed_count:,} of {tests}"


def describe_failed_test(test: FailedTest) -> str:
    return f"Test {test.name}: the program {_FAILURES.get(test.failure or '', 'prints another output')}"


def format_repaired_file(file: RepairedFile) -> str:
    """The complete text is also a patch: `git apply` skips the lines outside a diff."""
    lines = [f"{file.path}: {describe_status(file)}."]
    if file.status == "failed":
        lines += [f"  The first error is on {file.compile_error}"] * bool(file.compile_error)
        lines += _format_failed_test(file.failed_test) if file.failed_test else []
        lines += [f"  {describe_closest(file)}:"] * bool(file.closest_edits)
    line_index = LineIndex(file.code)
    for edit in file.edits or file.closest_edits:
        lines.append(
            f"{file.path}:{edit.line}:{edit.column}: {'fix' if file.edits else 'note'}: {edit.message}"
        )
        lines += format_edit(edit, *line_index.split_line(edit.start))
    text = "".join(sanitize_line(line).encode(errors="replace").decode() + "\n" for line in lines)
    return text + format_diff(file) + "\n" * (file.status != "passed")


def format_diff(file: RepairedFile) -> str:
    """Line endings and bytes that are not UTF-8 are kept, or the diff would not apply."""
    if file.repaired_code is None:
        return ""
    old, new = (
        _GIT_LINE.findall("\ufeff" * file.has_byte_order_mark + text)
        for text in (file.code, file.repaired_code)
    )
    name = sanitize_line(
        file.path if file.path.startswith("<") else Path(os.path.relpath(file.path)).as_posix()
    )
    terminator = "\t" * (" " in name)
    lines = []
    for line in difflib.unified_diff(old, new, f"a/{name}{terminator}", f"b/{name}{terminator}"):
        text = line.removesuffix("\n").removesuffix("\r")
        ending = (
            line[len(text) :]
            if line.endswith("\n")
            else f"{line[len(text) :]}\n\\ No newline at end of file\n"
        )
        lines.append(replace_control_characters(text) + ending)
    return "".join(lines)


def format_repair_summary(result: RepairResult, is_written: bool) -> str:
    counts = Counter(file.status for file in result.files)
    repaired = f"{counts['repaired']:,} repaired" + " in place" * is_written
    parts = [f"{counts['passed']:,} passed", repaired, f"{counts['failed']:,} failed"]
    parts += [f"{len(result.skipped):,} skipped"] * bool(result.skipped)
    return f"{format_count(len(result.files), 'file')}: {', '.join(parts)}."


def open_repair_pages(path: Path) -> PageSet:
    helpers = {
        function.__name__: function for function in (describe_status, describe_closest, describe_failed_test)
    }
    return PageSet(path, "repairs.html.jinja", title="Repairs", **helpers)


def publish_repair_report(pages: PageSet, result: RepairResult) -> None:
    if len(result.files) == 1:
        pages.publish(skipped=result.skipped, **_build_page(result.files[0]))
        return
    for page_number, file in enumerate(result.files, 1):
        pages.add_page(page_number, **_build_page(file))
    summary = format_repair_summary(result, is_written=False)
    frequent_edits = _find_frequent_edits(result.files)
    pages.publish(files=result.files, skipped=result.skipped, summary=summary, frequent_edits=frequent_edits)


def _format_failed_test(test: FailedTest) -> list[str]:
    lines = [f"  {describe_failed_test(test)}."]
    outputs = [text.rstrip().split("\n") for text in (test.expected_output, test.output)]
    differences = (index for index, pair in enumerate(zip(*outputs)) if pair[0].rstrip() != pair[1].rstrip())
    first_line = max(next(differences, min(map(len, outputs))) - 2, 0)
    sections = [("input", test.input.rstrip().split("\n"), 0), ("expected", outputs[0], first_line)]
    for label, texts, start in sections + [("actual", outputs[1], first_line)] * (test.failure is None):
        excerpt = ["…"] * bool(start) + texts[start : start + _MAX_EXCERPT_LINES]
        excerpt += ["…"] * (len(texts) > start + _MAX_EXCERPT_LINES)
        for index, text in enumerate(excerpt):
            shortened = text[:_MAX_EXCERPT_WIDTH].rstrip("\r") + "…" * (len(text) > _MAX_EXCERPT_WIDTH)
            lines.append(f"  {label * (not index):>8} | {shortened}")
    return lines


def _find_frequent_edits(files: Sequence[RepairedFile]) -> list[tuple[str, list[int]]]:
    """Return each kind of edit with the page numbers of its files, most frequent first."""
    page_numbers = defaultdict(list)
    for page_number, file in enumerate(files, 1):
        for description in dict.fromkeys(map(_generalize_edit, file.edits)):
            page_numbers[description].append(page_number)
    return sorted(page_numbers.items(), key=lambda item: -len(item[1]))[:_MAX_FREQUENT_EDITS]


def _generalize_edit(edit: Edit) -> str:
    """Students choose their own names and wordings, so those do not distinguish edits."""
    if edit.found.startswith('"') and edit.expected.startswith('"'):
        return "a wrong message or format"
    if edit.kind == "insert":
        return f"missing `{edit.expected.strip()}`"
    if edit.found.startswith(("printf", "puts")) and not edit.expected:
        return "output that is not expected"
    return edit.message


def _build_page(file: RepairedFile) -> dict[str, Any]:
    edits = file.edits or file.closest_edits
    return {
        "file": file,
        "edits": edits,
        "rows": _iter_diff_rows(file.code, Version(LineIndex(file.code), edits).text),
    }


def _iter_diff_rows(old_text: str, new_text: str) -> Iterator[tuple[str, int | None, list[str]]]:
    """Yield each line's class and old number, and its text before, within and after the changed part."""
    old_lines, new_lines = (LineIndex(text.rstrip("\r\n")).get_lines() for text in (old_text, new_text))
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(
        None, old_lines, new_lines
    ).get_opcodes():
        removed, added = old_lines[start:end], new_lines[new_start:new_end]
        if tag == "equal":
            yield from (("kept", number, [line, "", ""]) for number, line in enumerate(removed, start + 1))
            continue
        is_paired = len(removed) == len(added)
        for index, line in enumerate(removed):
            yield (
                "removed",
                start + index + 1,
                _split_at_difference(line, added[index] if is_paired else line),
            )
        for index, line in enumerate(added):
            yield "added", None, _split_at_difference(line, removed[index] if is_paired else line)


def _split_at_difference(line: str, other: str) -> list[str]:
    start = Prefix.similarity(line, other)
    end = len(line) - Postfix.similarity(line[start:], other[start:])
    return [line[:start], line[start:end], line[end:]]
