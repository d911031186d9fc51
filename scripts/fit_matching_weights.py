"""Fit the weights of context matching, by maximum likelihood on projects that the model has not seen."""

import argparse

import numpy as np

import hf_codenet
from hf_codenet.corpus.loading import CorpusLoader
from hf_codenet.evaluation.predictions import EncodedRows
from hf_codenet.modeling.context_matching import MatchingWeights, find_context_matches, mix_context_matches

ITERATION_COUNT = 10
STEP_SIZE = 0.5
EPSILON = 1e-3


def collect_examples(model, table, draw_count):
    """Return (predictions, matches, original ids) for each batch of uniformly drawn lexemes."""
    encoded = EncodedRows.from_table(table, model.vocabulary, "lexeme", model.max_length)
    row_indices = np.flatnonzero(encoded.contexts.lengths > model.max_length)
    targets = encoded.select_targets(row_indices, encoded.draw_positions(draw_count, seed=0))
    files, positions = encoded.get_contexts(targets)
    examples = []
    windows = encoded.get_windows(targets, model.max_length)
    for batch in model.predict_positions(*windows, tokenization="lexeme"):
        indices = batch.target_indices
        matches = find_context_matches(files[indices], positions[indices], model.vocabulary.mask_token_id)
        examples.append((batch, matches, files.ids[files.start_offsets[indices] + positions[indices]]))
    return examples


def compute_log_likelihoods(examples, weights):
    log_likelihoods = []
    for batch, matches, original_ids in examples:
        mixture = mix_context_matches(batch, matches, MatchingWeights(*weights.tolist()))
        log_likelihoods.append(mixture.get_log_probabilities(mixture.to_token_ids(original_ids)))
    return np.concatenate(log_likelihoods, dtype=float)


def fit_weights(examples):
    """Fisher scoring, with each example's gradient from finite differences."""
    weights = np.array(MatchingWeights())
    for _ in range(ITERATION_COUNT):
        log_likelihoods = compute_log_likelihoods(examples, weights)
        print(f"loss {-log_likelihoods.mean():.4f}")
        shifted = [compute_log_likelihoods(examples, w) for w in weights + EPSILON * np.eye(len(weights))]
        gradients = (np.array(shifted) - log_likelihoods) / EPSILON  # (weight_count, example_count)
        weights += STEP_SIZE * np.linalg.solve(gradients @ gradients.T, gradients.sum(1))
    return MatchingWeights(*weights.round(2).tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the mixture of build_training_data.py")
    parser.add_argument("--model", help="default: the shipped model")
    parser.add_argument("--draws", type=int, default=2, help="positions in each window")
    arguments = parser.parse_args()
    table = CorpusLoader(tokenization="lexeme").load(arguments.data).get_table("validation")
    print(fit_weights(collect_examples(hf_codenet.load_model(arguments.model), table, arguments.draws)))


if __name__ == "__main__":
    main()
