"""Search for the most probable edits with which a program compiles."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hf_codenet.checking.brackets import BracketAnalysis
from hf_codenet.checking.choices import is_near_spelling
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.proposals import ProposalLimits
from hf_codenet.repairing.compile_rules import iter_rule_candidates
from hf_codenet.repairing.compiler import SOURCE_NAME, Compilation, Diagnostic
from hf_codenet.repairing.declaration_rules import find_undeclared_name
from hf_codenet.repairing.frontier import Frontier
from hf_codenet.repairing.judge import Judge
from hf_codenet.repairing.model_edits import ModelEdits
from hf_codenet.repairing.plausibility import discards_computation
from hf_codenet.repairing.syntax import is_name
from hf_codenet.repairing.versions import Candidate, Change, Version

_LIMITS = ProposalLimits(max_count=80, gaps_per_window=4, min_gap_log_odds=-9, choice_count=6)
_LINKER_NAME = "linker"
_MAX_ATTEMPTS_PER_ERROR = 100
_MAX_EDITS_PER_ERROR = 3
# What the distance from the error adds to the cost of the model's edits.
_PREVIOUS_LINE_COST, _DECLARATION_COST, _EARLIER_LINE_COST, _LATER_LINE_COST = 1.0, 1.5, 3.5, 7.0
_IRRELEVANT_COST = 3.0
_DISCARDING_COST = 8.0
_MAX_COST_SHIFT = 3.0
_FOLLOW_UP_COST = 1.5
_CONTEXT_RADIUS = 200  # in lexemes


class _Node(NamedTuple):
    version: Version
    errors: list[Diagnostic]
    depth: int  # the edits made for the present error


def find_errors(source: LexedSource, compilation: Compilation, must_link: bool) -> list[Diagnostic]:
    """Return the compiler's errors, or else the linker's, located in `source`.

    Without `must_link`, a file can be one of several, so only names that it never declares are errors.
    """
    if compilation.program is not None:
        return []
    if errors := compilation.errors:
        last_line = len(source.line_index)
        return [
            e._replace(line=min(e.line, last_line)) if e.file_name == SOURCE_NAME else e._replace(line=1)
            for e in errors
        ]
    if not compilation.undefined_symbols:
        return [Diagnostic(SOURCE_NAME, 1, 1, compilation.log.strip().partition("\n")[0])]
    errors = []
    for symbol in compilation.undefined_symbols:
        names = [
            name
            for name in source.counts
            if name == symbol or (symbol == "main" and is_near_spelling(name, symbol))
        ]
        index = source.first_indices[names[0]] if names else None
        is_undeclared = index is not None and (
            symbol == "main" or source.find_opening_bracket(index, "{") is not None
        )
        if must_link or (is_undeclared and not _has_local_header(source)):
            line = 1 if index is None else int(source.lines[index])
            errors.append(
                Diagnostic(_LINKER_NAME, line, 1, f"'{[*names, symbol][0]}' undeclared (undefined reference)")
            )
    return sorted(errors)


class CompileSearch:
    def __init__(self, model_edits: ModelEdits, judge: Judge, frontier: "Frontier[_Node]") -> None:
        self._model_edits, self._judge, self._frontier = model_edits, judge, frontier
        self.closest: tuple[Version, list[Diagnostic]] | None = None

    def iter_repairs(
        self, version: Version, compilation: Compilation
    ) -> Iterator[tuple[Version, Compilation]]:
        """Yield versions that compile, most probable first."""
        errors = self._find_errors(version, compilation)
        self._expand(_Node(version, errors, 0), compilation, 0)
        attempt_count = 0
        while attempt_count < _MAX_ATTEMPTS_PER_ERROR and (entry := self._frontier.pop()):
            attempt_count += 1
            parent, version = entry.parent, entry.version
            compilation = self._judge.compile_source(version.text)
            if not (errors := self._find_errors(version, compilation)):
                yield version, compilation
            elif _has_only_later_errors(errors, parent.errors):
                # The other errors were there before, so the next one starts a new search.
                attempt_count = (
                    0 if self.closest is None or len(errors) < len(self.closest[1]) else attempt_count
                )
                self._record(version, errors)
                self._expand(
                    _Node(version, errors, 0), compilation, entry.base_cost + 0.25 * entry.candidate.cost - 1
                )
            elif parent.depth + 1 < _MAX_EDITS_PER_ERROR and _has_moved_forward(errors, parent, version):
                self._record(version, errors)
                base_cost = entry.base_cost + 0.7 * entry.candidate.cost + _FOLLOW_UP_COST
                self._expand(_Node(version, errors, parent.depth + 1), compilation, base_cost)

    def _find_errors(self, version: Version, compilation: Compilation) -> list[Diagnostic]:
        return find_errors(version.source, compilation, must_link=bool(self._judge.cases))

    def _record(self, version: Version, errors: list[Diagnostic]) -> None:
        if self.closest is None or len(errors) < len(self.closest[1]):
            self.closest = version, errors

    def _expand(self, node: _Node, compilation: Compilation, base_cost: float) -> None:
        source, error = node.version.source, node.errors[0]
        self._frontier.defer(
            node,
            node.version,
            base_cost,
            lambda: [
                *iter_rule_candidates(source, compilation, error),
                *self._list_model_candidates(source, error),
            ],
        )

    def _list_model_candidates(self, source: LexedSource, error: Diagnostic) -> list[Candidate]:
        if not len(source):
            return []
        # An error is reported at or after its cause, except that an extra `}` can follow its first effect.
        is_selected = np.arange(len(source)) <= source.get_line_indices(error.line).stop
        if not BracketAnalysis(source).has_imbalance:
            is_selected[: max(source.get_line_indices(error.line).start - _CONTEXT_RADIUS, 0)] = False
        is_selected |= source.counts["{"] != source.counts["}"]
        costs = {
            change: cost + _compute_relevance_cost(source, error, change)
            for change, cost in self._model_edits.propose_changes(source, _LIMITS, is_selected).items()
        }
        # Something is wrong here for certain, so the probabilities are raised towards a sum of one.
        shift = min(-math.log(sum(math.exp(-cost) for cost in costs.values()) + 1e-9), _MAX_COST_SHIFT) - 0.5
        return [Candidate(cost - shift, [change]) for change, cost in costs.items()]


def _compute_relevance_cost(source: LexedSource, error: Diagnostic, change: Change) -> float:
    """Return how improbable it is that `change` concerns `error`, from its line and the names in both."""
    index, removed_count, text = change
    found, following = (
        source.lexemes[index] if removed_count else "",
        source.get_lexeme(index + removed_count),
    )
    line_indices, name = source.get_line_indices(error.line), find_undeclared_name(error)
    if source.counts["{"] != source.counts["}"] and {found, text} & {"{", "}"}:
        return 0
    # Calling another function, or dropping a message, compiles but is another program.
    is_other_call = (
        following == "(" and is_name(found) and found != name and not is_near_spelling(found, text)
    )
    cost = _IRRELEVANT_COST * (is_other_call or (found.startswith('"') and len(found) > 4))
    cost += _DISCARDING_COST * discards_computation(source, change)
    if line_indices.start <= index < line_indices.stop + (not found):
        is_relevant = not name or name in (found, following, source.get_lexeme(index - 1))
        return cost + _IRRELEVANT_COST * (not is_relevant)
    line = source.lines[min(index, len(source) - 1)]
    if line > error.line:
        return cost + _LATER_LINE_COST
    if (name and text == name) or (found != name and is_name(found) and f"'{found}'" in error.message):
        return cost + _DECLARATION_COST
    is_previous_line = line == source.lines[max(line_indices.start - 1, 0)]
    return cost + (_PREVIOUS_LINE_COST if is_previous_line else _EARLIER_LINE_COST)


def _has_only_later_errors(errors: list[Diagnostic], previous_errors: list[Diagnostic]) -> bool:
    if errors[0].file_name == _LINKER_NAME != previous_errors[0].file_name:
        return True
    messages, previous_messages = (
        Counter(e.message for e in group) for group in (errors, previous_errors[1:])
    )
    return messages <= previous_messages


def _has_moved_forward(errors: list[Diagnostic], parent: _Node, version: Version) -> bool:
    """An insertion moves an error by itself, so positions are compared from the end of the line and text."""

    def get_remainder(source: LexedSource, error: Diagnostic) -> tuple[int, int]:
        line_text = source.line_index.get_text(error.line).expandtabs()
        return len(source.line_index) - error.line, len(line_text) - error.column

    is_later = get_remainder(version.source, errors[0]) < get_remainder(
        parent.version.source, parent.errors[0]
    )
    return is_later or len(errors) < len(parent.errors)


def _has_local_header(source: LexedSource) -> bool:
    return any(source.lexemes[indices[-1]].endswith('.h"') for indices in source.directives)
