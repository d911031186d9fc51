"""Propose the edits that balance a file's brackets. The model cannot count them beyond a few lines."""

from collections.abc import Iterator

import numpy as np

from hf_codenet.checking.brackets import BracketAnalysis
from hf_codenet.checking.edits import EditKind, is_operand_end
from hf_codenet.checking.lexed_source import BRACKET_PAIRS, LexedSource
from hf_codenet.checking.proposals import Choice, EditProposer, Proposal
from hf_codenet.tokenization.vocabulary import EncodedText

_MAX_BRACE_POSITIONS = 200
_BRACE_PROPOSALS_PER_KIND = 4
_MAX_STATEMENT_LENGTH = 200


def add_balancing_edits(
    proposed: list[Proposal],
    proposer: EditProposer,
    source: LexedSource,
    encoded: EncodedText,
    brackets: BracketAnalysis,
) -> list[Proposal]:
    """An added edit has the model's log-odds for its position, and a choice of probability 0."""
    if not brackets.has_imbalance:
        return proposed
    proposals = list(_iter_brace_edits(source, brackets))
    for opening in filter(brackets.get_surplus, "(["):
        proposals += _iter_statement_edits(source, opening)
    proposals = [proposal for proposal in proposals if brackets.compute_file_gain(proposal) > 0]
    known = {(proposal.kind, proposal.lexeme_index, proposal.lexeme) for proposal in proposed}
    proposals = [p for p in proposals if (p.kind, p.lexeme_index, p.lexeme) not in known]
    log_odds = proposer.compute_log_odds(encoded.ids, proposals)
    return proposed + [proposal._replace(log_odds=value) for proposal, value in zip(proposals, log_odds)]


def _build_proposal(kind: EditKind, index: int, lexeme: str = "") -> Proposal:
    return Proposal(kind, index, -np.inf, (Choice(lexeme, 0.0),))


def _iter_brace_edits(source: LexedSource, brackets: BracketAnalysis) -> Iterator[Proposal]:
    """Yield those that agree best with the indentation, from around the first line that contradicts it."""
    if not (surplus := brackets.get_surplus("{")):
        return
    extra, missing, predecessors = ("{", "}", (";", "}")) if surplus > 0 else ("}", "{", (")", "else"))
    deletions = [_build_proposal("delete", i) for i, lexeme in enumerate(source.lexemes) if lexeme == extra]
    insertions = [
        _build_proposal("insert", index + 1, missing)
        for index, lexeme in enumerate(source.lexemes)
        if lexeme in predecessors and source.is_line_start(index + 1)
    ]
    first_index = brackets.find_first_misindented_index()
    for proposals in (deletions, insertions):
        proposals.sort(key=lambda proposal: abs(proposal.lexeme_index - first_index))
        yield from sorted(proposals[:_MAX_BRACE_POSITIONS], key=brackets.count_misindented_lines)[
            :_BRACE_PROPOSALS_PER_KIND
        ]


def _iter_statement_edits(source: LexedSource, opening: str) -> Iterator[Proposal]:
    closing = BRACKET_PAIRS[opening]
    for index in _find_unbalanced_statement(source, opening)[-_MAX_STATEMENT_LENGTH:]:
        lexeme, following = source.lexemes[index], source.get_lexeme(index + 1)
        if lexeme in (opening, closing):
            yield _build_proposal("delete", index)
        if is_operand_end(lexeme) and (
            following in (";", "{", ",", "&&", "||") or source.is_line_start(index + 1)
        ):
            yield _build_proposal("insert", index + 1, closing)
        if opening == "(" and lexeme in ("if", "while", "return", "=", "&&", "||"):
            yield _build_proposal("insert", index + 1, opening)


def _find_unbalanced_statement(source: LexedSource, opening: str) -> range:
    """Return the first run of lines that ends a statement or starts a block with such a bracket unmatched."""
    start, depth = 0, 0
    for index, lexeme in enumerate(source.lexemes):
        depth += (lexeme == opening) - (lexeme == BRACKET_PAIRS[opening])
        if source.is_line_start(index + 1):
            if depth < 0 or (depth and lexeme in (";", "{")):
                return range(start, index + 1)
            start = start if depth else index + 1
    return range(start, len(source)) if depth else range(0)
