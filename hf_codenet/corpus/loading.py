"""Load a corpus from any source, or prepare it once for later runs."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, get_args

from datasets import Dataset, DatasetDict, IterableDataset

from hf_codenet.constants import SAMPLE_PATH, StrPath, TokenizationName
from hf_codenet.corpus import codenet
from hf_codenet.corpus.dataset import IN_MEMORY_SOURCE, Corpus, CorpusInfo, compute_digest
from hf_codenet.corpus.documents import DROPPED, SPLIT_NAMES, Document, ReaderOptions, ReadLog
from hf_codenet.corpus.download import download_file, find_cached_file, redact_url
from hf_codenet.corpus.duplicates import hash_column
from hf_codenet.corpus.legacy import restore_splits
from hf_codenet.corpus.prepared import CORPUS_MANIFEST_NAME, open_corpus, save_corpus
from hf_codenet.corpus.readers import DocumentReader
from hf_codenet.corpus.rows import lex_documents, take_rows
from hf_codenet.corpus.splits import SplitOptions, assign_splits
from hf_codenet.corpus.tables import (
    CORPUS_COLUMNS,
    LEXEME_CORPUS_COLUMNS,
    LEXEMES_COLUMN,
    load_hub_dataset,
    read_dataset,
    read_dataset_dict,
)
from hf_codenet.errors import UserError, validate_choice
from hf_codenet.files import compute_sha256, expand_path
from hf_codenet.sources.decoding import validate_encoding

logger = logging.getLogger(__name__)

DataSource: TypeAlias = StrPath | Dataset | DatasetDict
DEFAULT_SOURCE = "codenet"
_NAMED_SOURCES = (DEFAULT_SOURCE, "sample")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def load_corpus(
    data: DataSource = DEFAULT_SOURCE,
    *,
    tokenization: TokenizationName = "class",
    column: str | None = None,
    group_column: str | None = None,
    encoding: str | None = None,
    glob: str | None = None,
    config: str | None = None,
    revision: str | None = None,
    split_by: str = "group",
    test_size: float = 0.1,
    seed: int = 0,
) -> Corpus:
    """Read, lex and split a data source.

    Args:
        data: `"codenet"`, `"sample"`, a path, a URL, a Hub id, a `Dataset` or a `DatasetDict`.
        tokenization: `"lexeme"` also keeps each row's `lexemes` and its source `code`.
        column: The table column that contains the code. Default: `code`.
        group_column: The table column that names the problem. Default: `problem`.
        encoding: The encoding of text files. Default: UTF-8, tolerating invalid bytes.
        glob: The files to read as C, such as `"*.txt"`. Default: `.c` and `.h` files.
        config: The config of a Hub data set.
        revision: The revision of a Hub data set.
        split_by: `"group"` holds out complete problems or directories; `"within"` holds out single programs.
        test_size: The expected fraction held out as `test`, if the source has no such split.
        seed: The seed of the hash that selects held-out programs.

    Returns:
        A `DatasetDict` with `train`, `validation` and `test`. Its `report` counts what was skipped, and why.

    Raises:
        UserError: If an argument is invalid, or the source is missing, damaged or contains no program.
    """
    reader_options = ReaderOptions(column, group_column, encoding, glob, config, revision)
    return CorpusLoader(tokenization, reader_options, SplitOptions(split_by, test_size, seed)).load(data)


def prepare(source: DataSource, output: StrPath, **options: Any) -> CorpusInfo:
    """Load a corpus and save it as memory-mapped Arrow, which `train` and `evaluate` open without lexing.

    Args:
        source: Any `data` of `load_corpus`.
        output: A new or empty directory.
        **options: The keywords of `load_corpus`.

    Returns:
        The corpus's report.

    Raises:
        UserError: If `output` is not empty, a split is empty, or `load_corpus` fails.
    """
    output_directory = expand_path(output)
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UserError(f"`output` ({output}) already exists and is not an empty directory")
    corpus = load_corpus(source, **options)
    corpus.get_table(*SPLIT_NAMES)
    save_corpus(corpus, output_directory)
    return corpus.report


@dataclass(frozen=True)
class CorpusLoader:
    tokenization: TokenizationName = "class"
    reader_options: ReaderOptions = field(default_factory=ReaderOptions)
    split_options: SplitOptions = field(default_factory=SplitOptions)
    legacy_digest: str | None = None  # of a run that an earlier version split; its data keeps those splits

    def __post_init__(self) -> None:
        validate_choice("tokenization", self.tokenization, get_args(TokenizationName))
        validate_encoding(self.reader_options.encoding)

    def load(self, data: DataSource) -> Corpus:
        if isinstance(data, Dataset | IterableDataset):
            return self._build_corpus(
                partial(read_dataset, data, "data", self.reader_options), IN_MEMORY_SOURCE
            )
        if isinstance(data, Mapping):
            return self._load_in_memory(data)
        if data in _NAMED_SOURCES:
            if Path(data).exists():
                raise UserError(
                    f"{data} is ambiguous: it names a built-in corpus and the path {Path(data).resolve()}; "
                    f"pass ./{data} for the path, or run from another directory for the built-in corpus"
                )
            return self._load_named(str(data))
        if _is_url(str(data)):
            return self._load_url(str(data), redact_url(str(data)))
        if data and (path := expand_path(data)).exists():
            return self._load_path(path.resolve(), str(path.resolve()))
        options = self.reader_options
        if not (_HUB_ID.fullmatch(str(data)) and (options.column or options.config or options.revision)):
            raise UserError(f"{data}: no such file or directory (a Hub data set needs `column` or `config`)")
        splits = load_hub_dataset(str(data), options.config, options.revision)
        return self._build_corpus(partial(read_dataset_dict, splits, options), str(data))

    def reload(self, recorded: CorpusInfo) -> Corpus:
        """Load the source that a run recorded, from the same download or mirror if there was one."""
        if recorded.source == IN_MEMORY_SOURCE:
            raise UserError(f"the run was trained on {IN_MEMORY_SOURCE}; pass `data`")
        if Path(recorded.source).is_absolute() and not Path(recorded.source).exists():
            raise UserError(f"the run was trained on {recorded.source}, which no longer exists; pass `data`")
        is_download = _is_url(recorded.origin or recorded.source)
        if is_download and (cached_path := find_cached_file(recorded.sha256)):
            return self._load_path(cached_path, recorded.source, recorded.origin)
        if recorded.origin == codenet.MIRROR_REPO_ID:
            return self._load_mirror()
        return (
            self._load_named(recorded.source)
            if recorded.source in _NAMED_SOURCES
            else self.load(recorded.source)
        )

    def _load_named(self, name: str) -> Corpus:
        if name != DEFAULT_SOURCE:
            return self._load_path(SAMPLE_PATH, name)
        # IBM's archive has only class tokens.
        urls = codenet.CODENET_URLS if self.tokenization == "class" else []
        loaders: list[Callable[[], Corpus]] = [partial(self._load_url, url, name, url) for url in urls]
        failures = []
        for load in [*loaders, self._load_mirror]:
            try:
                return load()
            except UserError as error:
                logger.info("%s", error)
                failures.append(f"  {error}")
        raise UserError(
            "\n".join(["no source of CodeNet is available:", *failures, "Get a copy and pass `data`."])
        )

    def _load_mirror(self) -> Corpus:
        read = partial(codenet.read_mirror, self.reader_options.revision)
        return self._build_corpus(read, DEFAULT_SOURCE, origin=codenet.MIRROR_REPO_ID)

    def _load_url(self, url: str, source: str, origin: str | None = None) -> Corpus:
        with download_file(url) as path:
            return self._load_path(path, source, origin)

    def _load_path(self, path: Path, source: str, origin: str | None = None) -> Corpus:
        if (path / CORPUS_MANIFEST_NAME).is_file():
            return open_corpus(path)
        return self._build_corpus(
            lambda log: DocumentReader(self.reader_options, log).read(path), source, path, origin
        )

    def _load_in_memory(self, splits: Mapping[str, Any]) -> Corpus:
        has_corpus_columns = all(
            set(CORPUS_COLUMNS) <= set(rows.column_names or ()) for rows in splits.values()
        )
        if not (has_corpus_columns and splits.keys() == set(SPLIT_NAMES)):
            return self._build_corpus(
                partial(read_dataset_dict, splits, self.reader_options), IN_MEMORY_SOURCE
            )
        # These rows are already lexed and split, but the caller can have selected or shuffled them.
        corpus = Corpus({name: splits[name] for name in SPLIT_NAMES})
        digest = compute_digest(
            {name: hash_column(rows.with_format("arrow")[:]["text"]) for name, rows in corpus.items()}
        )
        has_lexemes = all(LEXEMES_COLUMN in rows.column_names for rows in corpus.values())
        original_report = getattr(splits, "report", None)
        if (
            original_report
            and original_report.row_counts == corpus.num_rows
            and original_report.digest == digest
        ):
            corpus.report = replace(original_report, has_given_splits=True)
        else:
            tokenization: TokenizationName = "lexeme" if has_lexemes else "class"
            corpus.report = CorpusInfo(
                IN_MEMORY_SOURCE,
                digest,
                digest,
                corpus.count_programs(),
                corpus.num_rows,
                tokenization=tokenization,
            )
        return corpus

    def _build_corpus(
        self,
        read: Callable[[ReadLog], Iterable[Document]],
        source: str,
        path: Path | None = None,
        origin: str | None = None,
    ) -> Corpus:
        log = ReadLog()
        lexed = lex_documents(read(log), keep_lexemes=self.tokenization == "lexeme")
        assignment = restore_splits(lexed, path, self.legacy_digest, log) if self.legacy_digest else None
        assignment = assignment or assign_splits(lexed, self.split_options, log)
        if (assignment.row_splits == DROPPED).all():
            reasons = "; ".join(f"{count:,} skipped: {reason}" for reason, count in log.skipped.items())
            raise UserError(f"{source} contains no programs ({reasons or 'it is empty'})")

        rows = lexed.rows.select(list(LEXEME_CORPUS_COLUMNS if lexed.has_lexemes else CORPUS_COLUMNS))
        row_indices = assignment.get_row_indices()
        digest = lexed.compute_digest(row_indices)
        corpus = Corpus(
            {
                name: Dataset(take_rows(rows, indices), fingerprint=f"{digest[:16]}-{name}")
                for name, indices in row_indices.items()
            }
        )
        corpus.report = CorpusInfo(
            source=source,
            sha256=compute_sha256(path) if path and path.is_file() else digest,
            digest=digest,
            program_counts=corpus.count_programs(),
            row_counts=corpus.num_rows,
            skipped=dict(log.skipped),
            notes=log.notes,
            tokenization="lexeme" if lexed.has_lexemes else "class",
            has_given_splits=assignment.has_given_splits,
            origin=origin,
        )
        return corpus


def _is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))
