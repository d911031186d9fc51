"""Lex documents on all cores, into rows of at most 256 tokens in memory-mapped Arrow."""

import mmap
import multiprocessing
import os
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from hf_codenet.corpus.dataset import compute_digest
from hf_codenet.corpus.documents import Document, DocumentKind, Location
from hf_codenet.corpus.duplicates import SIGNATURE_SIZE, compute_signatures, hash_text
from hf_codenet.corpus.tables import LEXEME_CORPUS_COLUMNS, LEXEMES_COLUMN
from hf_codenet.hardware import get_physical_core_count
from hf_codenet.tokenization.lexer import classify_lexeme, iter_tokens, lex_lexemes
from hf_codenet.tokenization.sequences import TokenSequences

MAX_ROW_LENGTH = 256
LEXEME_SEPARATOR = "\n"
DOCUMENT_DTYPE = np.dtype(
    [
        ("key_hash", np.uint64),  # identifies the document independently of the others
        ("group_hash", np.uint64),  # 0 without a group
        ("content_hash", np.uint64),  # of the class tokens
        ("lexeme_hash", np.uint64),
        ("row_count", np.int32),
        ("location_index", np.int32),
        ("kind", np.int8),
        ("is_c", np.bool_),
        ("has_statement", np.bool_),
        ("signature", np.uint16, SIGNATURE_SIZE),
    ]
)
_ROW_SCHEMA = pa.schema(dict.fromkeys(LEXEME_CORPUS_COLUMNS, pa.string()) | {"text_hash": pa.uint64()})
_CHUNK_CHARACTERS = 1 << 19

_ConvertedChunk = tuple[pa.RecordBatch, np.ndarray]


class _Window(NamedTuple):
    text: str
    lexemes: str | None = None
    code: str | None = None  # with its comments and white space, for subword models


class LexedDocuments(NamedTuple):
    rows: pa.Table  # the rows of each document are consecutive
    documents: np.ndarray  # of DOCUMENT_DTYPE
    locations: list[Location]

    @property
    def has_lexemes(self) -> bool:
        return bool(self.rows[LEXEMES_COLUMN].null_count < len(self.rows))

    def compute_digest(self, row_indices: Mapping[str, np.ndarray]) -> str:
        """Return the digest of the corpus whose splits have these rows."""
        row_hashes = self.rows["text_hash"].to_numpy()
        if self.has_lexemes:
            row_hashes = row_hashes ^ np.repeat(self.documents["lexeme_hash"], self.documents["row_count"])
        return compute_digest({name: row_hashes[indices] for name, indices in row_indices.items()})


def lex_documents(documents: Iterable[Document], keep_lexemes: bool) -> LexedDocuments:
    progress = tqdm(documents, desc="Reading", unit=" programs", delay=1, leave=False, disable=None)
    records = []
    index_by_location: dict[Location, int] = {}
    location_indices = []

    def iter_documents() -> Iterator[Document]:
        for document in progress:
            location_indices.append(index_by_location.setdefault(document.location, len(index_by_location)))
            yield document

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for batch, chunk_records in _convert_chunks(_iter_chunks(iter_documents()), keep_lexemes):
            records.append(chunk_records)
            yield batch

    rows = write_memory_mapped_table(iter_batches(), _ROW_SCHEMA)
    all_records = np.concatenate(records)
    all_records["location_index"] = location_indices
    return LexedDocuments(rows, all_records, list(index_by_location))


def write_memory_mapped_table(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """Return a table mapped from an unnamed file. It uses no private memory and leaves no file behind."""
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        file.flush()
        return pa.ipc.open_stream(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).read_all()


def take_rows(table: pa.Table, row_indices: np.ndarray) -> pa.Table:
    """Like `Table.take` for distinct indices, without copying the complete table into memory."""

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for chunk in np.array_split(row_indices, len(row_indices) // 100_000 + 1):
            is_selected = np.zeros(len(table), bool)
            is_selected[chunk] = True
            indices_after_filter = np.searchsorted(np.sort(chunk), chunk)
            yield from table.filter(is_selected).take(indices_after_filter).to_batches(10_000)

    return write_memory_mapped_table(iter_batches(), table.schema)


def _iter_chunks(documents: Iterable[Document]) -> Iterator[list[Document]]:
    chunk, size = [], 0
    for document in documents:
        chunk.append(document)
        size += len(document.text) + 1
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _convert_chunks(chunks: Iterator[list[Document]], keep_lexemes: bool) -> Iterator[_ConvertedChunk]:
    yield _convert_chunk(next(chunks), keep_lexemes)  # a small source starts no worker
    if sys.platform != "linux":  # a spawned worker would run the caller's script again
        yield from (_convert_chunk(chunk, keep_lexemes) for chunk in chunks)
        return
    worker_count = get_physical_core_count()
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _exit_with_parent) as pool:
        pending: deque[Future[_ConvertedChunk]] = deque()  # `pool.map` would read the complete source first
        for chunk in chunks:
            pending.append(pool.submit(_convert_chunk, chunk, keep_lexemes))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _exit_with_parent() -> None:
    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _convert_chunk(documents: list[Document], keep_lexemes: bool) -> _ConvertedChunk:
    rows, records, texts = [], [], []
    for document, windows in zip(documents, _split_documents(documents, keep_lexemes)):
        name, group = (text.encode(errors="backslashreplace").decode() for text in document[:2])
        kind = document.location.kind
        row_hashes = [hash_text(window.text) for window in windows]
        rows += [(name, group, *window, row_hash) for window, row_hash in zip(windows, row_hashes)]
        texts.append(" ".join(window.text for window in windows))
        content_hash = row_hashes[0] if len(row_hashes) == 1 else hash_text(texts[-1])
        records.append(
            (
                # A row's number changes when other rows are added; a file's name survives edits.
                hash_text(name) if kind == DocumentKind.C_FILE else content_hash,
                hash_text(group) if group else 0,
                content_hash,
                hash_text("".join(window.lexemes or "" for window in windows)) if keep_lexemes else 0,
                len(windows),
                0,
                kind,
                document.is_c,
                ";" in texts[-1],
                0,
            )
        )
    record_array = np.array(records, DOCUMENT_DTYPE)
    record_array["signature"] = compute_signatures(texts)
    columns = [[row[index] for row in rows] for index in range(len(_ROW_SCHEMA))]
    return pa.record_batch(columns, _ROW_SCHEMA), record_array


def _split_documents(documents: list[Document], keep_lexemes: bool) -> Iterator[list[_Window]]:
    """Split C into windows of equal length. Class-token text is never split."""
    lexeme_lists = [lex_lexemes(document.text) if document.is_c else [] for document in documents]
    lengths = np.array(list(map(len, lexeme_lists)), np.int64)
    windows = TokenSequences.from_lengths(np.empty(0), lengths).split_into_windows(MAX_ROW_LENGTH)
    window_lengths = iter(windows.owned_lengths.tolist())
    window_counts = np.bincount(windows.sequence_indices, minlength=len(documents)).tolist()
    for document, lexemes, window_count in zip(documents, lexeme_lists, window_counts):
        if document.is_c:
            boundaries = [0, *accumulate(islice(window_lengths, window_count))]
            yield _build_windows(document, lexemes, boundaries, keep_lexemes)
        else:
            yield [_Window(document.text)] if document.text else []


def _build_windows(
    document: Document, lexemes: list[str], boundaries: list[int], keep_lexemes: bool
) -> list[_Window]:
    window_lexemes = [lexemes[start:end] for start, end in pairwise(boundaries)]
    texts = [" ".join(map(classify_lexeme, window)) for window in window_lexemes]
    if not keep_lexemes:
        return list(map(_Window, texts))
    inner_offsets = (token.start for token in iter_tokens(document.text, boundaries[1:-1]))
    codes = (document.text[start:end] for start, end in pairwise([0, *inner_offsets, len(document.text)]))
    return list(map(_Window, texts, map(_join_lexemes, window_lexemes), codes))


def _join_lexemes(lexemes: list[str]) -> str:
    text = LEXEME_SEPARATOR.join(lexemes)
    if text.count(LEXEME_SEPARATOR) >= len(lexemes):  # a raw string spans lines
        text = LEXEME_SEPARATOR.join(lexeme.replace(LEXEME_SEPARATOR, " ") for lexeme in lexemes)
    return text
