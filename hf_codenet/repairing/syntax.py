"""As much of C's syntax as the repair rules need, from lexemes that need not compile."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hf_codenet.checking.edits import Edit, Splice, get_line_ending
from hf_codenet.checking.lexed_source import BRACKET_PAIRS, LexedSource
from hf_codenet.tokenization.rules import C_KEYWORDS

TYPE_KEYWORDS = frozenset({"char", "short", "int", "long", "float", "double", "unsigned", "signed"})
CONVERSION = re.compile(r"%%|%(?P<flags>[-+ #0]*[\d*]*)(?P<precision>\.[\d*]*)?(?P<type>[hlLzjt]*[a-zA-Z])")
_OUTPUT_FUNCTIONS = frozenset({"printf", "puts", "putchar"})


class Declarator(NamedTuple):
    type_indices: range
    name_index: int
    end_index: int  # of the declaration's `;`


def is_name(lexeme: str) -> bool:
    return lexeme.isidentifier() and lexeme not in C_KEYWORDS


def find_closing_bracket(source: LexedSource, index: int) -> int | None:
    opening, depth = source.lexemes[index], 0
    for candidate in range(index, len(source)):
        depth += (source.lexemes[candidate] == opening) - (
            source.lexemes[candidate] == BRACKET_PAIRS[opening]
        )
        if not depth:
            return candidate
    return None


def find_statement_end(source: LexedSource, index: int) -> int:
    """Return the index of the last lexeme of the statement that starts at `index`."""
    last_index = len(source) - 1
    while (
        source.get_lexeme(index) in ("for", "while", "switch", "if") and source.get_lexeme(index + 1) == "("
    ):
        body_index = (find_closing_bracket(source, index + 1) or last_index) + 1
        if source.lexemes[index] == "if":
            end = find_statement_end(source, body_index)
            if source.get_lexeme(end + 1) != "else":
                return end
            body_index = end + 2
        index = body_index
    if source.get_lexeme(index) == "{":
        return find_closing_bracket(source, index) or last_index
    return next((i for i in range(index, len(source)) if source.lexemes[i] == ";"), last_index)


def iter_top_level_indices(source: LexedSource, start: int, end: int) -> Iterator[int]:
    """Yield the indices from `start` to `end`, without those inside brackets."""
    depth = 0
    for index in range(start, end):
        depth -= source.lexemes[index] in ")]}"
        if depth <= 0:
            yield index
        depth += source.lexemes[index] in "([{"


def split_arguments(source: LexedSource, name_index: int) -> list[range]:
    """Return the lexeme indices of each argument of a call."""
    end = source.get_lexeme(name_index + 1) == "(" and find_closing_bracket(source, name_index + 1)
    if not end:
        return []
    commas = [i for i in iter_top_level_indices(source, name_index + 2, end) if source.lexemes[i] == ","]
    return [range(left + 1, right) for left, right in zip([name_index + 1, *commas], [*commas, end])]


def iter_formatted_arguments(source: LexedSource) -> Iterator[tuple[int, re.Match[str], range]]:
    """For each `printf` and `scanf`, yield the format's index, and each conversion with its argument."""
    for index, lexeme in enumerate(source.lexemes):
        if lexeme in ("printf", "scanf") and source.get_lexeme(index + 2).startswith('"'):
            conversions = [match for match in CONVERSION.finditer(source.lexemes[index + 2]) if match["type"]]
            for conversion, argument in zip(conversions, split_arguments(source, index)[1:]):
                yield index + 2, conversion, argument


def iter_output_statements(source: LexedSource) -> Iterator[range]:
    """Yield each call that prints, with its `;`, that is directly in a block."""
    for index, lexeme in enumerate(source.lexemes):
        if lexeme in _OUTPUT_FUNCTIONS and source.get_lexeme(index - 1) in (";", "{", "}"):
            yield range(index, find_statement_end(source, index) + 1)


def iter_declarators(source: LexedSource) -> Iterator[Declarator]:
    """Yield each variable that a statement declares with a basic type."""
    for index, lexeme in enumerate(source.lexemes):
        starts_statement = source.get_lexeme(index - 1) in ("", ";", "{", "}") or source.get_directive(
            index - 1
        )
        if lexeme in TYPE_KEYWORDS and starts_statement:
            first = next(
                (i for i in range(index, len(source)) if source.lexemes[i] not in TYPE_KEYWORDS), index
            )
            if "(" in source.lexemes[first + 1 : first + 3] and source.get_lexeme(first + 1) not in "=,;":
                continue  # a function
            end = find_statement_end(source, first)
            for name_index in iter_top_level_indices(source, first, end):
                if is_name(source.lexemes[name_index]) and (
                    name_index == first or source.lexemes[name_index - 1] == ","
                ):
                    yield Declarator(range(index, first), name_index, end)


def build_line_insertion(
    source: LexedSource, index: int, statement: str, indentation: str | None = None
) -> Edit:
    """Insert `statement` before a lexeme, on a line of its own if that lexeme starts its line."""
    offset, anchor = source.get_span(index)[0], f"before `{source.lexemes[index]}`"
    own_indentation = source.get_indentation(index)
    if source.is_line_start(index):
        expected = statement + get_line_ending(source.text) + own_indentation
        line_start = source.line_index.start_offsets[source.lines[index] - 1]
        text = (
            (own_indentation if indentation is None else indentation)
            + statement
            + get_line_ending(source.text)
        )
        is_after_comment = source.text[line_start:offset].strip()
        splice = (
            Splice(offset, offset, expected) if is_after_comment else Splice(line_start, line_start, text)
        )
    else:
        expected = statement + " "
        splice = Splice(offset, offset, expected)
    return Edit(*source.line_index.locate(offset), "", expected, offset, offset, anchor, splice)
