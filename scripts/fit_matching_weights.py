"""Fit the weights of context matching, by maximum likelihood on unseen projects, and store them."""

import argparse
from dataclasses import astuple, replace

import numpy as np
from scipy.optimize import minimize

import hf_codenet
from hf_codenet.corpus.loading import CorpusLoader
from hf_codenet.evaluation.predictions import EncodedRows
from hf_codenet.modeling.calibration import MatchingWeights
from hf_codenet.modeling.context_matching import find_context_matches, mix_context_matches
from hf_codenet.tokenization.schemes import LEXEME_TOKENIZATION

OPTIMIZER_OPTIONS = {"eps": 1e-3, "maxiter": 15}  # the loss is in float32, so a smaller step is noise


def collect_examples(model, table, draw_count):
    """Return (predictions, matches, original ids) for each batch of uniformly drawn lexemes."""
    encoded = EncodedRows.from_table(table, model.vocabulary, LEXEME_TOKENIZATION, model.max_length)
    row_indices = np.flatnonzero(encoded.contexts.lengths > model.max_length)
    targets = encoded.select_targets(row_indices, encoded.draw_positions(draw_count, seed=0))
    files, positions = encoded.get_contexts(targets)
    examples = []
    windows = encoded.get_windows(targets, model.max_length)
    for batch in model.predict_positions(*windows, tokenization=LEXEME_TOKENIZATION):
        indices = batch.target_indices
        matches = find_context_matches(files[indices], positions[indices], model.vocabulary.mask_token_id)
        examples.append((batch, matches, files.ids[files.start_offsets[indices] + positions[indices]]))
    return examples


def compute_loss(weights, examples):
    log_likelihoods = []
    for batch, matches, original_ids in examples:
        mixture = mix_context_matches(batch, matches, MatchingWeights(*weights.tolist()))
        log_likelihoods.append(mixture.get_log_probabilities(mixture.to_token_ids(original_ids)))
    return -np.concatenate(log_likelihoods, dtype=float).mean()


def fit_weights(examples):
    initial_weights = np.array(astuple(MatchingWeights()))
    result = minimize(compute_loss, initial_weights, (examples,), "L-BFGS-B", options=OPTIMIZER_OPTIONS)
    print(f"loss {compute_loss(initial_weights, examples):.4f} with the defaults, {result.fun:.4f} fitted")
    return MatchingWeights(*result.x.round(2).tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the mixture of build_training_data.py")
    parser.add_argument("--model", help="default: the shipped model")
    parser.add_argument("--draws", type=int, default=2, help="positions in each window")
    arguments = parser.parse_args()
    table = CorpusLoader(tokenization="lexeme").load(arguments.data).get_table("validation")
    model = hf_codenet.load_model(arguments.model)
    weights = fit_weights(collect_examples(model, table, arguments.draws))
    replace(model.calibration, matching_weights=weights).save(model.directory)
    print(weights)


if __name__ == "__main__":
    main()
