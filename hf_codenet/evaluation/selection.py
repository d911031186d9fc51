"""Decide which rows to evaluate, so that a held-out figure never includes a program seen in training."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_codenet.constants import METRICS_NAME, TRAINING_HASHES_NAME, TokenizationName
from hf_codenet.corpus.dataset import Corpus, get_file_indices
from hf_codenet.corpus.documents import ReaderOptions
from hf_codenet.corpus.loading import DEFAULT_SOURCE, CorpusLoader, DataSource
from hf_codenet.corpus.tables import LEXEMES_COLUMN
from hf_codenet.corpus.training_hashes import TrainingHashes
from hf_codenet.corpus.training_record import (
    RunManifest,
    compute_training_hashes,
    find_run_directory,
    load_training_hashes,
)
from hf_codenet.errors import NoHeldOutDataError, UserError
from hf_codenet.files import read_json
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.tokenization.schemes import (
    Tokenization,
)

logger = logging.getLogger(__name__)

# Split token files and the notebook's selection are published benchmarks, which lose only exact duplicates.
_BENCHMARK_ROW_NAME = r"(?i)\.toks:\d+$|(^|:)p\d{5}/s\d+\.c$"


@dataclass(frozen=True)
class RowSelection:
    split: str
    table: pa.Table
    row_files: np.ndarray  # the file of each row of `table`
    is_selected: np.ndarray  # for each row
    file_indices: np.ndarray  # the files that have a selected row
    has_training_record: bool | None


def load_run_manifest(model: MaskedLMPredictor) -> RunManifest | None:
    return RunManifest.load(find_run_directory(model.directory)) if model.directory else None


def load_evaluation_corpus(
    data: DataSource | None,
    manifest: RunManifest | None,
    tokenization: TokenizationName,
    options: ReaderOptions,
) -> Corpus:
    if data is not None and manifest and manifest.legacy_format:  # `data` can be the run's own
        return replace(manifest.create_loader(options), reader_options=options).load(data)
    if data is not None or manifest is None:
        return CorpusLoader(tokenization, options).load(DEFAULT_SOURCE if data is None else data)
    corpus = manifest.create_loader(options).reload(manifest.corpus_info)
    if corpus.report.digest != manifest.corpus_info.digest:
        raise UserError(
            f"{corpus.report.source} changed after training; pass `data` to evaluate on it as it is now"
        )
    return corpus


def select_rows(
    corpus: Corpus, split: str | None, models: list[MaskedLMPredictor], tokenization: Tokenization
) -> RowSelection:
    """Select `split`, without the programs that one of `models` was trained on unless they are asked for."""
    records = [_get_training_hashes(model, corpus) for model in models] if split in (None, "test") else []
    training_hashes = TrainingHashes.concatenate([record for record in records if record])
    split = split or _choose_split(corpus, training_hashes)
    table = corpus.get_table(*(corpus.get_nonempty_split_names() if split == "all" else [split]))

    is_selected = ~_find_trained_rows(corpus, table, training_hashes)
    if not is_selected.any():
        raise NoHeldOutDataError(
            f"the model was trained on every program in the {split} split of {corpus.report.source}"
        )
    for model, record in zip(models, records):
        if record is None:
            logger.warning(
                "The training record (%s) of %s is missing, so its training programs are not excluded.",
                TRAINING_HASHES_NAME,
                model.directory or "a model in memory",
            )
    if tokenization.has_spellings:
        if LEXEMES_COLUMN not in table.column_names or table[LEXEMES_COLUMN].null_count == len(table):
            raise UserError(
                f"`tokenization` is lexeme, but {corpus.report.source} has only class tokens; "
                "pass C source, or a corpus prepared with that `tokenization`"
            )
        is_selected &= table[LEXEMES_COLUMN].is_valid().to_numpy()
        if not is_selected.any():
            raise NoHeldOutDataError(
                f"the model was trained on every program that has lexemes in the {split} split"
            )
    row_files = get_file_indices(table)
    has_training_record = all(records) if records else None
    return RowSelection(
        split, table, row_files, is_selected, np.unique(row_files[is_selected]), has_training_record
    )


def _find_trained_rows(corpus: Corpus, table: pa.Table, training_hashes: TrainingHashes) -> np.ndarray:
    if not len(training_hashes.row_hashes):
        return np.zeros(len(table), bool)
    has_benchmark_names = pc.all(pc.match_substring_regex(table["name"], _BENCHMARK_ROW_NAME)).as_py()
    is_benchmark = corpus.report.has_given_splits and has_benchmark_names
    return training_hashes.find_trained_rows(table, match_edited_files=not is_benchmark)


def _choose_split(corpus: Corpus, training_hashes: TrainingHashes) -> str:
    """Data without given splits is evaluated completely, unless it is the model's training data."""
    if corpus.report.has_given_splits:
        nonempty_names = corpus.get_nonempty_split_names()
        return "validation" if nonempty_names == ["validation"] else "test"

    def get_trained_fraction(split: str) -> float:
        table = corpus.get_table(split)
        _, first_rows = np.unique(get_file_indices(table), return_index=True)
        return float(_find_trained_rows(corpus, table, training_hashes)[first_rows].mean())

    has_both_splits = {"train", "test"} <= set(corpus.get_nonempty_split_names())
    is_training_data = has_both_splits and get_trained_fraction("train") > 0.5 > get_trained_fraction("test")
    return "test" if is_training_data else "all"


def _get_training_hashes(model: MaskedLMPredictor, corpus: Corpus) -> TrainingHashes | None:
    if model.directory is None:
        return None
    hashes = load_training_hashes(model.directory)
    if hashes is not None:
        return hashes
    manifest = load_run_manifest(model)
    if manifest and manifest.corpus_info.digest == corpus.report.digest:
        return compute_training_hashes(corpus, manifest.config)
    if manifest and manifest.corpus_info.source == corpus.report.source != DEFAULT_SOURCE:
        raise UserError(
            f"{corpus.report.source} changed after training, and the run did not record its programs, "
            "so no held-out figure can be computed; restore the data, or pass other `data`"
        )
    # A model from the Hub has no hashes, but its metrics identify its data.
    metrics_path = model.directory / METRICS_NAME
    if (
        metrics_path.is_file()
        and read_json(metrics_path).get("data", {}).get("sha256") == corpus.report.sha256
    ):
        return TrainingHashes.from_table(corpus.get_table("train"))
    return None
