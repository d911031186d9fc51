"""The conditions on a trainer and its arguments for each of `CodeMLMTrainer`'s fast paths."""

import re
from dataclasses import dataclass

from accelerate import DistributedType
from transformers import BertForMaskedLM, Trainer, TrainingArguments

from hf_codenet.training.collator import DataCollatorForCodeMLM
from hf_codenet.training.overrides import find_overridden_methods, find_patched_methods

_DATA_PARALLEL_TYPES = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_SAMPLING_STRATEGIES = ("random", "sequential", "group_by_length")
# The methods of `Trainer` that build training batches.
_BATCH_METHODS = re.compile("train_dataloader|^_get_dataloader|train_sampler|columns|num_examples|batch_size")
# The methods that neither see a training batch nor affect a forward or backward pass. An override of any
# other, including one that a later transformers adds, selects the stock step.
_NEUTRAL_METHODS = re.compile(
    "^__|^train$|^end$|eval|predict|test_dataloader|log|save|load_|optimizer|scheduler|learning_rate|decay"
    "|grad_norm|callback|hub|push|model_card|best_metric|output_dir|process_zero|^build_sampler$"
)


@dataclass(frozen=True)
class FastPaths:
    """The model's own conditions can change during training, so `ModelSnapshot` has those."""

    can_split_rows: bool  # into windows
    can_use_step_batches: bool  # which depend only on the seed and the step
    can_use_fast_pass: bool
    can_use_cuda_graphs: bool


def select_fast_paths(trainer: Trainer, base_class: type) -> FastPaths:
    """`base_class` is the class whose own methods take the fast paths."""
    args = trainer.args
    overrides = find_overridden_methods(trainer, base_class) | find_patched_methods(Trainer)
    has_own_parts = isinstance(trainer.model, BertForMaskedLM) and isinstance(
        trainer.data_collator, DataCollatorForCodeMLM
    )
    # A custom sampler's indices refer to the rows of the data set.
    can_split_rows = has_own_parts and not overrides & {"_get_train_sampler", "_get_eval_sampler"}
    can_use_step_batches = (
        has_own_parts
        and has_complete_model(trainer)
        and _is_stock_collator(trainer.data_collator)
        and _has_stock_batch_arguments(args)
        and not any(map(_BATCH_METHODS.search, overrides))
    )
    can_use_fast_pass = (
        type(trainer.model) is BertForMaskedLM
        and has_complete_model(trainer)
        and trainer.compute_loss_func is None
        and _has_stock_step_arguments(args)
        and all(_NEUTRAL_METHODS.search(name) or _BATCH_METHODS.search(name) for name in overrides)
    )
    can_use_cuda_graphs = (
        args.device.type == "cuda"
        and args.world_size == 1
        and not args.fp16  # the loss scaler changes on the host
        and args.torch_empty_cache_steps is None
    )
    return FastPaths(can_split_rows, can_use_step_batches, can_use_fast_pass, can_use_cuda_graphs)


def has_complete_model(trainer: Trainer) -> bool:
    """Return whether each process has all parameters, unlike with FSDP, DeepSpeed or tensor parallelism."""
    return (
        trainer.accelerator.distributed_type in _DATA_PARALLEL_TYPES
        and trainer.args.parallelism_config is None
        and not trainer.is_model_parallel
    )


def _is_stock_collator(collator: object) -> bool:
    """`__call__` is never called for step batches, and a subclass can depend on that in any method."""
    return (
        type(collator) is DataCollatorForCodeMLM
        and not find_overridden_methods(collator, DataCollatorForCodeMLM)
        and not find_patched_methods(DataCollatorForCodeMLM)
    )


def _has_stock_batch_arguments(args: TrainingArguments) -> bool:
    config = args.accelerator_config
    return (
        args.train_sampling_strategy in _SAMPLING_STRATEGIES
        and config.even_batches
        and not (config.split_batches or config.dispatch_batches)
    )


def _has_stock_step_arguments(args: TrainingArguments) -> bool:
    """NEFTune, activation checkpointing and `debug` are absent: they show as changes to the model."""
    return (
        not (args.label_smoothing_factor or args.use_liger_kernel)
        and args.optim not in ("lomo", "adalomo")  # they update parameters during the backward pass
        and args.torch_compile_backend in (None, "inductor")
        and args.torch_compile_mode in (None, "default")
    )
