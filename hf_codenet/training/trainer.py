"""A drop-in `Trainer` that computes logits only at the targets."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from transformers import BertForMaskedLM, Trainer

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.errors import UserError
from hf_codenet.modeling.forward import (
    LayerFunction,
    apply_layer,
    compute_all_position_logits,
    compute_target_logits,
)
from hf_codenet.modeling.persistence import synchronize_output_bias
from hf_codenet.tokenization.tokenizer import make_tokenizer_portable
from hf_codenet.training.batches import MicroBatchDataset, gather_targets, split_by_length
from hf_codenet.training.collator import DataCollatorForCodeMLM
from hf_codenet.training.cuda_graphs import CudaGraphStep, copy_to_device
from hf_codenet.training.fast_paths import FastPaths, has_complete_model, select_fast_paths
from hf_codenet.training.labels import find_masked_positions
from hf_codenet.training.loader import StepDataLoader
from hf_codenet.training.model_snapshot import ModelSnapshot
from hf_codenet.training.rows import extract_sequences, split_long_rows
from hf_codenet.training.sampler import StepBatchSampler

_TOKEN_INPUTS = {"input_ids", "attention_mask", "labels"}
_TARGET_INPUTS = {"target_positions", "target_labels", "target_weights"}  # only in step batches
_METRIC_MODULE = "hf_codenet.evaluation.metric"  # slow to import
# cuDNN attention is excluded: it plans for a tenth of a second for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class CodeMLMTrainer(Trainer):
    """A `Trainer` for `BertForMaskedLM` with the same constructor, loss and gradients, and a faster step.

    The last layer and the output head run only at the target positions. With `DataCollatorForCodeMLM` and
    an in-memory or Arrow data set, there are further differences:

    - A batch and its masks depend only on the seed and the step. A resumed run gives the same weights, and a
      global batch gives the same update for any number of processes and accumulation steps.
    - Rows longer than the model's positions are split into windows, and the last batch of an epoch is filled
      with repeated rows.
    - For a lexeme model, the loss at unchanged positions is estimated from a sample of them.
    - On CUDA, steps are replayed as CUDA graphs.

    Whatever the stock `Trainer` would run, runs. Hooks, replaced or patched modules, a custom loss and an
    overridden step select the model's own `forward`. A collator subclass, an overridden sampler and rows
    with other inputs select the stock data loader. Arguments, results and errors are those of `Trainer`.
    """

    objective = "masked"
    _model_snapshot: ModelSnapshot | None = None
    _graph_step: CudaGraphStep | None = None
    _is_fast_step = False
    _flops_per_token: int | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # The model, the collator and the arguments can have been replaced since the last call.
        self.__dict__.pop("_fast_paths", None)
        self._model_snapshot = None
        try:
            return super().train(*args, **kwargs)
        finally:
            self._graph_step = None
            if self._has_step_batches:
                self.callback_handler.train_dataloader.stop_workers()

    def get_train_dataloader(self) -> DataLoader[Any]:
        fast_paths = select_fast_paths(self, CodeMLMTrainer)
        if not fast_paths.can_use_step_batches or (sampler := self.build_sampler()) is None:
            return super().get_train_dataloader()
        dataset = MicroBatchDataset(
            sampler, self.data_collator, self.args, self.objective, fast_paths.can_use_fast_pass
        )
        return StepDataLoader(dataset, self.args, lambda: self.state.global_step)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        if self._split_long_rows(test_dataset) is not test_dataset:
            raise UserError(
                "`predict` returns one row for each row of `test_dataset`, so none may have more than "
                f"{self.model.config.max_position_embeddings} tokens; truncate them, or call `evaluate`"
            )
        return super().get_test_dataloader(test_dataset)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        return super()._get_dataloader(self._split_long_rows(dataset), *args, **kwargs)

    def _split_long_rows(self, dataset: Any) -> Any:
        if not select_fast_paths(self, CodeMLMTrainer).can_split_rows:
            return dataset
        return split_long_rows(dataset, self.model.config.max_position_embeddings)

    def build_sampler(self) -> StepBatchSampler | None:
        """Return the sampler of `train_dataset`, or `None` if it needs the stock data loader."""
        args, dataset = self.args, self.train_dataset
        sequences = extract_sequences(dataset, self.data_collator.vocabulary.pad_token_id)
        if sequences is None:
            return None
        group_by_length = args.train_sampling_strategy == "group_by_length"
        has_lengths = group_by_length and args.length_column_name in getattr(dataset, "column_names", ())
        if has_lengths and list(dataset[args.length_column_name]) != sequences.lengths.tolist():
            return None
        return StepBatchSampler(
            sequences,
            max_length=self.model.config.max_position_embeddings,
            # `auto_find_batch_size` reduces this size, and not the one in `args`.
            batch_size=self._train_batch_size * args.gradient_accumulation_steps * args.world_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            group_by_length=group_by_length,
            shuffle=args.train_sampling_strategy != "sequential",
            drop_last=args.dataloader_drop_last,
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        if device.type == "cuda" and self._has_step_batches:
            # `Trainer`'s own copy would wait for the GPU.
            epoch_iterator = (
                {name: copy_to_device(tensor, device) for name, tensor in batch.items()}
                for batch in epoch_iterator
            )
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        if not self._fast_paths.can_use_fast_pass:
            return super().training_step(model, inputs, num_items_in_batch)
        if self.has_stock_model() and self._has_supported_inputs(inputs):
            loss = self._run_fast_step(model, inputs, num_items_in_batch)
        else:
            # Another rank can take the fast pass in this step, so no rank may use DDP's own reduction.
            local_model = self.model if self.args.world_size > 1 else model
            loss = super().training_step(local_model, self._restore_stock_inputs(inputs), num_items_in_batch)
        if self.args.world_size > 1 and self.accelerator.sync_gradients:
            self._average_gradients()
        return loss

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if self._is_fast_step:
            loss_sum = torch.stack([self._sum_losses(batch) for batch in self._split_batch(inputs)]).sum()
            return self._normalize_loss(loss_sum, inputs["labels"], num_items_in_batch)
        has_mean_loss = isinstance(self.model, BertForMaskedLM) and self.compute_loss_func is None
        if (
            not (has_mean_loss and has_complete_model(self))
            or num_items_in_batch is None
            or "labels" not in inputs
        ):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        # BERT ignores `num_items_in_batch`, so `Trainer` would add up the means of the micro-batches.
        labels = inputs["labels"]
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        if self.model.training:
            label_count = (labels != IGNORE_INDEX).sum()
            loss_sum = torch.where(label_count > 0, loss * label_count, 0)  # the mean of no labels is NaN
            loss = self._normalize_loss(loss_sum, labels, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def has_stock_model(self) -> bool:
        """Return whether the fast pass equals the model's own in training. A callback can change that."""
        if not (self._model_snapshot and self._model_snapshot.is_current(self.model)):
            self.model.train()  # as `Trainer` does before each step
            if not (self._model_snapshot and self._model_snapshot.is_current(self.model)):
                self._model_snapshot = ModelSnapshot(self.model)
                self._graph_step = self._flops_per_token = None
        return self._model_snapshot.is_stock

    def _run_fast_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any) -> Tensor:
        # Only step batches have few shapes and need no work on the host.
        can_replay = self._fast_paths.can_use_cuda_graphs and self._has_step_batches
        self._is_fast_step = True
        try:
            if can_replay and torch.is_tensor(num_items_in_batch):
                return self._replay_step({**inputs, "num_items_in_batch": num_items_in_batch})
            return super().training_step(model, inputs, num_items_in_batch)
        finally:
            self._is_fast_step = False

    def _restore_stock_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if self.objective == "every-token":
            raise UserError(
                "`objective` every-token does not call the model's `forward`, so it cannot run hooks or "
                "replaced modules; remove them, or use `objective` masked"
            )
        if not self._has_step_batches:
            return inputs
        attention_mask = inputs["input_ids"] != self.data_collator.vocabulary.pad_token_id
        return {
            "input_ids": inputs["input_ids"],
            "attention_mask": attention_mask.long(),
            "labels": inputs["labels"],
        }

    def _normalize_loss(self, loss_sum: Tensor, labels: Tensor, num_items_in_batch: Any) -> Tensor:
        if num_items_in_batch is None:
            return loss_sum / (labels != IGNORE_INDEX).sum().clamp(min=1)
        # The count covers all accumulation steps. If it covers all processes too, undo their averaging.
        # Otherwise `Trainer` has divided it among `DataParallel`'s GPUs.
        args = self.args
        scale = args.world_size if args.average_tokens_across_devices else 1 / max(args.n_gpu, 1)
        target_count = torch.as_tensor(num_items_in_batch).flatten()[0]  # `Trainer` repeats it for each GPU
        return loss_sum * (scale / target_count.clamp(min=1))

    def _split_batch(self, inputs: Mapping[str, Tensor]) -> list[Mapping[str, Tensor]]:
        # Splitting would change which values dropout draws, and a GPU gains nothing from it.
        config = self.model.config
        has_dropout = config.hidden_dropout_prob or config.attention_probs_dropout_prob
        can_split = inputs["labels"].is_cpu and not has_dropout and "target_weights" not in inputs
        return split_by_length(inputs) if can_split else [inputs]

    def _sum_losses(self, batch: Mapping[str, Tensor]) -> Tensor:
        with self.accelerator.autocast():
            logits, labels = self.compute_logits(batch)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        return (losses * batch["target_weights"].flatten() if "target_weights" in batch else losses).sum()

    def compute_logits(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logits (batch, targets, vocabulary) and the labels (batch, targets) of a batch."""
        input_ids, labels = inputs["input_ids"], inputs["labels"]
        attention_mask = inputs["attention_mask"].bool() if "attention_mask" in inputs else None
        positions = inputs.get("target_positions")
        is_training = self.model.training
        with sdpa_kernel(_ATTENTION_BACKENDS):
            if self.objective == "every-token" and is_training:
                assert attention_mask is not None
                mask_token_id = self.data_collator.vocabulary.mask_token_id
                logits = compute_all_position_logits(self.model, input_ids, attention_mask, mask_token_id)
                return logits, labels
            if positions is not None:
                labels = inputs["target_labels"]
            elif not (is_training and self._labels_every_position):
                target_arrays = gather_targets(labels.cpu().numpy())
                positions, labels = (torch.from_numpy(array).to(labels.device) for array in target_arrays)
            layer_function = self._layer_function if is_training else apply_layer
            logits = compute_target_logits(self.model, input_ids, attention_mask, positions, layer_function)
            return logits, labels

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate as `Trainer` does, with the same masks each time, and without affecting training."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.args.seed)
            return super().evaluate(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        # Without `preprocess_logits_for_metrics`, only the labels can show this package's metric the masks.
        has_own_metric = getattr(self.compute_metrics, "__module__", None) == _METRIC_MODULE
        is_masked = find_masked_positions(labels)
        if has_own_metric and is_masked is not None and self.preprocess_logits_for_metrics is None:
            labels = labels.where(is_masked, IGNORE_INDEX)
        return loss, logits, labels

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as `Trainer` does, in a form that transformers 4.57 also loads correctly."""
        if (
            isinstance(self.model, BertForMaskedLM)
            and has_complete_model(self)
            and _has_output_biases(self.model)
        ):
            synchronize_output_bias(self.model)
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            make_tokenizer_portable(Path(output_dir or self.args.output_dir))

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        if not (self._fast_paths.can_use_fast_pass and "input_ids" in inputs):
            return super().floating_point_ops(inputs)
        token_count = inputs["input_ids"].numel()
        if self._flops_per_token is None:  # the stock estimate counts the parameters on every step
            self._flops_per_token = super().floating_point_ops(inputs) // token_count
        return self._flops_per_token * token_count

    @cached_property
    def _fast_paths(self) -> FastPaths:
        return select_fast_paths(self, CodeMLMTrainer)

    @property
    def _has_step_batches(self) -> bool:
        return isinstance(self.callback_handler.train_dataloader, StepDataLoader)

    def _has_supported_inputs(self, inputs: Mapping[str, Any]) -> bool:
        if self._has_step_batches:
            return inputs.keys() <= _TOKEN_INPUTS | _TARGET_INPUTS
        if not {"input_ids", "labels"} <= inputs.keys() <= _TOKEN_INPUTS:
            return False
        # An attention mask can also be a matrix for each row.
        return all(
            torch.is_tensor(value) and value.shape == inputs["input_ids"].shape for value in inputs.values()
        )

    @property
    def _labels_every_position(self) -> bool:
        collator = self.data_collator
        return isinstance(collator, DataCollatorForCodeMLM) and collator.masking.labels_every_position

    def _replay_step(self, inputs: Mapping[str, Tensor]) -> Tensor:
        self.optimizer.train()  # a schedule-free optimizer has other weights for evaluation
        if self._graph_step is None:
            self._graph_step = CudaGraphStep(self._run_forward_backward, self.model.parameters())
        return self._graph_step(inputs)

    def _run_forward_backward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        batch = dict(inputs)
        num_items_in_batch = batch.pop("num_items_in_batch")
        loss = self.compute_loss(self.model, batch, num_items_in_batch=num_items_in_batch)
        loss.backward()
        return loss.detach()

    def _average_gradients(self) -> None:
        """The fast pass bypasses `DistributedDataParallel.forward`, which would schedule this."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
        torch.distributed.all_reduce(flat_gradients)
        flat_gradients /= self.args.world_size
        for parameter, gradient in zip(parameters, flat_gradients.split([p.numel() for p in parameters])):
            parameter.grad = gradient.view_as(parameter)

    @cached_property
    def _layer_function(self) -> LayerFunction:
        # One compiled layer serves all layers, so compilation takes seconds instead of minutes.
        return torch.compile(apply_layer, dynamic=True) if self.args.torch_compile else apply_layer


def _has_output_biases(model: BertForMaskedLM) -> bool:
    """A replaced head can lack them."""
    return {"predictions.bias", "predictions.decoder.bias"} <= model.cls.state_dict().keys()
