"""The model's edits as candidates: every choice of every proposal, by calibrated probability."""

import math
from collections.abc import Iterator

import numpy as np

from hf_codenet.checking.balancing import add_balancing_edits
from hf_codenet.checking.brackets import BracketAnalysis
from hf_codenet.checking.choices import sum_equivalent_proposals, to_log_odds, to_probability, weigh_spellings
from hf_codenet.checking.features import FeatureExtractor
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.proposals import Choice, EditProposer, Proposal, ProposalLimits
from hf_codenet.checking.ranking import compute_probability
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.repairing.versions import Change

_UNBALANCED_COST = 6.0
_MIN_CHOICE_PROBABILITY = 1e-3


class ModelEdits:
    def __init__(self, model: MaskedLMPredictor) -> None:
        self._model = model
        self._proposer = EditProposer(model)

    def propose_changes(
        self, source: LexedSource, limits: ProposalLimits, is_selected: np.ndarray | None = None
    ) -> dict[Change, float]:
        """Return the cost of each change."""
        encoded = self._model.vocabulary.encode_text(source.lexemes)
        (proposals,) = self._proposer.propose_edits([encoded], limits, is_selected)
        groups = [group for proposal in proposals for group in _iter_choice_groups(source, proposal)]
        brackets, costs = BracketAnalysis(source), {}
        groups = add_balancing_edits(
            sum_equivalent_proposals(source, groups), self._proposer, source, encoded, brackets
        )
        for group, features in FeatureExtractor(source, encoded, brackets).extract_features(groups):
            cost = -math.log(compute_probability(self._model.calibration, group, features))
            for choice in group.choices:
                is_unbalanced = brackets.compute_file_gain(group._replace(choices=(choice,))) < 0
                choice_cost = -math.log(choice.probability) if group.kind == "replace" else 0
                change = Change(group.lexeme_index, group.removed_count, choice.lexeme or "")
                costs[change] = cost + choice_cost + _UNBALANCED_COST * is_unbalanced
        return costs


def _iter_choice_groups(source: LexedSource, proposal: Proposal) -> Iterator[Proposal]:
    """Yield proposals of concrete choices. The replacements of a token share one calibration."""
    choices: list[Choice] = [
        choice
        for choice in weigh_spellings(source, proposal)
        if choice.lexeme is not None and choice.probability > _MIN_CHOICE_PROBABILITY
    ]
    if proposal.kind == "insert":
        for choice in choices:
            log_odds = to_log_odds(to_probability(proposal.log_odds) * choice.probability)
            yield proposal._replace(log_odds=log_odds, choices=(choice,))
    elif choices:
        yield proposal._replace(choices=tuple(choices))
