"""Read a submission so that it can be written back byte for byte, with the headers that it includes."""

import codecs
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from hf_codenet.constants import MAX_REPAIR_BYTES
from hf_codenet.errors import InvalidFileError
from hf_codenet.files import write_atomically
from hf_codenet.sources.inputs import SourceText

_LOCAL_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*"([^"\n\0]+\.h)"')
_MAX_HEADER_COUNT = 32
_BYTE_ORDER_MARK = "\ufeff"
_UTF16_CODECS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass(frozen=True)
class Submission:
    path: str
    text: str  # bytes that are not UTF-8 are surrogate escapes
    data: bytes | None = None  # `None` unless it is a file
    encoding: str = "utf-8"
    has_byte_order_mark: bool = False
    headers: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def from_source(cls, source: SourceText, encoding: str | None) -> "Submission":
        if len(source.text) > MAX_REPAIR_BYTES:
            raise InvalidFileError(
                source.path, f"larger than the limit of {MAX_REPAIR_BYTES >> 10} KiB for repair"
            )
        if not (source.is_file and Path(source.path).is_file()):
            return cls(source.path, source.text)
        data = Path(source.path).read_bytes()
        encoding = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
        encoding = _UTF16_CODECS.get(data[:2], encoding) if encoding == "utf-16" else encoding
        text = data.decode(encoding, "surrogateescape")
        has_mark, text = text.startswith(_BYTE_ORDER_MARK), text.removeprefix(_BYTE_ORDER_MARK)
        headers = _read_local_headers(Path(source.path).resolve().parent, text.encode(errors="replace"))
        return cls(source.path, text, data, encoding, has_mark, headers)

    def write_text(self, text: str) -> None:
        path = Path(self.path)
        try:
            if path.read_bytes() != self.data:
                raise InvalidFileError(self.path, "changed during the repair, so it was not written")
            data = (_BYTE_ORDER_MARK * self.has_byte_order_mark + text).encode(
                self.encoding, "surrogateescape"
            )
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(data)
        except (OSError, UnicodeError) as error:
            raise InvalidFileError(self.path, f"cannot be written ({error})") from error


def _read_local_headers(directory: Path, source: bytes) -> dict[str, bytes]:
    """Only the included `.h` files in or below the submission's own directory enter the sandbox."""
    headers: dict[str, bytes] = {}
    pending = [("", source)]
    while pending and len(headers) < _MAX_HEADER_COUNT:
        parent, data = pending.pop()
        for included in _LOCAL_INCLUDE.findall(data)[:_MAX_HEADER_COUNT]:
            name = os.path.normpath(Path(parent, os.fsdecode(included)))
            path = Path(os.path.realpath(directory / name))
            is_local = (
                path == directory / name and path.is_relative_to(directory) and not Path(name).is_absolute()
            )
            if (
                is_local
                and name not in headers
                and path.is_file()
                and path.stat().st_size <= MAX_REPAIR_BYTES
            ):
                headers[name] = path.read_bytes()
                pending.append((str(Path(name).parent), headers[name]))
    return headers
