"""Read programs from the code, group and split columns of a table or a data set."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, load_dataset

from hf_codenet.corpus.archives import Member
from hf_codenet.corpus.documents import Document, DocumentKind, Location, ReaderOptions, ReadLog
from hf_codenet.corpus.table_formats import (
    BATCH_SIZE,
    InvalidRow,
    Record,
    get_class_names,
    get_table_format,
    iter_arrow_records,
    iter_text_records,
    normalize_column_name,
    open_arrow_file,
    translate_table_errors,
)
from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.sources.decoding import decode_source
from hf_codenet.tokenization.class_text import detect_class_tokens

DEFAULT_COLUMN = "code"
DEFAULT_GROUP_COLUMN = "problem"
SPLIT_COLUMN = "split"
CORPUS_COLUMNS = ("name", "group", "text")
LEXEMES_COLUMN = "lexemes"
LEXEME_CORPUS_COLUMNS = (*CORPUS_COLUMNS, LEXEMES_COLUMN, DEFAULT_COLUMN)

_MAX_LISTED_COLUMNS = 20


class NoProgramsError(InvalidFileError):
    """The table is intact, but it has no code column, or no text in it."""


def read_table_file(member: Member, options: ReaderOptions, log: ReadLog) -> Iterator[Document]:
    """Yield a document for each row. The format is given by the member's name."""
    with translate_table_errors(member.name):
        if get_table_format(member.name) in ("parquet", "arrow"):
            yield from _read_arrow_file(member, options, log)
        else:
            records = iter_text_records(member, options.column or DEFAULT_COLUMN, options.encoding)
            yield from _RowReader(member.name, options, log).read(records)


def _read_arrow_file(member: Member, options: ReaderOptions, log: ReadLog) -> Iterator[Document]:
    with open_arrow_file(member) as (schema, read_batches):
        if get_table_format(member.name) == "arrow":  # `save_to_disk` writes these, and they can be archived
            options = _add_dataset_defaults(options, schema)
        reader = _RowReader(member.name, options, log, get_class_names(schema))
        columns = reader.select_columns(schema.names)
        yield from reader.read(
            row for batch in read_batches(columns) for row in iter_arrow_records(batch, columns)
        )


def load_hub_dataset(repo_id: str, config: str | None, revision: str | None) -> Mapping[str, Dataset]:
    try:
        return dict(load_dataset(repo_id, config, revision=revision))
    except Exception as error:  # the HTTP library's errors are not wrapped
        if configs := re.search(r"(?:available configs|Available): (\[.*?\])", str(error)):
            raise UserError(f"{repo_id} has the configs {configs[1]}; choose one with `config`") from error
        raise UserError(f"{repo_id}: no such path, and no such data set on the Hub ({error})") from error


def read_dataset_dict(splits: Mapping[str, Any], options: ReaderOptions, log: ReadLog) -> Iterator[Document]:
    for key, dataset in splits.items():
        yield from read_dataset(dataset, str(key), options, log, split_key=str(key))


def read_dataset(
    dataset: Dataset, name: str, options: ReaderOptions, log: ReadLog, split_key: str = ""
) -> Iterator[Document]:
    features = dataset.features or Features()  # an `IterableDataset` can have none
    class_names = {column: kind.names for column, kind in features.items() if isinstance(kind, ClassLabel)}
    options = _add_dataset_defaults(options, features.arrow_schema)
    reader = _RowReader(name, options, log, class_names, split_key)
    batches = dataset.with_format("arrow").iter(BATCH_SIZE)
    if not isinstance(dataset, Dataset) or len(dataset):  # `load_corpus` can return an empty split
        yield from reader.read(
            row
            for batch in batches
            for row in iter_arrow_records(batch, reader.select_columns(batch.column_names))
        )


def _add_dataset_defaults(options: ReaderOptions, schema: pa.Schema) -> ReaderOptions:
    """Recognize the columns of a `Corpus`. Otherwise, the only string column is the default."""
    if set(schema.names) >= set(CORPUS_COLUMNS):
        return options.with_defaults(ReaderOptions(column="text", group_column="group"))
    string_columns = [
        column.name
        for column in schema
        if str(column.type).endswith("string") and normalize_column_name(column.name) != SPLIT_COLUMN
    ]
    if len(string_columns) == 1 and DEFAULT_COLUMN not in map(normalize_column_name, schema.names):
        return options.with_defaults(ReaderOptions(column=string_columns[0]))
    return options


class _Columns(NamedTuple):
    """The table's own spelling of each column that is read, or `None` if it has no such column."""

    code: str | None
    group: str | None
    split: str | None
    # In a `Corpus`, each row is a window of the file `name`, and can keep its source text.
    name: str | None
    source_text: str | None


@lru_cache(maxsize=256)  # each row of JSON has its own keys
def _match_columns(names: tuple[str, ...], options: ReaderOptions) -> _Columns:
    def find_column(expected: str) -> str | None:
        matches = (name for name in names if normalize_column_name(name) == normalize_column_name(expected))
        return expected if expected in names else next(matches, None)

    is_corpus = options.column == "text" and set(names) >= set(CORPUS_COLUMNS)
    return _Columns(
        code=find_column(options.column or DEFAULT_COLUMN),
        group=find_column(options.group_column or DEFAULT_GROUP_COLUMN),
        split=find_column(SPLIT_COLUMN),
        name="name" if is_corpus else None,
        source_text=DEFAULT_COLUMN if is_corpus and LEXEMES_COLUMN in names else None,
    )


@dataclass(frozen=True)
class _RowReader:
    table_name: str
    options: ReaderOptions
    log: ReadLog
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    split_key: str = ""

    def select_columns(self, names: list[str]) -> list[str]:
        """Return the columns that are read. Raise `InvalidFileError` if a required one is absent."""
        columns = _match_columns(tuple(names), self.options)
        if columns.code is None:
            reason = _describe_missing_column("column", self.options.column or DEFAULT_COLUMN, names)
            raise NoProgramsError(self.table_name, reason)
        if columns.group is None and self.options.group_column:
            reason = _describe_missing_column("group_column", self.options.group_column, names)
            raise InvalidFileError(self.table_name, reason)
        return [name for name in names if name in columns or (columns.source_text and name == LEXEMES_COLUMN)]

    def read(self, records: Iterable[Record]) -> Iterator[Document]:
        column_names: dict[str, Any] = {}
        row_errors = []  # reported only if this is a table of programs
        row_count = 0
        for row_count, record in enumerate(records, 1):
            row_name = f"{self.table_name}:{row_count}"
            try:
                if isinstance(record, InvalidRow):
                    raise InvalidFileError(row_name, record.reason)
                column_names |= record
                yield self._convert_record(record, row_name)
            except InvalidFileError as error:
                row_errors.append((error.path, error.reason))
        if column_names:
            self.select_columns(list(column_names))
        if len(row_errors) == row_count:
            reason = f"no row is readable: {row_errors[0][1]}" if row_errors else "the table has no rows"
            raise NoProgramsError(self.table_name, reason)
        for row_name, reason in row_errors:
            self.log.report_invalid(InvalidFileError(row_name, reason))

    def _convert_record(self, record: Mapping[Any, Any], row_name: str) -> Document:
        columns = _match_columns(tuple(record), self.options)
        value = record.get(columns.source_text) or record.get(columns.code)
        if isinstance(value, str):
            text = decode_source(value.encode(errors="replace"), row_name)
        elif isinstance(value, bytes):
            text = decode_source(value, row_name, self.options.encoding)
        else:
            raise InvalidFileError(row_name, f"no text in column {self.options.column or DEFAULT_COLUMN!r}")
        class_tokens = detect_class_tokens(text)
        return Document(
            name=f"{self.table_name}:{record[columns.name]}" if columns.name else row_name,
            group=_format_label(record.get(columns.group)),
            text=text if class_tokens is None else " ".join(class_tokens),
            is_c=class_tokens is None,
            location=self._build_location(
                record.get(columns.split), self.class_names.get(columns.split or "")
            ),
        )

    def _build_location(self, label: Any, class_names: list[str] | None) -> Location:
        if class_names and label in range(len(class_names)):
            label = class_names[label]
        text = _format_label(label).strip()
        return Location(DocumentKind.TABLE_ROW, self.table_name, text, bool(class_names), self.split_key)


def _format_label(value: Any) -> str:
    return "" if value is None else str(value)


def _describe_missing_column(parameter: str, column: str, names: list[str]) -> str:
    listed_names = ", ".join(names[:_MAX_LISTED_COLUMNS]) + (", ..." if names[_MAX_LISTED_COLUMNS:] else "")
    return f"no column {column!r}; its columns are {listed_names}; choose one with `{parameter}`"
