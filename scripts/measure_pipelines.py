"""Measure the shipped model through both fill-mask pipelines, and put the figures in its card."""

import argparse
import random
from pathlib import Path

import numpy as np
from build_pretrained import write_shipped_card
from transformers import pipeline

import hf_codenet
from hf_codenet.constants import METRICS_NAME, PRETRAINED_DIRECTORY
from hf_codenet.files import read_json
from hf_codenet.tokenization.rules import MASK_TOKEN


def draw_examples(paths, is_eligible, window_size):
    """Mask one token in each file. Yield its spelling, the file, and a window for the stock pipeline."""
    rng = random.Random(0)
    for path in paths:
        text = path.read_text(errors="replace")
        tokens = hf_codenet.tokenize(text)
        indices = [index for index, token in enumerate(tokens) if is_eligible(token)]
        if not indices or MASK_TOKEN in text:
            continue
        index = rng.choice(indices)
        first_index = max(min(index - window_size // 2, len(tokens) - window_size), 0)
        window, token = tokens[first_index : first_index + window_size], tokens[index]
        masked_file, masked_window = (
            f"{text[start : token.start]} {MASK_TOKEN} {text[token.end : end]}"
            for start, end in ((0, len(text)), (window[0].start, window[-1].end))
        )
        yield token.spelling, masked_file, masked_window


def compute_top1(fill_mask, texts, spellings):
    answers = [fill_mask(text)[0]["token_str"] for text in texts]
    return np.mean([answer == spelling for answer, spelling in zip(answers, spellings)]).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training_data", type=Path, help="the output of build_training_data.py")
    paths = sorted((parser.parse_args().training_data / "library/test").rglob("*.[ch]"))
    stock_pipeline = pipeline("fill-mask", model=hf_codenet.pretrained_path())
    code_pipeline = pipeline(
        "fill-mask", model=hf_codenet.pretrained_path(), pipeline_class=hf_codenet.CodeFillMaskPipeline
    )
    figures = {}
    for kind, is_eligible in (("tokens", lambda _: True), ("names", lambda token: token.token == "id")):
        examples = draw_examples(paths, is_eligible, stock_pipeline.tokenizer.model_max_length)
        spellings, files, windows = zip(*examples)
        figures[kind] = {
            "count": len(spellings),
            "stock_top1": compute_top1(stock_pipeline, windows, spellings),
            "code_top1": compute_top1(code_pipeline, files, spellings),
        }
        print(kind, figures[kind])
    write_shipped_card(read_json(PRETRAINED_DIRECTORY / METRICS_NAME) | {"pipelines": figures})


if __name__ == "__main__":
    main()
