"""Fit the logistic regression of `check` on the training split of the one-token bugs, and install it."""

import argparse
import gzip
import json
import re
from collections import Counter

import numpy as np

import hf_codenet
from hf_codenet.inference.calibration import (
    CHECK_WEIGHTS_PATH,
    NEIGHBOR_OFFSETS,
    TOKEN_KINDS,
    FeatureExtractor,
)
from hf_codenet.inference.error_probabilities import iter_file_errors
from hf_codenet.inference.false_reports import FalseReportFilter
from hf_codenet.tokenization.sequences import TokenSequences

ERRORS_PER_PROGRAM = 48
MIN_TOKEN_FEATURE_COUNT = 40
L2_PENALTY = 4.0
NEWTON_ITERATIONS = 12
CONVERSION = re.compile(r"%[-+\d.]*[hlL]*[a-zA-Z]")


def is_visible_in_code(bug):
    """A wrong output message cannot be judged without the problem's statement, but a conversion can."""
    has_changed_conversion = CONVERSION.findall(bug["found"]) != CONVERSION.findall(bug["expected"])
    return not bug["is_text_literal"] or bug["found"].startswith("'") or has_changed_conversion


def collect_examples(model, bugs):
    """Return a mapping from features to values for each candidate token, and whether it is the bug."""
    vocabulary = model.vocabulary
    extractor, report_filter = FeatureExtractor(vocabulary), FalseReportFilter(vocabulary)
    programs = [hf_codenet.tokenize(bug["code"]) for bug in bugs]
    files = TokenSequences.from_lists(
        [vocabulary.encode_lexemes([token.spelling for token in tokens]) for tokens in programs]
    )
    examples, labels = [], []
    file_errors = iter_file_errors(model, files, np.ones(len(files.ids), bool))
    for bug, tokens, (all_errors, ids) in zip(bugs, programs, file_errors):
        errors = report_filter.apply(all_errors, ids).select_most_probable(ERRORS_PER_PROGRAM)
        numbers = extractor.extract_numbers(errors, ids) | extractor.extract_similarities(errors, ids)
        for row, (kind, token_ids) in enumerate(zip(*extractor.extract_tokens(errors, ids))):
            example = {name: values[row] for name, values in numbers.items()}
            for neighbor, token_id in zip(NEIGHBOR_OFFSETS, token_ids):
                example[TOKEN_KINDS[kind], neighbor, vocabulary.tokens[token_id]] = 1
            token = tokens[errors.flat_indices[row]]
            examples.append(example)
            labels.append((token.line, token.column) == (bug["line"], bug["column"]))
    return examples, np.array(labels)


def fit_weights(examples, labels):
    counts = Counter(feature for example in examples for feature in example)
    features = [feature for feature, count in counts.items() if count >= MIN_TOKEN_FEATURE_COUNT]
    inputs = np.array([[example.get(feature, 0) for feature in features] for example in examples], float)
    weights = np.zeros(len(features))
    for _ in range(NEWTON_ITERATIONS):
        probabilities = 1 / (1 + np.exp(-inputs @ weights))
        gradient = inputs.T @ (labels - probabilities) - L2_PENALTY * weights
        hessian = inputs.T * (probabilities * (1 - probabilities)) @ inputs
        weights += np.linalg.solve(hessian + L2_PENALTY * np.eye(len(features)), gradient)
    return dict(zip(features, weights.round(3).tolist()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", help="one-token-bugs.jsonl.gz")
    parser.add_argument("--model", help="default: the shipped model")
    arguments = parser.parse_args()
    with gzip.open(arguments.bugs, "rt") as lines:
        bugs = [bug for bug in map(json.loads, lines) if bug["split"] == "train" and is_visible_in_code(bug)]
    weights = fit_weights(*collect_examples(hf_codenet.load_model(arguments.model), bugs))
    numbers = {feature: weight for feature, weight in weights.items() if isinstance(feature, str)}
    tokens = sorted([*feature, weight] for feature, weight in weights.items() if feature not in numbers)
    CHECK_WEIGHTS_PATH.write_text(json.dumps({"numbers": numbers, "tokens": tokens}) + "\n")
    print(f"{len(bugs):,} bugs, {len(tokens)} token weights, and {numbers}")


if __name__ == "__main__":
    main()
