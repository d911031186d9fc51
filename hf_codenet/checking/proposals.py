"""The model's edits. One unmasked pass finds wrong and extra tokens and gaps, and a second fills the gaps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hf_codenet.checking.edits import Edit, EditKind, build_edit
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.modeling.predictor import MaskedLMPredictor, PredictionBatch
from hf_codenet.tokenization.schemes import (
    LEXEME_TOKENIZATION,
)
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.vocabulary import EncodedText

KINDS: tuple[EditKind, ...] = ("replace", "delete", "insert")
_WINDOWS_PER_CHUNK = 256
_GAP_WINDOW_LENGTH = 128
# The alternatives of a token rarely add up to more than e^2 times the most probable one.
_SUM_TO_MAXIMUM_MARGIN = 2.0


class Choice(NamedTuple):
    lexeme: str | None  # `None` for one that the model cannot spell, and empty for a deletion
    probability: float  # given that the proposal's kind and index are right


class Proposal(NamedTuple):
    """A lexeme to replace or delete, or to insert another before."""

    kind: EditKind
    lexeme_index: int
    log_odds: float
    choices: tuple[Choice, ...]  # most probable first

    @property
    def lexeme(self) -> str:
        return self.choices[0].lexeme or ""

    @property
    def removed_count(self) -> int:
        return int(self.kind != "insert")

    @property
    def predicting_index(self) -> int:
        """A gap is predicted at the token before it."""
        return self.lexeme_index - (self.kind == "insert")

    def to_edit(self, source: LexedSource) -> Edit:
        return build_edit(source, self.lexeme_index, self.removed_count, self.lexeme)


@dataclass(frozen=True)
class ProposalLimits:
    """Bounds on the proposals for one file."""

    min_log_odds: float = -np.inf
    max_count: int | None = None
    gaps_per_window: int = 4  # each costs a pass
    min_gap_log_odds: float = -7.0
    choice_count: int = 8


class _Predictions(NamedTuple):
    """Arrays with one row for each token that can have a proposal."""

    flat_indices: np.ndarray
    log_odds: np.ndarray  # (token_count, len(KINDS))
    choice_ids: np.ndarray  # (token_count, choice_count); token ids, or extended ids
    choice_probabilities: np.ndarray


class EditProposer:
    def __init__(self, model: MaskedLMPredictor) -> None:
        LEXEME_TOKENIZATION.validate_vocabulary(model.vocabulary)
        self.model = model

    def propose_edits(
        self, texts: Sequence[EncodedText], limits: ProposalLimits, is_selected: np.ndarray | None = None
    ) -> list[list[Proposal]]:
        """Return each text's proposals, most probable first. `is_selected` spans the lexemes of all texts."""
        files = TokenSequences.from_lists([text.ids for text in texts])
        is_selected = np.ones(len(files.ids), bool) if is_selected is None else is_selected
        chunks = list(self._iter_predictions(files, is_selected, limits))
        if not chunks:
            return [[] for _ in texts]
        predictions = _Predictions(*map(np.concatenate, zip(*chunks)))
        order = np.argsort(predictions.flat_indices)
        boundaries = np.searchsorted(predictions.flat_indices[order], files.start_offsets[1:])
        proposals = [
            self._select_proposals(text, _Predictions(*(array[rows] for array in predictions)), start, limits)
            for text, rows, start in zip(texts, np.split(order, boundaries), files.start_offsets.tolist())
        ]
        self._fill_gaps(texts, proposals, limits.choice_count)
        return proposals

    def compute_log_odds(self, ids: Sequence[int], proposals: Sequence[Proposal]) -> list[float]:
        """Return the log-odds of each proposal's kind of edit at its index in `ids`."""
        positions = np.clip([proposal.predicting_index for proposal in proposals], 0, len(ids) - 1).astype(
            int
        )
        is_selected, log_odds = np.isin(np.arange(len(ids)), positions), np.empty((len(ids), len(KINDS)))
        for batch in self._iter_predictions(
            TokenSequences.from_lists([ids]), is_selected, ProposalLimits(choice_count=1)
        ):
            log_odds[batch.flat_indices] = batch.log_odds
        return list(log_odds[positions, [KINDS.index(proposal.kind) for proposal in proposals]].tolist())

    def _iter_predictions(
        self, files: TokenSequences, is_selected: np.ndarray, limits: ProposalLimits
    ) -> Iterator[_Predictions]:
        """Only the windows that own a selected token are computed. Windows do not depend on the selection."""
        model, min_margin = self.model, limits.min_log_odds - _SUM_TO_MAXIMUM_MARGIN
        for windows in files.split_with_context(model.max_length).split_into_chunks(_WINDOWS_PER_CHUNK):
            window_indices, positions, flat_indices = windows.locate_owned_tokens(is_selected)
            for batch in model.predict_unmasked(windows.sequences, positions, window_indices, min_margin):
                if len(batch.target_indices):
                    yield _summarize_batch(
                        batch, flat_indices[batch.target_indices], files.ids, limits.choice_count
                    )

    def _select_proposals(
        self, text: EncodedText, predictions: _Predictions, start_offset: int, limits: ProposalLimits
    ) -> list[Proposal]:
        log_odds = predictions.log_odds
        gap_log_odds = log_odds[:, KINDS.index("insert")]
        gap_count = limits.gaps_per_window * max(len(text.ids) // self.model.max_length, 1)
        gap_log_odds[np.argsort(-gap_log_odds)[gap_count:]] = -np.inf
        gap_log_odds[gap_log_odds < limits.min_gap_log_odds] = -np.inf

        order = np.argsort(-log_odds, axis=None, kind="stable")[: limits.max_count]
        order = order[log_odds.ravel()[order] > limits.min_log_odds]
        proposals = []
        for row, column in zip(*(indices.tolist() for indices in np.unravel_index(order, log_odds.shape))):
            kind = KINDS[column]
            choices: tuple[Choice, ...] = (Choice("", 1.0),)
            if kind == "replace":
                choices = self._build_choices(
                    text, predictions.choice_ids[row], predictions.choice_probabilities[row]
                )
            index = int(predictions.flat_indices[row]) - start_offset + (kind == "insert")
            proposals.append(Proposal(kind, index, float(log_odds[row, column]), choices))
        return proposals

    def _fill_gaps(
        self, texts: Sequence[EncodedText], proposals: list[list[Proposal]], choice_count: int
    ) -> None:
        """Give each insertion its choices, in place."""
        vocabulary, length = self.model.vocabulary, min(_GAP_WINDOW_LENGTH, self.model.max_length) - 1
        gaps, windows, positions = [], [], []
        for text_index, (text, text_proposals) in enumerate(zip(texts, proposals)):
            for rank, (kind, index, _, _) in enumerate(text_proposals):
                if kind == "insert":
                    start = max(min(index - length // 2, len(text.ids) - length), 0)
                    after = text.ids[index : start + length]
                    windows.append([*text.ids[start:index], vocabulary.mask_token_id, *after])
                    positions.append(index - start)
                    gaps.append((text_index, rank))
        if not gaps:
            return
        sequences = TokenSequences.from_lists(windows)
        for batch in self.model.predict_positions(
            sequences, np.array(positions), tokenization=LEXEME_TOKENIZATION
        ):
            token_ids = batch.get_top_k_ids(choice_count)
            probabilities = np.exp(batch.get_log_probabilities(token_ids))
            for gap_index, *choice_arrays in zip(
                batch.target_indices, batch.to_lexeme_ids(token_ids), probabilities
            ):
                text_index, rank = gaps[gap_index]
                choices = self._build_choices(texts[text_index], *choice_arrays)
                proposals[text_index][rank] = proposals[text_index][rank]._replace(choices=choices)

    def _build_choices(
        self, text: EncodedText, ids: np.ndarray, probabilities: np.ndarray
    ) -> tuple[Choice, ...]:
        return tuple(map(Choice, map(text.get_spelling, ids.tolist()), probabilities.tolist()))


def _summarize_batch(
    batch: PredictionBatch, flat_indices: np.ndarray, ids: np.ndarray, choice_count: int
) -> _Predictions:
    vocabulary, rows = batch.vocabulary, np.arange(len(flat_indices))
    log_probabilities, found_ids = batch.log_probabilities, batch.to_token_ids(ids[flat_indices])
    unchanged = np.exp(log_probabilities[rows, found_ids], dtype=np.float64)
    extra, gap = np.exp(
        log_probabilities[:, [vocabulary.pad_token_id, vocabulary.mask_token_id]], dtype=np.float64
    ).T
    log_probabilities[rows, found_ids] = -np.inf
    log_probabilities[:, list(vocabulary.special_token_ids)] = -np.inf
    # Summing the alternatives keeps small probabilities exact, unlike 1 - p in float32.
    probabilities = np.maximum(np.stack([np.exp(log_probabilities).sum(1), extra, gap], 1), 1e-30)
    complements = unchanged[:, None] + probabilities @ (1 - np.eye(len(KINDS)))
    choice_ids = batch.get_top_k_ids(choice_count)
    return _Predictions(
        flat_indices,
        np.log(probabilities / complements),
        batch.to_lexeme_ids(choice_ids),
        np.exp(batch.get_log_probabilities(choice_ids)) / probabilities[:, :1],
    )
