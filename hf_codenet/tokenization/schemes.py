"""`Tokenization`: everything in which class tokens and lexemes differ."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from typing import ClassVar

import numpy as np

from hf_codenet.constants import TokenizationName
from hf_codenet.errors import UserError, validate_choice
from hf_codenet.tokenization.rules import CLASS_TOKENS
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.slots import NO_LEXEME, SlotAssignment, assign_slots
from hf_codenet.tokenization.vocabulary import Vocabulary

TokenCounter = Callable[[], Counter[str]]


class Tokenization(ABC):
    name: ClassVar[TokenizationName]
    has_spellings: ClassVar[bool]  # whether it needs C source, and can give source text back

    @abstractmethod
    def build_vocabulary(
        self, count_tokens: TokenCounter, size: int, base: Vocabulary | None = None
    ) -> Vocabulary:
        """Return the vocabulary of a new model, or of one that continues from a model with `base`."""

    @abstractmethod
    def get_public_tokens(self) -> Collection[str]:
        """Return the tokens that cannot have come from a user's data."""

    @abstractmethod
    def validate_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Raise `UserError` unless a model with `vocabulary` can read this tokenization."""

    @abstractmethod
    def get_contexts(
        self, rows: TokenSequences, file_indices: np.ndarray
    ) -> tuple[TokenSequences, np.ndarray]:
        """Return the sequences in which consecutive rows are read, and the index of each row's sequence."""

    @abstractmethod
    def convert_inputs(
        self, vocabulary: Vocabulary, ids: np.ndarray
    ) -> tuple[np.ndarray, SlotAssignment | None]:
        """Return a model's inputs for a masked (batch, length) array, and their slots."""

    @abstractmethod
    def normalize_logits(
        self, vocabulary: Vocabulary, logits: np.ndarray, slots: SlotAssignment | None, rows: np.ndarray
    ) -> np.ndarray:
        """Return log-probabilities, and overwrite `logits`. `rows` has the batch row of each target."""

    @abstractmethod
    def get_unspellable_ids(self, vocabulary: Vocabulary) -> list[int]:
        """Return the labels that count as a miss whatever the model predicts."""


class ClassTokenization(Tokenization):
    """The notebook's tokens. A lexeme model reads them too."""

    name = "class"
    has_spellings = False

    def build_vocabulary(
        self, count_tokens: TokenCounter, size: int, base: Vocabulary | None = None
    ) -> Vocabulary:
        base_tokens = (
            [token for token, i in base.token_to_id.items() if base.class_token_ids[i] == i] if base else []
        )
        return Vocabulary.from_counts(count_tokens(), size, base_tokens)

    def get_public_tokens(self) -> Collection[str]:
        return CLASS_TOKENS

    def validate_vocabulary(self, vocabulary: Vocabulary) -> None:
        pass

    def get_contexts(
        self, rows: TokenSequences, file_indices: np.ndarray
    ) -> tuple[TokenSequences, np.ndarray]:
        return rows, np.arange(len(rows))

    def convert_inputs(
        self, vocabulary: Vocabulary, ids: np.ndarray
    ) -> tuple[np.ndarray, SlotAssignment | None]:
        return vocabulary.to_class_token_ids(ids), None

    def normalize_logits(
        self, vocabulary: Vocabulary, logits: np.ndarray, slots: SlotAssignment | None, rows: np.ndarray
    ) -> np.ndarray:
        if not vocabulary.has_slots:
            return _apply_log_softmax(logits)[:, : len(vocabulary)]
        masses = vocabulary.sum_by_class(np.exp(logits - logits.max(1, keepdims=True))[:, : len(vocabulary)])
        with np.errstate(divide="ignore"):
            return np.log(masses / masses.sum(1, keepdims=True))

    def get_unspellable_ids(self, vocabulary: Vocabulary) -> list[int]:
        return [vocabulary.unk_token_id]


class LexemeTokenization(Tokenization):
    """A fixed table of spellings, and slots for the others in each window."""

    name = "lexeme"
    has_spellings = True

    def build_vocabulary(
        self, count_tokens: TokenCounter, size: int, base: Vocabulary | None = None
    ) -> Vocabulary:
        return (
            Vocabulary.from_tokens(base.token_to_id)
            if base and base.has_slots
            else Vocabulary.from_lexeme_table()
        )

    def get_public_tokens(self) -> Collection[str]:
        return Vocabulary.from_lexeme_table().token_to_id

    def validate_vocabulary(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.has_slots:
            raise UserError("`model` reads only class tokens, but this requires a lexeme model")

    def get_contexts(
        self, rows: TokenSequences, file_indices: np.ndarray
    ) -> tuple[TokenSequences, np.ndarray]:
        first_rows = np.flatnonzero(np.diff(file_indices, prepend=-1))
        lengths = np.add.reduceat(rows.lengths, first_rows)
        return TokenSequences(rows.ids, rows.start_offsets[first_rows], lengths), file_indices

    def convert_inputs(
        self, vocabulary: Vocabulary, ids: np.ndarray
    ) -> tuple[np.ndarray, SlotAssignment | None]:
        slots = assign_slots(ids)
        return vocabulary.to_token_ids(ids, slots), slots

    def normalize_logits(
        self, vocabulary: Vocabulary, logits: np.ndarray, slots: SlotAssignment | None, rows: np.ndarray
    ) -> np.ndarray:
        assert slots is not None
        is_empty_slot = slots.get_slot_contents(rows) == NO_LEXEME
        first_slot_id = vocabulary.slot_token_ids[0]
        logits[:, first_slot_id : first_slot_id + is_empty_slot.shape[1]][is_empty_slot] = -np.inf
        logits[:, vocabulary.token_to_id["operator"]] = -np.inf  # every operator has its own token
        return _apply_log_softmax(logits)[:, : len(vocabulary)]

    def get_unspellable_ids(self, vocabulary: Vocabulary) -> list[int]:
        return [vocabulary.unk_token_id, *vocabulary.placeholder_ids.tolist()]


CLASS_TOKENIZATION = ClassTokenization()
LEXEME_TOKENIZATION = LexemeTokenization()
_BY_NAME = {tokenization.name: tokenization for tokenization in (CLASS_TOKENIZATION, LEXEME_TOKENIZATION)}


def get_tokenization(name: TokenizationName) -> Tokenization:
    validate_choice("tokenization", name, _BY_NAME)
    return _BY_NAME[name]


def get_native_tokenization(vocabulary: Vocabulary) -> Tokenization:
    """Return the tokenization for which `vocabulary` was built."""
    return LEXEME_TOKENIZATION if vocabulary.has_slots else CLASS_TOKENIZATION


def _apply_log_softmax(logits: np.ndarray) -> np.ndarray:
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits
