"""The files and texts that a command reads."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from hf_codenet.constants import MAX_FILE_BYTES, StrPath
from hf_codenet.errors import InvalidFileError, UserError, sanitize_line
from hf_codenet.files import HIDDEN_REASON, REPEATED_LINK_REASON, expand_path, iter_files
from hf_codenet.sources.changes import ChangeFinder, LineChanges
from hf_codenet.sources.decoding import (
    C_SUFFIXES,
    STDIN_PATH,
    TOO_LARGE_REASON,
    read_source,
    validate_encoding,
)
from hf_codenet.sources.exclusion import ExcludePatterns, PathFilter
from hf_codenet.tokenization.class_text import TOKEN_FILE_SUFFIX

logger = logging.getLogger(__name__)

Paths: TypeAlias = StrPath | Iterable[StrPath]
Texts: TypeAlias = str | Iterable[str] | Mapping[str, str]
SkipCallback: TypeAlias = Callable[[InvalidFileError], None]

Item = TypeVar("Item")

STDIN_NAME = "<stdin>"
_CHUNK_CHARACTERS = 1 << 19  # small files are batched together up to this size
_OTHER_LANGUAGE_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".hpp", ".hh", ".hxx", ".cu", ".m", ".java", ".cs")
_SOURCE_TEXT_CHARACTER = re.compile(r"[;{\n]")


class SourceText(NamedTuple):
    path: str
    text: str
    is_file: bool = False
    changes: LineChanges | None = None  # `None` if every line is to be read


@dataclass
class SourceSet:
    """The inputs of one call. Files are read only when iterated."""

    encoding: str | None = None
    change_finder: ChangeFinder | None = None
    suffixes: tuple[str, ...] = C_SUFFIXES  # of the files to list in a directory
    paths: list[str] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    errors: list[InvalidFileError] = field(default_factory=list)  # from listing directories

    @classmethod
    def collect(
        cls,
        paths: Paths,
        texts: Texts,
        encoding: str | None,
        exclusions: Sequence[ExcludePatterns] = (),
        use_gitignore: bool = False,
        change_finder: ChangeFinder | None = None,
        suffixes: tuple[str, ...] = C_SUFFIXES,
    ) -> "SourceSet":
        """List the named files, and the `.c` and `.h` files under the named directories."""
        validate_encoding(encoding)
        sources = cls(
            encoding, change_finder, suffixes, texts=dict(texts) if isinstance(texts, Mapping) else {}
        )
        unnamed_texts = [] if isinstance(texts, Mapping) else to_list(texts)
        listed_count = 0
        for path in to_path_list(paths):
            if path == STDIN_PATH:
                sources.paths.append(STDIN_PATH)
            elif os.path.lexists(expand_path(path)):  # `Path` raises on a name that is too long
                path_filter = PathFilter(expand_path(path), exclusions, use_gitignore)
                listed_count += sources._add_path(expand_path(path), path_filter)
            elif isinstance(path, str) and _SOURCE_TEXT_CHARACTER.search(path):
                unnamed_texts.append(path)
            else:
                raise UserError(f"{path}: no such file or directory")
        sources.paths = list(dict.fromkeys(sources.paths))
        sources.texts |= {f"<text {number}>": text for number, text in enumerate(unnamed_texts, 1)}
        if not (listed_count or sources.paths or sources.texts):
            raise (
                sources.errors[0]
                if sources.errors
                else UserError(f"there is no {' or '.join(suffixes)} file to read")
            )
        if change_finder:
            change_finder.validate_no_texts(bool(sources.texts) or STDIN_PATH in sources.paths)
            sources.paths = list(filter(change_finder.is_modified, sources.paths))
        if other_paths := [path for path in sources.paths if path.lower().endswith(_OTHER_LANGUAGE_SUFFIXES)]:
            more = f" and {len(other_paths) - 1:,} more" if other_paths[1:] else ""
            logger.warning(
                "The model knows only C, and reads %s%s as C.", sanitize_line(other_paths[0]), more
            )
        return sources

    def __len__(self) -> int:
        return len(self.paths) + len(self.texts)

    def iter_sources(self, on_skip: SkipCallback | None) -> Iterator[SourceText]:
        """An invalid file is skipped, unless it is the only input."""

        def skip(error: InvalidFileError) -> None:
            logger.warning("skipped %s", error)
            if on_skip:
                on_skip(error)

        for error in self.errors:
            skip(error)
        for name in [*self.paths, *self.texts]:
            try:
                source = self._read(name)
            except InvalidFileError as error:
                if len(self) == 1:
                    raise
                skip(error)
                continue
            if source.changes is None or source.changes.added_lines:
                yield source

    def iter_chunks(self, on_skip: SkipCallback | None) -> Iterator[list[SourceText]]:
        """Yield a few files at a time."""
        chunk: list[SourceText] = []
        size = 0
        for source in show_progress(self.iter_sources(on_skip), len(self)):
            chunk.append(source)
            size += len(source.text) + 1
            if size >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def _add_path(self, path: Path, path_filter: PathFilter) -> int:
        """Add a file or a directory's C files. Return their number, with the excluded ones."""

        def record_skipped_entry(name: str, reason: str) -> None:
            could_have_sources = name.lower().endswith(self.suffixes) or os.path.isdir(name)  # noqa: PTH112
            is_error = could_have_sources and reason not in (HIDDEN_REASON, REPEATED_LINK_REASON)
            if is_error and not path_filter.is_excluded(name):
                self.errors.append(InvalidFileError(name, reason))

        names = [str(path)]
        if path.is_dir():
            names = list(iter_files(path, record_skipped_entry))
            names += self.change_finder.list_staged_files(path) if self.change_finder else []
            names = [name.removeprefix("./") for name in names if name.lower().endswith(self.suffixes)]
        self.paths += [name for name in names if not path_filter.is_excluded(name)]
        return len(names)

    def _read(self, name: str) -> SourceText:
        if name in self.texts:
            if len(self.texts[name]) > MAX_FILE_BYTES:
                raise InvalidFileError(name, TOO_LARGE_REASON)
            return SourceText(name, self.texts[name])
        if name == STDIN_PATH:
            return SourceText(STDIN_NAME, read_source(name, self.encoding))
        if name.lower().endswith(TOKEN_FILE_SUFFIX):
            raise InvalidFileError(name, "class tokens, not C; `hf-codenet evaluate` reads those")
        if self.change_finder:
            text, changes = self.change_finder.read_changes(name, self.encoding)
            return SourceText(name, text, True, changes)
        return SourceText(name, read_source(name, self.encoding), True)


def show_progress(items: Iterable[Item], file_count: int) -> Iterable[Item]:
    if file_count < 2:  # tqdm takes 20 ms to import
        return items
    from tqdm import tqdm

    return tqdm(items, total=file_count, unit=" files", delay=2, leave=False, disable=None)


def to_list(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def to_path_list(paths: Paths) -> list[StrPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)
