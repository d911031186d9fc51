"""Measure `check` on library projects: false reports, planted bugs, time and memory. Linux only."""

import argparse
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import (
    format_duration,
    list_thresholds,
    measure_median_seconds,
    measure_process,
    print_header,
    print_row,
)

import hf_codenet
from hf_codenet.constants import MAX_FILE_BYTES
from hf_codenet.tokenization.spelling import replace_spans

COMMAND = [sys.executable, "-m", "hf_codenet"]
# Chosen uniformly, and so independently of the rates that the model was trained with.
OPERATOR_FAMILIES = [
    family.split() for family in ("< <= > >= == !=", "&& ||", "+ -", "++ --", "+= -=", "<< >>")
]
MEMORY_LIMIT_BYTES = 2 * 10**9


def list_sources(directory):
    return sorted(path for path in directory.rglob("*") if path.suffix in (".c", ".h"))


def count_lines(directory):
    return sum(path.read_bytes().count(b"\n") for path in list_sources(directory))


def measure_reports(arguments):
    """Released code has few one-token bugs, so nearly every report on it is false."""
    print_header("Reports per 1,000 lines", "Lines", *arguments.thresholds)
    total_counts, total_line_count = np.zeros(len(arguments.thresholds)), 0
    for package in sorted(arguments.packages.iterdir()):
        findings = hf_codenet.check(package, arguments.model, threshold=arguments.thresholds[0]).findings
        counts = np.array(
            [sum(f.probability >= threshold for f in findings) for threshold in arguments.thresholds]
        )
        line_count = count_lines(package)
        print_row(package.name, f"{line_count:,}", *(f"{1000 * count / line_count:.2f}" for count in counts))
        total_counts, total_line_count = total_counts + counts, total_line_count + line_count
    print_row(
        "all", f"{total_line_count:,}", *(f"{1000 * count / total_line_count:.2f}" for count in total_counts)
    )


def choose_mutation(tokens, rng):
    """Return a token, the kind of mutation and the replacement, or `None` if this draw has none."""
    index = rng.randrange(len(tokens))
    token = tokens[index]
    for family in OPERATOR_FAMILIES:
        if token.spelling in family:
            return token, "operator", rng.choice([other for other in family if other != token.spelling])
    if token.spelling.isdecimal():
        return token, "number", str(abs(int(token.spelling) + rng.choice((-1, 1))))
    names = [
        t.spelling
        for t in tokens[max(index - 30, 0) : index + 30]
        if t.token == "id" and t.spelling != token.spelling
    ]
    return (token, "name", rng.choice(names)) if token.token == "id" and names else None


def compile_to_assembly(text, path, package):
    """Return the assembly, or `None` if the file does not compile without warnings."""
    includes = [
        f"-I{directory}" for directory in (path.parent, package, package / "src", package / "include")
    ]
    command = ["gcc", "-S", "-Werror", "-D_GNU_SOURCE", *includes, "-x", "c", "-o", "-", "-"]
    process = subprocess.run(command, input=text.encode(), capture_output=True)
    return None if process.returncode else process.stdout


def measure_planted_bugs(arguments):
    """Plant one synthetic bug at a time. It must compile without warnings, and change the generated code."""
    rng, model = random.Random(0), hf_codenet.load_model(arguments.model)
    files = [
        (path, package)
        for package in sorted(arguments.packages.iterdir())
        for path in sorted(package.rglob("*.c"))
    ]
    files = [(path, package) for path, package in files if path.stat().st_size < 30_000]
    assemblies, outcomes = {}, defaultdict(list)
    while len(outcomes["all"]) < arguments.mutations:
        path, package = rng.choice(files)
        text = path.read_text()
        if path not in assemblies:
            assemblies[path] = compile_to_assembly(text, path, package)
        if not (assemblies[path] and (mutation := choose_mutation(hf_codenet.tokenize(text), rng))):
            continue
        token, kind, replacement = mutation
        mutant = replace_spans(text, [(token.start, token.end, replacement)])
        if compile_to_assembly(mutant, path, package) in (None, assemblies[path]):
            continue
        findings = hf_codenet.check(texts=mutant, model=model, top_per_file=20).findings
        hits = [(rank, f) for rank, f in enumerate(findings, 1) if f.found and f.start == token.start] or [
            (0, None)
        ]
        rank, finding = hits[0]
        is_reported = [
            bool(finding) and finding.probability >= threshold for threshold in arguments.thresholds
        ]
        for key in ("all", kind):
            outcomes[key].append((rank == 1, rank == 1 and finding.expected == token.spelling, *is_reported))
    print_header("Planted bug", "Count", "First in its file", "With the right fix", *arguments.thresholds)
    for kind, rows in outcomes.items():
        print_row(kind, len(rows), *(f"{rate:.1%}" for rate in np.mean(rows, axis=0)))


def report_command(name, command, **options):
    measurement = measure_process(command, allowed_status=1, **options)
    assert "Traceback" not in measurement.output, measurement.output
    print_row(name, format_duration(measurement.seconds), f"{measurement.peak_bytes / 1e9:.2f} GB")


def measure_speed(arguments):
    project = arguments.project
    print_header(f"{project.name}, {count_lines(project):,} lines", "Time", "Private memory")
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"HF_CODENET_CACHE": directory}
        for command in ("check", "score"):
            for name in (f"`{command}`", "The same again, from the cache"):
                report_command(name, [*COMMAND, command, project], env=environment)
    report_command(
        "`cppcheck --enable=warning -j2`", ["cppcheck", "--quiet", "--enable=warning", "-j2", project]
    )
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(project, directory, dirs_exist_ok=True)
        for git_arguments in ("init", "add .", "-c user.name=a -c user.email=a@example.invalid commit -m a"):
            subprocess.run(["git", *git_arguments.split()], cwd=directory, check=True, capture_output=True)
        largest = max(list_sources(Path(directory)), key=lambda path: path.stat().st_size)
        largest.write_text(largest.read_text().replace("return (0);", "return (1);", 3))
        command = [*COMMAND, "check", ".", "--diff", "HEAD", "--no-cache"]
        seconds = measure_median_seconds(
            lambda: subprocess.run(command, cwd=directory, capture_output=True), 5
        )
        print_row("`check --diff`, three lines changed in the largest file", format_duration(seconds), "")


def measure_scale(arguments):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))

    print_header("`check` under a 2 GB limit", "Time", "Private memory")
    text = b"".join(path.read_bytes() for path in list_sources(arguments.project))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for copy_index in range(10):
            shutil.copytree(arguments.project, directory / "copies" / str(copy_index))
        (directory / "tiny").mkdir()
        for index in range(20_000):
            (directory / "tiny" / f"{index}.c").write_text(f"int f{index}(int x) {{ return x + {index}; }}\n")
        (directory / "large.c").write_bytes((text * (MAX_FILE_BYTES // len(text) + 1))[:MAX_FILE_BYTES])
        inputs = {
            "20,000 one-line files": "tiny",
            "One 16 MiB file": "large.c",
            f"Ten copies of {arguments.project.name}": "copies",
        }
        for name, path in inputs.items():
            report_command(name, [*COMMAND, "check", directory / path, "--no-cache"], preexec_fn=limit_memory)


def main():
    jobs = {
        "reports": measure_reports,
        "planted": measure_planted_bugs,
        "speed": measure_speed,
        "scale": measure_scale,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--packages", type=Path, required=True, help="a directory with one subdirectory per project"
    )
    parser.add_argument("--project", default="tmux", help="the subdirectory to time")
    parser.add_argument("--model", help="for reports and planted (default: the shipped model)")
    parser.add_argument("--mutations", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    arguments = parser.parse_args()
    arguments.thresholds = list_thresholds(hf_codenet.load_model(arguments.model))
    arguments.project = arguments.packages / arguments.project
    for name in arguments.only:
        jobs[name](arguments)
        print()


if __name__ == "__main__":
    main()
