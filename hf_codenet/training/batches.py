"""Turn each step's global batch into this process's micro-batches."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import Dataset
from transformers import TrainingArguments

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.tokenization.sequences import TokenSequences, round_up
from hf_codenet.training.collator import DataCollatorForCodeMLM
from hf_codenet.training.masking import resize_rows
from hf_codenet.training.sampler import StepBatchSampler

# Few distinct shapes, so that each kernel or CUDA graph is built once.
_LENGTH_MULTIPLE = 8
_LONG_LENGTH_MULTIPLE = 32  # for models with more than 256 positions
_TARGET_MULTIPLE = 4
_MIN_UNCHANGED_TARGETS = 8
_LENGTH_GROUP_SIZE = 10
_MAX_LENGTH_GROUPS = 3
_MIN_USED_FRACTION = 0.75
_BLOCK_ROW_COUNT = 64  # a run's masks depend on it, so it must not change

MicroBatch = dict[str, np.ndarray]


def gather_targets(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's target positions and their labels, padded with ignored positions."""
    is_ignored = labels == IGNORE_INDEX
    max_target_count = max((~is_ignored).sum(1).max(), 1)
    positions = np.argsort(is_ignored, axis=1, kind="stable")[
        :, : round_up(max_target_count, _TARGET_MULTIPLE)
    ]
    return positions, np.take_along_axis(labels, positions, 1)


def sample_unchanged_targets(
    input_ids: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Select half of the positions: every corrupted one, and a sample of the others.

    The weights make the loss an unbiased estimate of the loss over every position. If a row is too
    corrupted for that, the result is empty, and every position is used.
    """
    target_count = labels.shape[1] // 2
    has_label, is_unchanged = labels != IGNORE_INDEX, labels == input_ids
    free_counts = target_count - (has_label & ~is_unchanged).sum(1, keepdims=True)
    if free_counts.min() < _MIN_UNCHANGED_TARGETS:
        return {}
    sort_keys = is_unchanged + 2 * ~has_label + rng.random(labels.shape, np.float32)
    positions = np.argpartition(sort_keys, target_count, axis=1)[:, :target_count]
    unchanged_weights = np.maximum(is_unchanged.sum(1, keepdims=True) / free_counts, 1)
    weights = np.where(np.take_along_axis(is_unchanged, positions, 1), unchanged_weights, 1)
    return {
        "target_positions": positions,
        "target_labels": np.take_along_axis(labels, positions, 1),
        "target_weights": weights.astype(np.float32),
    }


class MicroBatchDataset(Dataset[MicroBatch]):
    """Item `step * gradient_accumulation_steps + i` is this process's micro-batch `i` of that step.

    A global batch consists of blocks of rows, each with its own generator. The blocks depend only on the
    batch size, so a process can build just those that it needs.
    """

    def __init__(
        self,
        sampler: StepBatchSampler,
        collator: DataCollatorForCodeMLM,
        args: TrainingArguments,
        objective: str,
        select_targets: bool = True,
    ) -> None:
        """Without `select_targets`, batches have the collator's own format."""
        self.sampler = sampler
        self._collator = collator
        self._objective = objective
        self._select_targets = select_targets
        self._accumulation_steps = args.gradient_accumulation_steps
        self._process_index, self._process_count = args.process_index, args.world_size
        # Class tokens are cheap to mask, and stored runs without edits drew each batch from one generator.
        self._block_count = (
            math.ceil(sampler.batch_size / _BLOCK_ROW_COUNT) if collator.masking.has_edits else 1
        )
        self._cached_step = -1
        self._blocks: dict[int, MicroBatch] = {}

    def __len__(self) -> int:
        return self.sampler.window_count  # `Trainer` reports this as the number of examples

    def __getitem__(self, index: int) -> MicroBatch:
        step, accumulation_index = divmod(index, self._accumulation_steps)
        if step != self._cached_step:
            self._start_step(step)
        micro_batch_count = self._accumulation_steps * self._process_count
        if self._block_count == 1:
            first_row = accumulation_index * self._process_count + self._process_index
            batch = _select_rows(self._get_block(0), slice(first_row, None, micro_batch_count))
        else:
            micro_batch_index = self._process_index * self._accumulation_steps + accumulation_index
            batch = self._join_blocks(self._get_row_range(micro_batch_index, micro_batch_count))

        attention_mask = batch["input_ids"] != self._collator.vocabulary.pad_token_id
        if not self._select_targets:
            batch["attention_mask"] = attention_mask.astype(np.int64)
        elif self._objective == "every-token" or not attention_mask.all():
            # Without padding, attention needs no mask and can use its fastest kernel.
            batch["attention_mask"] = attention_mask
        return batch

    def _start_step(self, step: int) -> None:
        self._cached_step, self._blocks = step, {}
        self._sequences, rng = self.sampler.sample(step)
        if self._collator.seed is not None:
            rng = np.random.default_rng([self._collator.seed, int(rng.integers(2**62))])
        self._generators = [rng] if self._block_count == 1 else rng.spawn(self._block_count)

    def _get_row_range(self, part_index: int, part_count: int) -> range:
        row_count = len(self._sequences)
        return range(part_index * row_count // part_count, (part_index + 1) * row_count // part_count)

    def _join_blocks(self, rows: range) -> MicroBatch:
        parts = []
        for block_index in range(self._block_count):
            block_rows = self._get_row_range(block_index, self._block_count)
            if block_rows.start < rows.stop and rows.start < block_rows.stop:
                offsets = slice(max(rows.start - block_rows.start, 0), rows.stop - block_rows.start)
                parts.append(_select_rows(self._get_block(block_index), offsets))
        return _concatenate_batches(parts, self._collator.vocabulary.pad_token_id)

    def _get_block(self, block_index: int) -> MicroBatch:
        if block_index not in self._blocks:
            rows = self._get_row_range(block_index, self._block_count)
            sequences = self._sequences[rows.start : rows.stop]
            self._blocks[block_index] = self._build_block(sequences, self._generators[block_index])
        return self._blocks[block_index]

    def _build_block(self, sequences: TokenSequences, rng: np.random.Generator) -> MicroBatch:
        vocabulary, max_length = self._collator.vocabulary, self.sampler.max_length
        multiple = self._collator.pad_to_multiple_of or (
            _LONG_LENGTH_MULTIPLE if max_length > 256 else _LENGTH_MULTIPLE
        )
        padded_ids = sequences.pad_to_array(vocabulary.pad_token_id, multiple)
        input_ids = np.ascontiguousarray(padded_ids[:, : max_length + self.sampler.lookahead])
        masked_ids, labels = self._collator.mask_tokens(input_ids, rng, max_length, multiple)
        block = {"input_ids": masked_ids, "labels": labels}
        if self._objective == "every-token":
            block["labels"] = np.where(
                self._collator.masking.find_maskable_tokens(input_ids), input_ids, IGNORE_INDEX
            )
        elif self._select_targets and not self._collator.masking.labels_every_position:
            block["target_positions"], block["target_labels"] = gather_targets(labels)
        elif self._select_targets:
            block |= sample_unchanged_targets(masked_ids, labels, rng)
        return block


def _select_rows(batch: MicroBatch, rows: slice) -> MicroBatch:
    return {name: array[rows] for name, array in batch.items()}


def _concatenate_batches(batches: list[MicroBatch], pad_token_id: int) -> MicroBatch:
    """Join lexeme batches of different lengths."""
    if any("target_weights" in batch for batch in batches):
        batches = [batch if "target_weights" in batch else _select_every_position(batch) for batch in batches]
    padding_values = {"input_ids": pad_token_id, "labels": IGNORE_INDEX, "target_labels": IGNORE_INDEX}
    joined = {}
    for name in batches[0]:
        length = max(batch[name].shape[1] for batch in batches)
        joined[name] = np.concatenate(
            [resize_rows(batch[name], length, padding_values.get(name, 0)) for batch in batches]
        )
    return joined


def _select_every_position(batch: MicroBatch) -> MicroBatch:
    labels = batch["labels"]
    return batch | {
        "target_positions": np.broadcast_to(np.arange(labels.shape[1]), labels.shape),
        "target_labels": labels,
        "target_weights": np.ones(labels.shape, np.float32),
    }


def split_by_length(batch: Mapping[str, torch.Tensor]) -> list[Mapping[str, torch.Tensor]]:
    """Split a right-padded CPU batch into groups of similar length, if that removes much padding."""
    if "attention_mask" not in batch:
        return [batch]
    is_used = batch["attention_mask"].bool() | (batch["labels"] != IGNORE_INDEX)
    if len(is_used) < 2 * _LENGTH_GROUP_SIZE or is_used.numpy().mean() > _MIN_USED_FRACTION:
        return [batch]
    lengths = (is_used.numpy() * np.arange(1, is_used.shape[1] + 1)).max(1)
    order = np.argsort(lengths, kind="stable")
    groups: list[Mapping[str, torch.Tensor]] = []
    for rows in np.array_split(order, min(len(order) // _LENGTH_GROUP_SIZE, _MAX_LENGTH_GROUPS)):
        length = max(lengths[rows].max(), 1)
        groups.append(
            {name: batch[name][rows, :length] for name in ("input_ids", "attention_mask", "labels")}
        )
    return groups
