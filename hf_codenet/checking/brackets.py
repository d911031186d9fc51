"""How an edit changes the balance of brackets, and the agreement of braces with the indentation."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np

from hf_codenet.checking.lexed_source import BRACKET_PAIRS, LexedSource
from hf_codenet.checking.proposals import Proposal

BRACKETS = frozenset([*BRACKET_PAIRS, *BRACKET_PAIRS.values()])
_INDENTATION_RADIUS = 1_000  # in lexemes; this bounds the cost of a proposal in a file of any size


class BracketAnalysis:
    def __init__(self, source: LexedSource) -> None:
        self._source = source

    def get_changed_brackets(self, proposal: Proposal) -> Counter[str]:
        """Return +1 for a bracket that `proposal` adds, and -1 for one that it removes."""
        found = self._source.lexemes[proposal.lexeme_index] if proposal.removed_count else ""
        return Counter(
            {lexeme: sign for lexeme, sign in ((proposal.lexeme, 1), (found, -1)) if lexeme in BRACKETS}
        )

    def compute_file_gain(self, proposal: Proposal) -> int:
        """Return how many fewer brackets are unmatched in the file, outside directives, after the edit."""
        changes = self.get_changed_brackets(proposal)
        return _compute_gain(self._code_counts, changes) if changes else 0

    def compute_line_gain(self, proposal: Proposal) -> int:
        source, changes = self._source, self.get_changed_brackets(proposal)
        if not changes:
            return 0
        indices = source.get_line_indices(source.lines[proposal.predicting_index])
        return _compute_gain(Counter(source.lexemes[indices.start : indices.stop]), changes)

    def count_misindented_lines(self, proposal: Proposal) -> int:
        """Return how many nearby lines contradict their block's indentation after the edit."""
        source, index = self._source, proposal.lexeme_index
        start, end = max(index - _INDENTATION_RADIUS, 0), min(index + _INDENTATION_RADIUS, len(source))
        entries = [(source.lexemes[i], self._widths[i], self._starts_line[i]) for i in range(start, end)]
        inserted = [(proposal.lexeme, self._widths[max(index - 1, 0)], False)] if proposal.lexeme else []
        entries[index - start : index - start + proposal.removed_count] = inserted
        return sum(_iter_misindentations(entries))

    def find_first_misindented_index(self) -> int:
        is_misindented = _iter_misindentations(zip(self._source.lexemes, self._widths, self._starts_line))
        return next((index for index, value in enumerate(is_misindented) if value), len(self._source))

    def get_surplus(self, opening: str) -> int:
        """Return how many more such brackets are opened than closed, outside directives."""
        return self._code_counts[opening] - self._code_counts[BRACKET_PAIRS[opening]]

    @cached_property
    def has_imbalance(self) -> bool:
        counts = self._source.counts  # these are cheaper, and nearly every file ends here
        if all(counts[opening] == counts[closing] for opening, closing in BRACKET_PAIRS.items()):
            return False
        return any(map(self.get_surplus, BRACKET_PAIRS)) and not self.has_unequal_branches

    @cached_property
    def has_unequal_branches(self) -> bool:
        """Whether a branch of a conditional directive, or a macro, opens or closes a block of the code."""
        source, depth, previous_end = self._source, 0, 0
        open_depths: list[int] = []
        for indices in source.directives:
            depth += _count_net_braces(source.lexemes[previous_end : indices.start])
            name, previous_end = source.get_directive_name(indices), indices.stop
            if name == "define" and _count_net_braces(source.lexemes[indices.start : indices.stop]):
                return True
            if name.startswith(("el", "endif")) and open_depths and open_depths.pop() != depth:
                return True
            if name.startswith(("if", "el")):
                open_depths.append(depth)
        return False

    @cached_property
    def _code_counts(self) -> Counter[str]:
        source = self._source
        return source.counts - Counter(
            source.lexemes[index] for indices in source.directives for index in indices
        )

    @cached_property
    def _widths(self) -> list[int]:
        first_indices = np.flatnonzero(np.diff(self._source.lines, prepend=0))
        widths = [self._source.get_indentation_width(index) for index in first_indices.tolist()]
        return np.repeat(widths, np.diff(first_indices, append=len(self._source))).tolist()

    @cached_property
    def _starts_line(self) -> list[bool]:
        return (np.diff(self._source.lines, prepend=0) > 0).tolist()


def _compute_gain(counts: Mapping[str, int], changes: Counter[str]) -> int:
    gain = 0
    for opening, closing in BRACKET_PAIRS.items():
        surplus = counts[opening] - counts[closing]
        gain += abs(surplus) - abs(surplus + changes[opening] - changes[closing])
    return gain


def _count_net_braces(lexemes: list[str]) -> int:
    return lexemes.count("{") - lexemes.count("}")


def _iter_misindentations(entries: Iterable[tuple[str, int, bool]]) -> Iterator[bool]:
    """`entries` has each lexeme, the indentation of its line, and whether it starts that line."""
    block_widths: list[int] = []
    for lexeme, width, starts_line in entries:
        if not starts_line or lexeme in ("#", "{", "case", "default"):
            yield False
        elif not block_widths:
            yield width > 0 or lexeme == "}"
        else:
            yield width != block_widths[-1] if lexeme == "}" else width <= block_widths[-1]
        if lexeme == "{":
            block_widths.append(width)
        elif lexeme == "}" and block_widths:
            block_widths.pop()
