"""Measure `repair` on real student programs, beside the same search with the model's ranking shuffled."""

import argparse
import json
import random
import tempfile
import time
from collections import defaultdict
from difflib import SequenceMatcher
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import format_duration, is_valid_compile_error, print_header, print_row, read_json_lines

import hf_codenet
from hf_codenet.repairing.model_edits import ModelEdits
from hf_codenet.tokenization.lexer import LineIndex, lex_lexemes


def shuffle_model_ranking():
    """Keep the model's candidates and the rules, but give each candidate the cost of another."""
    propose_changes = ModelEdits.propose_changes

    def propose_shuffled(self, source, *arguments):
        costs = propose_changes(self, source, *arguments)
        return dict(zip(costs, random.Random(source.text).sample(list(costs.values()), len(costs))))

    return patch.object(ModelEdits, "propose_changes", propose_shuffled)


def repair_rows(rows, arguments, cases_by_problem):
    """Return each row's result, and the elapsed seconds."""
    indices_by_problem, results = defaultdict(list), {}
    for index, row in enumerate(rows):
        indices_by_problem[row.get("problem")].append(index)
    model, start_time = hf_codenet.load_model(arguments.model, threads=1), time.perf_counter()
    options = {"compiler": "gcc", "threads": arguments.threads} | arguments.options
    for problem, indices in indices_by_problem.items():
        with tempfile.TemporaryDirectory() as directory:
            for number, case in enumerate(cases_by_problem.get(problem, [])):
                Path(directory, f"{number}.in").write_text(case["input"])
                Path(directory, f"{number}.out").write_text(case["output"])
            texts = [rows[index]["code"] for index in indices]
            files = hf_codenet.repair(texts=texts, model=model, tests=problem and directory, **options).files
            results.update(zip(indices, files))
    return [results[index] for index in range(len(rows))], time.perf_counter() - start_time


def iter_changes(code, other_code):
    """Yield the range of lines of `code` that each hunk replaces. It is empty for an insertion."""
    texts = (
        [tuple(lex_lexemes(line)) for line in LineIndex(text).get_lines()] for text in (code, other_code)
    )
    opcodes = SequenceMatcher(
        None, *(list(filter(None, lines)) for lines in texts), autojunk=False
    ).get_opcodes()
    return (range(start, end) for tag, start, end, _, _ in opcodes if tag != "equal")


def changes_only_authors_lines(row, file):
    """New lines count if the author changed or inserted a line at that position."""
    authors_changes = list(iter_changes(row["code"], row["fixed_code"]))
    return all(
        any(other.start <= lines.start and lines.stop <= other.stop for other in authors_changes)
        for lines in iter_changes(row["code"], file.repaired_code)
    )


def report(name, rows, files, seconds, training_programs):
    is_repaired = np.array([file.status == "repaired" for file in files])
    repaired = [(row, file) for row, file in zip(rows, files) if file.status == "repaired"]
    cells = [f"{is_repaired.mean():.1%}", f"{sum(f.attempt_count <= 5 for _, f in repaired) / len(rows):.1%}"]
    if "fixed_code" in rows[0]:
        equal_count = sum(
            lex_lexemes(row["fixed_code"]) == lex_lexemes(file.repaired_code) for row, file in repaired
        )
        overlap = np.mean([tuple(lex_lexemes(row["fixed_code"])) in training_programs for row in rows])
        cells += [
            f"{equal_count / len(rows):.1%}",
            f"{np.mean([changes_only_authors_lines(*pair) for pair in repaired]):.1%}",
            f"{overlap:.1%}",
        ]
    else:
        cells += ["", "", ""]
    durations = [file.seconds for _, file in repaired]
    passed_count = sum(file.status == "passed" for file in files)
    print_row(
        name,
        len(rows),
        passed_count,
        *cells,
        *map(format_duration, (np.mean(durations), max(f.seconds for f in files), seconds)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="a split of compile-errors or failing-programs")
    parser.add_argument("--training-programs", required=True, help="judge-c-raw.jsonl.gz, for the overlap")
    parser.add_argument("--sample", type=int, help="a seeded random sample of this size (default: all)")
    parser.add_argument(
        "--shuffled-sample", type=int, default=0, help="repeat this many with a shuffled ranking"
    )
    parser.add_argument("--model", help="default: the shipped model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--options", type=json.loads, default={}, help="JSON keywords of `repair`")
    parser.add_argument("--output", type=Path, help="write each program and its result as JSON Lines")
    arguments = parser.parse_args()

    rows, cases_path = read_json_lines(arguments.programs), arguments.programs.with_name("cases.jsonl.gz")
    cases_by_problem = (
        {row["problem"]: row["cases"] for row in read_json_lines(cases_path)} if cases_path.exists() else {}
    )
    rows = random.Random(0).sample(rows, len(rows))[: arguments.sample]
    rows = rows if cases_by_problem else list(filter(is_valid_compile_error, rows))
    training_rows = read_json_lines(arguments.training_programs) if "fixed_code" in rows[0] else []
    training_programs = {tuple(lex_lexemes(row["code"])) for row in training_rows}

    print_header(
        "Ranking",
        "Programs",
        "Pass as they are",
        "Repaired",
        "In five attempts",
        "The author's fix",
        "Only the author's lines",
        "Fix is a training program",
        "Mean time of a repair",
        "Longest",
        "Total",
    )
    files, seconds = repair_rows(rows, arguments, cases_by_problem)
    report("The model's", rows, files, seconds, training_programs)
    if arguments.output:
        lines = (
            json.dumps(row | file.to_dict() | {"seconds": file.seconds}) + "\n"
            for row, file in zip(rows, files)
        )
        arguments.output.write_text("".join(lines))
    if count := arguments.shuffled_sample:
        report(
            "The same, on the next row's programs",
            rows[:count],
            files[:count],
            sum(f.seconds for f in files[:count]),
            training_programs,
        )
        with shuffle_model_ranking():
            report(
                "Shuffled",
                rows[:count],
                *repair_rows(rows[:count], arguments, cases_by_problem),
                training_programs,
            )


if __name__ == "__main__":
    main()
