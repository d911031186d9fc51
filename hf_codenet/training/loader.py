"""A standard `DataLoader` over step batches, whose workers outlive a signal to the process group."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler, get_worker_info
from transformers import TrainingArguments

from hf_codenet.training.batches import MicroBatch, MicroBatchDataset


class StepDataLoader(DataLoader[Any]):
    def __init__(
        self, dataset: MicroBatchDataset, args: TrainingArguments, get_step: Callable[[], int]
    ) -> None:
        self._epoch_sampler = _EpochSampler(
            dataset.sampler.steps_per_epoch, args.gradient_accumulation_steps, get_step
        )
        super().__init__(
            dataset,
            batch_sampler=self._epoch_sampler,
            collate_fn=_collate,
            num_workers=args.dataloader_num_workers,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            worker_init_fn=_ignore_external_signals,
            generator=torch.Generator(),  # by default each epoch draws from the generator that dropout uses
        )

    def set_epoch(self, epoch: int) -> None:
        self._epoch_sampler.epoch = epoch

    def stop_workers(self) -> None:
        """Persistent workers would otherwise run until the trainer is garbage-collected."""
        self._iterator = None


class _EpochSampler(Sampler[list[int]]):
    """Yields the item indices of one epoch."""

    def __init__(self, steps_per_epoch: int, accumulation_steps: int, get_step: Callable[[], int]) -> None:
        self.epoch: int | None = None  # `Trainer` does not set it for an epoch that it resumes
        self._steps_per_epoch = steps_per_epoch
        self._item_count = steps_per_epoch * accumulation_steps
        self._get_step = get_step

    def __len__(self) -> int:
        return self._item_count

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self._get_step() // self._steps_per_epoch if self.epoch is None else self.epoch
        return ([epoch * self._item_count + offset] for offset in range(self._item_count))


class _WorkerBatch:
    """Is pickled as arrays, and unpickled as tensors.

    A pickled tensor would need a file in /dev/shm, which is small in a container, and a socket connection.
    """

    def __init__(self, arrays: MicroBatch) -> None:
        self._arrays = arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return _convert_to_tensors, (self._arrays,)


def _collate(items: list[MicroBatch]) -> Any:
    (arrays,) = items
    return _WorkerBatch(arrays) if get_worker_info() else _convert_to_tensors(arrays)


def _convert_to_tensors(arrays: MicroBatch) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}


def _ignore_external_signals(worker_id: int) -> None:
    """If a worker died, the loader would raise an error while the trainer saves its last checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    if hasattr(signal, "sigwaitinfo"):  # a job scheduler signals every process, whatever its group
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_parent_terminates_worker, daemon=True).start()


def _exit_when_parent_terminates_worker() -> None:
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)
