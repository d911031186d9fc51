"""A drop-in `Trainer` that computes logits only at the targets."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from transformers import BertForMaskedLM, Trainer

from hf_codenet.constants import IGNORE_INDEX, TOKENIZER_CONFIG_NAME
from hf_codenet.files import read_json, write_text
from hf_codenet.modeling.forward import (
    LayerFunction,
    apply_layer,
    compute_all_position_logits,
    compute_target_logits,
)
from hf_codenet.modeling.persistence import synchronize_output_bias
from hf_codenet.tokenization.tokenizer import PORTABLE_TOKENIZER_CLASS
from hf_codenet.training.batches import (
    MicroBatchDataset,
    build_dataloader,
    extract_sequences,
    gather_targets,
    split_by_length,
)
from hf_codenet.training.collator import DataCollatorForCodeMLM
from hf_codenet.training.cuda_graphs import CudaGraphStep, copy_to_device
from hf_codenet.training.sampler import StepBatchSampler

_SUPPORTED_DISTRIBUTED_TYPES = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_SUPPORTED_INPUTS = {
    "input_ids",
    "attention_mask",
    "labels",
    "target_positions",
    "target_labels",
    "target_weights",
}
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

    Any other model, a custom loss, label smoothing, NEFTune, gradient checkpointing, FSDP and DeepSpeed use
    the stock step. Arguments, results and errors are those of `transformers.Trainer`.
    """

    objective = "masked"
    _graph_dataloader: DataLoader[Any] | None = None

    def get_train_dataloader(self) -> DataLoader[Any]:
        if not (self._supports_fast_step and isinstance(self.data_collator, DataCollatorForCodeMLM)):
            return super().get_train_dataloader()
        if (sampler := self.build_sampler()) is None:
            return super().get_train_dataloader()
        dataset = MicroBatchDataset(sampler, self.data_collator, self.args, self.objective)
        return build_dataloader(dataset, self.args, lambda: self.state.global_step)

    def build_sampler(self) -> StepBatchSampler | None:
        """Return the sampler of `train_dataset`, or `None` if it needs the stock data loader."""
        sequences = extract_sequences(self.train_dataset)
        if sequences is None:
            return None
        args = self.args
        return StepBatchSampler(
            sequences,
            max_length=self.model.config.max_position_embeddings,
            batch_size=args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            group_by_length=args.train_sampling_strategy == "group_by_length",
            shuffle=args.train_sampling_strategy != "sequential",
            drop_last=args.dataloader_drop_last,
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        if device.type == "cuda" and self._supports_fast_step:
            # `Trainer`'s own copy would wait for the GPU.
            epoch_iterator = (_copy_batch_to_device(batch, device) for batch in epoch_iterator)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        if not self._can_use_fast_pass(inputs):
            return super().training_step(model, inputs, num_items_in_batch)
        if self._can_use_cuda_graph(inputs, num_items_in_batch):
            loss = self._replay_step({**inputs, "num_items_in_batch": num_items_in_batch})
        else:
            loss = super().training_step(model, inputs, num_items_in_batch)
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
        if return_outputs or not self._can_use_fast_pass(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss_sum = torch.stack([self._sum_losses(batch) for batch in self._split_batch(inputs)]).sum()
        if num_items_in_batch is None:
            return loss_sum / (inputs["labels"] != IGNORE_INDEX).sum().clamp(min=1)
        # The count covers all accumulation steps. If it covers all processes too, undo their averaging.
        process_count = self.args.world_size if self.args.average_tokens_across_devices else 1
        target_count = torch.as_tensor(num_items_in_batch).flatten()[0]  # `Trainer` repeats it for each GPU
        return loss_sum * (process_count / target_count.clamp(min=1))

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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as `Trainer` does, in a form that transformers 4.57 also loads correctly."""
        if isinstance(self.model, BertForMaskedLM) and self._supports_fast_step:
            synchronize_output_bias(self.model)
        super().save_model(output_dir, _internal_call)
        config_path = Path(output_dir or self.args.output_dir, TOKENIZER_CONFIG_NAME)
        if self.args.should_save and config_path.is_file():
            config = read_json(config_path)
            if config.get("tokenizer_class") == "TokenizersBackend":
                write_text(
                    config_path, json.dumps(config | {"tokenizer_class": PORTABLE_TOKENIZER_CLASS}, indent=2)
                )

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        # The stock estimate counts the parameters on every step, and assumes the stock pass.
        return 0 if self._can_use_fast_pass(inputs) else super().floating_point_ops(inputs)

    @property
    def _supports_fast_step(self) -> bool:
        args, model = self.args, self.model
        return (
            type(model) is BertForMaskedLM
            and not model.config.is_decoder
            and model.bert.embeddings.word_embeddings.weight.dtype == torch.float32
            and self.accelerator.distributed_type in _SUPPORTED_DISTRIBUTED_TYPES
            and self.compute_loss_func is None
            and not (args.label_smoothing_factor or args.neftune_noise_alpha or args.gradient_checkpointing)
        )

    def _can_use_fast_pass(self, inputs: Mapping[str, Any]) -> bool:
        has_supported_inputs = {"input_ids", "labels"} <= inputs.keys() <= _SUPPORTED_INPUTS
        return has_supported_inputs and self._supports_fast_step

    @property
    def _labels_every_position(self) -> bool:
        collator = self.data_collator
        return isinstance(collator, DataCollatorForCodeMLM) and collator.vocabulary.tokenization == "lexeme"

    def _can_use_cuda_graph(self, inputs: Mapping[str, Any], num_items_in_batch: Any) -> bool:
        """Only the batches of `MicroBatchDataset` have few shapes and need no work on the host."""
        has_static_shapes = isinstance(
            getattr(self.callback_handler.train_dataloader, "dataset", None), MicroBatchDataset
        )
        has_stock_loss = type(self).compute_loss is CodeMLMTrainer.compute_loss
        return (
            self.args.device.type == "cuda"
            and has_static_shapes
            and has_stock_loss
            and torch.is_tensor(num_items_in_batch)
            and self.args.world_size == 1
            and not self.args.fp16  # the loss scaler changes on the host
        )

    def _replay_step(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if not self.model.training:
            self.model.train()
        # Each call to `train` has its own data loader, and can have a new model or other frozen layers.
        if self._graph_dataloader is not self.callback_handler.train_dataloader:
            self._graph_dataloader = self.callback_handler.train_dataloader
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


def _copy_batch_to_device(batch: Any, device: torch.device) -> Any:
    if not isinstance(batch, dict):
        return batch
    return {
        name: copy_to_device(value, device) if torch.is_tensor(value) else value
        for name, value in batch.items()
    }
