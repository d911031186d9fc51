"""The candidates that a best-first search has yet to try."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from hf_codenet.repairing.processes import Deadline
from hf_codenet.repairing.versions import Candidate, Version

Node = TypeVar("Node")


@dataclass
class AttemptCounter:
    limit: int
    count: int = 0


@dataclass(frozen=True)
class Entry(Generic[Node]):
    parent: Node
    base_cost: float
    candidate: Candidate
    version: Version


class Frontier(Generic[Node]):
    """Each `pop` is one attempt. A text is tried once, however it is reached."""

    def __init__(self, attempts: AttemptCounter, deadline: Deadline) -> None:
        self._attempts, self._deadline = attempts, deadline
        self._heap: list[tuple[float, int, Any]] = []
        self._order = count()
        self._seen_hashes: set[int] = set()

    def defer(
        self, parent: Node, version: Version, base_cost: float, generate: Callable[[], Iterable[Candidate]]
    ) -> None:
        """Add the candidates for `version`. They are generated only once no cheaper candidate remains."""
        self._seen_hashes.add(_hash_lexemes(version))
        heapq.heappush(self._heap, (base_cost, next(self._order), (parent, version, base_cost, generate)))

    def pop(self) -> Entry[Node] | None:
        while self._heap and self._attempts.count < self._attempts.limit:
            self._deadline.validate()
            parent, parent_version, base_cost, item = heapq.heappop(self._heap)[2]
            if not isinstance(item, Candidate):
                for candidate in _combine_equal_candidates(item()):
                    queued = parent, parent_version, base_cost, candidate
                    heapq.heappush(self._heap, (base_cost + candidate.cost, next(self._order), queued))
            elif (version := parent_version.apply_candidate(item)) and _hash_lexemes(
                version
            ) not in self._seen_hashes:
                self._seen_hashes.add(_hash_lexemes(version))
                self._attempts.count += 1
                return Entry(parent, base_cost, item, version)
        return None


def _hash_lexemes(version: Version) -> int:
    """The lexer skips stray characters, which the compiler does not."""
    stray_count = sum(map(version.text.count, "@`\\\xa0"))
    return hash((stray_count, *version.source.lexemes))


def _combine_equal_candidates(candidates: Iterable[Candidate]) -> Iterable[Candidate]:
    """Where the model and a rule agree, their probabilities add up."""
    combined: dict[tuple[Any, ...], Candidate] = {}
    for candidate in candidates:
        if other := combined.get(key := tuple(candidate.changes)):
            candidate = other._replace(cost=-math.log(math.exp(-other.cost) + math.exp(-candidate.cost)))
        combined[key] = candidate
    return combined.values()
