"""Leave files out by gitignore-style patterns, and by git's own ignore rules."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hf_codenet.errors import UserError
from hf_codenet.sources.git import find_ignored_paths
from hf_codenet.sources.project import find_project_root, make_absolute


class ExcludePatterns(NamedTuple):
    """Lines of a gitignore file in `root`. Without a root, they apply from each named path's project."""

    patterns: Sequence[str]
    root: Path | None = None


class PathFilter:
    """Decides for the files at or under one named path."""

    def __init__(self, named_path: Path, exclusions: Sequence[ExcludePatterns], use_gitignore: bool) -> None:
        named_path = make_absolute(named_path)
        self._matchers = [
            (root or find_project_root(named_path), _compile_patterns(patterns))
            for patterns, root in exclusions
            if patterns
        ]
        # A pattern excludes even a named file, as pre-commit passes them. git's ignore rules do not.
        self._ignored_paths = set(
            find_ignored_paths(named_path) if use_gitignore and named_path.is_dir() else ()
        )

    def is_excluded(self, name: str) -> bool:
        if not (self._matchers or self._ignored_paths):
            return False
        path = make_absolute(name)
        if not self._ignored_paths.isdisjoint([path, *path.parents]):
            return True
        for root, matches in self._matchers:
            # A file can be named through a link to its project.
            paths_in_root = (
                candidate for candidate in (path, path.resolve()) if candidate.is_relative_to(root)
            )
            if (path_in_root := next(paths_in_root, None)) and matches(path_in_root.relative_to(root)):
                return True
        return False


def _compile_patterns(patterns: Sequence[str]) -> Callable[[Path], bool]:
    from pathspec import GitIgnoreSpec

    anchored_patterns = [pattern[1:] if pattern.startswith("./") else pattern for pattern in patterns]
    try:
        return GitIgnoreSpec.from_lines(anchored_patterns).match_file
    except ValueError as error:
        raise UserError(f"`exclude`: {error}") from error
