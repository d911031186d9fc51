"""Measure `check` on real one-token bugs, beside gcc and cppcheck. Changed text literals are left out."""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import is_valid_compile_error, list_thresholds, print_header, print_row, read_json_lines
from datasets import Dataset, DatasetDict
from rapidfuzz.distance import Levenshtein

import hf_codenet
from hf_codenet.hardware import get_physical_core_count
from hf_codenet.tokenization.lexer import LineIndex, classify_lexeme, lex_lexemes
from hf_codenet.tokenization.rules import KEYWORDS
from hf_codenet.tokenization.spelling import replace_spans

TOOL_COMMANDS = {
    "gcc": ["gcc", "-O2", "-Wall", "-Wextra", "-S", "-o", "/dev/null"],
    "cppcheck": ["cppcheck", "--quiet", "--enable=warning,style", "--template=gcc"],
}


def apply_fix(bug):
    start = LineIndex(bug["code"]).start_offsets[bug["line"] - 1] + bug["column"] - 1
    assert bug["code"].startswith(bug["found"], start)
    return bug["code"][:start] + bug["expected"] + bug["code"][start + len(bug["found"]) :]


def classify_bug(bug):
    if bug["found"] in KEYWORDS:
        return "keyword"
    if classify_lexeme(bug["found"]) == "number":
        return "number"
    return "name" if bug["found"].isidentifier() else "operator"


def rank_tokens(texts, model, count):
    """Return each text's most probably wrong tokens, in descending order."""
    findings = defaultdict(list)
    for finding in hf_codenet.check(
        texts={str(index): text for index, text in enumerate(texts)}, model=model, top_per_file=count
    ).findings:
        findings[finding.path] += [finding, *finding.alternatives]
    return [
        sorted(findings[str(index)], key=lambda finding: -finding.probability) for index in range(len(texts))
    ]


class ModelResults:
    """Each bug's rank and probability, whether its fix is right, and the top probability once fixed."""

    def __init__(self, bugs, model):
        self.threshold, self.thresholds = model.calibration.threshold, list_thresholds(model)
        self.ranks, self.probabilities = np.full(len(bugs), np.inf), np.zeros(len(bugs))
        self.has_correct_fix = np.zeros(len(bugs), bool)
        for index, (bug, findings) in enumerate(zip(bugs, rank_tokens([b["code"] for b in bugs], model, 10))):
            for rank, finding in enumerate(findings, 1):
                if finding.found and (finding.line, finding.column) == (bug["line"], bug["column"]):
                    self.ranks[index], self.probabilities[index] = rank, finding.probability
                    self.has_correct_fix[index] = finding.expected == bug["expected"]
                    break
        fixed = rank_tokens(list(map(apply_fix, bugs)), model, 1)
        self.fixed_probabilities = np.array(
            [findings[0].probability if findings else 0 for findings in fixed]
        )


def find_warning_lines(command, texts):
    def run_tool(path):
        process = subprocess.run([*command, path], capture_output=True, text=True, errors="replace")
        return set(
            map(int, re.findall(rf"(?m)^{re.escape(str(path))}:(\d+):\d+: (?:warning|error)", process.stderr))
        )

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(get_physical_core_count()) as pool:
        paths = [Path(directory, f"{index}.c") for index in range(len(texts))]
        for path, text in zip(paths, texts):
            path.write_text(text)
        return list(pool.map(run_tool, paths))


def report_ranking(bugs, results):
    kinds = np.array(list(map(classify_bug, bugs)))
    print_header("Wrong token", "Bugs", "Ranks first", "In the first five", "First, with the right fix")
    for kind in ("all", *(kind for kind, _ in Counter(kinds).most_common())):
        is_selected = (kinds == kind) | (kind == "all")
        rates = results.ranks == 1, results.ranks <= 5, (results.ranks == 1) & results.has_correct_fix
        print_row(kind, is_selected.sum(), *(f"{rate[is_selected].mean():.1%}" for rate in rates))
    print()
    print_header("Threshold", "Bugs reported", "Fixed programs flagged")
    for threshold in results.thresholds:
        rates = results.probabilities >= threshold, results.fixed_probabilities >= threshold
        print_row(
            f"{threshold}{' (default)' * (threshold == results.threshold)}",
            *(f"{r.mean():.1%}" for r in rates),
        )
    print()


def report_tools(bugs, results):
    """A peer finds a bug if it warns on the bug's line, and no longer does once the bug is fixed."""
    is_found = {"check": results.probabilities >= results.threshold}
    is_on_line = dict(is_found)
    is_flagged = {"check": results.fixed_probabilities >= results.threshold}
    for name, command in TOOL_COMMANDS.items():
        buggy, fixed = (
            find_warning_lines(command, texts)
            for texts in ([b["code"] for b in bugs], list(map(apply_fix, bugs)))
        )
        is_on_line[name] = np.array([bug["line"] in lines for bug, lines in zip(bugs, buggy)])
        is_found[name] = is_on_line[name] & np.array(
            [bug["line"] not in lines for bug, lines in zip(bugs, fixed)]
        )
        is_flagged[name] = np.array(list(map(bool, fixed)))
    kinds = np.array(list(map(classify_bug, bugs)))
    kind_names = sorted(set(kinds))
    print_header(
        "Tool",
        "On the bug's line",
        "And gone once fixed",
        *kind_names,
        "Only this tool",
        "Fixed programs flagged",
    )
    for name, found in is_found.items():
        is_unique = found & ~np.any([other for tool, other in is_found.items() if tool != name], axis=0)
        rates = is_on_line[name].mean(), found.mean(), *(found[kinds == kind].mean() for kind in kind_names)
        print_row(name, *(f"{rate:.1%}" for rate in rates), is_unique.sum(), f"{is_flagged[name].mean():.1%}")
    print()


def report_compile_errors(path, model):
    """No compiler is used, except to select the pairs."""
    rows = [
        row
        for row in read_json_lines(path)
        if Levenshtein.distance(lex_lexemes(row["code"]), lex_lexemes(row["fixed_code"])) == 1
    ]
    rows = list(filter(is_valid_compile_error, rows))
    outcomes = defaultdict(list)
    for row, findings in zip(rows, rank_tokens([row["code"] for row in rows], model, 5)):
        fixed = lex_lexemes(row["fixed_code"])
        is_fix = [lex_lexemes(replace_spans(row["code"], [f.splice])) == fixed for f in findings[:5]]
        is_reported = any(is_fix[:1]) and findings[0].probability >= model.calibration.threshold
        kind = ("replace", "insert", "delete")[len(fixed) - len(lex_lexemes(row["code"]))]
        for key in ("all", kind):
            outcomes[key].append((any(is_fix[:1]), any(is_fix), is_reported))
    print_header(
        "The author's edit", "Compile errors", "Ranks first", "In the first five", "First, and reported"
    )
    for kind, values in outcomes.items():
        print_row(kind, len(values), *(f"{rate:.1%}" for rate in np.mean(values, axis=0)))


def is_version_of(lexemes, bug_lexemes):
    """Whether a solution is within two tokens of a tested program, and so is its fix or a copy of that."""
    return len(lexemes) == len(bug_lexemes) and sum(a != b for a, b in zip(lexemes, bug_lexemes)) <= 2


def train_on_solutions(bugs, solutions_directory, model, output_directory, options):
    """The teacher's recipe: continue training on the accepted solutions to the same problems."""
    bugs_by_problem = defaultdict(list)
    for bug in bugs:
        bugs_by_problem[bug["problem"]].append(lex_lexemes(bug["code"]))
    rows = [row for path in sorted(solutions_directory.glob("*.jsonl.gz")) for row in read_json_lines(path)]
    rows = [row for row in rows if row["problem"] in bugs_by_problem]
    kept_rows = [
        row
        for row, lexemes in zip(rows, (lex_lexemes(row["code"]) for row in rows))
        if not any(is_version_of(lexemes, bug_lexemes) for bug_lexemes in bugs_by_problem[row["problem"]])
    ]
    print(
        f"Training on {len(kept_rows):,} solutions, "
        f"without {len(rows) - len(kept_rows):,} fixes of tested programs."
    )
    # Holding out problems, as `train` would, defeats the purpose. Two rows fill the required splits.
    codes = [row["code"] for row in kept_rows]
    splits = {"train": codes[2:], "validation": codes[:1], "test": codes[1:2]}
    data = DatasetDict({name: Dataset.from_dict({"code": texts}) for name, texts in splits.items()})
    metrics = hf_codenet.train(data, output_directory, from_model=model, resume=True, test=False, **options)
    print("{steps} steps, {epochs} epochs, {seconds:.0f} s ({hardware})\n".format(**metrics["training"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bugs", required=True, help="one-token-bugs.jsonl.gz")
    parser.add_argument("--compile-errors", help="also measure on this split of compile-errors")
    parser.add_argument("--split", default="test")
    parser.add_argument("--model", default=hf_codenet.pretrained_path())
    parser.add_argument("--no-tools", action="store_true", help="do not run gcc and cppcheck")
    parser.add_argument("--solutions", type=Path, help="first continue training on this codenet-c directory")
    parser.add_argument("--output-dir", default="runs/solutions", help="for that run")
    parser.add_argument(
        "--options", type=json.loads, default={}, help="JSON keywords of `train` for that run"
    )
    arguments = parser.parse_args()
    bugs = [
        b
        for b in read_json_lines(arguments.bugs)
        if b["split"] == arguments.split and not b["is_text_literal"]
    ]
    model = arguments.model
    if arguments.solutions:
        train_on_solutions(bugs, arguments.solutions, model, arguments.output_dir, arguments.options)
        model = arguments.output_dir
    results = ModelResults(bugs, hf_codenet.load_model(model))
    report_ranking(bugs, results)
    if not arguments.no_tools:
        report_tools(bugs, results)
    if arguments.compile_errors:
        report_compile_errors(arguments.compile_errors, hf_codenet.load_model(model))


if __name__ == "__main__":
    main()
