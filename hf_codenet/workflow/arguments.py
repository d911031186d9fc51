"""Build a run's `TrainingArguments`, and configure its device, precision and threads."""

import ctypes
import multiprocessing
import os
import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env, patch_environment
from transformers import TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from hf_codenet.configuration import RuntimeConfig, TrainingConfig
from hf_codenet.errors import UserError
from hf_codenet.hardware import get_physical_core_count, is_under_launcher

_UNSUPPORTED_LAUNCHER_MODES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
}
_MAX_DEFAULT_WORKER_COUNT = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt


@dataclass
class RunArguments(TrainingArguments):
    """Adds the run's settings to what trackers record."""

    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)  # one GPU per process, never `DataParallel`

    def to_dict(self) -> dict[str, Any]:
        arguments = super().to_dict()
        return arguments.pop("settings") | arguments


def build_training_arguments(
    output_directory: Path, config: TrainingConfig, runtime: RuntimeConfig
) -> RunArguments:
    """Constructing the arguments also joins the process group, if there is one."""
    for variable, mode in _UNSUPPORTED_LAUNCHER_MODES.items():
        if parse_flag_from_env(variable):
            raise UserError(
                f"the launcher is configured for {mode}, which is not supported; use plain data parallelism"
            )
    use_cpu = runtime.use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.cuda.is_available()
    precision = _resolve_precision(config.precision, use_cpu)
    worker_count = resolve_worker_count(runtime.dataloader_num_workers, use_cpu)
    with patch_environment(ACCELERATE_MIXED_PRECISION=precision.replace("fp32", "no")):
        arguments = RunArguments(
            output_dir=str(output_directory),
            use_cpu=use_cpu,  # without it, two CPU ranks are two unrelated runs
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            seed=config.seed,
            learning_rate=config.learning_rate,
            weight_decay=config.weight_decay,
            adam_beta1=config.adam_beta1,
            adam_beta2=config.adam_beta2,
            adam_epsilon=config.adam_epsilon,
            lr_scheduler_type=config.lr_scheduler_type.replace("constant", "constant_with_warmup"),
            warmup_steps=config.warmup_steps if config.warmup_steps < 1 else int(config.warmup_steps),
            max_grad_norm=config.max_grad_norm,
            gradient_accumulation_steps=runtime.gradient_accumulation_steps,
            per_device_eval_batch_size=32 if use_cpu else 256,
            eval_strategy="steps",
            logging_nan_inf_filter=False,  # it synchronizes the device on every step, and hides a NaN
            remove_unused_columns=False,
            dataloader_num_workers=worker_count,
            dataloader_persistent_workers=worker_count > 0,
            # Other start methods copy the corpus, and run a script that has no `__main__` guard again.
            dataloader_multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
            torch_compile=runtime.torch_compile,
            report_to=_resolve_trackers(runtime.report_to),
            run_name=runtime.run_name,
            disable_tqdm=runtime.disable_tqdm,
        )
    micro_batch_count = arguments.world_size * runtime.gradient_accumulation_steps
    if config.batch_size < micro_batch_count:
        raise UserError(
            f"`batch_size` ({config.batch_size}) cannot be split into {micro_batch_count} micro-batches"
        )
    arguments.per_device_train_batch_size = config.batch_size // micro_batch_count
    _configure_cpu(runtime.threads)
    return arguments


def describe_hardware(arguments: TrainingArguments) -> str:
    is_cpu = arguments.device.type == "cpu"
    device = f"{torch.get_num_threads()}-thread CPU" if is_cpu else torch.cuda.get_device_name()
    precision = "bf16" if arguments.bf16 else "fp16" if arguments.fp16 else "fp32"
    return f"{arguments.world_size} x {device}, {precision}".removeprefix("1 x ")


def resolve_worker_count(requested: int | None, use_cpu: bool) -> int:
    """A GPU can finish a step faster than one core builds a batch. On a CPU, the step needs every core."""
    if requested is not None:
        return requested
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return 0 if use_cpu or not can_fork else min(_get_cores_per_process() - 1, _MAX_DEFAULT_WORKER_COUNT)


def _get_cores_per_process() -> int:
    return max(get_physical_core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def _resolve_precision(requested: str, use_cpu: bool) -> str:
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # `no` is also its default
    if launcher_precision not in ("no", "bf16", "fp16"):
        raise UserError(f"the launcher's mixed precision ({launcher_precision}) is not supported")
    if launcher_precision != "no" and requested not in ("auto", launcher_precision):
        raise UserError(
            f"`precision` ({requested}) differs from the launcher's mixed precision ({launcher_precision})"
        )
    precision = requested if launcher_precision == "no" else launcher_precision
    if precision == "fp16" and use_cpu:
        raise UserError("`precision` fp16 needs a CUDA GPU")
    if precision != "auto":
        return precision
    if use_cpu:
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _resolve_trackers(report_to: str) -> list[str]:
    trackers = [name for name in report_to.split(",") if name != "none"]
    try:
        for callback_class in get_reporting_integration_callbacks(trackers):
            callback_class()
    except (RuntimeError, ValueError) as error:
        raise UserError(f"`report_to` ({report_to}): {error}") from error
    return trackers


def _configure_cpu(thread_count: int | None) -> None:
    # Launchers set OMP_NUM_THREADS=1 by default, so under one that value is not the user's choice.
    omp_thread_count = os.environ.get("OMP_NUM_THREADS")
    if thread_count or omp_thread_count is None or (is_under_launcher() and omp_thread_count == "1"):
        torch.set_num_threads(thread_count or _get_cores_per_process())
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is returned to the kernel when freed, and page-faults when reallocated.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
