"""List the files in a directory or an archive. Members are read from the stream, without extraction."""

import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from hf_codenet.constants import MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO
from hf_codenet.corpus.documents import ReadLog, UnreadFile
from hf_codenet.errors import UserError
from hf_codenet.files import HIDDEN_REASON, iter_files

_LINK_REASON = "link or special file in an archive"

_Opener = Callable[[], Any]
_ArchiveEntries = Iterator[tuple[str, int, _Opener | None]]  # name, size, and no opener for a link


class Member(NamedTuple):
    """A file in a source. An archive member can be opened only until the next one is listed."""

    name: str  # relative to the source, with forward slashes
    open: Callable[[], IO[bytes]]
    path: str | None = None  # `None` inside an archive


def is_archive(path: Path) -> bool:
    with translate_archive_errors(path):
        return tarfile.is_tarfile(path) or zipfile.is_zipfile(path)


def iter_directory_members(directory: Path, log: ReadLog) -> Iterator[Member]:
    prefix_length = len(os.path.join(directory, ""))  # noqa: PTH118  # a `Path` costs more than a small read

    def get_name(path: str) -> str:
        return path[prefix_length:].replace(os.sep, "/")

    def skip_entry(path: str, reason: str) -> None:
        log.count_skipped(reason)
        if reason != HIDDEN_REASON:
            log.unread_files.append(UnreadFile(get_name(path), reason))

    for path in iter_files(directory, skip_entry):
        opener: _Opener = partial(open, path, "rb")
        yield Member(get_name(path), opener, path)


def iter_archive_members(archive: Path, log: ReadLog) -> Iterator[Member]:
    max_total_size = MAX_UNPACKED_BYTES + MAX_UNPACKED_RATIO * archive.stat().st_size
    total_size = 0
    for name, size, opener in _iter_tar(archive) if tarfile.is_tarfile(archive) else _iter_zip(archive):
        total_size += size
        if total_size > max_total_size:
            raise UserError(
                f"{archive.name} expands to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB plus "
                f"{MAX_UNPACKED_RATIO} times its size; extract it and pass the directory"
            )
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        if any(part.startswith(".") for part in parts):
            log.count_skipped(HIDDEN_REASON)
        elif opener is None:
            log.count_skipped(_LINK_REASON)
            log.unread_files.append(UnreadFile("/".join(parts), _LINK_REASON))
        else:
            yield Member("/".join(parts), opener)


@contextmanager
def translate_archive_errors(archive: Path) -> Iterator[None]:
    try:
        yield
    except (
        EOFError,
        gzip.BadGzipFile,
        lzma.LZMAError,
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
    ) as e:
        raise UserError(f"{archive.name} is truncated, damaged or not an archive ({e})") from e


def _iter_tar(path: Path) -> _ArchiveEntries:
    with tarfile.open(path) as archive:
        while member := archive.next():
            if not member.isdir():
                yield (
                    member.name,
                    member.size,
                    partial(archive.extractfile, member) if member.isfile() else None,
                )
            archive.members.clear()  # type: ignore[attr-defined]  # CodeNet has millions
        # tarfile treats truncation between two members as the end, and never reaches gzip's checksum.
        padding = archive.fileobj.read(1 << 24)
        if not padding or padding.strip(b"\0"):
            raise EOFError("no end-of-archive marker")


def _iter_zip(path: Path) -> _ArchiveEntries:
    def open_member(member: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return archive.open(member)
        except RuntimeError as error:  # encryption, or a compression method such as Deflate64
            raise UserError(
                f"cannot read {path.name} ({error}); extract it and pass the directory"
            ) from error

    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, member.file_size, partial(open_member, member)
