"""Install the project into .venv, then run the demo or the checks. Needs only Python."""

import argparse
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS = {
    "demo": [
        "pip install --quiet --constraint constraints.txt --editable .",
        "hf_codenet train --data sample --preset every-token --max-steps 300 --muon-rate 0.02"
        " --output-dir runs/demo --resume",
        "hf_codenet evaluate --model runs/demo --all-positions",
        """hf_codenet fill --model runs/demo 'int main(void) { int n; [mask]("%d", &n); return [mask]; }'""",
        "hf_codenet fill 'for (i = 0; i [mask] strlen(user_name); i++) putchar([mask][i]);'",
        "hf_codenet check docs/sum.c",
    ],
    "check": [
        "pip install --quiet --constraint constraints.txt --editable .[dev]",
        "ruff check",
        "ruff format --check",
        "mypy",
        "pytest --numprocesses auto --maxprocesses 4 --dist worksteal",
    ],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    task = parser.parse_args().task
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    for command in TASKS[task]:
        print(f"\n$ python -m {command}", flush=True)
        expected_status = 1 if command.startswith("hf_codenet check") else 0  # the example has a bug
        status = subprocess.call([PYTHON, "-m", *shlex.split(command)], cwd=ROOT)
        if status != expected_status:
            sys.exit(status or 1)
