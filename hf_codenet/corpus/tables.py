"""Read programs from tables. `datasets` parses every format."""

import glob
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import fsspec
import pyarrow as pa
from datasets import Dataset, Features, Value, load_dataset

from hf_codenet.corpus.documents import Document, DocumentKind, ReaderOptions, ReadLog, parse_split_name
from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.tokenization.class_text import detect_class_tokens
from hf_codenet.tokenization.sources import decode_source

DEFAULT_COLUMN = "code"
DEFAULT_GROUP_COLUMN = "problem"
SPLIT_COLUMN = "split"
CORPUS_COLUMNS = ("name", "group", "text")
LEXEMES_COLUMN = "lexemes"
LEXEME_CORPUS_COLUMNS = (*CORPUS_COLUMNS, LEXEMES_COLUMN, DEFAULT_COLUMN)

_TABLE_NAME = re.compile(r"(?i)\.(jsonl|ndjson|json|csv|tsv|parquet|arrow)(\.gz|\.bz2|\.xz|\.zst)?$")
_BATCH_SIZE = 500


def get_table_format(name: str) -> str | None:
    match = _TABLE_NAME.search(name)
    return match[1].lower() if match else None


def read_table_file(path: Path, name: str, options: ReaderOptions, log: ReadLog) -> Iterator[Document]:
    """Read the file at `path`, whose format and split are given by `name`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        with _translate_table_errors(name), _disable_progress_bars():
            dataset = _open_table(path, name, options.encoding, Path(temporary_directory))
        yield from read_dataset(dataset, name, parse_split_name(*name.split("/")), options, log)


def load_hub_dataset(repo_id: str, config: str | None, revision: str | None) -> Mapping[str, Dataset]:
    try:
        return dict(load_dataset(repo_id, config, revision=revision))
    except Exception as error:  # the HTTP library's errors are not wrapped
        if configs := re.search(r"(?:available configs|Available): (\[.*?\])", str(error)):
            raise UserError(f"{repo_id} has the configs {configs[1]}; choose one with `config`") from error
        raise UserError(f"{repo_id}: no such path, and no such data set on the Hub ({error})") from error


def read_dataset_dict(splits: Mapping[str, Any], options: ReaderOptions, log: ReadLog) -> Iterator[Document]:
    """Read data sets by split name. Without a `code` column, the only string column is the default."""
    for split_name, dataset in splits.items():
        features = dataset.features or {}
        string_columns = [name for name, kind in features.items() if "string" in getattr(kind, "dtype", "")]
        defaults = ReaderOptions()
        if features.keys() >= set(CORPUS_COLUMNS):
            defaults = ReaderOptions(column="text", group_column="group")
        elif len(string_columns) == 1:
            defaults = ReaderOptions(column=string_columns[0])
        name = str(split_name)
        yield from read_dataset(dataset, name, parse_split_name(name), options.with_defaults(defaults), log)


def read_dataset(
    dataset: Dataset, name: str, split: str | None, options: ReaderOptions, log: ReadLog
) -> Iterator[Document]:
    """Yield a document for each row. A `split` column overrides `split`."""
    column = options.column or DEFAULT_COLUMN
    group_column = options.group_column or DEFAULT_GROUP_COLUMN
    row_number = 0
    for batch in dataset.with_format("arrow").iter(_BATCH_SIZE):
        batch = _match_column_names(batch, [column, group_column, SPLIT_COLUMN])
        _validate_columns(batch.column_names, name, options)
        values = _get_text_values(batch, column)
        if column == "text" and LEXEMES_COLUMN in batch.column_names:  # rows of a lexeme corpus
            values = [code or text for code, text in zip(_get_text_values(batch, DEFAULT_COLUMN), values)]
        is_binary = "binary" in str(batch[column].type)
        groups = _get_labels(batch, group_column)
        for value, group, split_label in zip(values, groups, _get_labels(batch, SPLIT_COLUMN)):
            row_number += 1
            row_name = f"{name}:{row_number}"
            try:
                if value is None:
                    raise InvalidFileError(row_name, f"no text in column {column!r}")
                text = decode_source(value, row_name, options.encoding if is_binary else None)
            except InvalidFileError as error:
                log.report_invalid(error)
                continue
            class_tokens = detect_class_tokens(text)
            yield Document(
                name=row_name,
                group=group,
                split=parse_split_name(split_label) or split,
                text=text if class_tokens is None else " ".join(class_tokens),
                is_c=class_tokens is None,
                kind=DocumentKind.TABLE_ROW,
            )


def _open_table(path: Path, name: str, encoding: str | None, temporary_directory: Path) -> Dataset:
    """Convert the file to Arrow in a temporary cache, so that rows are never stale."""
    table_format = get_table_format(name)
    if table_format == "arrow":
        return Dataset.from_file(str(path))
    if table_format != "parquet":
        path = _transcode_to_utf8(path, name, encoding, temporary_directory / f"table.{table_format}")
    pattern = glob.escape(str(path))
    arguments: dict[str, Any] = {"cache_dir": str(temporary_directory)}
    if table_format == "parquet":
        return Dataset.from_parquet(pattern, batch_size=_BATCH_SIZE, **arguments)
    if table_format not in ("csv", "tsv"):
        return Dataset.from_json(pattern, **arguments)
    with path.open(encoding="utf-8") as file:
        separator = max(",;\t", key=file.readline().count)  # spreadsheets write any of these
    # pandas would read the text `NULL` as a missing value, and the problem `007` as 7.
    arguments |= {"sep": separator, "skipinitialspace": True, "na_filter": False, "index_col": False}
    column_names = Dataset.from_csv(pattern, nrows=1, **arguments).column_names
    return Dataset.from_csv(
        pattern, features=Features(dict.fromkeys(column_names, Value("string"))), **arguments
    )


@contextmanager
def _disable_progress_bars() -> Iterator[None]:
    were_enabled = datasets.is_progress_bar_enabled()
    if were_enabled:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_enabled:
            datasets.enable_progress_bars()


def _transcode_to_utf8(path: Path, name: str, encoding: str | None, target: Path) -> Path:
    """Decompress and decode a text table, since Arrow's parsers accept only valid UTF-8."""
    compression = fsspec.utils.infer_compression(name)
    with (
        fsspec.filesystem("file").open(
            str(path),
            "rt",
            compression=compression,
            encoding=encoding or "utf-8-sig",
            errors="replace",
            newline="",
        ) as source,
        target.open("w", encoding="utf-8", newline="") as copy,
    ):
        start = source.read(4096)
        if "\0" in start:
            raise InvalidFileError(name, "binary or UTF-16; if it is text, pass `encoding`, such as utf-16")
        if not start.strip():
            raise InvalidFileError(name, "the file is empty")
        copy.write(start.lstrip())
        shutil.copyfileobj(source, copy)
    return target


def _match_column_names(batch: pa.Table, expected_names: list[str]) -> pa.Table:
    """Ignore case and surrounding spaces in a header: an unrecognized `Split` column would leak test rows."""
    missing_names = {name.lower(): name for name in expected_names if name not in batch.column_names}
    return batch.rename_columns(
        [missing_names.pop(name.strip().lower(), name) for name in batch.column_names]
    )


def _validate_columns(column_names: list[str], name: str, options: ReaderOptions) -> None:
    required = {"column": options.column or DEFAULT_COLUMN, "group_column": options.group_column}
    for parameter, column in required.items():
        if column and column not in column_names:
            raise InvalidFileError(
                name,
                f"no column {column!r}; its columns are {', '.join(column_names)}; "
                f"choose one with `{parameter}`",
            )


def _get_text_values(batch: pa.Table, column: str) -> list[bytes | None]:
    try:
        return list(batch[column].cast(pa.large_binary()).to_pylist())
    except pa.ArrowNotImplementedError:  # numbers, lists or records
        return [None] * len(batch)


def _get_labels(batch: pa.Table, column: str) -> list[str]:
    if column not in batch.column_names:
        return [""] * len(batch)
    return ["" if value is None else str(value) for value in batch[column].to_pylist()]


@contextmanager
def _translate_table_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each parser has its own error types
        detail = str(error.__cause__ or error).strip()
        reason = f"truncated, damaged or not {get_table_format(name)} ({detail})"
        raise InvalidFileError(name, reason) from error
