"""Candidates for the compile errors that one token of the model cannot fix."""

import re
from collections.abc import Iterator

import numpy as np

from hf_codenet.checking.edits import is_operand_end
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.compiler import Compilation, Diagnostic, FixIt, decode_text, encode_text
from hf_codenet.repairing.declaration_rules import iter_declaration_candidates
from hf_codenet.repairing.diagnostic_rules import iter_diagnostic_candidates
from hf_codenet.repairing.literal_rules import iter_literal_candidates
from hf_codenet.repairing.syntax import (
    build_line_insertion,
    find_closing_bracket,
    is_name,
    split_arguments,
)
from hf_codenet.repairing.versions import Candidate, Change

_SPLIT_OPERATORS = {"=<": "<=", "=>": ">=", "=!": "!=", "<>": "!="} | {f"{c}=": f"{c}=" for c in "<>=!+-*/"}
_SPLIT_OPERATORS |= {c * 2: c * 2 for c in "&|+-"}
_EXTRA_ARGUMENT = re.compile(r"too many arguments to function(?: '(\w+)')?")
_MAX_DELETED_COUNT = 3


def iter_rule_candidates(
    source: LexedSource, compilation: Compilation, error: Diagnostic
) -> Iterator[Candidate]:
    indices = source.get_line_indices(error.line)
    for fix_it in compilation.iter_fix_its():
        is_header = fix_it.text.startswith("#include")
        if (
            not is_header
            and abs(fix_it.start[0] - error.line) <= 1
            and (change := _convert_fix_it(source, fix_it))
        ):
            yield Candidate(2.5, [change])
    if (
        re.search(r"end of non-void function|should return a value|does not return a value", error.message)
        and indices
    ):
        indentation = source.get_indentation(max(indices[-1] - 1, 0))
        yield Candidate(2.0, [build_line_insertion(source, indices[-1], "return 0;", indentation)])
    yield from iter_declaration_candidates(source, compilation, error)
    yield from iter_diagnostic_candidates(source, error)
    yield from iter_literal_candidates(source, error.line)
    if match := _EXTRA_ARGUMENT.search(error.message):
        yield from _iter_argument_removals(source, match[1], indices)
    for index in indices:
        yield from _iter_token_fixes(source, index, indices, error.message)


def _convert_fix_it(source: LexedSource, fix_it: FixIt) -> Change | None:
    offsets = []
    for line, column in (fix_it.start, fix_it.end):
        if not 1 <= line <= len(source.line_index):
            return None
        prefix = decode_text(encode_text(source.line_index.get_text(line))[: column - 1])
        offsets.append(source.line_index.start_offsets[line - 1] + len(prefix))
    first, end = np.searchsorted(source.end_offsets, offsets, side="right").tolist()
    if first < len(source) and (start := source.get_span(first)[0]) < offsets[0]:  # inside a format string
        return Change(
            first,
            1,
            source.text[start : offsets[0]]
            + fix_it.text
            + source.text[offsets[1] : source.get_span(first)[1]],
        )
    return Change(first, end - first, fix_it.text.strip()) if end > first or fix_it.text.strip() else None


def _iter_argument_removals(
    source: LexedSource, name: str | None, line_indices: range
) -> Iterator[Candidate]:
    for index in line_indices:
        if is_name(source.lexemes[index]) and name in (None, source.lexemes[index]):
            arguments = split_arguments(source, index)
            for rank, indices in enumerate(reversed(arguments)):
                start = indices.start - (indices is not arguments[0])
                yield Candidate(1.0 + 0.5 * rank, [Change(start, len(indices) + (len(arguments) > 1), "")])


def _iter_power_fixes(source: LexedSource, index: int) -> Iterator[Candidate]:
    """`x^2` and `(x - y)^2`, written as in mathematics."""
    end = index - 1
    start = source.find_opening_bracket(end, "(") if source.get_lexeme(end) == ")" else end
    if start is not None and start >= 0 and source.get_lexeme(index + 1) in ("2", "3"):
        base = source.text[source.get_span(start)[0] : source.get_span(end)[1]]
        yield Candidate(0.7, [Change(index, 2, f"*{base}" * (int(source.lexemes[index + 1]) - 1))])


def _iter_token_fixes(
    source: LexedSource, index: int, line_indices: range, message: str
) -> Iterator[Candidate]:
    lexeme, following = source.lexemes[index], source.get_lexeme(index + 1)
    if operator := _SPLIT_OPERATORS.get(lexeme + following):
        yield Candidate(0.7, [Change(index, 2, operator)])
    if joined := re.fullmatch(r"(return|case)(\d+)", lexeme):
        yield Candidate(-1.0, [Change(index, 1, " ".join(joined.groups()))])
    if lexeme == "!" and is_name(source.get_lexeme(index - 1)):
        yield Candidate(-1.0, [Change(index, 1, "!=")])
    if lexeme == "''":
        yield Candidate(0.7, [Change(index, 1, "' '")])
    if (product := re.fullmatch(r"([\d.]+)([a-zA-Z]\w*)", lexeme)) and not re.fullmatch(
        r"(?i)[ulf]+|[xe].+", product[2]
    ):
        factors = [product[2]] if product[2] in source.counts else list(product[2])
        yield Candidate(0.7, [Change(index, 1, "*".join([product[1], *factors]))])
    if lexeme == "^":
        yield from _iter_power_fixes(source, index)
    if (
        following == "(" and "called object" in message and is_operand_end(lexeme)
    ):  # a product, as in mathematics
        yield Candidate(1.0 if f"'{lexeme}'" in message else 2.5, [Change(index + 1, 0, "*")])
    if lexeme in ("if", "while", "switch", "for", "printf", "scanf") and following != "(":
        end = line_indices.stop - (source.lexemes[line_indices[-1]] in "{;")
        yield Candidate(1.5, [Change(index + 1, 0, "("), Change(end, 0, ")")])
    if lexeme in "([{" and (closing := find_closing_bracket(source, index)) and closing in line_indices:
        yield from _iter_bracket_pair_fixes(source, index, closing, line_indices)
    for count in range(2, _MAX_DELETED_COUNT + 1):
        deleted = source.lexemes[index : index + count]
        is_balanced = sum(map(deleted.count, "([{")) == sum(map(deleted.count, ")]}"))
        if index + count <= line_indices.stop and is_balanced and not set(deleted) & set(";{}"):
            is_empty_pair = deleted in (["[", "]"], ["(", ")"])
            yield Candidate(2.5 if is_empty_pair else 5.0 + count, [Change(index, count, "")])


def _iter_bracket_pair_fixes(
    source: LexedSource, index: int, closing: int, line_indices: range
) -> Iterator[Candidate]:
    previous = source.get_lexeme(index - 1)
    if previous in ("if", "while") and source.get_lexeme(closing + 1) in (
        "&&",
        "||",
        "==",
        "!=",
        "<",
        ">",
        "<=",
        ">=",
    ):
        end = line_indices.stop - (source.lexemes[line_indices[-1]] == "{")
        yield Candidate(1.0, [Change(index, 0, "("), Change(end, 0, ")")])
    for pair in ("()", "[]"):
        if pair[0] != source.lexemes[index]:
            is_call = previous in ("printf", "scanf", "if", "for", "while")
            cost = (
                1.0 if is_call and pair == "()" else 4.0 if is_operand_end(previous) or pair == "()" else 7.0
            )
            yield Candidate(cost, [Change(index, 1, pair[0]), Change(closing, 1, pair[1])])
