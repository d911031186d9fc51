"""Train a small lexeme model from scratch without each design choice, and compare them on validation data."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from common import format_accuracy, format_duration, print_header, print_row

import hf_codenet
from hf_codenet.tokenization.slots import compute_extended_id

BASELINE_OPTIONS = {
    "preset": "lexeme",
    "layers": 4,
    "hidden_size": 128,
    "heads": 4,
    "feed_forward": 384,
    "max_length": 256,
    "batch_size": 16,
    "learning_rate": 0.003,
    "eval_steps": 1_000_000,  # only at the end
}
VARIANT_OPTIONS = {
    "baseline": {},
    "one-slot-group": {},
    "512-positions": {"max_length": 512, "batch_size": 8},
}


def compute_ungrouped_id(lexeme, class_token):
    """Put every name in the lower-case group, by a reversible change of its spelling."""
    return compute_extended_id(lexeme.encode().hex() if class_token == "id" else lexeme, class_token)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the `mixture` of build_training_data.py")
    parser.add_argument("--runs", type=Path, default=Path("runs/design"), help="where to train")
    parser.add_argument("--steps", type=int, default=1_000, help="steps of 4,096 positions")
    parser.add_argument("--only", nargs="+", choices=VARIANT_OPTIONS, default=VARIANT_OPTIONS)
    arguments = parser.parse_args()

    corpus = hf_codenet.load_corpus(arguments.data, tokenization="lexeme")
    print_header("Variant", "Top-1", "Names", "Training")
    for name in arguments.only:
        directory, options = arguments.runs / name, BASELINE_OPTIONS | VARIANT_OPTIONS[name]
        with ExitStack() as stack:
            if name == "one-slot-group":  # the groups are part of the stored format, so they have no option
                for module in ("hf_codenet.tokenization.vocabulary", "hf_codenet.training.collator"):
                    stack.enter_context(mock.patch(f"{module}.compute_extended_id", compute_ungrouped_id))
            metrics = hf_codenet.train(
                corpus, directory, max_steps=arguments.steps, test=False, resume=True, **options
            )
            result = hf_codenet.evaluate(directory, corpus, split="validation", draws=3)
        top1 = format_accuracy(result.to_dict(), decimal_count=1)
        name_top1 = f"{100 * result.by_kind['name']['top1']:.1f}"
        print_row(name, top1, name_top1, format_duration(metrics["training"]["seconds"]))


if __name__ == "__main__":
    main()
