"""The data collator: the notebook's masking recipe, and the lexeme model's views and mutations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.errors import UserError, validate_range
from hf_codenet.tokenization.sequences import TokenSequences, round_up
from hf_codenet.tokenization.slots import assign_slots, compute_extended_id
from hf_codenet.tokenization.tokenizer import extract_vocabulary
from hf_codenet.training.labels import LexemeLabels
from hf_codenet.training.mutation import LexemeMutator
from hf_codenet.training.token_edits import TokenEditor

# The fractions of a lexeme model's rows in each view. The others have slots for unknown lexemes only.
_CLASS_VIEW_FRACTION = 0.1
_NO_SLOT_VIEW_FRACTION = 0.08  # as the stock pipeline sees C
_ALL_SLOT_VIEW_FRACTION = 0.08  # names in the vocabulary get slots too
_UNMASKED_FRACTION = 0.15  # as `check` sees C
# The columns other than `input_ids` that reach the model.
_PADDING_VALUES = {"labels": IGNORE_INDEX, "attention_mask": 0, "token_type_ids": 0, "position_ids": 0}


@dataclass
class DataCollatorForCodeMLM:
    """Pads and masks a batch, for the stock `Trainer` or `CodeMLMTrainer`.

    Special tokens are never targets or random replacements, and every batch has at least one target.
    Examples that already have `labels` are only padded. A token that an example's `attention_mask` hides
    is treated as padding; its `token_type_ids` and `position_ids` are passed on.

    With a lexeme tokenizer, each row is masked at its own rate, from 0 to twice `mlm_probability`. Some
    lexemes are also mutated, and every position has its original lexeme as its label. In some rows, tokens
    are omitted, added or misspelt: an extra token has the label `[PAD]`, and one before a gap `[mask]`.

    Args:
        tokenizer: A fast tokenizer, such as one from `build_tokenizer`.
        mlm_probability: The fraction of tokens selected as targets.
        mask_replace_prob: For class tokens, the fraction of targets replaced by the mask token.
        random_replace_prob: For class tokens, the fraction of targets replaced by a random token. The others
            are unchanged.
        mutation_probability: For a lexeme tokenizer, the mean fraction of lexemes that are mutated.
        pad_to_multiple_of: Round the padded length up to a multiple of this.
        seed: The seed of the collator's own generator. By default masks follow torch's generator.
        edit_fraction: For a lexeme tokenizer, the fraction of rows with omitted, extra and misspelt tokens.

    Raises:
        UserError: If a probability is out of range, or one for class tokens is set with a lexeme tokenizer.

    Example:
        >>> collator = DataCollatorForCodeMLM(tokenizer)
        >>> sorted(collator([tokenizer("int x;"), tokenizer("x = y + 1;")]))
        ['attention_mask', 'input_ids', 'labels']
    """

    tokenizer: PreTrainedTokenizerBase
    mlm_probability: float = 0.15
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    mutation_probability: float = 0.02
    pad_to_multiple_of: int | None = None
    seed: int | None = None
    edit_fraction: float = 0.5

    def __post_init__(self) -> None:
        validate_range("mlm_probability", self.mlm_probability, 0, 1)
        validate_range("mask_replace_prob", self.mask_replace_prob, 0, 1)
        validate_range(
            "random_replace_prob", self.random_replace_prob, 0, round(1 - self.mask_replace_prob, 9)
        )
        validate_range("mutation_probability", self.mutation_probability, 0, 0.1)
        validate_range("edit_fraction", self.edit_fraction, 0, 1)
        self.vocabulary = extract_vocabulary(self.tokenizer)
        for name, lexeme_value in (("mask_replace_prob", 1), ("random_replace_prob", 0)):
            value, default = getattr(self, name), getattr(DataCollatorForCodeMLM, name)
            if self.vocabulary.tokenization == "lexeme" and value not in (default, lexeme_value):
                raise UserError(
                    f"`{name}` ({value}) applies only to class tokens, but `tokenizer` reads lexemes"
                )
        self._non_special_token_ids = np.array(list(self.vocabulary.token_to_id.values()))
        self._call_count = 0

    def __call__(self, examples: Sequence[Mapping[str, Any] | Sequence[int]]) -> dict[str, torch.Tensor]:
        """Return `input_ids`, `attention_mask` and `labels`, each of shape (batch, length)."""
        rows = [example if isinstance(example, Mapping) else {"input_ids": example} for example in examples]
        if "input_ids" not in rows[0]:
            raise UserError(
                f"examples need an input_ids column, but have {sorted(rows[0])}; tokenize them first"
            )
        pad_token_id = self.vocabulary.pad_token_id
        columns = {
            name: self._pad([row[name] for row in rows], padding_value)
            for name, padding_value in (_PADDING_VALUES | {"input_ids": pad_token_id}).items()
            if name in rows[0]
        }
        input_ids, is_visible = columns.pop("input_ids"), columns.pop("attention_mask", 1) != 0
        if "token_type_ids" in columns and not columns["token_type_ids"].any():
            del columns["token_type_ids"]  # the model's default
        if "labels" in columns:
            masked_ids, labels = self._replace_extended_ids(input_ids, columns["labels"], None)
            attention_mask = (masked_ids != pad_token_id) & is_visible
        else:
            if columns and self.has_edits:
                raise UserError(
                    f"edits move tokens, so examples with {', '.join(columns)} need `edit_fraction` 0, "
                    f"not {self.edit_fraction}"
                )
            max_length = max(self.tokenizer.model_max_length, input_ids.shape[1])
            visible_ids = np.where(is_visible, input_ids, pad_token_id)
            masked_ids, labels = self.mask_tokens(visible_ids, self._create_generator(), max_length)
            attention_mask = masked_ids != pad_token_id
        arrays = {
            "input_ids": masked_ids,
            "attention_mask": attention_mask.astype(np.int64),
            "labels": labels,
        }
        batch = {name: torch.from_numpy(array) for name, array in (columns | arrays).items()}
        if self.vocabulary.tokenization == "lexeme" and "labels" not in columns:
            batch["labels"] = LexemeLabels.create(
                batch["labels"], batch["input_ids"] == self.vocabulary.mask_token_id
            )
        return batch

    @property
    def has_edits(self) -> bool:
        return self.vocabulary.tokenization == "lexeme" and self.edit_fraction > 0

    def mask_tokens(
        self, input_ids: np.ndarray, rng: np.random.Generator, max_length: int, multiple: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and labels for a padded (batch, length) array.

        Edits change the length, which is then rounded up to `multiple` and truncated to `max_length`.
        """
        is_maskable = self.find_maskable_tokens(input_ids)
        if self.vocabulary.tokenization == "lexeme":
            inputs, labels = self._corrupt_lexemes(input_ids, is_maskable, rng)
            length = min(round_up(inputs.shape[1], multiple or self.pad_to_multiple_of or 1), max_length)
            inputs = resize_rows(inputs, length, self.vocabulary.pad_token_id)
            return self._replace_extended_ids(inputs, resize_rows(labels, length, IGNORE_INDEX), rng)
        is_target = is_maskable & (rng.random(input_ids.shape, np.float32) < self.mlm_probability)
        if self.mlm_probability and is_maskable.any() and not is_target.any():  # the mean loss would be NaN
            is_target.flat[rng.choice(np.flatnonzero(is_maskable))] = True
        return self._replace_targets(input_ids, is_target, rng), np.where(is_target, input_ids, IGNORE_INDEX)

    def find_maskable_tokens(self, input_ids: np.ndarray) -> np.ndarray:
        return np.logical_and.reduce(
            [input_ids != token_id for token_id in self.vocabulary.special_token_ids]
        )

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

    def _replace_extended_ids(
        self, input_ids: np.ndarray, labels: np.ndarray, rng: np.random.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Assign slots from the inputs alone. A label that is not visible becomes its class token."""
        if self.vocabulary.tokenization != "lexeme":
            return input_ids, labels
        slots = assign_slots(input_ids, rng)
        return self.vocabulary.to_token_ids(input_ids, slots), self.vocabulary.to_token_ids(labels, slots)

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

    def _pad(self, rows: list[Any], padding_value: int) -> np.ndarray:
        sequences = TokenSequences.from_lists(
            [row.tolist() if hasattr(row, "tolist") else row for row in rows]
        )
        padded = sequences.pad_to_array(padding_value, self.pad_to_multiple_of or 1)
        # Rounding up must not exceed the model's positions.
        return np.ascontiguousarray(
            padded[:, : max(self.tokenizer.model_max_length, sequences.lengths.max())]
        )

    def _create_generator(self) -> np.random.Generator:
        self._call_count += 1
        if self.seed is None:
            return np.random.default_rng(int(torch.randint(2**62, ())))
        # Each data loader worker has its own copy of the collator, and a new seed in each epoch.
        worker = torch.utils.data.get_worker_info()
        return np.random.default_rng([self.seed, worker.seed if worker else 0, self._call_count])


def resize_rows(array: np.ndarray, length: int, padding_value: int) -> np.ndarray:
    """Truncate or right-pad each row to `length`."""
    if array.shape[1] >= length:
        return np.ascontiguousarray(array[:, :length])
    return np.pad(array, ((0, 0), (0, length - array.shape[1])), constant_values=padding_value)
