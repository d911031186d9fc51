"""Write results to stdout."""

import io
import os
import sys
from collections.abc import Iterable
from typing import Any

from hf_codenet.errors import UserError, replace_control_characters
from hf_codenet.reporting.streaming_json import iter_json_text


def print_text(text: str) -> None:
    _write([replace_control_characters(text) + "\n"])


def print_patch(text: str) -> None:
    """Write text that has no control characters, with its undecoded bytes as they were read."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    _write([text])


def print_json(value: Any) -> None:
    _write(iter_json_text(value))


def _write(chunks: Iterable[str]) -> None:
    """If the reader has gone, as under `| head`, stop writing, and let the command finish its other work."""
    if sys.stdout is None:
        raise UserError("standard output is closed")
    try:
        for chunk in chunks:
            sys.stdout.write(chunk)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
