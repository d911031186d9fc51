"""Turn proposals, each with several choices, into proposals of one concrete lexeme."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.proposals import Choice, Proposal
from hf_codenet.tokenization.lexer import classify_lexeme

_NEAR_SPELLING_FACTOR = 30.0  # the model does not read spellings
_MIN_INSERTION_PROBABILITY = 0.1
_MIN_STRING_CHOICE_PROBABILITY = 0.25
_MIN_NEAR_SPELLING_LENGTH = 3  # any two shorter names are near each other


def select_choices(source: LexedSource, proposals: Iterable[Proposal]) -> list[Proposal]:
    """Keep the best replacement of each token, and each probable insertion as a proposal of its own."""
    selected = []
    for proposal in proposals:
        if proposal.kind == "insert":
            probability = to_probability(proposal.log_odds)
            selected += [
                proposal._replace(log_odds=to_log_odds(probability * choice.probability), choices=(choice,))
                for choice in proposal.choices
                if choice.lexeme and choice.probability >= _MIN_INSERTION_PROBABILITY
            ]
        elif _is_usable_choice(source, proposal, best := weigh_spellings(source, proposal)[0]):
            selected.append(proposal._replace(choices=(best,)))
    return sum_equivalent_proposals(source, selected)


def _is_usable_choice(source: LexedSource, proposal: Proposal, choice: Choice) -> bool:
    """Where the model fails to copy a rare string, it spreads that probability over unrelated tokens."""
    is_string = classify_lexeme(source.lexemes[proposal.lexeme_index]) == "string"
    return choice.lexeme is not None and (
        not is_string or choice.probability >= _MIN_STRING_CHOICE_PROBABILITY
    )


def weigh_spellings(source: LexedSource, proposal: Proposal) -> list[Choice]:
    """Return the choices, best first, with more weight on replacements that are spelt like the token."""
    found = source.get_lexeme(proposal.lexeme_index) if proposal.kind == "replace" else ""
    weights = [
        choice.probability * (_NEAR_SPELLING_FACTOR if is_near_spelling(found, choice.lexeme or "") else 1)
        for choice in proposal.choices
    ]
    total = 1 + sum(weights) - sum(choice.probability for choice in proposal.choices)
    choices = (Choice(choice.lexeme, weight / total) for choice, weight in zip(proposal.choices, weights))
    return sorted(choices, key=lambda choice: -choice.probability)


def is_near_spelling(found: str, expected: str) -> bool:
    """Return whether two words differ only in case, by a suffix, or by a typing error in four letters."""
    if not (found.isidentifier() and expected.isidentifier()):
        return False
    from rapidfuzz.distance import OSA

    if min(len(found), len(expected)) >= _MIN_NEAR_SPELLING_LENGTH and (
        found.startswith(expected) or expected.startswith(found)
    ):
        return found != expected
    length = max(len(found), len(expected))
    max_distance = min(max(length // 4, 1), 2) if length >= _MIN_NEAR_SPELLING_LENGTH else 0
    return OSA.distance(found.lower(), expected.lower()) <= max_distance


def get_result_key(source: LexedSource, proposal: Proposal) -> Hashable:
    """Equal for proposals that give the same lexemes, such as the deletion of either `)` of `))`."""
    index = proposal.lexeme_index
    if proposal.kind != "replace":
        lexeme = proposal.lexeme or source.lexemes[index]
        while source.get_lexeme(index - 1) == lexeme:
            index -= 1
    return proposal.kind, index, proposal.lexeme


def to_probability(log_odds: float) -> float:
    odds = math.exp(min(log_odds, 50))
    return odds / (1 + odds)


def to_log_odds(probability: float) -> float:
    return math.log(probability / max(1 - probability, 1e-9)) if probability > 0 else -math.inf


def sum_equivalent_proposals(source: LexedSource, proposals: list[Proposal]) -> list[Proposal]:
    """The model divides its probability among equivalent positions. Each gets the sum; the layout decides."""
    keys = [get_result_key(source, proposal) for proposal in proposals]
    sums: defaultdict[Hashable, float] = defaultdict(float)
    for key, proposal in zip(keys, proposals):
        sums[key] += to_probability(proposal.log_odds)
    return [
        proposal._replace(log_odds=max(proposal.log_odds, to_log_odds(min(sums[key], 0.99))))
        for key, proposal in zip(keys, proposals)
    ]
