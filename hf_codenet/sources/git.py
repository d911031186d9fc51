"""Run git in a given repository, whatever variables the calling hook has exported."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from hf_codenet.errors import UserError

# Other variables select another repository, or change how paths are matched and diffs are printed.
_INHERITED_VARIABLE_PREFIXES = ("GIT_CONFIG", "GIT_EXEC_PATH")
# These override any configuration that changes the format or runs another program.
_DIFF_OPTIONS = ("--no-color", "--no-ext-diff", "--no-textconv")
_HUNK_HEADER = re.compile(rb"(?m)^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")


class GitError(UserError):
    """git is not installed, or has failed."""


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root

    def run_git(self, *arguments: str) -> bytes:
        return _run_git(self.root, arguments, self._index_environment)

    def find_commit(self, revision: str) -> str | None:
        try:
            return self.run_git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
        except GitError:
            self.run_git("rev-parse")  # fails too if the repository itself is unusable
            return None

    def list_objects(self, commit: str | None) -> dict[str, str]:
        """Return the object id of each file or submodule in `commit`, or else in the index."""
        arguments = ("ls-tree", "-rz", commit) if commit else ("ls-files", "-z", "--stage")
        entries = (record.split("\t", 1) for record in _split_records(self.run_git(*arguments)))
        return {name: fields.split()[2 if commit else 1] for fields, name in entries}

    def find_renames(self, commit: str, staged: bool) -> dict[str, str]:
        """Map the present name of each renamed file to its name in `commit`."""
        options = [*_DIFF_OPTIONS, "-z", "--name-status", "--find-renames", "--diff-filter=R"]
        records = _split_records(self.run_git("diff", *options, *["--cached"] * staged, commit, "--"))
        return dict(zip(records[2::3], records[1::3]))

    def list_modified_files(self, commit: str) -> list[str]:
        """Return the files whose working copy differs from `commit`, or that git was told not to compare."""
        modified = self.run_git("diff", *_DIFF_OPTIONS, "-z", "--name-only", "--no-renames", commit, "--")
        tagged_names = _split_records(self.run_git("ls-files", "-z", "-v"))
        return [*_split_records(modified), *(entry[2:] for entry in tagged_names if entry[0] != "H")]

    def read_object(self, object_id: str) -> bytes:
        return self.run_git("cat-file", "blob", object_id)

    @cached_property
    def _index_environment(self) -> dict[str, str]:
        """`git commit -a` and `git commit FILE` give their hooks a temporary index, of one repository."""
        if not (index_name := os.environ.get("GIT_INDEX_FILE")):
            return {}
        index_path = Path(index_name).resolve()
        git_directory = os.fsdecode(_run_git(self.root, ["rev-parse", "--absolute-git-dir"]).rstrip(b"\n"))
        return (
            {"GIT_INDEX_FILE": str(index_path)} if index_path.parent == Path(git_directory).resolve() else {}
        )


def find_ignored_paths(directory: Path) -> list[Path]:
    """Return the ignored files and directories under `directory`, or nothing outside a repository."""
    arguments = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        names = _split_records(_run_git(directory, arguments))
    except GitError:
        return []
    # If the directory itself is ignored, naming it overrides that.
    return [directory / name for name in names if name != "./"]


def diff_lines(old_lines: Sequence[str], new_lines: Sequence[str]) -> list[tuple[range, range]]:
    """Return the old and new line numbers of each hunk. difflib would take quadratic time."""
    with tempfile.TemporaryDirectory() as directory:
        for name, lines in (("old", old_lines), ("new", new_lines)):
            Path(directory, name).write_bytes("\n".join([*lines, ""]).encode(errors="replace"))
        options = [*_DIFF_OPTIONS, "--no-index", "--text", "--unified=0", "--inter-hunk-context=0"]
        output = _run_git(Path(directory), ["diff", *options, "old", "new"], max_status=1)
    hunks = ([int(number or 1) for number in header] for header in _HUNK_HEADER.findall(output))
    return [(range(old, old + removed), range(new, new + added)) for old, removed, new, added in hunks]


def _run_git(
    directory: Path, arguments: Sequence[str], variables: Mapping[str, str] | None = None, max_status: int = 0
) -> bytes:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith(_INHERITED_VARIABLE_PREFIXES)
    }
    try:
        process = subprocess.run(
            ["git", "--no-optional-locks", "-C", str(directory), *arguments],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            env={**environment, **(variables or {})},
        )
    except OSError as error:
        raise GitError(f"cannot run git ({error.strerror})") from error
    if not 0 <= process.returncode <= max_status:
        raise GitError(os.fsdecode(process.stderr).strip().partition("\n")[0].removeprefix("fatal: "))
    return process.stdout


def _split_records(output: bytes) -> list[str]:
    return [os.fsdecode(record) for record in output.split(b"\0") if record]
