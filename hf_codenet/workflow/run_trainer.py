"""`CodeMLMTrainer` as `train` runs it: with verified checkpoints, a resumable clock and clean stops."""

import shutil
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import (
    EarlyStoppingCallback,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer import TRAINER_STATE_NAME

from hf_codenet.errors import UserError
from hf_codenet.files import read_json
from hf_codenet.modeling.persistence import save_weights
from hf_codenet.tokenization.tokenizer import save_tokenizer
from hf_codenet.training.callbacks import ProgressBarCallback, SignalStopCallback, build_divergence_error
from hf_codenet.training.checkpoints import CheckpointStore, parse_checkpoint_step
from hf_codenet.training.sampler import StepBatchSampler
from hf_codenet.training.trainer import CodeMLMTrainer


class RunTrainer(CodeMLMTrainer):
    def __init__(
        self,
        *,
        sampler: StepBatchSampler,
        objective: str,
        checkpoints: CheckpointStore,
        save_total_limit: int,
        launcher_process_id: int | None,
        **trainer_arguments: Any,
    ) -> None:
        super().__init__(**trainer_arguments)
        self.sampler = sampler
        self.objective = objective
        self.signal_callback = SignalStopCallback(launcher_process_id)
        self._checkpoints = checkpoints
        self._checkpoint_callback = _CheckpointCallback(checkpoints, save_total_limit)
        self._last_log_time = time.monotonic()
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        for callback in (ProgressBarCallback(), self.signal_callback, self._checkpoint_callback):
            self.add_callback(callback)
        stoppers = [c for c in self.callback_handler.callbacks if isinstance(c, EarlyStoppingCallback)]
        if stoppers:
            self.args.load_best_model_at_end = True
            self.args.metric_for_best_model, self.args.greater_is_better = "eval_loss", False
            self.add_callback(_EarlyStoppingRestorer(stoppers))

    def run_training(self) -> Path:
        """Train from the latest valid checkpoint until the end or a stop.

        Return the last checkpoint, or with early stopping the best one, unless a signal stopped the run.
        """
        checkpoint = self._checkpoints.find_latest_valid_checkpoint()
        step = parse_checkpoint_step(checkpoint) if checkpoint else 0
        self._checkpoints.validate_free_steps(range(step + 1, self.args.max_steps + 1))
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self._checkpoints.remove_incomplete_checkpoints(after_step=step)
        if step < self.args.max_steps:  # `Trainer` would take one more step from its final checkpoint
            self._last_log_time = time.monotonic()
            try:
                self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError
                if not (incomplete_directory := self._checkpoint_callback.incomplete_directory):
                    raise
                shutil.rmtree(incomplete_directory, ignore_errors=True)
                raise UserError(
                    f"cannot write {incomplete_directory} ({error}). Is the disk full? "
                    "Earlier checkpoints are intact: free some space, then pass `resume`"
                ) from error
            step = self.state.global_step
        self.accelerator.wait_for_everyone()
        last_checkpoint = self._checkpoints.get_directory(step)
        is_interrupted = self.signal_callback.signal_number and step < self.args.max_steps
        if is_interrupted or not self.args.load_best_model_at_end:
            return last_checkpoint
        best_step = read_json(last_checkpoint / TRAINER_STATE_NAME).get("best_global_step")
        return self._checkpoints.find_valid_checkpoint(best_step or step) or last_checkpoint

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """The examples are masked already, so starting workers would only take time."""
        examples = self.eval_dataset if eval_dataset is None else eval_dataset
        return self.accelerator.prepare(
            DataLoader(examples, self.args.eval_batch_size, collate_fn=self.data_collator)
        )

    def build_sampler(self) -> StepBatchSampler:
        return self.sampler

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self._has_stock_evaluation_model = self.has_stock_model()
        return super().evaluate(*args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        """Return logits and labels at the targets only, which is all that `compute_metrics` reads."""
        if not self._has_stock_evaluation_model:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        with torch.no_grad():
            logits, labels = self.compute_logits(
                {name: tensor.to(self.args.device) for name, tensor in inputs.items()}
            )
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits, labels

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Continuing from the last entry makes `seconds` cumulative over a resumed run.
        now, history = time.monotonic(), self.state.log_history
        logs["seconds"] = (history[-1]["seconds"] if history else 0) + now - self._last_log_time
        self._last_log_time = now
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the model atomically, and without `training_args.bin`, which is a pickle with local paths."""
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise build_divergence_error(self.state.global_step)
        directory = Path(output_dir or self._checkpoints.output_directory)
        if self.args.should_save:
            if directory == self._checkpoints.get_directory(self.state.global_step):
                self._checkpoint_callback.begin_checkpoint(self.state.global_step)
            save_weights(self.model, directory)
            save_tokenizer(
                self.data_collator.vocabulary, directory, self.model.config.max_position_embeddings
            )
        self.accelerator.wait_for_everyone()

    def _load_best_model(self) -> None:
        """The run copies the best checkpoint's files, wherever its directory has been moved."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | None:
        return grad_norm  # no argument stops `Trainer` from computing it on every step, only to log it


class _EarlyStoppingRestorer(TrainerCallback):
    """Restores the count of validations without improvement, so that a resumed run stops at the same step."""

    def __init__(self, callbacks: list[EarlyStoppingCallback]) -> None:
        self._callbacks = callbacks

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        for callback in self._callbacks:
            # `Trainer` needs the entry to save, and an earlier part of the run can have had no such callback.
            saved = state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
            if isinstance(saved, dict):  # a list, if several have one class
                vars(callback).update(saved["attributes"])


class _CheckpointCallback(TrainerCallback):
    def __init__(self, checkpoints: CheckpointStore, save_total_limit: int) -> None:
        self._checkpoints = checkpoints
        self._save_total_limit = save_total_limit
        self.incomplete_directory: Path | None = None

    def begin_checkpoint(self, step: int) -> None:
        self.incomplete_directory = self._checkpoints.get_directory(step)
        self._checkpoints.create(step)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed state holds the previous intervals

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._save_if_stopping(state, control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.load_best_model_at_end:
            is_best = state.best_metric is None or kwargs["metrics"]["eval_loss"] < state.best_metric
            control.should_save = control.should_save or is_best
        self._save_if_stopping(state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._save_if_stopping(state, control)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.world_size > 1:
            torch.distributed.barrier()  # each rank writes its random state
        if args.should_save:
            self._checkpoints.write_checksums(state.global_step)
            self.incomplete_directory = None
            self._checkpoints.rotate_checkpoints(self._save_total_limit, kept_step=state.best_global_step)

    def _save_if_stopping(self, state: TrainerState, control: TrainerControl) -> None:
        """A user's callback can stop training at any of these events."""
        if control.should_training_stop and not self._checkpoints.get_directory(state.global_step).exists():
            control.should_save = True
