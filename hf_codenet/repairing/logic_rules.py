"""Candidates for the wrong computations that one token of the model cannot fix."""

import re
from collections.abc import Iterator

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.syntax import (
    build_line_insertion,
    find_closing_bracket,
    find_statement_end,
    is_name,
    iter_declarators,
    iter_formatted_arguments,
    iter_top_level_indices,
)
from hf_codenet.repairing.versions import Candidate, Change

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_CONVERSION_BY_TYPE = {
    "int": "d",
    "float": "f",
    "double": "lf",
    "long": "ld",
    "long long": "lld",
    "long int": "ld",
    "long long int": "lld",
}
_INPUT_ENDS = ("EOF", "'\\n'")
_WIDER_TYPES = {
    "int": ("double", "long long"),
    "float": ("double",),
    "long": ("double",),
    "double": ("float",),
}


def iter_logic_candidates(source: LexedSource) -> Iterator[Candidate]:
    yield from _iter_declaration_changes(source)
    yield from _iter_input_changes(source)
    for index, lexeme in enumerate(source.lexemes):
        if source.get_directive(index) == "include":
            continue
        if lexeme.isdecimal() and lexeme.isascii() and len(lexeme) < 12:
            yield from _iter_number_changes(source, index)
        elif lexeme in _COMPARISONS:
            yield from _iter_comparison_changes(source, index)
        elif lexeme in _INPUT_ENDS and source.get_lexeme(index - 1) == "!=":
            yield from _iter_input_end_changes(source, index)
        elif lexeme == "/":
            yield from _iter_division_changes(source, index)
        elif lexeme in ("if", "for", "while") and source.get_lexeme(index + 1) == "(":
            yield from _iter_control_changes(source, index)


def _iter_number_changes(source: LexedSource, index: int) -> Iterator[Candidate]:
    """The model knows only frequent numbers, and those in its window."""
    value = int(source.lexemes[index])
    for other in (value - 1, value + 1):
        yield Candidate(7.5, [Change(index, 1, str(other))])
    if value >= 10:
        yield Candidate(7.0, [Change(index, 1, str(10 * value))])
        if source.get_lexeme(index - 1) != "[":
            yield Candidate(8.5, [Change(index, 1, str(value // 10))])


def _iter_comparison_changes(source: LexedSource, index: int) -> Iterator[Candidate]:
    """A bound that is off by one."""
    following = source.get_lexeme(index + 2)
    if is_name(source.get_lexeme(index + 1)):
        if following in (";", ")", "&&", "||"):
            yield from (Candidate(7.5, [Change(index + 2, 0, offset)]) for offset in ("-1", "+1"))
        elif following in ("+", "-") and source.get_lexeme(index + 3) == "1":
            yield Candidate(6.5, [Change(index + 2, 2, "")])


def _iter_input_end_changes(source: LexedSource, index: int) -> Iterator[Candidate]:
    """A loop over characters that stops at only one of the line's end and the input's end."""
    opening = source.find_opening_bracket(index - 2, "(") if source.get_lexeme(index - 2) == ")" else None
    name = source.get_lexeme(index - 2 if opening is None else opening + 1)
    if is_name(name):
        (other,) = set(_INPUT_ENDS) - {source.lexemes[index]}
        yield Candidate(5.0, [Change(index, 1, f"{source.lexemes[index]} && {name} != {other}")])


def _iter_division_changes(source: LexedSource, index: int) -> Iterator[Candidate]:
    """An integer division that should not be one, and a divisor that lacks its parentheses."""
    numbers = [i for i in (index + 1, index - 1) if source.get_lexeme(i).isdecimal()]
    if numbers:
        yield Candidate(5.0, [Change(numbers[0], 1, source.lexemes[numbers[0]] + ".0")])
    else:
        yield Candidate(5.5, [Change(index + 1, 0, "(double)")])
    if source.get_lexeme(index + 2) == "*" and source.get_lexeme(index + 4) not in ("(", "["):
        yield Candidate(6.5, [Change(index + 1, 0, "("), Change(index + 4, 0, ")")])


def _iter_control_changes(source: LexedSource, index: int) -> Iterator[Candidate]:
    """A missing `else`, and a statement on the wrong side of a body's end."""
    if source.lexemes[index] == "if" and source.get_lexeme(index - 1) in (";", "}"):
        yield Candidate(7.5, [Change(index, 0, "else")])
    if not (header_end := find_closing_bracket(source, index + 1)):
        return
    end = find_statement_end(source, header_end + 1)
    if source.get_lexeme(header_end + 1) == "{":
        statement_starts = [
            i + 1
            for i in iter_top_level_indices(source, header_end + 2, end - 1)
            if source.lexemes[i] in ";}"
        ]
        if statement_starts and source.lexemes[statement_starts[-1]] != "else":
            yield Candidate(7.5, [Change(statement_starts[-1], 0, "}"), Change(end, 1, "")])
    if source.get_lexeme(end + 1) not in ("", "}", "else", "return"):
        next_end = find_statement_end(source, end + 1)
        is_indented = source.get_indentation_width(end + 1) > source.get_indentation_width(index)
        opening = (
            Change(end, 1, "") if source.lexemes[header_end + 1] == "{" else Change(header_end + 1, 0, "{")
        )
        yield Candidate(4.0 if is_indented else 8.0, [opening, Change(next_end + 1, 0, "}")])
    if source.lexemes[index] != "if":
        yield from _iter_resets(source, index, range(header_end + 1, end))


def _iter_resets(source: LexedSource, loop_index: int, body: range) -> Iterator[Candidate]:
    """An accumulator or a flag of an inner loop that keeps its value from the previous iteration."""
    outer_block = source.find_opening_bracket(loop_index, "{")
    if outer_block is None or source.find_opening_bracket(outer_block, "{") is None:
        return
    if source.get_lexeme(loop_index - 1) in (";", "{", "}"):
        names = [source.lexemes[i] for i in body if source.get_lexeme(i + 1) in ("=", "+=", "*=", "++")]
        for name in filter(is_name, dict.fromkeys(names)):
            for value, cost in (("0", 7.0), ("1", 8.5)):
                yield Candidate(cost, [build_line_insertion(source, loop_index, f"{name} = {value};")])


def _iter_declaration_changes(source: LexedSource) -> Iterator[Candidate]:
    """A variable without an initial value, and a declaration whose type is too narrow."""
    names_by_type_indices: dict[range, set[str]] = {}
    for type_indices, index, _ in iter_declarators(source):
        name = source.lexemes[index]
        names_by_type_indices.setdefault(type_indices, set()).add(name)
        next_use = next((i for i in range(index + 1, len(source)) if source.lexemes[i] == name), index)
        is_read_first = source.get_lexeme(next_use - 1) != "&" and (
            source.get_lexeme(next_use + 1) != "=" or name in source.lexemes[next_use + 2 : next_use + 5]
        )
        if source.get_lexeme(index + 1) in (",", ";") and source.get_lexeme(next_use - 1) != "&":
            equals = " = " if " = " in source.text else "="
            for value, cost in (("0", 0), ("1", 1)):
                yield Candidate(
                    cost + (3.0 if is_read_first else 7.0), [Change(index, 1, f"{name}{equals}{value}")]
                )
    for type_indices, names in names_by_type_indices.items():
        for type_name in _WIDER_TYPES.get(source.lexemes[type_indices.start], ()):
            formats = _rewrite_conversions(source, dict.fromkeys(names, type_name))
            yield Candidate(
                6.0 + 0.5 * len(formats), [Change(type_indices.start, len(type_indices), type_name), *formats]
            )
    types = {
        name: " ".join(source.lexemes[i] for i in indices)
        for indices, names in names_by_type_indices.items()
        for name in names
    }
    if formats := _rewrite_conversions(source, types):
        yield Candidate(2.0, formats)


def _rewrite_conversions(source: LexedSource, types: dict[str, str]) -> list[Change]:
    """Make each conversion of one of these variables agree with its type."""
    literals: dict[int, str] = {}
    for index, conversion, argument in reversed(list(iter_formatted_arguments(source))):
        lexemes = [source.lexemes[i] for i in argument if source.lexemes[i] != "&"]
        is_variable = len(lexemes) == 1 or (lexemes[1:2] == ["["] and lexemes[-1] == "]")
        expected = is_variable and _CONVERSION_BY_TYPE.get(types.get(lexemes[0], ""))
        is_printed = source.lexemes[index - 2] == "printf"
        is_equivalent = conversion["type"] in ("c", "i", "u", "x") or (
            is_printed and expected and expected[-1] == "f" and conversion["type"][-1] in "feg"
        )
        if expected and conversion["type"] != expected and not is_equivalent:
            literal = literals.get(index, source.lexemes[index])
            literals[index] = literal[: conversion.start("type")] + expected + literal[conversion.end() :]
    return [Change(index, 1, literal) for index, literal in literals.items()]


def _iter_input_changes(source: LexedSource) -> Iterator[Candidate]:
    """A `scanf` whose format does not match the input's separators, or that lacks `&`."""
    for index, lexeme in enumerate(source.lexemes):
        if lexeme.startswith('"') and source.get_lexeme(index - 2) == "scanf":
            conversions = re.findall(
                r"%\*?\d*(?:\[[^]]*]|[hlL]*[a-zA-Z])", re.sub(r"(%\d*)\.\d*", r"\1", lexeme)
            )
            for text in dict.fromkeys(
                [" ".join(conversions), " " * ("%c" in conversions) + " ".join(conversions)]
            ):
                if conversions and f'"{text}"' != lexeme:
                    yield Candidate(4.5, [Change(index, 1, f'"{text}"')])
    missing = [
        Change(argument.start, 0, "&")
        for index, conversion, argument in iter_formatted_arguments(source)
        if source.lexemes[index - 2] == "scanf"
        and conversion["type"] != "s"
        and argument
        and is_name(source.lexemes[argument.start])
    ]
    if missing:
        yield Candidate(2.5, missing)
