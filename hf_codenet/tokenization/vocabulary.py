"""The mapping between tokens and ids, for class-token and lexeme models."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import repeat
from typing import Any

import numpy as np

from hf_codenet.constants import DATA_DIRECTORY
from hf_codenet.tokenization.lexer import classify_lexeme
from hf_codenet.tokenization.rules import CLASS_NAMES, CLASS_TOKENS, MASK_TOKEN, PAD_TOKEN, UNK_TOKEN
from hf_codenet.tokenization.slots import (
    EXTENDED_ID_OFFSET,
    SLOT_CLASS_TOKENS,
    SLOT_GROUPS,
    SLOT_TOKENS,
    SlotAssignment,
    compute_extended_id,
    get_slot_groups,
)

LEXEME_TABLE_PATH = DATA_DIRECTORY / "lexeme-table.json"
_SLOTTED_CLASSES = frozenset(SLOT_CLASS_TOKENS)


@cache
def load_lexeme_table() -> dict[str, Any]:
    """Return the packaged table: `lexemes` maps each lexeme to its frequency, and `bugs` lists real bugs."""
    return dict(json.loads(LEXEME_TABLE_PATH.read_bytes()))


@dataclass(frozen=True)
class Vocabulary:
    """Tokens in id order. Those built here are `[PAD]`, `[UNK]`, the other tokens, then `[mask]`."""

    tokens: tuple[str, ...]
    pad_token_id: int
    unk_token_id: int
    mask_token_id: int
    special_token_ids: frozenset[int]
    # The ids that another project's tokenizer adds around each text, such as [CLS] and [SEP].
    prefix_ids: tuple[int, ...] = ()
    suffix_ids: tuple[int, ...] = ()

    @classmethod
    def from_tokens(cls, non_special_tokens: Iterable[str]) -> "Vocabulary":
        tokens = (PAD_TOKEN, UNK_TOKEN, *non_special_tokens, MASK_TOKEN)
        mask_token_id = len(tokens) - 1
        return cls(tokens, 0, 1, mask_token_id, frozenset({0, 1, mask_token_id}))

    @classmethod
    def from_counts(cls, counts: Counter[str], size: int, initial_tokens: Iterable[str] = ()) -> "Vocabulary":
        """Keep `initial_tokens`, then add tokens by descending count, up to `size` ids in total."""
        special_tokens = {PAD_TOKEN, UNK_TOKEN, MASK_TOKEN}
        tokens = dict.fromkeys(initial_tokens)
        for token in sorted(counts.keys() - special_tokens, key=lambda token: (-counts[token], token)):
            if len(tokens) + len(special_tokens) < size:
                tokens[token] = None
        return cls.from_tokens(tokens)

    @classmethod
    def from_lexeme_table(cls) -> "Vocabulary":
        """Return the fixed lexeme vocabulary. It never depends on a user's data."""
        lexemes = (lexeme for lexeme in load_lexeme_table()["lexemes"] if lexeme not in CLASS_TOKENS)
        return cls.from_tokens([*sorted(CLASS_TOKENS), *lexemes, *SLOT_TOKENS])

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def token_to_id(self) -> Mapping[str, int]:
        """The id of each non-special token."""
        return {token: i for i, token in enumerate(self.tokens) if i not in self.special_token_ids}

    @property
    def has_slots(self) -> bool:
        return SLOT_TOKENS[0] in self.token_to_id

    @cached_property
    def extra_tokens(self) -> set[str]:
        """The words of token files that are not class tokens. A lexeme vocabulary has none."""
        return set() if self.has_slots else self.token_to_id.keys() - CLASS_TOKENS

    @cached_property
    def slot_token_ids(self) -> np.ndarray:
        return np.array([self.token_to_id[token] for token in SLOT_TOKENS if token in self.token_to_id], int)

    @cached_property
    def placeholder_ids(self) -> np.ndarray:
        """The ids of `id`, `number`, `string`, `character` and `operator`."""
        return np.array(sorted(self.token_to_id[name] for name in CLASS_NAMES if name in self.token_to_id))

    @cached_property
    def class_token_ids(self) -> np.ndarray:
        """For each id, the id of its class token."""
        class_ids = np.arange(len(self))
        if self.has_slots:
            class_tokens = dict(zip(SLOT_TOKENS, SLOT_CLASS_TOKENS))
            for token, token_id in self.token_to_id.items():
                if token not in CLASS_TOKENS:
                    class_ids[token_id] = self.token_to_id[class_tokens.get(token) or classify_lexeme(token)]
        return class_ids

    def encode_tokens(self, tokens: Sequence[str], *, allow_mask: bool = False) -> list[int]:
        """Encode class tokens. A special token is unknown, except `[mask]` if `allow_mask` is set."""
        token_to_id = self._token_to_id_with_mask if allow_mask else self.token_to_id
        return list(map(token_to_id.get, tokens, repeat(self.unk_token_id)))

    def encode_lexemes(self, lexemes: Sequence[str]) -> list[int]:
        """Encode C lexemes for training. Extended ids are hashes, so a text can be encoded in parts."""
        lexeme_to_id = {lexeme: self.encode_lexeme(lexeme) for lexeme in set(lexemes)}
        return list(map(lexeme_to_id.__getitem__, lexemes))

    def encode_text(self, lexemes: Sequence[str]) -> "EncodedText":
        """Encode one complete text. Its extended ids are numbered, so no two spellings share one."""
        return EncodedText(self, lexemes)

    def encode_lexeme(self, lexeme: str, number: int | None = None) -> int:
        """A lexeme that the vocabulary lacks gets an extended id, or its class token's id."""
        token_id = self._token_to_id_with_mask.get(lexeme)
        if token_id is not None and lexeme not in CLASS_NAMES:  # a variable can be named `number`
            return token_id
        class_token = classify_lexeme(lexeme)
        if class_token in _SLOTTED_CLASSES and self.has_slots:
            return compute_extended_id(lexeme, class_token, number)
        return self.token_to_id.get(class_token, self.unk_token_id)

    def to_token_ids(
        self, ids: np.ndarray, slots: SlotAssignment | None = None, row_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Replace each extended id with its slot's id, or with its class token's id if it has no slot.

        `ids` has shape (batch, length), or else `row_indices` gives the batch row of each of its rows.
        """
        indices = np.nonzero(ids >= EXTENDED_ID_OFFSET)
        if not len(indices[0]):
            return ids
        extended_ids = ids[indices]
        group_class_ids = np.array([self.token_to_id[group.class_token] for group in SLOT_GROUPS])
        replacements = group_class_ids[get_slot_groups(extended_ids)]
        if slots is not None:
            rows = indices[0] if row_indices is None else row_indices[indices[0]]
            slot_indices = slots.find_slots(rows, extended_ids)
            replacements = np.where(slot_indices >= 0, self.slot_token_ids[slot_indices], replacements)
        token_ids = ids.copy()
        token_ids[indices] = replacements
        return token_ids

    def to_class_token_ids(self, ids: np.ndarray) -> np.ndarray:
        return self.class_token_ids[self.to_token_ids(ids)]

    def sum_by_class(self, probabilities: np.ndarray) -> np.ndarray:
        """Add the probability of each lexeme to that of its class token, and set its own to zero."""
        is_lexeme, membership = self._class_membership
        class_probabilities = probabilities * ~is_lexeme
        class_probabilities[:, self.placeholder_ids] += np.einsum("tv,cv->tc", probabilities, membership)
        return class_probabilities

    @cached_property
    def _class_membership(self) -> tuple[np.ndarray, np.ndarray]:
        is_lexeme = self.class_token_ids != np.arange(len(self))
        return is_lexeme, ((self.class_token_ids == self.placeholder_ids[:, None]) & is_lexeme).astype(
            np.float32
        )

    @cached_property
    def _token_to_id_with_mask(self) -> Mapping[str, int]:
        return {**self.token_to_id, MASK_TOKEN: self.mask_token_id}


class EncodedText:
    """The ids of one text's lexemes, and the spellings that they stand for."""

    def __init__(self, vocabulary: Vocabulary, lexemes: Sequence[str]) -> None:
        self.vocabulary = vocabulary
        self._lexeme_to_id = {
            lexeme: vocabulary.encode_lexeme(lexeme, number)
            for number, lexeme in enumerate(dict.fromkeys(lexemes))
        }
        self.ids = list(map(self._lexeme_to_id.__getitem__, lexemes))

    def get_id(self, lexeme: str) -> int:
        """A lexeme that the text lacks gets an id that none of the text's has."""
        if lexeme in self._lexeme_to_id:
            return self._lexeme_to_id[lexeme]
        return self.vocabulary.encode_lexeme(lexeme, len(self._lexeme_to_id))

    def get_spelling(self, lexeme_id: int) -> str | None:
        """Return `None` for a placeholder, such as `id`, and for an empty slot."""
        if not 0 <= lexeme_id < len(self.vocabulary):
            return self._id_to_lexeme.get(lexeme_id)
        token = self.vocabulary.tokens[lexeme_id]
        return None if token in CLASS_NAMES else token

    @cached_property
    def _id_to_lexeme(self) -> dict[int, str]:
        return {lexeme_id: lexeme for lexeme, lexeme_id in self._lexeme_to_id.items()}
