"""Search for the most probable edits with which a program passes its tests."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from hf_codenet.checking.proposals import ProposalLimits
from hf_codenet.repairing.format_rules import iter_format_candidates
from hf_codenet.repairing.frontier import Entry, Frontier
from hf_codenet.repairing.judge import Judge, Verdict
from hf_codenet.repairing.logic_rules import iter_logic_candidates
from hf_codenet.repairing.messages import iter_message_candidates
from hf_codenet.repairing.model_edits import ModelEdits
from hf_codenet.repairing.plausibility import PlausibilityFilter
from hf_codenet.repairing.versions import Candidate, Version

_LIMITS = ProposalLimits(max_count=400, gaps_per_window=6, choice_count=10)
_MAX_CANDIDATE_COST = 12.0  # less probable edits pass by chance more often than they are right
_MIN_LOGIC_COST = 1.0  # messages are tried first, which often saves running the model
_MAX_CRASH_FIX_COST = 1.0  # an improbable edit usually ends a crash by skipping the code
_MAX_LOGIC_EDITS = 3
_MAX_DEPTH = 6
_BATCH_SIZES = (1, 4, 16, 32)
_MAX_BATCH_CHARACTERS = 60_000
_EXPANSIONS_PER_BATCH = 2


class _Node(NamedTuple):
    version: Version
    verdict: Verdict
    depth: int
    logic_edit_count: int


class OutputSearch:
    def __init__(self, model_edits: ModelEdits, judge: Judge, frontier: "Frontier[_Node]") -> None:
        self._model_edits, self._judge, self._frontier = model_edits, judge, frontier
        self._filter = PlausibilityFilter(judge.cases)
        self._expanded_outputs: set[int] = set()
        self.closest: tuple[Version, Verdict] | None = None

    def find_repair(self, version: Version, verdict: Verdict) -> Version | None:
        """Return a version that passes every test when it is compiled alone."""
        self.closest = version, verdict
        self._expand(_Node(version, verdict, 0, 0), 0)
        for entries in self._iter_batches(version):
            parents = [entry.parent.verdict for entry in entries]
            verdicts = self._judge.screen_texts([entry.version.text for entry in entries], parents)
            improved = []
            for index, verdict in sorted(verdicts.items()):
                if not verdict.failed_indices and self._judge.has_batches:
                    verdict = self._judge.judge_text(entries[index].version.text) or parents[index]
                if not verdict.failed_indices:
                    return entries[index].version
                if _is_progress(verdict, parents[index], entries[index].candidate):
                    improved.append((entries[index], verdict))
            improved.sort(key=lambda pair: pair[1].sort_key)
            for entry, verdict in improved[:_EXPANSIONS_PER_BATCH]:
                self._expand_entry(entry, verdict)
        return None

    def _iter_batches(self, version: Version) -> Iterator[list[Entry[_Node]]]:
        """Batches start small, since the first candidates are by far the most probable."""
        max_size = max(_MAX_BATCH_CHARACTERS // max(len(version.text), 1), 1)
        for number in range(1 << 30):
            if number == 1:
                self._judge.enable_batches(version.source)
            size = (
                min(_BATCH_SIZES[min(number, len(_BATCH_SIZES) - 1)], max_size)
                if self._judge.has_batches
                else 1
            )
            if not (entries := list(islice(iter(self._frontier.pop, None), size))):
                return
            yield entries

    def _expand_entry(self, entry: Entry[_Node], verdict: Verdict) -> None:
        parent, candidate = entry.parent, entry.candidate
        assert self.closest
        if verdict.sort_key < self.closest[1].sort_key:
            self.closest = entry.version, verdict
        node = _Node(
            entry.version, verdict, parent.depth + 1, parent.logic_edit_count + (not candidate.is_message)
        )
        # A version that passes more tests, or removes most of the difference, is probably on the right path.
        has_passed_more = verdict.passed_count > parent.verdict.passed_count
        remaining_fraction = sum(verdict.distances) / sum(parent.verdict.distances)
        weight = min(remaining_fraction, 0.4) if has_passed_more else 0.2 + 0.6 * remaining_fraction
        if node.depth < _MAX_DEPTH and hash(tuple(verdict.outputs)) not in self._expanded_outputs:
            self._expand(node, entry.base_cost + weight * candidate.cost - 1.5 * candidate.is_message)

    def _expand(self, node: _Node, base_cost: float) -> None:
        source = node.version.source
        self._expanded_outputs.add(hash(tuple(node.verdict.outputs)))

        def list_print_candidates() -> list[Candidate]:
            return [
                *iter_message_candidates(source, self._judge),
                *iter_format_candidates(source, node.verdict),
            ]

        def list_logic_candidates() -> list[Candidate]:
            changes = self._model_edits.propose_changes(source, _LIMITS)
            candidates = [Candidate(cost, [change]) for change, cost in changes.items()]
            return [
                candidate._replace(cost=candidate.cost - _MIN_LOGIC_COST)
                for candidate in [*candidates, *iter_logic_candidates(source)]
                if candidate.cost <= _MAX_CANDIDATE_COST and self._filter.is_plausible(source, candidate)
            ]

        self._frontier.defer(node, node.version, base_cost, list_print_candidates)
        if node.logic_edit_count < _MAX_LOGIC_EDITS:
            self._frontier.defer(node, node.version, base_cost + _MIN_LOGIC_COST, list_logic_candidates)


def _is_progress(verdict: Verdict, parent: Verdict, candidate: Candidate) -> bool:
    """No test that passed may fail. Any change moves a computed value, so that must come clearly closer."""
    if not set(verdict.failed_indices) <= set(parent.failed_indices):
        return False
    has_ended_crashes = None in parent.outputs and None not in verdict.outputs
    if has_ended_crashes and candidate.cost <= _MAX_CRASH_FIX_COST:
        return True
    max_fraction = 1 if candidate.is_message else 0.7
    return verdict.passed_count > parent.passed_count or sum(verdict.distances) < max_fraction * sum(
        parent.distances
    )
