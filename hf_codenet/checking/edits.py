"""The one type for a replacement, an insertion or a deletion, from lexeme indices to source text."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.tokenization.rules import KEYWORDS
from hf_codenet.tokenization.spelling import would_merge

EditKind = Literal["replace", "insert", "delete"]

_ATTACHED_TO_PREVIOUS = frozenset({";", ",", ")", "]", ":", ".", "->", "{", "}"})
_POSTFIX_OPERATORS = frozenset({"(", "[", "++", "--"})
_PREFIX_OPERATORS = frozenset({"(", "[", "&", "*", "!", "~", "-", "+", "++", "--", "#"})
_TRAILING_COMMENT = re.compile(r"(?:[ \t]*+(?://[^\r\n\\]*+|/\*[^\r\n]*?\*/))*[ \t]*+(?=[\r\n]|\Z)")
_LINE_ENDING = re.compile(r"\r\n|\r|\n")


class Splice(NamedTuple):
    """Replace the characters from `start` to `end` with `text`."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Edit:
    """`expected` takes the place of `found`. Offsets count characters; lines and columns count from 1.

    `found` is empty for an insertion, and `expected` for a deletion.
    """

    line: int
    column: int
    found: str
    expected: str
    start: int
    end: int
    anchor: str = field(repr=False)  # for an insertion, such as "before `age`"
    splice: Splice = field(repr=False)  # the same change, with white space like that of its neighbours

    @property
    def kind(self) -> EditKind:
        return "insert" if not self.found else "delete" if not self.expected else "replace"

    @property
    def message(self) -> str:
        if self.kind == "insert":
            return f"missing `{self.expected.strip()}` {self.anchor}"
        return (
            f"extra `{self.found}`"
            if self.kind == "delete"
            else f"found `{self.found}`, expected `{self.expected}`"
        )

    def to_dict(self) -> dict[str, Any]:
        return {"line": self.line, "column": self.column, "found": self.found, "expected": self.expected}


def build_edit(source: LexedSource, index: int, count: int, lexemes: str) -> Edit:
    """Replace `count` lexemes from `index` with the text `lexemes`. A count of 0 inserts before it."""
    if not count:
        return _build_insertion(source, index, lexemes)
    start, end = source.get_span(index)[0], source.get_span(index + count - 1)[1]
    splice = Splice(start, end, lexemes) if lexemes else _build_deletion_splice(source, start, end)
    location = source.line_index.locate(start)
    return Edit(*location, source.text[start:end], lexemes, start, end, "", _separate(source.text, splice))


def is_operand_end(lexeme: str) -> bool:
    return lexeme not in KEYWORDS and (lexeme[-1:].isalnum() or lexeme[-1:] in tuple("_)]\"'"))


def get_line_ending(text: str) -> str:
    match = _LINE_ENDING.search(text)
    return match[0] if match else "\n"


def _build_insertion(source: LexedSource, index: int, lexemes: str) -> Edit:
    previous, following = source.get_lexeme(index - 1), source.get_lexeme(index)
    follows_operand = is_operand_end(previous)
    is_attached = lexemes[0] in _ATTACHED_TO_PREVIOUS or (follows_operand and lexemes in _POSTFIX_OPERATORS)
    ends_directive = source.is_line_start(index) and source.get_directive(index - 1) and lexemes[-1] in '>"'
    if previous and (is_attached or ends_directive or not following):
        offset, anchor = source.get_span(index - 1)[1], f"after `{previous}`"
        splice = _build_trailing_splice(source, index, lexemes)
    else:
        offset, anchor = source.get_span(index)[0], f"before `{following}`"
        is_prefix = lexemes in _PREFIX_OPERATORS and not follows_operand
        is_spaced = (
            source.text[offset - 1 : offset].isspace() and not is_prefix and following[0] not in ";,)]"
        )
        splice = Splice(offset, offset, lexemes + " " * is_spaced)
    # A space that keeps two tokens apart is part of the edit. Any other is only in its splice.
    expected = _separate(source.text, Splice(offset, offset, lexemes)).text
    location = source.line_index.locate(offset)
    return Edit(*location, "", expected, offset, offset, anchor, _separate(source.text, splice))


def _build_trailing_splice(source: LexedSource, index: int, lexemes: str) -> Splice:
    text, offset = source.text, source.get_span(index - 1)[1]
    if lexemes == "}" and (line_end := _TRAILING_COMMENT.match(text, offset)):
        opening = source.find_opening_bracket(index, "{")
        if opening is not None and source.lines[opening] != source.lines[index - 1]:
            own_line = get_line_ending(text) + source.get_indentation(opening) + lexemes
            return Splice(line_end.end(), line_end.end(), own_line)
    if lexemes == "{" and text.count(") {") >= text.count("){") and source.get_lexeme(index - 1) != "=":
        return Splice(offset, offset, " {")
    is_spaced_style = lexemes in (",", ";") and 2 * text.count(f"{lexemes} ") > text.count(",")
    precedes_word = text[offset : offset + 1].strip() not in ("", ")", ";")
    return Splice(offset, offset, lexemes + " " * (is_spaced_style and precedes_word))


def _build_deletion_splice(source: LexedSource, start: int, end: int) -> Splice:
    """Also delete white space that would be doubled, and a line that would be empty."""
    line_index, text = source.line_index, source.text
    line_start = line_index.get_span(line_index.locate(start)[0])[0]
    line_end = line_index.get_span(line_index.locate(end - 1)[0])[1]
    before, after = text[line_start:start], text[end:line_end]
    if not (before.strip() or after.strip()):
        return Splice(line_start, line_end, "")
    if not after.strip() or after[0] in ";,)]":
        return (
            Splice(line_start + len(before.rstrip()), end, "") if before.strip() else Splice(start, end, "")
        )
    if not before or before[-1] in " \t([":
        return Splice(start, line_end - len(after.lstrip()), "")
    return Splice(start, end, "")


def _separate(text: str, splice: Splice) -> Splice:
    """Add a space on each side where two tokens would merge."""
    start, end, inserted = splice
    left, right = text[max(start - 1, 0) : start], text[end : end + 1]
    if not inserted:
        return Splice(start, end, " " * would_merge(left, right))
    return Splice(
        start, end, " " * would_merge(left, inserted[0]) + inserted + " " * would_merge(inserted[-1], right)
    )
