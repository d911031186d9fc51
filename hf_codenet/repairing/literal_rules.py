"""Candidates for the characters that break the lexing of a line: quotes, escapes and typographic ones."""

import re
from collections.abc import Iterator

from hf_codenet.checking.edits import Edit, Splice
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.versions import Candidate

_TYPOGRAPHIC_CHARACTERS = str.maketrans("\u201c\u201d\u2018\u2019\u2013\u2212\uff1b\uff0c\xa0", "\"\"''--;, ")
_QUOTED = re.compile(r"\"(?:[^\"\\]|\\.)*+\"|'(?:[^'\\]|\\.)'")
# The format of a call, up to the arguments that follow it.
_FORMAT = re.compile(r"(?:printf|scanf|puts)\s*\(\s*(.+?)\s*(?:,[^\"%\\]+)?\)\s*;")
_UNESCAPED_QUOTE = re.compile(r'(?<!\\)"')
_MAX_LINE_LENGTH = 400


def iter_literal_candidates(source: LexedSource, line: int) -> Iterator[Candidate]:
    text, line_start = (
        source.line_index.get_text(line)[:_MAX_LINE_LENGTH],
        source.line_index.start_offsets[line - 1],
    )

    def build_edit(column: int, found: str, expected: str) -> Edit:
        start, end = line_start + column, line_start + column + len(found)
        return Edit(
            line, column + 1, found, expected, start, end, "in this line", Splice(start, end, expected)
        )

    code = _QUOTED.sub(lambda literal: "_" * len(literal[0]), text)
    plain_pairs = enumerate(zip(code, code.translate(_TYPOGRAPHIC_CHARACTERS)))
    if edits := [
        build_edit(column, found, plain) for column, (found, plain) in plain_pairs if found != plain
    ]:
        yield Candidate(0.3, edits)
    for match in re.finditer(r"[@`]|\\(?!\s*$)", code):
        yield Candidate(3.0, [build_edit(match.start(), match[0], "")])
    for match in re.finditer(r"\\[0nt]", code):
        if re.search(r"=\s*$", code[: match.start()]):
            yield Candidate(0.5, [build_edit(match.start(), match[0], f"'{match[0]}'")])
    for quote in "\"'":
        if len(re.findall(rf"(?<!\\){quote}", text)) % 2:
            for rank, match in enumerate(
                re.finditer(r"(?<=\()(?!\")|(?=,\s*[&\w])|(?=\)\s*;)|(?<='.)", text)
            ):
                yield Candidate(1.0 + 0.1 * rank + (quote == "'"), [build_edit(match.start(), "", quote)])
    if (call := _FORMAT.search(text)) and not _QUOTED.fullmatch(call[1]):
        for cost, literal in _iter_requoted_formats(call[1]):
            yield Candidate(cost, [build_edit(call.start(1), call[1], literal)])


def _iter_requoted_formats(text: str) -> Iterator[tuple[float, str]]:
    """Text outside the quotes moves inside them, unless it is probably an argument that lacks its comma."""
    outside = _QUOTED.sub(" ", text)
    is_prose = bool(re.search(r"[%\\]|\w +\w+ +\w", outside))
    if re.fullmatch(r'".*".*"', text):
        yield 1.2, '"' + _UNESCAPED_QUOTE.sub(r'\\"', text[1:-1]) + '"'
    if is_prose:
        yield 1.0, '"' + _UNESCAPED_QUOTE.sub("", text) + '"'
