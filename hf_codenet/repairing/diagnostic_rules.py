"""Candidates for the beginner's mistakes that one message of gcc or clang identifies."""

import re
from collections.abc import Iterator

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.compiler import Diagnostic
from hf_codenet.repairing.declaration_rules import DEFAULT_ARRAY_SIZE, find_undeclared_name
from hf_codenet.repairing.syntax import find_closing_bracket, iter_declarators
from hf_codenet.repairing.versions import Candidate, Change

_MISSING_ARRAY_SIZE = re.compile(r"array size missing|needs an explicit size")
_WRONG_MEMBER_OPERATOR = re.compile(r"argument of '->'|did you mean to use '(?:->|\.)'")
_CHARACTER_OPERATORS = frozenset({"=", "==", "!=", "<", "<=", ">", ">="})


def iter_diagnostic_candidates(source: LexedSource, error: Diagnostic) -> Iterator[Candidate]:
    indices = source.get_line_indices(error.line)
    yield from _iter_definition_fixes(source, indices)
    name = find_undeclared_name(error)
    for index in indices:
        lexeme = source.lexemes[index]
        if source.lexemes[index : index + 2] == ["[", "]"] and _MISSING_ARRAY_SIZE.search(error.message):
            yield Candidate(0.5, [Change(index + 1, 0, DEFAULT_ARRAY_SIZE)])
        if lexeme in ("->", ".") and _WRONG_MEMBER_OPERATOR.search(error.message):
            yield Candidate(1.0, [Change(index, 1, "." if lexeme == "->" else "->")])
        if lexeme == "else" and re.search(r"without a previous 'if'|expected expression", error.message):
            yield from _iter_else_fixes(source, index)
        if lexeme == name and len(name) == 1 and _is_operand_of_character(source, index):
            yield Candidate(1.0, [Change(index, 1, f"'{name}'")])


def _iter_definition_fixes(source: LexedSource, line_indices: range) -> Iterator[Candidate]:
    """`#define N 10;` and `#define N = 10`, reported at the definition or at a use."""
    line_lexemes = {source.lexemes[index] for index in line_indices}
    for indices in source.directives:
        is_constant = source.get_directive_name(indices) == "define" and 4 < len(indices) <= 6
        if is_constant and source.lexemes[indices[2]] in line_lexemes:
            extra_indices = [index for index in indices[3:] if source.lexemes[index] in (";", "=")]
            if extra_indices:
                yield Candidate(0.5, [Change(index, 1, "") for index in extra_indices])


def _iter_else_fixes(source: LexedSource, else_index: int) -> Iterator[Candidate]:
    """Put braces around the statements between the previous `if` of the same block and its `else`."""
    block_index = source.find_opening_bracket(else_index, "{")
    for index in reversed(range(block_index or 0, else_index)):
        is_condition = source.lexemes[index : index + 2] == ["if", "("]
        if is_condition and source.find_opening_bracket(index, "{") == block_index:
            body_index = (find_closing_bracket(source, index + 1) or else_index) + 1
            if body_index < else_index and source.lexemes[body_index] not in ("{", ";"):
                yield Candidate(1.0, [Change(body_index, 0, "{"), Change(else_index, 0, "}")])
            return


def _is_operand_of_character(source: LexedSource, index: int) -> bool:
    """As the `y` in `answer == y`, where `answer` is a `char` or an element of a string."""
    if source.get_lexeme(index - 1) not in _CHARACTER_OPERATORS or source.get_lexeme(index + 1) == "[":
        return False
    operand_index = index - 2
    if source.get_lexeme(operand_index) == "]":
        operand_index = (source.find_opening_bracket(operand_index, "[") or 0) - 1
    return any(
        source.lexemes[declarator.name_index] == source.get_lexeme(operand_index)
        and source.lexemes[declarator.type_indices[-1]] == "char"
        for declarator in iter_declarators(source)
    )
