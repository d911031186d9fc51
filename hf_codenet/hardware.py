"""Facts about the CPU and the process that need no torch import."""

import os

import psutil


def get_physical_core_count() -> int:
    """Return the number of physical cores that this process may use."""
    logical_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(logical_count, psutil.cpu_count(logical=False) or logical_count)


def is_under_launcher() -> bool:
    """Return whether `accelerate launch` or `torchrun` started this process."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ or "LOCAL_RANK" in os.environ
