"""Fit the logistic regression and the default threshold of `check`, and store them in the model's directory.

The printed figures are cross-validated on validation data.
"""

import argparse
import gzip
import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein
from scipy.special import expit
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

import hf_codenet
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.proposals import EditProposer
from hf_codenet.checking.ranking import build_limits, describe_proposals, get_max_log_odds
from hf_codenet.tokenization.lexer import LineIndex, lex_lexemes
from hf_codenet.tokenization.spelling import replace_spans

BENCHMARK_DATASETS = ("itsp", "cpack")  # `repair` is measured on these courses
CONVERSION = re.compile(r"%[-+\d.]*[hlL]*[a-zA-Z]")
MIN_FEATURE_COUNT = 20
INVERSE_PENALTY = 1.0
CORRECT_PROGRAM_WEIGHT = 0.5
LIBRARY_THRESHOLD = 0.1  # the lowest that a project would use
MAX_FLAGGED_FRACTION = 0.09  # of fixed programs; this leaves a margin below 10% for other problems
MAX_LIBRARY_RATE = 0.2  # reports per 1,000 lines
# The real data has no missing or extra token that compiles, so the two commonest are synthetic.
SYNTHETIC_MISTAKES = [
    (r"(\bscanf *\(\"[^\"]*\" *, *)&", r"\1"),
    (r"(?m)^(\s*(?:for|while|if) *\(.*\))( *\{?)$", r"\1;\2"),
]
SYNTHETIC_PROGRAM_COUNT = 150  # for each mistake
THRESHOLDS = np.arange(10, 95) / 100


@dataclass
class Program:
    code: str
    fixed_code: str | None  # `None` if it is correct
    role: str  # "training bug", "bug", "fixed", "compile error", "synthetic" or "library"
    group: str  # the programs of a group are in one fold
    proposals: list = field(default_factory=list)


def read_json_lines(path):
    with gzip.open(path, "rt") as lines:
        return list(map(json.loads, lines))


def is_visible_in_code(bug):
    """A wrong output message cannot be judged without the problem's statement, but a conversion can."""
    has_changed_conversion = CONVERSION.findall(bug["found"]) != CONVERSION.findall(bug["expected"])
    return not bug["is_text_literal"] or bug["found"].startswith("'") or has_changed_conversion


def iter_programs(bugs_path, compile_errors_path, library_directory):
    for bug in read_json_lines(bugs_path):
        if bug["split"] != "test" and bug["dataset"] not in BENCHMARK_DATASETS and is_visible_in_code(bug):
            start = LineIndex(bug["code"]).start_offsets[bug["line"] - 1] + bug["column"] - 1
            fixed_code = replace_spans(bug["code"], [(start, start + len(bug["found"]), bug["expected"])])
            is_measured = bug["split"] == "validation" and not bug["is_text_literal"]
            yield Program(bug["code"], fixed_code, "bug" if is_measured else "training bug", bug["problem"])
            if is_measured:
                yield Program(fixed_code, None, "fixed", bug["problem"])
    for index, row in enumerate(read_json_lines(compile_errors_path)):
        if Levenshtein.distance(lex_lexemes(row["code"]), lex_lexemes(row["fixed_code"])) == 1:
            yield Program(row["code"], row["fixed_code"], "compile error", str(index))
    for path in sorted(library_directory.rglob("*.[ch]")):
        yield Program(path.read_text(), None, "library", str(path))


def iter_synthetic_programs(programs):
    correct_programs = [program for program in programs if program.role == "fixed"]
    rng = random.Random(0)
    for pattern, replacement in SYNTHETIC_MISTAKES:
        suitable = [program for program in correct_programs if re.search(pattern, program.code)]
        for program in rng.sample(suitable, min(SYNTHETIC_PROGRAM_COUNT, len(suitable))):
            match = rng.choice(list(re.finditer(pattern, program.code)))
            code = replace_spans(program.code, [(*match.span(), match.expand(replacement))])
            yield Program(code, program.code, "synthetic", program.group)


def propose_edits(model, programs):
    for is_library, limits in ((False, build_limits(0, 1)), (True, build_limits(LIBRARY_THRESHOLD, None))):
        selected = [program for program in programs if (program.role == "library") == is_library]
        texts = [model.vocabulary.encode_text(lex_lexemes(program.code)) for program in selected]
        for program, proposals in zip(selected, EditProposer(model).propose_edits(texts, limits)):
            program.proposals = proposals


def collect_examples(model, programs):
    """Return each example's features, and arrays of its program, greatest log-odds, label and exactness."""
    feature_rows, records = [], []
    for program_index, program in enumerate(programs):
        source, fixed = LexedSource(program.code), lex_lexemes(program.fixed_code or "")
        encoded = model.vocabulary.encode_text(source.lexemes)
        for proposal, features in describe_proposals(EditProposer(model), source, encoded, program.proposals):
            is_exact = is_located = False
            if program.fixed_code:
                index = proposal.lexeme_index
                before, after = source.lexemes[:index], source.lexemes[index + proposal.removed_count :]
                is_exact = [*before, *filter(None, [proposal.lexeme]), *after] == fixed
                is_located = proposal.kind == "replace" and (before, after) == (
                    fixed[:index],
                    fixed[index + 1 :],
                )
            feature_rows.append(features)
            records.append(
                (program_index, get_max_log_odds(proposal, features), is_exact or is_located, is_exact)
            )
    counts = Counter(name for features in feature_rows for name in features)
    rows = [
        {name: v for name, v in features.items() if counts[name] >= MIN_FEATURE_COUNT}
        for features in feature_rows
    ]
    return rows, np.rec.fromrecords(records, names="program,max_log_odds,label,is_exact")


def fit_weights(programs, rows, examples):
    """Return the weights, and each example's cross-validated probability."""
    vectorizer = DictVectorizer()
    inputs = vectorizer.fit_transform(rows)
    regression = LogisticRegression(C=INVERSE_PENALTY, fit_intercept=False, solver="newton-cg")
    weights = np.array([1 if p.fixed_code else CORRECT_PROGRAM_WEIGHT for p in programs])[examples.program]
    groups = np.array([program.group for program in programs])[examples.program]
    log_odds = cross_val_predict(
        regression,
        inputs,
        examples.label,
        groups=groups,
        cv=GroupKFold(5),
        method="decision_function",
        params={"sample_weight": weights},
    )
    coefficients = regression.fit(inputs, examples.label, weights).coef_[0].round(2).tolist()
    check_weights = {name: weight for name, weight in zip(vectorizer.feature_names_, coefficients) if weight}
    return check_weights, expit(np.minimum(log_odds, examples.max_log_odds))


def choose_threshold(programs, examples, probabilities):
    """Return the lowest threshold with few enough false reports, and print the figures."""
    roles = np.array([program.role for program in programs])
    top_probabilities, bug_probabilities, is_first, is_exact = np.zeros((4, len(programs)))
    order = np.argsort(probabilities)  # the last assignment to a program wins
    top_probabilities[examples.program[order]] = probabilities[order]
    is_first[examples.program[order]] = examples.label[order]
    is_exact[examples.program[order]] = examples.is_exact[order]
    np.maximum.at(bug_probabilities, examples.program, probabilities * examples.label)
    line_count = sum(program.code.count("\n") for program in programs if program.role == "library")
    library_probabilities = probabilities[roles[examples.program] == "library"]
    for threshold in THRESHOLDS.tolist():
        flagged_fraction = (top_probabilities[roles == "fixed"] >= threshold).mean()
        library_rate = 1_000 * (library_probabilities >= threshold).sum() / line_count
        if flagged_fraction <= MAX_FLAGGED_FRACTION and library_rate <= MAX_LIBRARY_RATE:
            break
    is_bug, is_compile_error = roles == "bug", roles == "compile error"
    print(
        f"threshold {threshold}: bugs ranked first {is_first[is_bug].mean():.1%}, "
        f"reported {(bug_probabilities[is_bug] >= threshold).mean():.1%}; fixed programs flagged "
        f"{flagged_fraction:.1%}; {library_rate:.2f} reports per 1,000 library lines; compile errors with "
        f"the author's edit first {is_exact[is_compile_error].mean():.1%}"
    )
    return threshold


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bugs", required=True, help="one-token-bugs.jsonl.gz")
    parser.add_argument("--compile-errors", required=True, help="compile-errors/validation.jsonl.gz")
    parser.add_argument("--library", type=Path, required=True, help="library/validation of the training data")
    parser.add_argument("--model", help="default: the shipped model")
    arguments = parser.parse_args()
    model = hf_codenet.load_model(arguments.model)
    programs = list(iter_programs(arguments.bugs, arguments.compile_errors, arguments.library))
    programs += list(iter_synthetic_programs(programs))
    propose_edits(model, programs)
    rows, examples = collect_examples(model, programs)
    check_weights, probabilities = fit_weights(programs, rows, examples)
    threshold = choose_threshold(programs, examples, probabilities)
    replace(model.calibration, check_weights=check_weights, threshold=threshold).save(model.directory)


if __name__ == "__main__":
    main()
