"""Measure each command's time and private memory on generated corpora of increasing size. Linux only."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import format_duration, get_token_lists, measure_process, print_header, print_row, render_source

import hf_codenet

DIGIT_TOKENS = ["id", "number", "string", "character", "operator", ";", ",", "}", ")", "]"]
STEP_COUNT = 300


def generate_programs(token_lists, count, directory):
    """Write distinct programs of realistic length: real ones, with a serial number as their last tokens."""
    prefixes = [render_source(tokens[:-7]) for tokens in token_lists]
    for index, prefix_index in enumerate(np.random.default_rng(0).integers(len(prefixes), size=count)):
        path = directory / f"p{index // 50:05}" / f"{index}.c"
        if index % 50 == 0:
            path.parent.mkdir(parents=True)
        serial_number = render_source(DIGIT_TOKENS[int(digit)] for digit in f"{index:07}")
        path.write_text(f"{prefixes[prefix_index]} {serial_number}\n")


def measure_python(*arguments):
    measurement = measure_process([sys.executable, *arguments])
    return f"{format_duration(measurement.seconds)}, {measurement.peak_bytes / 1e9:.2f} GB"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags are passed to `hf-codenet train`."
    )
    parser.add_argument("--data", required=True, help="the corpus to generate programs from")
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000, 1_000_000])
    arguments, train_flags = parser.parse_known_args()
    token_lists = get_token_lists(hf_codenet.load_corpus(arguments.data), "train")
    train_flags += ["--no-test", "--max-steps", STEP_COUNT, "--eval-steps", STEP_COUNT]
    print_header(
        "Programs", "`prepare`", "Load it", f"`train`, {STEP_COUNT} steps", "A step", "`evaluate`, all"
    )
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            source, corpus, run = (Path(temporary_directory, name) for name in ("source", "corpus", "run"))
            generate_programs(token_lists, size, source)
            print_row(
                f"{size:,}",
                measure_python("-m", "hf_codenet", "prepare", source, "--output", corpus),
                measure_python("-c", f"import hf_codenet; hf_codenet.load_corpus({str(corpus)!r})"),
                measure_python(
                    "-m", "hf_codenet", "train", "--data", corpus, "--output-dir", run, *train_flags
                ),
                format_duration(
                    json.loads((run / "metrics.json").read_text())["training"]["seconds"] / STEP_COUNT
                ),
                measure_python("-m", "hf_codenet", "evaluate", "--model", run, "--split", "all"),
            )


if __name__ == "__main__":
    main()
