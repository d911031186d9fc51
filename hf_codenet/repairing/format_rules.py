"""Candidates that change how results are printed: conversions, line ends and unexpected output."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.judge import MAX_COMPARED_LENGTH, Verdict
from hf_codenet.repairing.syntax import (
    CONVERSION,
    build_line_insertion,
    find_statement_end,
    iter_formatted_arguments,
    iter_output_statements,
)
from hf_codenet.repairing.versions import Candidate, Change

_DECIMALS = re.compile(r"\d\.(\d+)")
_PADDED_NUMBER = re.compile(r"(?<![\d.])0\d+| {2,}\d+")


def iter_format_candidates(source: LexedSource, verdict: Verdict) -> Iterator[Candidate]:
    index = verdict.failed_indices[0]
    output = (verdict.outputs[index] or "")[:MAX_COMPARED_LENGTH]
    expected = verdict.cases[index].expected_output[:MAX_COMPARED_LENGTH]
    precisions, expected_precisions = (
        Counter(map(len, _DECIMALS.findall(text))) for text in (output, expected)
    )
    if precisions != expected_precisions:
        for precision in list(expected_precisions or [0])[:3]:
            yield from _iter_conversion_changes(source, "efg", partial(_set_precision, precision))
    paddings, expected_paddings = _find_paddings(output), _find_paddings(expected)
    for flags in sorted(expected_paddings - paddings)[:4] + [""] * bool(paddings - expected_paddings):
        yield from _iter_conversion_changes(source, "diuf", partial(_set_flags, flags))
    if len(output.split()) > len(expected.split()) or len(output.rstrip()) > len(expected):
        for indices in iter_output_statements(source):
            if not {"=", "++", "--"} & {source.lexemes[i] for i in indices}:
                yield Candidate(3.5, [Change(indices.start, len(indices), "")], is_message=True)
        yield from _iter_printed_argument_removals(source)
    if output.rstrip().count("\n") < expected.count("\n"):
        yield from _iter_line_end_insertions(source)
    for character in sorted(set(expected) - set(output)):
        if not character.isalnum() and character.isascii():
            literal = "'" + {"'": "\\'"}.get(character, repr(character)[1:-1]) + "'"
            for i, lexeme in enumerate(source.lexemes):
                if lexeme.startswith("'") and lexeme[1:-1] in output.encode("unicode_escape").decode():
                    yield Candidate(4.0, [Change(i, 1, literal)], is_message=True)


def _find_paddings(output: str) -> set[str]:
    """Return the flags and widths that could print the padded numbers. One space can be a separator."""
    paddings = set()
    for number in _PADDED_NUMBER.findall(output):
        paddings |= {f"0{len(number)}"} if number[0] == "0" else {str(len(number)), str(len(number) - 1)}
    return paddings


def _set_precision(precision: int, conversion: re.Match[str]) -> str:
    return f"%{conversion['flags']}.{precision}{conversion['type'][:-1]}f"


def _set_flags(flags: str, conversion: re.Match[str]) -> str:
    return f"%{flags}{conversion['precision'] or ''}{conversion['type']}"


def _iter_conversion_changes(
    source: LexedSource, types: str, rewrite: Callable[[re.Match[str]], str]
) -> Iterator[Candidate]:
    """Rewrite every conversion of these `types`, then those of one literal, then each alone."""
    every_change = []
    for index, lexeme in enumerate(source.lexemes):
        if lexeme.startswith('"') and source.get_lexeme(index - 2) == "printf":
            matches = [
                m
                for m in CONVERSION.finditer(lexeme)
                if m["type"] and m["type"][-1] in types and rewrite(m) != m[0]
            ]
            literal = lexeme
            for match in reversed(matches):
                literal = literal[: match.start()] + rewrite(match) + literal[match.end() :]
                single = lexeme[: match.start()] + rewrite(match) + lexeme[match.end() :]
                yield Candidate(2.0, [Change(index, 1, single)], is_message=True)
            if matches:
                every_change.append(Change(index, 1, literal))
                yield Candidate(1.5, every_change[-1:], is_message=True)
    if every_change:
        yield Candidate(1.0, every_change, is_message=True)


def _iter_printed_argument_removals(source: LexedSource) -> Iterator[Candidate]:
    """A message can repeat a value, such as the input, beside the results."""
    for index, conversion, argument in iter_formatted_arguments(source):
        literal = source.lexemes[index]
        if source.lexemes[index - 2] == "printf" and len(CONVERSION.findall(literal)) > 1:
            shortened = literal[: conversion.start()] + literal[conversion.end() :]
            changes = [Change(index, 1, shortened), Change(argument.start - 1, len(argument) + 1, "")]
            yield Candidate(3.5, changes, is_message=True)


def _iter_line_end_insertions(source: LexedSource) -> Iterator[Candidate]:
    for index, lexeme in enumerate(source.lexemes):
        if lexeme in ("for", "while") and source.get_lexeme(index - 1) in (";", "{", "}"):
            following = find_statement_end(source, index) + 1
            if following < len(source):
                edit = build_line_insertion(
                    source, following, 'printf("\\n");', source.get_indentation(index)
                )
                yield Candidate(4.0, [edit], is_message=True)
