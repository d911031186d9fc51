"""Time `embed` beside sentence-transformers, and `CodeFillMaskPipeline` beside the stock pipeline."""

import argparse
import random
import statistics
from collections import defaultdict
from functools import partial

import transformers
from common import format_duration, measure_median_seconds, print_header, print_row, read_json_lines
from sentence_transformers import SentenceTransformer

import hf_codenet
from hf_codenet.tokenization.rules import MASK_TOKEN

CHUNK_SIZE = 1_000
SINGLE_TEXT_COUNT = 100
BASELINE_BATCH_SIZE = 8


def mask_random_token(text, rng, max_token_count):
    """Truncate the text to what the stock pipeline takes, and mask one token."""
    tokens = hf_codenet.tokenize(text)[:max_token_count]
    token = rng.choice(tokens)
    return f"{text[: token.start]} {MASK_TOKEN} {text[token.end : tokens[-1].end]}"


def measure_alternately(functions, inputs):
    """Return each function's times. They alternate on each input, since a shared host's speed drifts."""
    durations = defaultdict(list)
    for value in inputs:
        for function in functions:
            durations[function].append(measure_median_seconds(partial(function, value)))
    return durations.values()


def compare_functions(job, functions, texts):
    """A baseline gets the texts sorted by length, which minimizes its padding."""
    single_durations = measure_alternately(functions, texts[:SINGLE_TEXT_COUNT])
    print_comparison(f"{job}, one text", *map(statistics.median, single_durations))
    texts = sorted(texts, key=lambda text: len(hf_codenet.tokenize(text)))
    chunks = [texts[start : start + CHUNK_SIZE] for start in range(0, len(texts), CHUNK_SIZE)]
    print_comparison(f"{job}, {len(texts):,} texts", *map(sum, measure_alternately(functions, chunks)))


def print_comparison(job, seconds, baseline_seconds):
    print_row(job, *map(format_duration, (seconds, baseline_seconds)), f"{baseline_seconds / seconds:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", help="a .jsonl.gz file with `code`")
    parser.add_argument("--count", type=int, help="the size of a seeded sample (default: all)")
    parser.add_argument("--only", nargs="+", choices=["embed", "pipeline"], default=["embed", "pipeline"])
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    rng, path, rows = random.Random(0), hf_codenet.pretrained_path(), read_json_lines(arguments.programs)
    texts = [row["code"] for row in rng.sample(rows, arguments.count or len(rows))]

    print_header("Job", "hf_codenet", "Baseline", "Speed-up")
    if "embed" in arguments.only:
        embed = partial(hf_codenet.embed, model=hf_codenet.load_model())
        encode = partial(SentenceTransformer(path).encode, batch_size=BASELINE_BATCH_SIZE)
        compare_functions("`embed`", (embed, encode), texts)
    if "pipeline" in arguments.only:
        load_pipeline = partial(transformers.pipeline, "fill-mask", model=path)
        code_pipeline = load_pipeline(pipeline_class=hf_codenet.CodeFillMaskPipeline)
        stock_pipeline = load_pipeline(batch_size=BASELINE_BATCH_SIZE)
        texts = [mask_random_token(text, rng, stock_pipeline.tokenizer.model_max_length) for text in texts]
        compare_functions("`CodeFillMaskPipeline`", (code_pipeline, stock_pipeline), texts)


if __name__ == "__main__":
    main()
