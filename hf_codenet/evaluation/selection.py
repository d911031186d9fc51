"""Decide which rows to evaluate, so that a held-out figure never includes a program seen in training."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hf_codenet.constants import METRICS_NAME, Tokenization
from hf_codenet.corpus.dataset import Corpus
from hf_codenet.corpus.documents import ReaderOptions
from hf_codenet.corpus.duplicates import hash_column
from hf_codenet.corpus.loading import DEFAULT_SOURCE, CorpusLoader, DataSource
from hf_codenet.corpus.tables import LEXEMES_COLUMN
from hf_codenet.corpus.training_record import (
    RunManifest,
    compute_training_hashes,
    find_run_directory,
    load_training_hashes,
)
from hf_codenet.errors import NoHeldOutDataError, UserError
from hf_codenet.files import read_json
from hf_codenet.modeling.predictor import MaskedLMPredictor


@dataclass(frozen=True)
class RowSelection:
    split: str
    table: pa.Table
    row_indices: np.ndarray  # the rows of `table` to evaluate


def load_run_manifest(model: MaskedLMPredictor) -> RunManifest | None:
    return RunManifest.load(find_run_directory(model.directory)) if model.directory else None


def load_evaluation_corpus(
    data: DataSource | None, manifest: RunManifest | None, tokenization: Tokenization, options: ReaderOptions
) -> Corpus:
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
    known_hashes = (
        [_get_training_hashes(model, corpus) for model in models] if split in (None, "test") else []
    )
    training_hashes = np.concatenate([np.empty(0, np.uint64), *known_hashes])
    excludes_training_rows = split in (None, "test")
    split = split or _choose_split(corpus, training_hashes)
    table = corpus.get_table(*(corpus.get_nonempty_split_names() if split == "all" else [split]))

    is_selected = np.ones(len(table), bool)
    if excludes_training_rows and len(training_hashes):
        is_selected = ~np.isin(hash_column(table["text"]), training_hashes)
        if not is_selected.any():
            raise NoHeldOutDataError(
                f"the model was trained on every program in the {split} split of {corpus.report.source}"
            )
    if tokenization == "lexeme":
        if LEXEMES_COLUMN not in table.column_names or table[LEXEMES_COLUMN].null_count == len(table):
            raise UserError(
                f"`tokenization` is lexeme, but {corpus.report.source} has only class tokens; "
                "pass C source, or a corpus prepared with that `tokenization`"
            )
        is_selected &= table[LEXEMES_COLUMN].is_valid().to_numpy()
    return RowSelection(split, table, np.flatnonzero(is_selected))


def _choose_split(corpus: Corpus, training_hashes: np.ndarray) -> str:
    """Data without given splits is evaluated completely, unless it is the model's training data."""
    if corpus.report.has_given_splits:
        nonempty_names = corpus.get_nonempty_split_names()
        return "validation" if nonempty_names == ["validation"] else "test"
    trained_fractions = {
        name: np.isin(hash_column(corpus.get_table(name)["text"]), training_hashes).mean()
        for name in corpus.get_nonempty_split_names()
    }
    return "test" if trained_fractions["train"] > 0.5 > trained_fractions.get("test", 1) else "all"


def _get_training_hashes(model: MaskedLMPredictor, corpus: Corpus) -> np.ndarray:
    if model.directory is None:
        return np.empty(0, np.uint64)
    hashes = load_training_hashes(model.directory)
    if hashes is not None:
        return hashes
    manifest = load_run_manifest(model)
    if manifest and manifest.corpus_info.digest == corpus.report.digest:
        return compute_training_hashes(corpus, manifest.config)
    if manifest and manifest.corpus_info.source == corpus.report.source != DEFAULT_SOURCE:
        raise UserError(
            f"{corpus.report.source} changed after training, and this format-1 run "
            "did not record its programs, "
            "so no held-out figure can be computed; restore the data, or pass other `data`"
        )
    # A model from the Hub has no hashes, but its metrics identify its data.
    metrics_path = model.directory / METRICS_NAME
    if (
        metrics_path.is_file()
        and read_json(metrics_path).get("data", {}).get("sha256") == corpus.report.sha256
    ):
        return hash_column(corpus.get_table("train")["text"])
    return np.empty(0, np.uint64)
