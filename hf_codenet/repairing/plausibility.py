"""Recognize the edits that can compile or pass a few tests but that no teacher would accept."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

from hf_codenet.checking.brackets import BRACKETS
from hf_codenet.checking.edits import is_operand_end
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.cases import Case
from hf_codenet.repairing.judge import MAX_COMPARED_LENGTH
from hf_codenet.repairing.syntax import CONVERSION, TYPE_KEYWORDS, is_name
from hf_codenet.repairing.versions import Candidate, Change
from hf_codenet.tokenization.lexer import classify_lexeme
from hf_codenet.tokenization.rules import C_KEYWORDS

_SELF_CANCELLING_OPERATORS = frozenset(
    {"=", "==", "!=", "<", "<=", ">", ">=", "-", "/", "%", "&&", "||", "-=", "/="}
)
_STATEMENT_BOUNDARIES = frozenset({";", "{", "}", "else"})
_ASSIGNMENTS = frozenset({"=", "+=", "-=", "*=", "/=", "%=", "++", "--"})
_JUMPS = frozenset({"break", "continue", "return"})
_MAX_STATEMENT_LENGTH = 100  # in lexemes


class PlausibilityFilter:
    """For edits of a program that compiles."""

    def __init__(self, cases: Sequence[Case]) -> None:
        texts = (case.expected_output[:MAX_COMPARED_LENGTH] for case in cases)
        self._expected_numbers = {number for text in texts for number in re.findall(r"\d+(?:\.\d+)?", text)}

    def is_plausible(self, source: LexedSource, candidate: Candidate) -> bool:
        change, *others = candidate.changes
        if others or not isinstance(change, Change) or change.removed_count > 1:
            return True  # only a rule gives such a candidate
        index, count, text = change
        found = source.lexemes[index] if count else ""
        previous, following = source.get_lexeme(index - 1), source.get_lexeme(index + count)
        if source.get_directive(index) == "include" or {found, text} & BRACKETS:
            return False  # one bracket alone cannot compile
        if found.startswith('"') or text.startswith('"'):  # messages are edited from the expected output
            is_input_format = source.get_lexeme(index - 2) == "scanf" and text.count("%") == found.count("%")
            return bool(found) and (
                is_input_format or CONVERSION.sub("%", found) == CONVERSION.sub("%", text)
            )
        if classify_lexeme(text) == "number":
            return not self._is_result(source, index, found, text) and not (
                text == "0" and "*" in (previous, following)
            )
        if text in (";", ","):  # an empty body, or a discarded operand
            return bool(found in (";", ",") and found) or (text == ";" and found == ":")
        if is_name(text):
            operands = [
                (previous, source.get_lexeme(index - 2)),
                (following, source.get_lexeme(index + count + 1)),
            ]
            is_call = following == "(" and found in ("printf", "scanf")
            return not is_call and not any(
                op in _SELF_CANCELLING_OPERATORS and other == text
                for op, other in operands[: 1 + (following != "=")]
            )
        if text in TYPE_KEYWORDS:  # a declaration that hides another
            return found in TYPE_KEYWORDS or previous in TYPE_KEYWORDS or following in TYPE_KEYWORDS
        if found in _ASSIGNMENTS and text not in _ASSIGNMENTS:  # a statement without effect
            return found == "=" and text != "" and _is_in_condition(source, index)
        if not text:  # a deletion that leaves a statement without effect, or an operator without its operand
            return not (previous in _STATEMENT_BOUNDARIES and found != "else") and not is_operand_end(found)
        return True

    def _is_result(self, source: LexedSource, index: int, found: str, number: str) -> bool:
        """Return whether `number` is printed as it is, or is an expected result that is far from `found`."""
        opening = source.find_opening_bracket(index, "(")
        is_argument = source.get_lexeme(index - 1) in (",", "return") and source.get_lexeme(index + 1) in (
            ",",
            ")",
            ";",
        )
        if is_argument and opening is not None and source.get_lexeme(opening - 1) == "printf":
            return True
        is_near = found.isdecimal() and number.isdecimal() and abs(int(found[:12]) - int(number)) <= 1
        return number in self._expected_numbers - {"0", "1", "2"} and not is_near


def discards_computation(source: LexedSource, change: Change) -> bool:
    """Return whether `change` compiles by removing a jump, or by splitting off a statement without effect."""
    index, removed_count, text = change
    if removed_count and source.lexemes[index] in _JUMPS and text not in _JUMPS:
        return True
    if text != ";" or source.is_line_start(min(index + removed_count, len(source) - 1)):
        return False
    if source.find_opening_bracket(index, "(") is not None:  # the header of a `for`
        return False
    before = takewhile(
        _is_in_statement, reversed(source.lexemes[max(index - _MAX_STATEMENT_LENGTH, 0) : index])
    )
    after = takewhile(_is_in_statement, source.lexemes[index + removed_count :][:_MAX_STATEMENT_LENGTH])
    return _lacks_effect(list(before)[::-1]) or _lacks_effect(list(after))


def _is_in_statement(lexeme: str) -> bool:
    return lexeme not in _STATEMENT_BOUNDARIES


def _lacks_effect(statement: list[str]) -> bool:
    has_call_or_declaration = any(
        is_name(lexeme) and (following == "(" or is_name(following))
        for lexeme, following in pairwise(statement)
    )
    has_keyword = not C_KEYWORDS.isdisjoint(statement)
    return (
        bool(statement)
        and _ASSIGNMENTS.isdisjoint(statement)
        and not (has_call_or_declaration or has_keyword)
    )


def _is_in_condition(source: LexedSource, index: int) -> bool:
    while (opening := source.find_opening_bracket(index, "(")) is not None:
        if source.get_lexeme(opening - 1) in ("if", "while") or source.lexemes[opening:index].count(";") == 1:
            return True
        index = opening
    return False
