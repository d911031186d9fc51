"""The data collator: from examples to padded and masked tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.errors import UserError, validate_range
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.tokenizer import extract_vocabulary
from hf_codenet.training.labels import LexemeLabels
from hf_codenet.training.masking import ClassTokenMasking, LexemeMasking, Masking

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
            if self.vocabulary.has_slots and value not in (default, lexeme_value):
                raise UserError(
                    f"`{name}` ({value}) applies only to class tokens, but `tokenizer` reads lexemes"
                )
        self._rates: dict[str, float] = {}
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
            masked_ids, labels = self.masking.replace_extended_ids(input_ids, columns["labels"])
            attention_mask = (masked_ids != pad_token_id) & is_visible
        else:
            if columns and self.masking.has_edits:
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
        if self.masking.labels_every_position and "labels" not in columns:
            batch["labels"] = LexemeLabels.create(
                batch["labels"], batch["input_ids"] == self.vocabulary.mask_token_id
            )
        return batch

    @property
    def masking(self) -> Masking:
        """It is rebuilt when a rate is changed, as by a callback that schedules one."""
        rates = {setting.name: getattr(self, setting.name) for setting in fields(Masking)[1:]}
        if rates != self._rates:
            masking_class = LexemeMasking if self.vocabulary.has_slots else ClassTokenMasking
            self._rates, self._masking = rates, masking_class(self.vocabulary, **rates)
        return self._masking

    def mask_tokens(
        self, input_ids: np.ndarray, rng: np.random.Generator, max_length: int, multiple: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and labels for a padded (batch, length) array."""
        return self.masking.mask_tokens(input_ids, rng, max_length, multiple or self.pad_to_multiple_of or 1)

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
