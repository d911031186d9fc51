"""Callbacks that show progress, and that stop a run cleanly."""

import logging
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_codenet.errors import UserError

logger = logging.getLogger(__name__)

# Steps between `all_reduce` calls on the signal number. All ranks must stop at the same step, and each call
# synchronizes the device.
_SIGNAL_SYNC_INTERVAL_STEPS = 20


def build_divergence_error(step: int) -> UserError:
    return UserError(
        f"the loss became NaN or infinite by step {step}; "
        "start again with a lower `learning_rate` or `muon_rate`"
    )


class ProgressBarCallback(TrainerCallback):
    """Reports progress on stderr. The stock callbacks write to stdout, which is reserved for results."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        is_hidden = args.disable_tqdm or not state.is_world_process_zero
        self._bar = tqdm(
            desc="Training", total=state.max_steps, initial=state.global_step, disable=is_hidden or None
        )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        if "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise build_divergence_error(state.global_step)
            self._bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)
        elif "eval_top1" in logs and state.is_world_process_zero:
            self._bar.clear()
            message = "step %d of %d: validation top-1 %.2f%%, loss %.4f"
            logger.info(
                message, state.global_step, state.max_steps, 100 * logs["eval_top1"], logs["eval_loss"]
            )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._bar.close()


class SignalStopCallback(TrainerCallback):
    """On SIGINT, SIGTERM or the launcher's exit, finishes the step, saves a checkpoint and stops."""

    def __init__(self, launcher_process_id: int | None) -> None:
        self.signal_number = 0
        self._launcher_process_id = launcher_process_id

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in signal_numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # A killed launcher, or an older one after SIGTERM, exits without signalling its workers.
        if self._launcher_process_id not in (None, os.getppid()):
            self.signal_number = self.signal_number or signal.SIGTERM
        signal_number = self.signal_number
        if args.world_size > 1:
            if state.global_step % _SIGNAL_SYNC_INTERVAL_STEPS:
                return
            shared_number = torch.tensor(signal_number, device=args.device)
            torch.distributed.all_reduce(shared_number, torch.distributed.ReduceOp.MAX)
            signal_number = int(shared_number)
        if signal_number:
            self.signal_number = signal_number
            control.should_save = control.should_training_stop = True

    def _handle_signal(self, signal_number: int, frame: Any) -> None:
        self.signal_number = signal_number
