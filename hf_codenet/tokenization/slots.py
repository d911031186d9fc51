"""Identifier slots: per-window token ids for the names and literals that the vocabulary lacks.

Such a lexeme is first encoded as an *extended id*, at or above `EXTENDED_ID_OFFSET`, that holds a number for
its spelling, and its slot group. `assign_slots` then maps each window's extended ids to that window's slots.
"""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class SlotGroup(NamedTuple):
    class_token: str
    size: int


# The order and sizes are part of the stored format of a lexeme model.
SLOT_GROUPS = (
    SlotGroup("id", 72),  # lower_case
    SlotGroup("id", 48),  # UPPER_CASE
    SlotGroup("id", 24),  # MixedCase
    SlotGroup("id", 16),  # type_t
    SlotGroup("number", 16),
    SlotGroup("string", 8),
)
_LOWER_CASE, _UPPER_CASE, _MIXED_CASE, _TYPE_NAME, _NUMBER, _STRING = range(len(SLOT_GROUPS))
_GROUP_SIZES = np.array([group.size for group in SLOT_GROUPS])
_GROUP_OFFSETS = _GROUP_SIZES.cumsum() - _GROUP_SIZES

SLOT_CLASS_TOKENS = tuple(group.class_token for group in SLOT_GROUPS for _ in range(group.size))
SLOT_TOKENS = tuple(f"<{class_token}{index}>" for index, class_token in enumerate(SLOT_CLASS_TOKENS))
EXTENDED_ID_OFFSET = 1 << 30
NO_LEXEME = -1
_GROUP_BITS = 3


def compute_extended_id(lexeme: str, class_token: str, number: int | None = None) -> int:
    """Return the extended id of an identifier, number or string, from its `number` in a text or its hash."""
    if class_token != "id":
        group = _NUMBER if class_token == "number" else _STRING
    elif lexeme.endswith("_t"):
        group = _TYPE_NAME
    elif lexeme.isupper():
        group = _UPPER_CASE
    else:
        group = _LOWER_CASE if lexeme == lexeme.lower() else _MIXED_CASE
    if number is None:
        number = zlib.crc32(lexeme.encode(errors="replace")) % (EXTENDED_ID_OFFSET >> _GROUP_BITS)
    return EXTENDED_ID_OFFSET + (number << _GROUP_BITS) + group


def draw_extended_ids(extended_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the ids of random new spellings, each in the slot group of one of `extended_ids`."""
    spelling_hashes = rng.integers(EXTENDED_ID_OFFSET >> _GROUP_BITS, size=len(extended_ids))
    return EXTENDED_ID_OFFSET + (spelling_hashes << _GROUP_BITS) + get_slot_groups(extended_ids)


def get_slot_groups(extended_ids: np.ndarray) -> np.ndarray:
    return extended_ids & ((1 << _GROUP_BITS) - 1)


@dataclass(frozen=True)
class SlotAssignment:
    """The slot of each extended id that is visible in each row."""

    keys: np.ndarray  # sorted; the row in the high 32 bits and the extended id in the low 32
    slot_indices: np.ndarray  # for each key

    def find_slots(self, row_indices: np.ndarray, extended_ids: np.ndarray) -> np.ndarray:
        """Return the slot index of each extended id in its row, or -1 if it has none."""
        if not len(self.keys):
            return np.full(len(extended_ids), -1)
        keys = _build_keys(row_indices, extended_ids)
        indices = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[indices] == keys, self.slot_indices[indices], -1)

    def get_slot_contents(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the extended id, or `NO_LEXEME`, in each slot of each of these rows."""
        key_rows = self.keys >> 32
        row_count = max(key_rows.max(initial=0), row_indices.max(initial=0)) + 1
        table = np.full((row_count, len(SLOT_TOKENS)), NO_LEXEME, np.int32)
        table[key_rows, self.slot_indices] = self.keys & 0xFFFFFFFF
        return table[row_indices]


def assign_slots(input_ids: np.ndarray, rng: np.random.Generator | None = None) -> SlotAssignment:
    """Assign slots to the extended ids of a (batch, length) array. Frequent ids win if a group is full.

    Call this after masking: the result then cannot depend on a masked lexeme.
    With `rng`, each row's slots are permuted, so that a model learns no meaning for a slot's number.
    """
    row_indices, positions = np.nonzero(input_ids >= EXTENDED_ID_OFFSET)
    all_keys = _build_keys(row_indices, input_ids[row_indices, positions])
    keys, first_indices, counts = np.unique(all_keys, return_index=True, return_counts=True)
    rows, groups = keys >> 32, get_slot_groups(keys)

    buckets = rows * len(SLOT_GROUPS) + groups
    order = np.lexsort((first_indices, -counts, buckets))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(buckets[order], buckets[order])

    fits = ranks < _GROUP_SIZES[groups]
    slot_indices = (_GROUP_OFFSETS[groups] + ranks)[fits]
    if rng is not None:
        group_of_slot = np.repeat(np.arange(len(SLOT_GROUPS)), _GROUP_SIZES)
        permutations = np.argsort(group_of_slot + rng.random((len(input_ids), len(SLOT_TOKENS))), axis=1)
        slot_indices = permutations[rows[fits], slot_indices]
    return SlotAssignment(keys[fits], slot_indices)


def _build_keys(row_indices: np.ndarray, extended_ids: np.ndarray) -> np.ndarray:
    return (row_indices.astype(np.int64) << 32) | extended_ids
