"""Omit, add and misspell tokens, as programmers do. Two special tokens are the labels of the first two.

The label `[PAD]` means that a token is extra, and `[mask]` that one is missing after it.
"""

import numpy as np

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.tokenization.rules import CLASS_NAMES
from hf_codenet.tokenization.slots import compute_extended_id, draw_extended_ids
from hf_codenet.tokenization.vocabulary import Vocabulary

# Rates are for each token, before a row's own factor.
_OMISSION_RATES = {"; } &": 0.025, ", ) { * else break return": 0.012, "( ] int ! - =": 0.006}
_OTHER_OMISSION_RATE = 0.002
_OMISSION_EXTENSION_FRACTIONS = (0.2, 0.08)  # that also take the next token, and the next two
_EXTRA_TOKEN_RATE = 0.003
_EXTRA_TOKENS = "; ; ) ) ) } } } , , ( { * & & = ] int int - && ."
_REPEATED_FRACTION = 0.25  # of extra tokens repeat a recent one
_MAX_REPEAT_DISTANCE = 6
_EXTRA_SEMICOLON_RATE = 0.006  # after `)`
_MISSPELLING_RATE = 0.003


class TokenEditor:
    """Each method takes `inputs` and `labels` of shape (batch, length), and `scales` of shape (batch, 1)."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._omission_rates = np.full(len(vocabulary), _OTHER_OMISSION_RATE)
        for tokens, rate in _OMISSION_RATES.items():
            self._omission_rates[vocabulary.encode_tokens(tokens.split())] = rate
        self._extra_token_ids = np.array(vocabulary.encode_tokens(_EXTRA_TOKENS.split()))
        # For each name or keyword, an extended id in the slot group of its misspellings; otherwise 0.
        self._word_ids = np.array(
            [
                compute_extended_id(token, "id") if token.isidentifier() and token not in CLASS_NAMES else 0
                for token in vocabulary.tokens
            ]
        )

    def apply(
        self, inputs: np.ndarray, labels: np.ndarray, scales: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the edited inputs and labels, padded to the longest edited row."""
        scales = scales * (labels != IGNORE_INDEX)
        inputs = self._misspell(inputs, labels, scales, rng)
        is_omitted = self._select_omissions(labels, scales, rng)
        precedes_gap = _shift_left(is_omitted) & ~is_omitted
        extra_ids = self._draw_extra_tokens(inputs, labels, scales * ~(is_omitted | precedes_gap), rng)
        # A masked or mutated token keeps its own label.
        labels = np.where(precedes_gap & (inputs == labels), self._vocabulary.mask_token_id, labels)
        is_kept = (inputs != self._vocabulary.pad_token_id) & ~is_omitted
        return self._rebuild_rows(inputs, labels, is_kept, extra_ids)

    def _misspell(
        self, inputs: np.ndarray, labels: np.ndarray, scales: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        vocabulary = self._vocabulary
        is_selected = (inputs == labels) & (rng.random(inputs.shape) < _MISSPELLING_RATE * scales)
        ids = inputs[is_selected]
        token_ids = vocabulary.to_token_ids(ids)
        is_extended_name = (ids != token_ids) & (token_ids == vocabulary.token_to_id["id"])
        word_ids = np.where(is_extended_name, ids, self._word_ids[token_ids])
        misspelt = inputs.copy()
        misspelt[is_selected] = np.where(word_ids, draw_extended_ids(word_ids, rng), ids)
        return misspelt

    def _select_omissions(
        self, labels: np.ndarray, scales: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        rates = self._omission_rates.take(labels, mode="clip") * scales  # an extended id gets the last rate
        rates[:, 0] = 0  # no token could carry the label
        draws = rng.random(labels.shape)
        is_omitted = draws < rates
        for distance, fraction in enumerate(_OMISSION_EXTENSION_FRACTIONS, 1):
            is_omitted[:, distance:] |= (draws < rates * fraction)[:, :-distance]
        return is_omitted & (labels != IGNORE_INDEX)

    def _draw_extra_tokens(
        self, inputs: np.ndarray, labels: np.ndarray, scales: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the id to insert after each position, or the padding id."""
        vocabulary = self._vocabulary
        extra_ids = np.full_like(inputs, vocabulary.pad_token_id)
        draws = rng.random(inputs.shape)
        rows, positions = np.divmod(np.flatnonzero(draws < _EXTRA_TOKEN_RATE * scales), inputs.shape[1])
        recent_positions = np.maximum(positions - rng.integers(_MAX_REPEAT_DISTANCE, size=len(rows)), 0)
        recent_ids = inputs[rows, recent_positions]
        is_repeated = (rng.random(len(rows)) < _REPEATED_FRACTION) & (recent_ids != vocabulary.mask_token_id)
        extra_ids[rows, positions] = np.where(
            is_repeated, recent_ids, rng.choice(self._extra_token_ids, len(rows))
        )
        follows_parenthesis = labels == vocabulary.token_to_id[")"]
        adds_semicolon = follows_parenthesis & (1 - draws < _EXTRA_SEMICOLON_RATE * scales)
        extra_ids[adds_semicolon] = vocabulary.token_to_id[";"]
        return extra_ids

    def _rebuild_rows(
        self, inputs: np.ndarray, labels: np.ndarray, is_kept: np.ndarray, extra_ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        pad_token_id = self._vocabulary.pad_token_id
        has_extra = extra_ids != pad_token_id
        end_positions = (is_kept.astype(np.int64) + has_extra).cumsum(1)
        shape = len(inputs), max(end_positions.max(), 1)
        new_inputs, new_labels = np.full(shape, pad_token_id), np.full(shape, IGNORE_INDEX)
        flat_ends = end_positions + shape[1] * np.arange(shape[0])[:, None]
        kept, added = (flat_ends - has_extra)[is_kept] - 1, flat_ends[has_extra] - 1
        new_inputs.ravel()[kept], new_labels.ravel()[kept] = inputs[is_kept], labels[is_kept]
        new_inputs.ravel()[added], new_labels.ravel()[added] = extra_ids[has_extra], pad_token_id
        return new_inputs, new_labels


def _shift_left(is_set: np.ndarray) -> np.ndarray:
    return np.pad(is_set[:, 1:], ((0, 0), (0, 1)))
