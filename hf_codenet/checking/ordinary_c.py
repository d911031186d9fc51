"""The model sees neither line ends nor macros' expansions. These rules recognize the C that this misleads."""

from functools import cached_property

from hf_codenet.checking.brackets import BracketAnalysis
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.proposals import Proposal

_STATEMENT_BOUNDARIES = ("", ";", "{", "}", ")", ":", "else", "do")


class OrdinaryCFilter:
    def __init__(self, source: LexedSource, brackets: BracketAnalysis) -> None:
        self._source, self._brackets = source, brackets

    def is_ordinary(self, proposal: Proposal) -> bool:
        """Return whether the code that `proposal` would edit is valid as it is."""
        source, index = self._source, proposal.lexeme_index
        changed_brackets = self._brackets.get_changed_brackets(proposal)
        directive = source.get_directive(proposal.predicting_index)
        if directive and directive != "include":
            # A directive can hold any fragment. Only `#define N 10;` is a frequent mistake.
            ends_constant = proposal.kind == "delete" and self._ends_constant_definition(index)
            return not ends_constant and (proposal.kind != "replace" or bool(changed_brackets))
        if changed_brackets:
            has_uncertain_braces = (
                bool(changed_brackets.keys() & {"{", "}"}) and self._brackets.has_unequal_branches
            )
            return has_uncertain_braces or self._brackets.compute_file_gain(proposal) < 0
        return proposal.kind == "insert" and proposal.lexeme in (";", ",") and self._follows_macro(index)

    def _ends_constant_definition(self, index: int) -> bool:
        source = self._source
        is_last = source.lexemes[index] == ";" and source.is_line_start(index + 1)
        return is_last and source.get_lexeme(index - 3) == "define"

    def _follows_macro(self, index: int) -> bool:
        """Return whether a macro that is a complete statement, or an attribute, ends before `index`."""
        source, name_index = self._source, index - 1
        if source.lexemes[name_index] == ")":
            name_index = (source.find_opening_bracket(name_index, "(") or 0) - 1
        name = source.get_lexeme(name_index)
        if not (name in self._macro_names or (name.isidentifier() and name.isupper() and len(name) > 2)):
            return False
        previous = source.get_lexeme(name_index - 1)
        starts_statement = previous in _STATEMENT_BOUNDARIES or bool(source.get_directive(name_index - 1))
        return starts_statement or (source.is_line_start(name_index) and previous.isidentifier())

    @cached_property
    def _macro_names(self) -> set[str]:
        source = self._source
        definitions = (
            indices for indices in source.directives if source.get_directive_name(indices) == "define"
        )
        return {source.get_lexeme(indices.start + 2) for indices in definitions}
