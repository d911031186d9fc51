"""Parse a table file into records. No type is inferred, so a value never affects another row or column."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from itertools import chain, islice, zip_longest
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hf_codenet.corpus.archives import Member
from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.sources.decoding import NOT_TEXT_REASON

BATCH_SIZE = 500

_TABLE_NAME = re.compile(r"(?i)\.(jsonl|ndjson|json|csv|tsv|parquet|arrow)(?:\.(gz|bz2|xz|zst))?$")
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd")),
}
_ARROW_FILE_MAGIC = b"ARROW1"
_MAX_CSV_FIELD_LENGTH = 2**31 - 1
# `int` refuses a very long number, even in an unused column.
_JSON_DECODER = json.JSONDecoder(strict=False, parse_int=Decimal)
_NON_SPACE = re.compile(r"\S")


class InvalidRow(NamedTuple):
    reason: str


Record = dict[str, Any] | InvalidRow
_BatchReader = Callable[[list[str]], Iterable[pa.RecordBatch]]


def get_table_format(name: str) -> str | None:
    match = _TABLE_NAME.search(name)
    return match[1].lower() if match else None


def remove_table_suffix(name: str) -> str:
    return _TABLE_NAME.sub("", name)


def normalize_column_name(name: str) -> str:
    """Ignore case and surrounding spaces in a header: an unrecognized `Split` column would leak test rows."""
    return name.strip().lower()


@contextmanager
def open_decompressed(member: Member) -> Iterator[IO[bytes]]:
    match = _TABLE_NAME.search(member.name)
    with ExitStack() as stack:
        stream = stack.enter_context(member.open())
        if match and match[2]:
            stream = stack.enter_context(_DECOMPRESSORS[match[2].lower()](stream))
        yield stream


def iter_text_records(member: Member, column: str, encoding: str | None) -> Iterator[Record]:
    """Yield the rows of a JSON, JSON Lines, CSV or TSV file, whose programs are in `column`."""
    table_format = get_table_format(member.name)
    with (
        open_decompressed(member) as stream,
        io.TextIOWrapper(stream, encoding or "utf-8", errors="replace", newline="") as text,
    ):
        for line_number, line in enumerate(text, 1):  # noqa: B007
            if (first_line := line.removeprefix("\ufeff")).strip():
                break
        else:
            raise InvalidFileError(member.name, "the file is empty")
        if "\0" in first_line:
            raise InvalidFileError(member.name, NOT_TEXT_REASON)
        if table_format in ("csv", "tsv"):
            delimiters = "\t,;" if table_format == "tsv" else ",;\t"  # spreadsheets write any of these
            yield from _iter_csv_records(first_line, text, line_number, delimiters, column)
        else:
            values = _iter_json_values(first_line, text, line_number)
            yield from _iter_json_records(values, member.name, column)


@contextmanager
def open_arrow_file(member: Member) -> Iterator[tuple[pa.Schema, _BatchReader]]:
    """Yield the schema of a Parquet or Arrow file, and a function that reads at least the given columns."""
    with open_decompressed(member) as stream, tempfile.TemporaryFile() as copy:
        if member.path is None or not member.name.lower().endswith((".parquet", ".arrow")):
            shutil.copyfileobj(stream, copy)  # both formats need random access
            copy.seek(0)
            stream = copy
        is_arrow_file = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        stream.seek(0)
        if get_table_format(member.name) == "parquet":
            reader = pq.ParquetFile(stream)
            yield reader.schema_arrow, lambda columns: reader.iter_batches(BATCH_SIZE, columns=columns)
        elif is_arrow_file:
            reader = pa.ipc.open_file(stream)
            yield reader.schema, lambda _: map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(stream)
            yield reader.schema, lambda _: reader


def get_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of each `ClassLabel` column, which `datasets` stores in the schema's metadata."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def iter_arrow_records(batch: pa.RecordBatch | pa.Table, columns: Collection[str]) -> Iterator[Record]:
    for start in range(0, len(batch), BATCH_SIZE):
        values = [_convert_column(batch[name].slice(start, BATCH_SIZE)) for name in columns]
        yield from (dict(zip(columns, row)) for row in zip(*values))


@contextmanager
def translate_table_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each parser and decompressor has its own error types
        reason = f"truncated, damaged or not {get_table_format(name)} ({str(error).strip()})"
        raise InvalidFileError(name, reason) from error


def _convert_column(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    if column.type not in (pa.string(), pa.large_string()):
        return list(column.to_pylist())
    # Parquet writers do not validate UTF-8.
    values = column.cast(pa.large_binary()).to_pylist()
    return [None if value is None else value.decode(errors="replace") for value in values]


def _iter_csv_records(
    header_line: str, lines: Iterable[str], header_line_number: int, delimiters: str, column: str
) -> Iterator[Record]:
    def has_column(delimiter: str) -> bool:
        names = next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True))
        return normalize_column_name(column) in map(normalize_column_name, names)

    csv.field_size_limit(_MAX_CSV_FIELD_LENGTH)  # the default is 128 KiB
    delimiter = next(filter(has_column, delimiters), max(delimiters, key=header_line.count))
    # With `strict`, a file that ends within a quoted field is an error.
    reader = csv.reader(chain([header_line], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader)
        for fields in reader:
            if any(fields[len(header) :]) and has_column(delimiter):  # otherwise the header is the fault
                yield InvalidRow("more fields than the header; quote a field that contains the delimiter")
            elif any(field.strip() for field in fields):
                # In reverse, so that the first of two columns with the same name is used.
                record = dict.fromkeys(header)
                yield record | dict(reversed(list(zip(header, fields))))
    except csv.Error as error:
        raise ValueError(f"line {header_line_number + reader.line_num - 1}: {error}") from error


def _iter_json_values(first_line: str, lines: IO[str], first_line_number: int) -> Iterator[Any]:
    """Yield the top-level values. Only JSON Lines is streamed."""
    try:
        first_value = _JSON_DECODER.decode(first_line)
    except json.JSONDecodeError:  # a value that spans lines
        text, offset = first_line + lines.read(), 0
        while start := _NON_SPACE.search(text, offset):
            value, offset = _JSON_DECODER.raw_decode(text, start.start())
            yield value
        return
    yield first_value
    for line_number, line in enumerate(lines, first_line_number + 1):
        if line := line.strip().removeprefix("\ufeff"):  # concatenated files each keep their mark
            try:
                yield _JSON_DECODER.decode(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {line_number}: {error.msg}") from error


def _iter_json_records(values: Iterator[Any], name: str, column: str) -> Iterator[Record]:
    first_values = list(islice(values, 2))
    rows = chain(first_values, values) if len(first_values) > 1 else _find_rows(first_values[0], name, column)
    for row in rows:
        yield row if isinstance(row, dict) else InvalidRow("not a JSON object")


def _get_cell(row: Any, column: str) -> Any:
    items = row.items() if isinstance(row, dict) else ()
    return next(
        (value for key, value in items if normalize_column_name(key) == normalize_column_name(column)), None
    )


def _find_rows(document: Any, name: str, column: str) -> Iterable[Any]:
    """Return the rows of a file that is one JSON value: an array, a wrapped array, or a layout of pandas."""
    if isinstance(document, list):
        return ({"text": row} if isinstance(row, str) else row for row in document)  # as `datasets` names it
    if not isinstance(document, dict):
        return [document]

    cells = _get_cell(document, column)
    if isinstance(cells, dict):  # {column: {index: value}}
        columns = {key: value for key, value in document.items() if isinstance(value, dict)}
        return ({key: values.get(index) for key, values in columns.items()} for index in cells)
    arrays = {key: value for key, value in document.items() if isinstance(value, list)}
    if isinstance(cells, list):  # {column: [value]}
        return (dict(zip(arrays, row)) for row in islice(zip_longest(*arrays.values()), len(cells)))
    if cells is not None:  # JSON Lines with one line
        return [document]
    if arrays.keys() >= {"columns", "data"} and all(isinstance(row, list) for row in arrays["data"]):
        return (dict(zip(map(str, arrays["columns"]), row)) for row in arrays["data"])

    record_keys = [key for key, rows in arrays.items() if any(isinstance(row, dict) for row in rows)]
    row_keys = [
        key for key in record_keys if any(_get_cell(row, column) for row in arrays[key])
    ] or record_keys[:1]
    if len(row_keys) == 1:
        return arrays[row_keys[0]]
    if row_keys:  # they can be splits, so they are never merged
        raise InvalidFileError(
            name,
            f"a JSON object with several arrays of rows ({', '.join(row_keys)}); save each as its own file",
        )
    if document and all(isinstance(row, dict) for row in document.values()):  # {index: {column: value}}
        return document.values()
    return [document]
