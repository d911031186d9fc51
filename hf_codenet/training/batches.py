"""Turn each step's global batch into this process's micro-batches, behind a standard `DataLoader`."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler
from transformers import TrainingArguments

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.tokenization.sequences import TokenSequences, round_up
from hf_codenet.training.collator import DataCollatorForCodeMLM
from hf_codenet.training.sampler import StepBatchSampler

# Few distinct shapes, so that each kernel or CUDA graph is built once.
_LENGTH_MULTIPLE = 8
_LONG_LENGTH_MULTIPLE = 32  # for models with more than 256 positions
_TARGET_MULTIPLE = 4
_MIN_UNCHANGED_TARGETS = 8
_LENGTH_GROUP_SIZE = 10
_MAX_LENGTH_GROUPS = 3
_MIN_USED_FRACTION = 0.75

MicroBatch = dict[str, torch.Tensor]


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
    """Item `step * gradient_accumulation_steps + i` is this process's micro-batch `i` of that step."""

    def __init__(
        self,
        sampler: StepBatchSampler,
        collator: DataCollatorForCodeMLM,
        args: TrainingArguments,
        objective: str,
    ) -> None:
        self.sampler = sampler
        self._collator = collator
        self._objective = objective
        self._accumulation_steps = args.gradient_accumulation_steps
        self._process_index, self._process_count = args.process_index, args.world_size
        self._cached_step = -1
        self._global_batch: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return self.sampler.window_count  # `Trainer` reports this as the number of examples

    def __getitem__(self, index: int) -> MicroBatch:
        step, accumulation_index = divmod(index, self._accumulation_steps)
        if step != self._cached_step:
            self._cached_step, self._global_batch = step, self._build_global_batch(step)
        first_row = accumulation_index * self._process_count + self._process_index
        rows = slice(first_row, None, self._accumulation_steps * self._process_count)
        return {
            name: torch.from_numpy(np.ascontiguousarray(array[rows]))
            for name, array in self._global_batch.items()
        }

    def _build_global_batch(self, step: int) -> dict[str, np.ndarray]:
        sequences, rng = self.sampler.sample(step)
        vocabulary, max_length = self._collator.vocabulary, self.sampler.max_length
        multiple = self._collator.pad_to_multiple_of or (
            _LONG_LENGTH_MULTIPLE if max_length > 256 else _LENGTH_MULTIPLE
        )
        input_ids = np.ascontiguousarray(
            sequences.pad_to_array(vocabulary.pad_token_id, multiple)[
                :, : max_length + self.sampler.lookahead
            ]
        )
        masked_ids, labels = self._collator.mask_tokens(input_ids, rng, max_length, multiple)
        batch = {"input_ids": masked_ids, "labels": labels}
        # Without padding, attention needs no mask and can use its fastest kernel.
        attention_mask = masked_ids != vocabulary.pad_token_id
        if self._objective == "every-token" or not attention_mask.all():
            batch["attention_mask"] = attention_mask
        if self._objective == "every-token":
            batch["labels"] = np.where(
                self._collator.find_maskable_tokens(input_ids), input_ids, IGNORE_INDEX
            )
        elif vocabulary.tokenization == "class":
            batch["target_positions"], batch["target_labels"] = gather_targets(labels)
        else:
            batch |= sample_unchanged_targets(masked_ids, labels, rng)
        return batch


class _EpochSampler(Sampler[list[int]]):
    """Yields the item indices of the epoch that contains the current step."""

    def __init__(self, steps_per_epoch: int, accumulation_steps: int, get_step: Callable[[], int]) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._item_count = steps_per_epoch * accumulation_steps
        self._get_step = get_step

    def __len__(self) -> int:
        return self._item_count

    def __iter__(self) -> Iterator[list[int]]:
        first_index = self._get_step() // self._steps_per_epoch * self._item_count
        return ([first_index + offset] for offset in range(self._item_count))


def build_dataloader(
    dataset: MicroBatchDataset, args: TrainingArguments, get_step: Callable[[], int]
) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_sampler=_EpochSampler(
            dataset.sampler.steps_per_epoch, args.gradient_accumulation_steps, get_step
        ),
        collate_fn=itemgetter(0),
        num_workers=args.dataloader_num_workers,
        persistent_workers=args.dataloader_num_workers > 0,
        generator=torch.Generator(),  # by default each epoch draws from the generator that dropout uses
    )


def extract_sequences(dataset: Any) -> TokenSequences | None:
    """Return the `input_ids` of an Arrow data set or a list, unless its rows are computed or have labels."""
    if isinstance(dataset, datasets.Dataset):
        columns = set(dataset.column_names)
        if (
            dataset.format["type"] == "custom"
            or "input_ids" not in columns
            or "labels" in columns
            or not len(dataset)
        ):
            return None
        batches = (batch["input_ids"].combine_chunks() for batch in dataset.with_format("arrow").iter(10_000))
        flattened = ((ids.flatten().to_numpy(), ids.value_lengths().to_numpy()) for ids in batches)
        return TokenSequences.from_batches(flattened, np.int32)
    if isinstance(dataset, list) and dataset and all(isinstance(row, Mapping) for row in dataset):
        has_only_inputs = "input_ids" in dataset[0] and "labels" not in dataset[0]
        return TokenSequences.from_lists([row["input_ids"] for row in dataset]) if has_only_inputs else None
    return None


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
