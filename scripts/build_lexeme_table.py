"""Build hf_codenet/data/lexeme-table.json from public training data."""

import argparse
import gzip
import json
import re
from collections import Counter, defaultdict
from pathlib import Path

from hf_codenet.files import iter_files
from hf_codenet.sources.decoding import read_source
from hf_codenet.tokenization.lexer import classify_lexeme, lex_lexemes
from hf_codenet.tokenization.rules import CLASS_NAMES, CLASS_TOKENS
from hf_codenet.tokenization.vocabulary import LEXEME_TABLE_PATH

TABLE_SIZE = 2_048  # the class tokens included
MIN_PROJECT_COUNT = 12
MIN_PROBLEM_COUNT = 20
OPERATORS = "+ - * / % ++ -- == != <= >= && || ! & | ^ ~ << >> += -= *= /= %= &= |= ^= <<= >>= ->".split()  # noqa: SIM905
CHARACTERS = [f"'{character}'" for character in map(chr, range(32, 127)) if character not in "'\\"]
CHARACTERS += [f"'\\{escape}'" for escape in "0nrt'\\"]
FORMAT_STRINGS = [
    f'"%{conversion}{ending}"'
    for conversion in ("d", "ld", "lld", "u", "lu", "llu", "zu", "f", "lf", "c", "s", "x")
    for ending in ("", "\\n")
]


def read_rows(path):
    with gzip.open(path, "rt") as lines:
        return list(map(json.loads, lines))


def count_project_lexemes(library_directory):
    counts = defaultdict(Counter)
    for project in sorted(library_directory.iterdir()):
        for path in iter_files(project, lambda path, reason: None):
            counts[project.name].update(lex_lexemes(read_source(path)))
    return list(counts.values())


def count_judge_lexemes(rows):
    """Return the counts in each data set, and the number of problems that use each lexeme."""
    counts, problem_lexemes = defaultdict(Counter), defaultdict(set)
    for row in rows:
        lexemes = lex_lexemes(row["code"])
        counts[row["dataset"]].update(lexemes)
        problem_lexemes[row["dataset"], row["problem"]].update(lexemes)
    return list(counts.values()), Counter(
        lexeme for lexemes in problem_lexemes.values() for lexeme in lexemes
    )


def compute_capped_frequency(lexeme, sources):
    """Return the mean relative frequency, with the highest capped at the second: no one source decides."""
    frequencies = sorted(counts[lexeme] / total for counts, total in sources)
    return (sum(frequencies[:-1]) + frequencies[-2]) / len(frequencies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, help="library/train of build_training_data.py")
    parser.add_argument("--judge-c-raw", required=True)
    parser.add_argument("--bugs", required=True, help="one-token-bugs.jsonl.gz; only `train` is read")
    arguments = parser.parse_args()

    projects = count_project_lexemes(arguments.library)
    judges, problem_counts = count_judge_lexemes(read_rows(arguments.judge_c_raw))
    project_counts = Counter(lexeme for counts in projects for lexeme in counts)
    candidates = {lexeme for lexeme, count in project_counts.items() if count >= MIN_PROJECT_COUNT}
    candidates |= {lexeme for lexeme, count in problem_counts.items() if count >= MIN_PROBLEM_COUNT}
    candidates = {
        lexeme
        for lexeme in candidates
        if re.fullmatch(r"[ -~]{1,32}", lexeme) and classify_lexeme(lexeme) in CLASS_NAMES - {"operator"}
    }
    required = {*CLASS_TOKENS, *OPERATORS, *CHARACTERS, *FORMAT_STRINGS}
    project_sources, judge_sources = ([(c, c.total()) for c in sources] for sources in (projects, judges))
    frequencies = {
        lexeme: 0.6 * compute_capped_frequency(lexeme, project_sources)
        + 0.4 * compute_capped_frequency(lexeme, judge_sources)
        for lexeme in candidates | required
    }
    ranked = sorted(frequencies, key=lambda lexeme: (-frequencies[lexeme], lexeme))
    table = required.union(
        [lexeme for lexeme in ranked if lexeme not in required][: TABLE_SIZE - len(required)]
    )

    bugs = [
        row for row in read_rows(arguments.bugs) if row["split"] == "train" and not row["is_text_literal"]
    ]
    bug_counts = Counter((row["expected"], row["found"]) for row in bugs)
    bug_token_counts = Counter(lexeme for row in bugs for lexeme in lex_lexemes(row["code"]))
    document = {
        "lexemes": {
            lexeme: float(f"{frequencies[lexeme]:.2e}") for lexeme in ranked if lexeme in table - CLASS_NAMES
        },
        # For each correct lexeme: its count in the buggy programs, and how often each error replaced it.
        "bugs": {},
        "bug_token_count": bug_token_counts.total(),
        "bug_count": len(bugs),
    }
    for (expected, found), count in sorted(bug_counts.items()):
        if {expected, found} <= table and "id" not in map(classify_lexeme, (expected, found)):
            entry = document["bugs"].setdefault(expected, {"count": bug_token_counts[expected], "errors": {}})
            entry["errors"][found] = count
    LEXEME_TABLE_PATH.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
