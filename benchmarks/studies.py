"""Measure a model on class tokens in fragments, in long files, with several masks and with wrong tokens."""

import argparse
import time

import numpy as np
from common import format_duration, get_token_lists, print_header, print_row

import hf_codenet
from hf_codenet.inference.masked_probabilities import score_sequences
from hf_codenet.inference.scoring import DEFAULT_SCORE_THRESHOLD
from hf_codenet.tokenization.rules import MASK_TOKEN
from hf_codenet.tokenization.sequences import TokenSequences

MARGIN = 3  # the minimum number of tokens on each side of a mask
MIN_PROGRAM_LENGTH = 30


def encode_programs(model, programs):
    return TokenSequences.from_lists(
        [model.vocabulary.encode_tokens(tokens, allow_mask=True) for tokens in programs]
    )


def predict_top_ids(model, windows, positions):
    predicted_ids = np.empty(len(windows), int)
    for batch in model.predict_positions(windows, positions):
        predicted_ids[batch.target_indices] = batch.get_top_k_ids(1)[:, 0]
    return predicted_ids


def study_contexts(model, programs, rng):
    """Predict the same tokens in their program, in a fragment, and in a window of a long file."""
    sequences = encode_programs(model, programs)
    positions = rng.integers(MARGIN, sequences.lengths - MARGIN)
    flat_indices = sequences.start_offsets + positions
    sizes = rng.integers(10, MIN_PROGRAM_LENGTH + 1, len(sequences))
    offsets = np.clip(positions - rng.integers(MARGIN, sizes - MARGIN), 0, sequences.lengths - sizes)
    one_file = TokenSequences(
        sequences.ids, np.zeros_like(positions), np.full_like(positions, len(sequences.ids))
    )
    contexts = {
        "The complete program": (sequences, positions),
        "A fragment of 10 to 30 tokens": (sequences.slice_sequences(offsets, sizes), positions - offsets),
        "A window of all the programs in one file": one_file.center_windows(flat_indices, model.max_length),
    }
    print_header(f"Context of {len(sequences):,} masks", "Top-1")
    for name, context in contexts.items():
        print_row(name, f"{(predict_top_ids(model, *context) == sequences.ids[flat_indices]).mean():.1%}")


def study_masks(model, programs, rng):
    print_header(
        f"Masks in {len(programs):,} programs", "All correct, filled jointly", "Filled independently"
    )
    for name, count, is_adjacent in (
        ("3 scattered", 3, False),
        ("2 adjacent", 2, True),
        ("3 adjacent", 3, True),
    ):
        positions = [
            rng.integers(len(tokens) - count + 1) + np.arange(count)
            if is_adjacent
            else np.sort(rng.choice(len(tokens), count, replace=False))
            for tokens in programs
        ]
        labels = np.array([np.array(tokens)[indices] for tokens, indices in zip(programs, positions)])
        masked_programs = [
            [MASK_TOKEN if index in indices else token for index, token in enumerate(tokens)]
            for tokens, indices in zip(programs, positions)
        ]
        results = hf_codenet.fill(map(" ".join, masked_programs), model)
        joint = np.array([[mask.answer.token for mask in result.blanks] for result in results])
        copies = encode_programs(model, masked_programs)[np.arange(len(programs)).repeat(count)]
        independent = np.array(model.vocabulary.tokens)[
            predict_top_ids(model, copies, np.concatenate(positions))
        ]
        print_row(
            name,
            *(
                f"{(answers.reshape(-1, count) == labels).all(1).mean():.1%}"
                for answers in (joint, independent)
            ),
        )


def study_mutations(model, programs, rng):
    """Replace one token in each program with one drawn by frequency, and look for it with `score`."""
    sequences = encode_programs(model, programs)
    mutated = TokenSequences.from_lengths(sequences.ids.copy(), sequences.lengths)
    flat_indices = sequences.start_offsets + rng.integers(sequences.lengths)
    while (is_unchanged := mutated.ids[flat_indices] == sequences.ids[flat_indices]).any():
        mutated.ids[flat_indices[is_unchanged]] = rng.choice(sequences.ids, is_unchanged.sum())

    start_time = time.perf_counter()
    original_probabilities, probabilities = (
        np.nan_to_num(
            np.exp(score_sequences(model, group, DEFAULT_SCORE_THRESHOLD, is_exact=False)[0]), nan=1
        )
        for group in (sequences, mutated)
    )
    is_as_improbable = probabilities <= probabilities[flat_indices].repeat(sequences.lengths)
    ranks = np.add.reduceat(is_as_improbable, sequences.start_offsets, dtype=int)
    print(
        f"Of {len(programs):,} changed tokens, {(ranks == 1).mean():.1%} rank first, and "
        f"{(ranks <= 5).mean():.1%} in the top five ({format_duration(time.perf_counter() - start_time)}).\n"
    )
    print_header("Threshold", "Changed tokens reported", "Reports per unchanged program")
    for threshold in sorted({0.0003, 0.001, 0.003, 0.01, DEFAULT_SCORE_THRESHOLD}):
        print_row(
            f"{threshold}{' (default)' * (threshold == DEFAULT_SCORE_THRESHOLD)}",
            f"{(probabilities[flat_indices] < threshold).mean():.1%}",
            f"{(original_probabilities < threshold).sum() / len(programs):.2f}",
        )


def main():
    studies = {"contexts": study_contexts, "blanks": study_masks, "mutations": study_mutations}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="anything that `hf-codenet train --data` accepts")
    parser.add_argument("--model", help="default: the shipped model")
    parser.add_argument("--split", default="test")
    parser.add_argument("--programs", type=int, default=1_000)
    parser.add_argument("--only", nargs="+", choices=studies, default=studies)
    arguments = parser.parse_args()
    model = hf_codenet.load_model(arguments.model)
    token_lists = get_token_lists(hf_codenet.load_corpus(arguments.data), arguments.split)
    programs = [tokens[:256] for tokens in token_lists if len(tokens) >= MIN_PROGRAM_LENGTH][
        : arguments.programs
    ]
    for name in arguments.only:
        studies[name](model, programs, np.random.default_rng(0))
        print()


if __name__ == "__main__":
    main()
