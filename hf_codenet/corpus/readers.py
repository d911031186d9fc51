"""Read the programs in a local file, directory or archive."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path

from datasets import DatasetDict, load_from_disk

from hf_codenet.corpus.archives import (
    Member,
    is_archive,
    iter_archive_members,
    iter_directory_members,
    translate_archive_errors,
)
from hf_codenet.corpus.codenet import CodeNetSelector
from hf_codenet.corpus.documents import (
    Document,
    DocumentKind,
    Location,
    ReaderOptions,
    ReadLog,
    UnreadFile,
    parse_group,
)
from hf_codenet.corpus.table_formats import get_table_format
from hf_codenet.corpus.tables import (
    DEFAULT_COLUMN,
    NoProgramsError,
    read_dataset,
    read_dataset_dict,
    read_table_file,
)
from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.sources.decoding import C_SUFFIXES, decode_source, iter_token_lines, read_limited
from hf_codenet.tokenization.class_text import TOKEN_FILE_SUFFIX, parse_token_line

UNSUPPORTED_REASON = "not a .c, .h, .toks or table file (`glob` selects other files as C)"
_NO_PROGRAMS_REASON = "table without programs in the code column (`column` chooses another)"
# An unsupported file with such a suffix can be a split.
_DATA_SUFFIX = re.compile(
    r"(?i)\.(zip|7z|rar|tar|tgz|gz|bz2|xz|zst|lz4|xlsx?|ods|pkl|pickle|feather|ipc|orc|avro)$"
)
# C projects contain such files for other purposes.
_GENERAL_PURPOSE_FORMATS = ("json", "csv", "tsv")
_SUFFIX_BY_MAGIC = {b"PAR1": ".parquet", b"{": ".json", b"[": ".json", b"\x1f\x8b": ".json.gz"}


class DocumentReader:
    def __init__(self, options: ReaderOptions, log: ReadLog) -> None:
        self._options = options
        self._log = log

    def read(self, source: Path) -> Iterator[Document]:
        with translate_archive_errors(source):
            yield from self._read_directory(source) if source.is_dir() else self._read_file(source)

    def _read_directory(self, directory: Path) -> Iterator[Document]:
        is_saved_dataset = all((directory / name).is_file() for name in ("state.json", "dataset_info.json"))
        if is_saved_dataset or (directory / "dataset_dict.json").is_file():
            try:
                saved = load_from_disk(str(directory))
            except (OSError, ValueError) as error:
                raise UserError(f"the data set saved in {directory} is damaged ({error})") from error
            if isinstance(saved, DatasetDict):
                return read_dataset_dict(saved, self._options, self._log)
            return read_dataset(saved, directory.name, self._options, self._log)

        members = iter_directory_members(directory, self._log)
        if directory.name == "data" and any(directory.glob("p[0-9][0-9][0-9][0-9][0-9]/C")):
            # This is CodeNet's data/, whose verdicts are in a sibling directory.
            members = (member._replace(name=f"data/{member.name}") for member in members)
            if (metadata_directory := directory.with_name("metadata")).is_dir():
                metadata = iter_directory_members(metadata_directory, self._log)
                members = chain(members, (m._replace(name=f"metadata/{m.name}") for m in metadata))
        return self._read_members(members)

    def _read_file(self, path: Path) -> Iterator[Document]:
        member = Member(path.name, lambda: path.open("rb"), str(path))
        if get_table_format(path.name):
            return read_table_file(member, self._options, self._log)
        if self._is_c_file(path.name) or path.name.lower().endswith(TOKEN_FILE_SUFFIX):
            return self._read_members([member])
        if is_archive(path):
            return self._read_members(iter_archive_members(path, self._log))
        if not path.suffix:  # as from a URL
            with path.open("rb") as file:
                start = file.read(4)
            for magic, suffix in _SUFFIX_BY_MAGIC.items():
                if start.startswith(magic):
                    return read_table_file(member._replace(name=path.name + suffix), self._options, self._log)
        raise UserError(f"{path.name} is truncated, damaged or not an archive, and {UNSUPPORTED_REASON}")

    def _read_members(self, members: Iterable[Member]) -> Iterator[Document]:
        selector = CodeNetSelector(self._log, self._options.encoding)
        for member in members:
            try:
                if member.name.lower().endswith(TOKEN_FILE_SUFFIX):
                    yield from self._read_token_file(member)
                elif selector.consume_member(member):
                    continue
                elif self._is_c_file(member.name):
                    yield self._read_c_file(member)
                elif get_table_format(member.name):
                    yield from self._read_table_member(member)
                else:
                    self._log.count_skipped(UNSUPPORTED_REASON)
                    if _DATA_SUFFIX.search(member.name):
                        self._log.unread_files.append(UnreadFile(member.name, "the format is not supported"))
            except InvalidFileError as error:
                self._skip_invalid_file(member, error)
            except (FileNotFoundError, PermissionError) as error:
                self._skip_invalid_file(member, InvalidFileError(member.name, str(error.strerror)))
        yield from selector.iter_selected_submissions()

    def _skip_invalid_file(self, member: Member, error: InvalidFileError) -> None:
        self._log.report_invalid(error)
        is_table = get_table_format(member.name) is not None
        self._log.unread_files.append(UnreadFile(member.name, error.reason, is_table))

    def _is_c_file(self, name: str) -> bool:
        if self._options.glob:
            return fnmatch(f"/{name}", f"*/{self._options.glob.removeprefix('**/')}")
        return name.lower().endswith(C_SUFFIXES)

    def _read_c_file(self, member: Member) -> Document:
        with member.open() as stream:
            code = decode_source(read_limited(stream), member.name, self._options.encoding)
        location = Location(DocumentKind.C_FILE, member.name.rpartition("/")[0])
        return Document(member.name, parse_group(member.name), code, True, location)

    def _read_token_file(self, member: Member) -> Iterator[Document]:
        group, location = parse_group(member.name), Location(DocumentKind.TOKEN_LINE, member.name)
        line_number = 0
        for line_number, line in iter_token_lines(member.open(), member.name, self._options.encoding):
            name = f"{member.name}:{line_number}"
            yield Document(name, group, " ".join(parse_token_line(line, name)), False, location)
        if not line_number:
            self._log.count_skipped("no tokens")
            self._log.unread_files.append(UnreadFile(member.name, "the file is empty"))

    def _read_table_member(self, member: Member) -> Iterator[Document]:
        """Record a failure. Whether it is an error depends on the other files, which `given_splits` sees."""
        try:
            yield from read_table_file(member, self._options, self._log)
        except InvalidFileError as error:
            is_general_purpose = member.name.lower().rpartition(".")[2] in _GENERAL_PURPOSE_FORMATS
            is_intact = isinstance(error, NoProgramsError)
            if not is_intact and (not is_general_purpose or self._mentions_column(member)):
                raise
            self._log.count_skipped(_NO_PROGRAMS_REASON)
            self._log.unread_files.append(UnreadFile(member.name, error.reason, not is_general_purpose))

    def _mentions_column(self, member: Member) -> bool:
        with member.open() as stream:
            start = stream.read(1 << 20).decode(self._options.encoding or "utf-8", "replace")
        return "\0" in start or (self._options.column or DEFAULT_COLUMN).lower() in start.lower()
