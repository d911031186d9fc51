"""Directory traversal, and writes that a kill or a full disk cannot leave incomplete."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hf_codenet.constants import StrPath
from hf_codenet.errors import UserError

TEMPORARY_PREFIX = ".partial-"
HIDDEN_REASON = "hidden file or directory"
REPEATED_LINK_REASON = "link to a directory that is already read"

_CLEANUP_SCRIPT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


def expand_path(path: StrPath) -> Path:
    """Expand `~`. Every path parameter passes through here, since shells leave `--flag=~/x` unexpanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  # Path.expanduser raises on an unknown ~name


def iter_files(directory: StrPath, on_skip: Callable[[str, str], None]) -> Iterator[str]:
    """Yield the regular files under `directory` in sorted order, following links.

    `on_skip(path, reason)` is called for every other entry.
    """
    roots = {Path(directory).resolve()}

    def visit(path: StrPath) -> Iterator[str]:
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            on_skip(str(path), str(error.strerror))
            return
        for entry in entries:
            if entry.name.startswith("."):
                on_skip(entry.path, HIDDEN_REASON)
            elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry):  # noqa: PTH113
                yield entry.path
            elif not os.path.isdir(entry):  # noqa: PTH112
                on_skip(entry.path, "broken link or special file")
            elif not entry.is_symlink() or register_link_target(Path(entry.path)):
                yield from visit(entry.path)
            else:
                on_skip(entry.path, REPEATED_LINK_REASON)

    def register_link_target(link: Path) -> bool:
        """Return false if following `link` would repeat a directory or form a cycle."""
        target = link.resolve()
        is_repeated = not roots.isdisjoint([target, *target.parents])
        is_ancestor = any(link_parent.resolve().is_relative_to(target) for link_parent in link.parents)
        if is_repeated or is_ancestor:
            return False
        roots.add(target)
        return True

    return visit(directory)


@contextmanager
def write_atomically(target: Path, *, clean_up_after_kill: bool = False) -> Iterator[Path]:
    """Yield a temporary path. On success, fsync it and rename it to `target`; on an exception, delete it.

    If `target` is an existing directory, it is kept, and the new entries are moved into it.
    With `clean_up_after_kill`, a helper process deletes the temporary path even after SIGKILL.
    """
    target = target.resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise UserError(f"{target} is not a regular file, so it cannot be replaced")
    new_parents = [parent for parent in target.parents if not parent.exists()]
    # A directory can be the working directory or a mount point, and its parent can be read-only.
    is_existing_directory = target.is_dir()
    temporary_directory = (target if is_existing_directory else target.parent) / (
        TEMPORARY_PREFIX + uuid.uuid4().hex
    )
    temporary_path = temporary_directory / (target.name or "root")
    with ExitStack() as stack:
        if clean_up_after_kill:
            command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, str(temporary_directory)]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        try:
            temporary_directory.mkdir(parents=True)
            yield temporary_path
            fsync_files(temporary_directory)
            if is_existing_directory and temporary_path.is_dir():
                # JSON manifests move last, so that they never describe missing files.
                for entry in sorted(temporary_path.iterdir(), key=lambda entry: entry.suffix == ".json"):
                    entry.replace(target / entry.name)
            else:
                if target.is_file():
                    shutil.copymode(target, temporary_path)
                temporary_path.replace(target)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
            for parent in new_parents:
                with suppress(OSError):  # succeeds only if nothing was written
                    parent.rmdir()


def fsync_files(directory: Path) -> None:
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must contain one JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must contain a JSON object, not {type(value).__name__}")
    return value


def validate_format(path: Path, document: dict[str, Any], latest_format: int) -> int:
    """Return the `format` of a stored document. Raise `UserError` if this version cannot read it."""
    stored_format = document.get("format")
    if stored_format not in range(1, latest_format + 1):
        raise UserError(
            f"{path} has format {stored_format!r}, but this version reads formats 1 to {latest_format}; "
            "upgrade hf_codenet"
        )
    return int(document["format"])


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
