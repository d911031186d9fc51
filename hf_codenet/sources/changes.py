"""Compare the text that is checked with the same file at a merge base, in the file's own repository."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.sources.decoding import decode_source, read_source
from hf_codenet.sources.git import GitError, Repository, diff_lines
from hf_codenet.sources.project import find_repository_root
from hf_codenet.tokenization.lexer import LineIndex


@dataclass(frozen=True)
class LineChanges:
    added_lines: list[range]  # line numbers in the checked text
    kept_texts: list[str]  # the lines of the base that the checked text still has
    removed_texts: list[str]


class ChangeFinder:
    """With `staged`, the checked text is the index's. Without a `revision`, the base is HEAD."""

    def __init__(self, revision: str | None, staged: bool) -> None:
        self._description = "`staged`" if revision is None else f"`diff` ({revision})"
        if revision is not None and not re.fullmatch(r"[^-](?:(?!\.\.+-).)*", revision):
            raise UserError(f"{self._description} is not a git revision")
        self._revision, self._staged = revision, staged
        self._comparisons: dict[Path, _Comparison] = {}

    def validate_no_texts(self, has_texts: bool) -> None:
        if has_texts:
            raise UserError(
                f"{self._description} needs files in a git repository, not text or standard input"
            )

    def list_staged_files(self, directory: Path) -> list[str]:
        """Return the index's files under `directory`, some of which the working tree can lack."""
        if not self._staged:
            return []
        with self._translate_errors():
            resolved = directory.resolve()
            comparison = self._get_comparison(resolved)
            paths = (comparison.repository.root / name for name in comparison.staged_objects)
            return [str(directory / p.relative_to(resolved)) for p in paths if p.is_relative_to(resolved)]

    def is_modified(self, path: str) -> bool:
        with self._translate_errors():
            comparison, name = self._locate(path)
            return comparison.is_modified(name)

    def read_changes(self, path: str, encoding: str | None) -> tuple[str, LineChanges]:
        """Return the text to check, and how it differs from the base."""
        with self._translate_errors():
            comparison, name = self._locate(path)
            if self._staged:
                data = comparison.repository.read_object(comparison.staged_objects[name])
                text = decode_source(data, path, encoding)
            else:
                text = read_source(path, encoding)
            base_text = ""
            with suppress(InvalidFileError):  # every line is new if the base is not text
                base_text = decode_source(comparison.read_base(name), path, encoding)
            return text, compare_texts(base_text, text)

    def _locate(self, path: str) -> tuple["_Comparison", str]:
        resolved = Path(path).resolve()
        comparison = self._get_comparison(resolved.parent)
        return comparison, resolved.relative_to(comparison.repository.root).as_posix()

    def _get_comparison(self, directory: Path) -> "_Comparison":
        if directory not in self._comparisons:
            root = find_repository_root(directory)
            if root is None:
                raise GitError(f"not a git repository: {directory}")
            if root not in self._comparisons:
                repository = Repository(root)
                self._comparisons[root] = _Comparison(repository, self._find_base(repository), self._staged)
            self._comparisons[directory] = self._comparisons[root]
        return self._comparisons[directory]

    def _find_base(self, repository: Repository) -> str | None:
        """Return the base commit, or `None` if every file is new."""
        if self._revision in (None, "HEAD"):
            return repository.find_commit("HEAD")  # before the first commit there is none
        names = [name or "HEAD" for name in (*re.split(r"\.\.\.?", str(self._revision), maxsplit=1), "")[:2]]
        commits = [commit for name in names if (commit := repository.find_commit(name))]
        if len(commits) == len(names):
            try:
                return repository.run_git("merge-base", *commits).decode().strip()
            except GitError as error:
                raise GitError(f"no merge base in {repository.root}; fetch more of its history") from error
        # A submodule can lack its superproject's branch. It is then compared with the commit recorded there.
        if (outer_root := find_repository_root(repository.root.parent)) and outer_root != repository.root:
            outer = self._get_comparison(outer_root)
            if commit := outer.base_objects.get(repository.root.relative_to(outer_root).as_posix()):
                return commit
        raise GitError(f"no such commit in {repository.root}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except GitError as error:
            raise UserError(f"{self._description}: {error}") from error


def compare_texts(base_text: str, text: str) -> LineChanges:
    """Line endings do not count, so neither does a checkout's conversion of them."""
    base_lines, lines = (LineIndex(t.rstrip("\r\n")).get_lines() if t else [] for t in (base_text, text))
    if not base_text:
        return LineChanges([range(1, len(lines) + 1)], [], [])
    hunks = [] if base_lines == lines else diff_lines(base_lines, lines)
    removed_lines = {line for old_lines, _ in hunks for line in old_lines}
    return LineChanges(
        added_lines=[new_lines for _, new_lines in hunks if new_lines],
        kept_texts=[text for line, text in enumerate(base_lines, 1) if line not in removed_lines],
        removed_texts=[base_lines[line - 1] for line in sorted(removed_lines)],
    )


@dataclass
class _Comparison:
    """One repository's files, beside those of its base commit."""

    repository: Repository
    base_commit: str | None
    staged: bool

    @cached_property
    def base_objects(self) -> dict[str, str]:
        return self.repository.list_objects(self.base_commit) if self.base_commit else {}

    @cached_property
    def staged_objects(self) -> dict[str, str]:
        return self.repository.list_objects(None)

    def is_modified(self, name: str) -> bool:
        if self.staged:
            return self.staged_objects.get(name) not in (None, self.base_objects.get(name))
        return name not in self.base_objects or name in self._modified_names

    def read_base(self, name: str) -> bytes:
        object_id = self.base_objects.get(name) or self.base_objects.get(self._base_names.get(name, ""))
        return self.repository.read_object(object_id) if object_id else b""

    @cached_property
    def _modified_names(self) -> set[str]:
        return set(self.repository.list_modified_files(self.base_commit) if self.base_commit else ())

    @cached_property
    def _base_names(self) -> dict[str, str]:
        return self.repository.find_renames(self.base_commit, self.staged) if self.base_commit else {}
