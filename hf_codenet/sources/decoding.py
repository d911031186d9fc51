"""Find and decode C source files."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from typing import IO

from hf_codenet.constants import MAX_FILE_BYTES, MAX_LINE_LENGTH, StrPath
from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.files import expand_path
from hf_codenet.tokenization.lexer import LineIndex

C_SUFFIXES = (".c", ".h")
STDIN_PATH = "-"
NOT_TEXT_REASON = "binary or UTF-16 (it contains NUL bytes); if it is text, pass `encoding`, such as utf-16"
TOO_LARGE_REASON = f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a C file"

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
# In Shift-JIS, GBK and Big5 this backslash can be half of a character; in Latin-1 it is an escape.
_AMBIGUOUS_BACKSLASH = re.compile(r"[\udc80-\udcff][^\x00-\x7f\udc80-\udcff]*+\\++(?:[\"']|[ \t]*+[\r\n])")
_FIRST_READ_BYTES = 1 << 16


def validate_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise UserError(f"`encoding` ({encoding}) is not a text encoding that Python supports") from error


def decode_source(data: bytes, name: str, encoding: str | None = None) -> str:
    """Decode as `encoding`, or else as UTF-8 in which invalid bytes become U+FFFD."""
    if len(data) > MAX_FILE_BYTES:
        raise InvalidFileError(name, TOO_LARGE_REASON)
    try:
        if encoding:
            # Unlike `bytes.decode`, the incremental decoder rejects UTF-16 without a byte-order mark.
            text = codecs.getincrementaldecoder(encoding)().decode(data, final=True)
        else:
            text = data.decode("utf-8", "surrogateescape")
    except UnicodeError as error:
        raise InvalidFileError(name, f"not valid text in `encoding` ({encoding})") from error
    if "\0" in text:
        raise InvalidFileError(name, NOT_TEXT_REASON)
    if text.isascii():
        return text
    if match := _AMBIGUOUS_BACKSLASH.search(text):
        line, _ = LineIndex(text).locate(match.start())
        raise InvalidFileError(
            f"{name}:{line}",
            "a byte that is not UTF-8 precedes a backslash, which can be part of the same character; "
            "pass `encoding`, such as shift_jis or latin-1",
        )
    return _UNDECODED_BYTE.sub("\ufffd", text).removeprefix("\ufeff")


def read_limited(stream: IO[bytes]) -> bytes:
    """Read only as much as `decode_source` needs to detect an oversized file."""
    data = stream.read(_FIRST_READ_BYTES)  # a read allocates its full size, and most files are small
    return data + stream.read(MAX_FILE_BYTES) if len(data) == _FIRST_READ_BYTES else data


def read_source(path: StrPath, encoding: str | None = None) -> str:
    """Read a C file, or standard input if `path` is `-`. Raise `InvalidFileError` on failure."""
    validate_encoding(encoding)
    try:
        if path == STDIN_PATH:
            if sys.stdin is None or sys.stdin.isatty():
                raise InvalidFileError("standard input", "no input; pass a file or a pipe")
            return decode_source(read_limited(sys.stdin.buffer), "standard input", encoding)
        with expand_path(path).open("rb") as file:
            return decode_source(read_limited(file), str(path), encoding)
    except OSError as error:
        raise InvalidFileError(str(path), error.strerror or str(error)) from error


def iter_token_lines(stream: IO[bytes], name: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each non-empty line of a token file, and close `stream`."""
    with io.TextIOWrapper(stream, encoding or "utf-8", errors="replace") as text:
        line_number = 0
        try:
            while line := text.readline(MAX_LINE_LENGTH + 1):
                line_number += 1
                if "\0" in line:
                    raise InvalidFileError(name, NOT_TEXT_REASON)
                if len(line) > MAX_LINE_LENGTH:
                    raise UserError(
                        f"{name}:{line_number} is longer than the limit of {MAX_LINE_LENGTH >> 20} MiB"
                    )
                if line := line.replace("\ufeff", "").replace("\x1a", "").strip():
                    yield line_number, line
        except UnicodeError as error:
            raise InvalidFileError(name, f"not valid text in `encoding` ({encoding})") from error
