"""Measure clone retrieval by MAP@R, beside TF-IDF of lexemes and pairs of lexemes."""

import argparse
import time
from pathlib import Path

import numpy as np
from common import format_duration, print_header, print_row, read_json_lines
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

import hf_codenet
from hf_codenet.tokenization.lexer import lex_lexemes

QUERY_CHUNK_SIZE = 500


def compute_map_at_r(vectors, problems):
    """Each program retrieves as many others as its problem has. One that has none is no query."""
    vectors, (_, labels, sizes) = (
        normalize(vectors),
        np.unique(problems, return_inverse=True, return_counts=True),
    )
    average_precisions = []
    for start in range(0, len(labels), QUERY_CHUNK_SIZE):
        similarities = vectors[start : start + QUERY_CHUNK_SIZE] @ vectors.T
        for index, row in enumerate(
            similarities.toarray() if hasattr(similarities, "toarray") else similarities, start
        ):
            row[index] = -np.inf
            if count := sizes[labels[index]] - 1:
                is_clone = labels[np.argsort(-row, kind="stable")[:count]] == labels[index]
                average_precisions.append(
                    (is_clone * is_clone.cumsum() / np.arange(1, count + 1)).sum() / count
                )
    return np.mean(average_precisions)


def compute_tfidf(texts):
    options = {"tokenizer": lex_lexemes, "token_pattern": None, "lowercase": False}
    return TfidfVectorizer(**options, ngram_range=(1, 2), sublinear_tf=True, min_df=2).fit_transform(texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", type=Path, nargs="+", help=".jsonl.gz files with `code` and `problem`")
    parser.add_argument("--model", nargs="+", default=[None], help="default: the shipped model, frozen")
    arguments = parser.parse_args()
    methods = {"TF-IDF": compute_tfidf}
    methods |= {
        model or "The shipped model": lambda texts, m=model: hf_codenet.embed(texts, m)
        for model in arguments.model
    }
    print_header("Split", "Programs", "Method", "MAP@R", "Time to embed")
    for path in arguments.splits:
        rows = read_json_lines(path)
        rows = [
            rows[index] for index in np.random.default_rng(0).permutation(len(rows))
        ]  # ties must not follow problems
        for name, compute_vectors in methods.items():
            start_time = time.perf_counter()
            vectors = compute_vectors([row["code"] for row in rows])
            duration = format_duration(time.perf_counter() - start_time)
            score = compute_map_at_r(vectors, [row["problem"] for row in rows])
            print_row(
                f"{path.parent.name}/{path.name}", f"{len(rows):,}", name, f"{100 * score:.1f}", duration
            )


if __name__ == "__main__":
    main()
