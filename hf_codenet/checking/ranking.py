"""From source texts to calibrated edits, each with the edits that it makes unnecessary."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hf_codenet.checking.balancing import add_balancing_edits
from hf_codenet.checking.brackets import BracketAnalysis
from hf_codenet.checking.choices import get_result_key, select_choices, to_log_odds, to_probability
from hf_codenet.checking.features import MAX_REPEAT_FEATURE, REPEAT_FEATURE_NAMES, FeatureExtractor, Features
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.ordinary_c import OrdinaryCFilter
from hf_codenet.checking.proposals import EditProposer, Proposal, ProposalLimits
from hf_codenet.modeling.calibration import Calibration
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.tokenization.vocabulary import EncodedText

# Calibration adds at most this to the model's log-odds, so a threshold rules most tokens out beforehand.
_MAX_LOG_ODDS_INCREASE = 2.5
_MAX_LOG_ODDS_INCREASE_WITHOUT_MAIN = 0.5  # the fitted weights lower the odds in such a file
_MIN_ALTERNATIVE_PROBABILITY = 0.1
_MIN_ALTERNATIVE_DECREASE = 2.0  # in log-odds, once the more probable edit is applied


@dataclass
class RankedProposal:
    proposal: Proposal
    probability: float
    completes_balance: bool = False
    alternatives: list["RankedProposal"] = field(default_factory=list)


def build_limits(threshold: float, top_count: int | None, has_main: bool = True) -> ProposalLimits:
    if top_count:
        return ProposalLimits(max_count=3 * max(top_count, 11))
    return ProposalLimits(min_log_odds=to_log_odds(threshold) - _get_max_increase(has_main))


def describe_proposals(
    proposer: EditProposer,
    source: LexedSource,
    encoded: EncodedText,
    proposals: list[Proposal],
    is_promising: Callable[[Proposal, Features], bool] | None = None,
) -> list[tuple[Proposal, Features]]:
    """Return the concrete proposals that can be reported, with their features."""
    brackets = BracketAnalysis(source)
    proposals = add_balancing_edits(select_choices(source, proposals), proposer, source, encoded, brackets)
    ordinary_c = OrdinaryCFilter(source, brackets)
    proposals = [proposal for proposal in proposals if not ordinary_c.is_ordinary(proposal)]
    return FeatureExtractor(source, encoded, brackets).extract_features(proposals, is_promising)


def compute_probability(calibration: Calibration, proposal: Proposal, features: Features) -> float:
    log_odds = math.fsum(calibration.check_weights.get(name, 0) * value for name, value in features.items())
    return to_probability(min(log_odds, get_max_log_odds(proposal, features)))


def _can_reach_threshold(
    calibration: Calibration, threshold: float, proposal: Proposal, features: Features
) -> bool:
    """`features` lacks those of repeats, so each is given its most favourable value."""
    names = (f"{proposal.kind}:{name}" for name in REPEAT_FEATURE_NAMES)
    best_repeats = {name: MAX_REPEAT_FEATURE for name in names if calibration.check_weights.get(name, 0) > 0}
    return compute_probability(calibration, proposal, features | best_repeats) >= threshold


def get_max_log_odds(proposal: Proposal, features: Features) -> float:
    """An edit that balances brackets is proposed whatever the model's odds."""
    if "balances_file" in features:
        return math.inf
    return proposal.log_odds + _get_max_increase(f"{proposal.kind}:has_no_main" not in features)


def _get_max_increase(has_main: bool) -> float:
    return _MAX_LOG_ODDS_INCREASE if has_main else _MAX_LOG_ODDS_INCREASE_WITHOUT_MAIN


class EditRanker:
    def __init__(self, model: MaskedLMPredictor) -> None:
        self._model = model
        self._proposer = EditProposer(model)

    def rank_edits(
        self,
        sources: Sequence[LexedSource],
        threshold: float,
        top_count: int | None = None,
        selections: Sequence[np.ndarray] | None = None,
    ) -> list[list[RankedProposal]]:
        """Return each source's edits, best first: those that reach `threshold`, or at least `top_count`."""
        limits = [build_limits(threshold, top_count, source.has_main) for source in sources]
        min_probability = 0 if top_count else threshold
        rankings = []
        for encoded, ranking in self._iter_rankings(sources, limits, min_probability, selections):
            reported = [entry for entry in ranking if entry.probability >= min_probability]
            rankings.append(self._group_alternatives(encoded, reported))
        return rankings

    def compute_top_probabilities(self, sources: Sequence[LexedSource], threshold: float) -> list[float]:
        """Return the probability of each source's best edit. One below `threshold` can be given as 0."""
        limits = [replace(build_limits(threshold, None, source.has_main), max_count=16) for source in sources]
        rankings = self._iter_rankings(sources, limits, threshold, None)
        return [ranking[0].probability if ranking else 0 for _, ranking in rankings]

    def _iter_rankings(
        self,
        sources: Sequence[LexedSource],
        limits_by_source: Sequence[ProposalLimits],
        threshold: float,
        selections: Sequence[np.ndarray] | None,
    ) -> Iterator[tuple[EncodedText, list[RankedProposal]]]:
        """`selections` has a mask of each source's lexemes. Sources with equal limits share their batches."""
        texts = [self._model.vocabulary.encode_text(source.lexemes) for source in sources]
        proposals: dict[int, list[Proposal]] = {}
        for limits in set(limits_by_source):
            indices = [index for index, candidate in enumerate(limits_by_source) if candidate == limits]
            is_selected = np.concatenate([selections[index] for index in indices]) if selections else None
            group = self._proposer.propose_edits([texts[index] for index in indices], limits, is_selected)
            proposals.update(zip(indices, group))
        for index, (source, encoded) in enumerate(zip(sources, texts)):
            yield encoded, self._calibrate(source, encoded, proposals[index], threshold)

    def _calibrate(
        self, source: LexedSource, encoded: EncodedText, proposals: list[Proposal], threshold: float
    ) -> list[RankedProposal]:
        calibration = self._model.calibration
        can_reach_threshold = partial(_can_reach_threshold, calibration, threshold) if threshold else None
        ranking = [
            RankedProposal(
                proposal,
                compute_probability(calibration, proposal, features),
                "completes_balance" in features,
            )
            for proposal, features in describe_proposals(
                self._proposer, source, encoded, proposals, can_reach_threshold
            )
        ]
        ranking.sort(key=lambda entry: -entry.probability)
        best_by_result = {get_result_key(source, entry.proposal): entry for entry in reversed(ranking)}
        return [entry for entry in ranking if best_by_result[get_result_key(source, entry.proposal)] is entry]

    def _group_alternatives(
        self, encoded: EncodedText, ranking: list[RankedProposal]
    ) -> list[RankedProposal]:
        """Move each edit that a more probable one removes into that one's `alternatives`."""
        pending = [entry for entry in ranking if entry.probability >= _MIN_ALTERNATIVE_PROBABILITY]
        improbable, grouped = ranking[len(pending) :], []
        radius = (self._model.max_length - 2) // 2
        while pending:
            entry, *pending = pending
            index = entry.proposal.lexeme_index
            start = max(min(index - radius, len(encoded.ids) - 2 * radius), 0)
            nearby = [
                other for other in pending if start < other.proposal.lexeme_index <= start + 2 * radius - 1
            ]
            if nearby:
                is_removed = self._find_removed(
                    encoded, range(start, start + 2 * radius), entry.proposal, nearby
                )
                entry.alternatives = [other for other, removed in zip(nearby, is_removed) if removed]
                pending = [other for other in pending if other not in entry.alternatives]
            # Edits that each balance the file are alternatives at any distance.
            rivals = [other for other in pending if entry.completes_balance and other.completes_balance]
            entry.alternatives += rivals
            pending = [other for other in pending if other not in rivals]
            grouped.append(entry)
        return grouped + improbable

    def _find_removed(
        self, encoded: EncodedText, window: range, applied: Proposal, others: list[RankedProposal]
    ) -> list[bool]:
        ids, offset = encoded.ids[window.start : window.stop], applied.lexeme_index - window.start
        inserted = [encoded.get_id(applied.lexeme)] if applied.lexeme else []
        ids[offset : offset + applied.removed_count] = inserted
        moved = []
        for proposal in (other.proposal for other in others):
            index = proposal.lexeme_index - window.start
            shift = (len(inserted) - applied.removed_count) * (index > offset)
            moved.append(proposal._replace(lexeme_index=index + shift))
        return [
            other.proposal.lexeme_index == applied.lexeme_index
            or log_odds < min(other.proposal.log_odds, 2) - _MIN_ALTERNATIVE_DECREASE
            for other, log_odds in zip(others, self._proposer.compute_log_odds(ids, moved))
        ]
