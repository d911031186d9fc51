"""A cache of each file's result, by its content, the model, the settings and this package's code."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from platformdirs import user_cache_path

from hf_codenet.sources.inputs import SkipCallback, SourceSet, SourceText

CACHE_DIRECTORY_VARIABLE = "HF_CODENET_CACHE"
MAX_CACHE_BYTES = 256 << 20
_BLOCK_BYTES = 4096  # the least that a file occupies
_ENTRY_SUFFIX = ".result"
_CHECKSUM_BYTES = 32

Result = TypeVar("Result")


class ResultCache(Generic[Result]):
    """A damaged entry is a miss, and a directory that cannot be written is an empty cache.

    `model_key` and `settings` are JSON. Without a `model_key`, nothing is cached.
    `deserialize` also gets the path of the file.
    """

    def __init__(
        self,
        model_key: Any,
        settings: Any,
        serialize: Callable[[Result], bytes],
        deserialize: Callable[[bytes, str], Result],
    ) -> None:
        self._key = json.dumps([model_key, settings]) if model_key else None
        self._serialize, self._deserialize = serialize, deserialize
        root = os.environ.get(CACHE_DIRECTORY_VARIABLE) or user_cache_path("hf_codenet")
        self._directory = Path(root, "results")

    def iter_results(
        self,
        sources: SourceSet,
        compute_results: Callable[[list[SourceText]], Sequence[Result]],
        on_skip: SkipCallback | None,
    ) -> Iterator[tuple[SourceText, Result]]:
        """Yield each source with its result, in order. Only the misses of a chunk are computed."""
        has_written = False
        try:
            for chunk in sources.iter_chunks(on_skip):
                paths, results = list(map(self._get_entry_path, chunk)), {}
                for index, path in enumerate(paths):
                    if path and (data := _read_entry(path)) is not None:
                        results[index] = self._deserialize(data, chunk[index].path)
                misses = [index for index in range(len(chunk)) if index not in results]
                for index, result in zip(
                    misses, compute_results([chunk[i] for i in misses]) if misses else ()
                ):
                    results[index] = result
                    if path := paths[index]:
                        _write_entry(path, self._serialize(result))
                        has_written = True
                yield from ((source, results[index]) for index, source in enumerate(chunk))
        finally:
            if has_written:
                self._evict_entries()

    def _get_entry_path(self, source: SourceText) -> Path | None:
        if self._key is None or not source.is_file:  # a caller's text is never written to the disk
            return None
        key = [
            _hash_package_code(),
            self._key,
            repr(source.changes and source.changes.added_lines),
            source.text,
        ]
        digest = hashlib.sha256("\0".join(key).encode(errors="backslashreplace"))
        return self._directory / (digest.hexdigest() + _ENTRY_SUFFIX)

    def _evict_entries(self) -> None:
        """Keep the most recently used entries. Another process can be deleting them too."""
        entries, total_bytes = [], 0
        for path in self._directory.glob(f"*{_ENTRY_SUFFIX}"):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), path))
        for _, size, path in sorted(entries, reverse=True):
            total_bytes += size
            if total_bytes > MAX_CACHE_BYTES:
                with suppress(OSError):
                    path.unlink()


def _read_entry(path: Path) -> bytes | None:
    with suppress(OSError):
        content = path.read_bytes()
        data = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] == _compute_checksum(path, data):
            with suppress(OSError):
                os.utime(path)
            return data
    return None


def _write_entry(path: Path, data: bytes) -> None:
    """The checksum detects an incomplete entry, so this needs no fsync."""
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # entries quote the user's source
        temporary_path = path.with_stem(uuid.uuid4().hex)
        temporary_path.write_bytes(_compute_checksum(path, data) + data)
        temporary_path.replace(path)


def _compute_checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


@cache
def _hash_package_code() -> str:
    """Installs from different git revisions can have the same version number."""
    paths = sorted(Path(__file__).parents[1].glob("*/*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
