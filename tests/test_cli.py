import os
import pkgutil
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import hf_codenet
from tests.helpers import build_tar_archive, snapshot_directory, write_files

TRAIN = "train --output-dir new --data"
SCRIPTS = sorted((Path(__file__).parents[1] / "scripts").glob("*.py"))


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        (f"{TRAIN} missing", "missing: no such file or directory"),
        (f"{TRAIN} untested", "split of"),
        (f"{TRAIN} cut.tar.gz", "truncated"),
        (f"{TRAIN} page.tar.gz", "not an archive"),
        (f"{TRAIN} escape.jsonl", "its columns are \ufffd[2J; choose one with --column"),
        (f"{TRAIN} sample --batch-size 0", "--batch-size (0) must be at least 1"),
        (f"{TRAIN} sample --mask-rate nan", "--mask-rate (nan) must be"),
        (f"{TRAIN} sample --heads 7", "--hidden-size (128) must be divisible by --heads (7)"),
        (f"{TRAIN} sample --preset every-token --layers 2", "one layer"),
        (f"{TRAIN} sample --preset fast", "invalid choice"),
        (f"{TRAIN} sample --report-to nowhere", "--report-to (nowhere)"),
        (f"{TRAIN} sample --from-model RUN --heads 2", "--heads (2) must be at least the 4 of --from-model"),
        (f"{TRAIN} sample --from-model RUN --heads 8", "times --heads (8), as in --from-model"),
        (f"{TRAIN} sample --from-model RUN --max-length 999", "--max-length (999) is fixed at"),
        (f"{TRAIN} sample --layers 2 --from-model", "--layers (2) must be at least the"),
        ("train --output-dir typo --resume", "typo contains no run to resume"),
        ("train --data sample --output-dir RUN", "contains a finished run"),
        ("train --data sample --output-dir untested", "is not empty"),
        ("train --data sample --output-dir a.c/run", "a.c is a file"),
        ("evaluate --model untested/typo --data sample", "no such model directory"),
        ("evaluate --model untested --data sample", "missing required files"),
        ("evaluate --model RUN --split holdout", "--split ('holdout') must be"),
        ("tokenize missing.c", "missing.c: No such file"),
        ("tokenize wide.c", "UTF-16"),
        ("tokenize a.c --encoding klingon", "--encoding (klingon)"),
        ("prepare untested --output untested", "already exists"),
        ("prepare a.c --output new", "is empty"),
        ("fill missing.c --model RUN", "missing.c: No such file"),
        ("fill a.c --model RUN --at 9:1", "no line 9"),
        ("fill a.c --model RUN --at 1:4", "no token at 1:4"),
        ("fill a.c --model RUN --at 1", "LINE:COL"),
        ("fill [mask] --model RUN --top-k 0", "--top-k (0)"),
        ("score missing; --model RUN", "missing;: no such file"),
        ("score untested --model RUN", "no .c or .h file"),
        ("score wide.c --model RUN --json --html new.html", "UTF-16"),
        ("score untested/train/a.toks --model RUN", "class tokens, not C"),
        ("score a.c --model RUN --html a.c", "--html (a.c) must name"),
        ("check a.c --threshold 2", "--threshold (2.0) must be between 0 and 1"),
        ("check a.c --diff HEAD", "--diff (HEAD): not a git repository"),
        ("check a.c --baseline missing.json", "create it with --write-baseline"),
        ("check a.c --model RUN --html new.html", "reads only class tokens"),
        ("push a/b/c --model RUN", "Repo id must be"),
        ("export --model missing", "no such model directory"),
    ],
)
def test_invalid_arguments_exit_2_without_writing_files(
    command, expected_message, one_layer_model_directory, run_cli, tmp_path, monkeypatch
):
    files = {"a.c": "int x;", "wide.c": "int x;".encode("utf-16"), "untested/train/a.toks": "id ;\nint id ;"}
    files |= {
        "cut.tar.gz": build_tar_archive(files)[:-20],
        "page.tar.gz": "<html>",
        "escape.jsonl": '{"\\u001b[2J": 1}',
    }
    monkeypatch.chdir(write_files(tmp_path, files))
    before = snapshot_directory(tmp_path) | snapshot_directory(one_layer_model_directory)
    result = run_cli(*(one_layer_model_directory if word == "RUN" else word for word in command.split()))
    assert (result.status, result.stdout) == (2, "")
    assert expected_message in result.stderr and result.stderr.count("error: ") == 1
    assert snapshot_directory(tmp_path) | snapshot_directory(one_layer_model_directory) == before


@pytest.mark.parametrize(
    ("redirection", "expected_message"), [("- <&-", "no input"), ("a.c >&-", "output is closed")]
)
def test_closed_standard_stream_gets_one_message(redirection, expected_message, tmp_path):
    command = f"{shlex.quote(sys.executable)} -m hf_codenet tokenize {redirection}"
    process = subprocess.run(
        command, shell=True, cwd=write_files(tmp_path, {"a.c": "x;"}), capture_output=True, text=True
    )
    assert process.returncode == 2 and process.stderr.count("\n") == 1 and expected_message in process.stderr


def list_imported_modules(commands, directory):
    script = "import sys\nfrom hf_codenet.cli import main\n"
    script += f"for command in {commands!r}: main(command.split())\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], cwd=directory, text=True).split())


def test_commands_import_only_what_they_need(tmp_path):
    write_files(tmp_path, {"a.c": "int x;"})
    assert "numpy" not in list_imported_modules(["tokenize a.c"], tmp_path)
    assert not {"torch", "evaluate"} & list_imported_modules(["prepare sample --output out"], tmp_path)
    modules = list_imported_modules(["fill [mask]", "score a.c", "check a.c"], tmp_path)
    assert "onnxruntime" in modules and not {"torch", "transformers", "pyarrow"} & modules


@pytest.mark.parametrize(("user_value", "expected"), [(None, "1"), ("0", "0")])
def test_onnxruntime_telemetry_is_disabled_unless_user_sets_it(user_value, expected):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= {"ORT_DISABLE_TELEMETRY": user_value} if user_value else {}
    script = "import os, sys, hf_codenet.inference.fill_mask\n"
    script += "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == [
        expected,
        "False",
    ]


@pytest.fixture(scope="module")
def library_names():
    return {module.name for module in pkgutil.iter_modules()} | sys.stdlib_module_names


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_script_starts_and_shadows_no_library(script, library_names, monkeypatch, capsys):
    assert script.stem not in library_names
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "usage:" in capsys.readouterr().out


def test_version_flag_prints_version(run_cli):
    assert run_cli("--version").stdout == f"hf-codenet {hf_codenet.__version__}\n"
