"""How each tokenization corrupts a padded (batch, length) array of ids into inputs and labels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.tokenization.sequences import round_up
from hf_codenet.tokenization.slots import assign_slots, compute_extended_id
from hf_codenet.tokenization.vocabulary import Vocabulary
from hf_codenet.training.mutation import LexemeMutator
from hf_codenet.training.token_edits import TokenEditor

# The fractions of a lexeme model's rows in each view. The others have slots for unknown lexemes only.
_CLASS_VIEW_FRACTION = 0.1
_NO_SLOT_VIEW_FRACTION = 0.08  # as the stock pipeline sees C
_ALL_SLOT_VIEW_FRACTION = 0.08  # names in the vocabulary get slots too
_UNMASKED_FRACTION = 0.15  # as `check` sees C


@dataclass(frozen=True)
class Masking:
    """`DataCollatorForCodeMLM` documents the rates."""

    vocabulary: Vocabulary
    mlm_probability: float
    mask_replace_prob: float
    random_replace_prob: float
    mutation_probability: float
    edit_fraction: float

    labels_every_position = False

    @property
    def has_edits(self) -> bool:
        return False

    def mask_tokens(
        self, input_ids: np.ndarray, rng: np.random.Generator, max_length: int, multiple: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and labels. A new length is rounded up to `multiple`, within `max_length`."""
        raise NotImplementedError

    def replace_extended_ids(
        self, input_ids: np.ndarray, labels: np.ndarray, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        return input_ids, labels

    def find_maskable_tokens(self, input_ids: np.ndarray) -> np.ndarray:
        return np.logical_and.reduce(
            [input_ids != token_id for token_id in self.vocabulary.special_token_ids]
        )


class ClassTokenMasking(Masking):
    """The notebook's recipe."""

    def mask_tokens(
        self, input_ids: np.ndarray, rng: np.random.Generator, max_length: int, multiple: int
    ) -> tuple[np.ndarray, np.ndarray]:
        is_maskable = self.find_maskable_tokens(input_ids)
        is_target = is_maskable & (rng.random(input_ids.shape, np.float32) < self.mlm_probability)
        if self.mlm_probability and is_maskable.any() and not is_target.any():  # the mean loss would be NaN
            is_target.flat[rng.choice(np.flatnonzero(is_maskable))] = True
        return self._replace_targets(input_ids, is_target, rng), np.where(is_target, input_ids, IGNORE_INDEX)

    def _replace_targets(
        self, input_ids: np.ndarray, is_target: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        target_ids = input_ids[is_target]
        replacement_draws = rng.random(len(target_ids))
        random_ids = self._non_special_token_ids[
            rng.integers(len(self._non_special_token_ids), size=len(target_ids))
        ]
        use_mask = replacement_draws < self.mask_replace_prob
        use_random = replacement_draws < self.mask_replace_prob + self.random_replace_prob
        masked_ids = input_ids.copy()
        masked_ids[is_target] = np.select(
            [use_mask, use_random], [self.vocabulary.mask_token_id, random_ids], target_ids
        )
        return masked_ids

    @cached_property
    def _non_special_token_ids(self) -> np.ndarray:
        return np.array(list(self.vocabulary.token_to_id.values()))


class LexemeMasking(Masking):
    """Views, masks, mutations and edits."""

    labels_every_position = True

    @property
    def has_edits(self) -> bool:
        return self.edit_fraction > 0

    def mask_tokens(
        self, input_ids: np.ndarray, rng: np.random.Generator, max_length: int, multiple: int
    ) -> tuple[np.ndarray, np.ndarray]:
        inputs, labels = self._corrupt_lexemes(input_ids, self.find_maskable_tokens(input_ids), rng)
        length = min(round_up(inputs.shape[1], multiple), max_length)
        inputs = resize_rows(inputs, length, self.vocabulary.pad_token_id)
        return self.replace_extended_ids(inputs, resize_rows(labels, length, IGNORE_INDEX), rng)

    def replace_extended_ids(
        self, input_ids: np.ndarray, labels: np.ndarray, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Assign slots from the inputs alone. A label that is not visible becomes its class token."""
        slots = assign_slots(input_ids, rng)
        return self.vocabulary.to_token_ids(input_ids, slots), self.vocabulary.to_token_ids(labels, slots)

    def _corrupt_lexemes(
        self, input_ids: np.ndarray, is_maskable: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        vocabulary, row_shape = self.vocabulary, (len(input_ids), 1)
        token_ids = vocabulary.to_token_ids(input_ids)
        class_ids = vocabulary.class_token_ids[token_ids]
        view_limits = np.cumsum([_CLASS_VIEW_FRACTION, _NO_SLOT_VIEW_FRACTION, _ALL_SLOT_VIEW_FRACTION])
        views = np.searchsorted(view_limits, rng.random(row_shape))
        is_class_view = (views == 0) | (class_ids == input_ids).all(1, keepdims=True)
        original_ids = input_ids.copy()
        for is_in_view, view_ids in ((views == 1, token_ids), (is_class_view, class_ids)):
            original_ids[is_in_view[:, 0]] = view_ids[is_in_view[:, 0]]
        all_slot_rows = np.flatnonzero((views == 2) & ~is_class_view)
        original_ids[all_slot_rows] = np.where(
            input_ids[all_slot_rows] < len(vocabulary),
            self._extended_name_ids[token_ids[all_slot_rows]],
            input_ids[all_slot_rows],
        )

        mutation_probabilities = rng.uniform(0, 2 * self.mutation_probability, row_shape) * ~is_class_view
        mutated_ids = self._mutator.mutate(original_ids, mutation_probabilities, rng)
        is_masked_row = is_class_view | (rng.random(row_shape) >= _UNMASKED_FRACTION)
        mask_probabilities = rng.uniform(0, 2 * self.mlm_probability, row_shape) * is_masked_row
        is_masked = is_maskable & (rng.random(input_ids.shape) < mask_probabilities)
        masked_ids = np.where(is_masked, vocabulary.mask_token_id, mutated_ids)
        labels = np.where(is_maskable, original_ids, IGNORE_INDEX)
        if not self.edit_fraction:
            return masked_ids, labels
        is_edited_row = ~is_class_view & (rng.random(row_shape) < self.edit_fraction)
        return self._editor.apply(masked_ids, labels, rng.uniform(0, 2, row_shape) * is_edited_row, rng)

    @cached_property
    def _mutator(self) -> LexemeMutator:
        return LexemeMutator(self.vocabulary)

    @cached_property
    def _editor(self) -> TokenEditor:
        return TokenEditor(self.vocabulary)

    @cached_property
    def _extended_name_ids(self) -> np.ndarray:
        """Maps each name in the vocabulary to an extended id, and any other id to itself."""
        vocabulary, ids = self.vocabulary, np.arange(len(self.vocabulary))
        for token, token_id in vocabulary.token_to_id.items():
            if token != "id" and vocabulary.class_token_ids[token_id] == vocabulary.token_to_id["id"]:
                ids[token_id] = compute_extended_id(token, "id")
        return ids


def resize_rows(array: np.ndarray, length: int, padding_value: int) -> np.ndarray:
    """Truncate or right-pad each row to `length`."""
    if array.shape[1] >= length:
        return np.ascontiguousarray(array[:, :length])
    return np.pad(array, ((0, 0), (0, length - array.shape[1])), constant_values=padding_value)
