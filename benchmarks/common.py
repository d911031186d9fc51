"""Helpers that the benchmarks share."""

import gzip
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from hf_codenet.tokenization.rules import MASK_TOKEN

_SPELLINGS = {"id": "x1", "number": "42", "string": '"%d"', "character": "'c'", "operator": "+", ";": ";\n"}


def render_source(class_tokens):
    """Return C source that has these class tokens."""
    return " ".join(_SPELLINGS.get(token, token) for token in class_tokens)


def mask_position(tokens, position):
    return [*tokens[:position], MASK_TOKEN, *tokens[position + 1 :]]


def get_token_lists(corpus, split, count=None):
    return [text.split() for text in corpus[split][:count]["text"]]


def read_json_lines(path):
    with gzip.open(path, "rt") as lines:
        return list(map(json.loads, lines))


def is_valid_compile_error(row):
    """The labels are clang's, so a pair counts only if gcc rejects the program and accepts its fix."""
    command = ["gcc", "-fsyntax-only", "-w", "-x", "c", "-"]
    statuses = (
        subprocess.run(command, input=row[key].encode(), capture_output=True).returncode
        for key in ("code", "fixed_code")
    )
    return bool(next(statuses)) and not next(statuses)


def measure_median_seconds(function, repeat_count=1):
    """With more than one repeat, an extra first call warms up."""
    durations = []
    for _ in range(repeat_count + (repeat_count > 1)):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[-repeat_count:])


def run_python(*arguments, allowed_status=0):
    """Run a new interpreter, and return its standard output."""
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode not in (0, allowed_status):
        sys.exit(process.stderr)
    return process.stdout


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def measure_process(command, allowed_status=0, **options):
    """Run a command, and sample its private memory. Linux only."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start_time, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, get_private_bytes(process))
            time.sleep(0.05)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        if process.returncode not in (0, allowed_status):
            sys.exit(output.read())
        return Measurement(seconds, peak_bytes, output.read())


def get_private_bytes(process):
    """Return anonymous memory, counting what forked workers share once. Mapped files can be evicted."""
    kilobytes = 0
    with suppress(psutil.Error, OSError, TypeError):  # the process can exit at any moment
        for member in (process, *process.children(recursive=True)):
            kilobytes += int(
                re.search(r"Pss_Anon:\s+(\d+)", Path(f"/proc/{member.pid}/smaps_rollup").read_text())[1]
            )
    return kilobytes << 10


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_duration(seconds):
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def format_accuracy(metrics, name="top1", decimal_count=2):
    """Return an accuracy from `EvaluationResult.to_dict` and its interval, as percentages."""
    accuracy, low, high = (100 * metrics[name + suffix] for suffix in ("", "_low", "_high"))
    return f"{accuracy:.{decimal_count}f} ({low:.1f}-{high:.1f})"


def list_thresholds(model):
    return sorted({0.1, 0.2, 0.3, 0.4, 0.5, model.calibration.threshold})
