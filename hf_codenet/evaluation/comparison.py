"""Score a second model on the same positions, and compute the paired difference."""

import time
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from hf_codenet.constants import CONFIG_NAME
from hf_codenet.errors import UserError
from hf_codenet.evaluation.predictions import EncodedRows, Targets, predict_masked_tokens
from hf_codenet.evaluation.results import Comparison
from hf_codenet.evaluation.statistics import compute_mean_interval
from hf_codenet.files import read_json
from hf_codenet.modeling.directory import locate_model
from hf_codenet.modeling.loading import ModelSource, load_model
from hf_codenet.modeling.predictor import MaskedLMPredictor

if TYPE_CHECKING:
    from hf_codenet.evaluation.subword import SubwordModel

_MAX_CODE_VOCABULARY_SIZE = 8_192  # subword vocabularies are several times larger


def load_other_model(model: ModelSource, threads: int | None) -> "MaskedLMPredictor | SubwordModel":
    if not isinstance(model, str | PathLike):
        return load_model(model, threads=threads)
    directory = locate_model(model)
    config = read_json(directory / CONFIG_NAME)
    if config.get("model_type") == "bert" and config.get("vocab_size", 0) <= _MAX_CODE_VOCABULARY_SIZE:
        return load_model(directory, threads=threads)

    from hf_codenet.evaluation.subword import SubwordModel

    return SubwordModel(directory, str(model))


class PairedComparison:
    def __init__(
        self,
        other: "MaskedLMPredictor | SubwordModel",
        table: pa.Table,
        encoded: EncodedRows,
        max_length: int,
        match_context: bool,
    ) -> None:
        self._match_context = match_context
        self._other, self._table, self._max_length = other, table, max_length
        self._encoded = encoded
        if isinstance(other, MaskedLMPredictor):
            self._encoded = EncodedRows.from_table(table, other.vocabulary, encoded.tokenization, max_length)
        # For each program: the positions compared, and how many of them each model predicted.
        self._count_chunks: list[np.ndarray] = []
        self._seconds = self._other_seconds = 0.0
        self._target_count = 0

    def add(self, targets: Targets, is_correct: np.ndarray, seconds: float) -> None:
        start_time = time.perf_counter()
        if isinstance(self._other, MaskedLMPredictor):
            predictions = predict_masked_tokens(self._other, self._encoded, targets, self._match_context)
            is_other_correct = predictions.ranks == 0
            is_compared = np.ones(len(is_correct), bool)
        else:
            is_compared, is_other_correct = self._other.predict(
                self._table, self._encoded, targets, self._max_length
            )
        self._other_seconds += time.perf_counter() - start_time
        self._seconds += seconds
        self._target_count += len(is_correct)
        outcomes = np.stack([is_compared, is_compared & is_correct, is_compared & is_other_correct])
        start_offsets = targets.counts.cumsum() - targets.counts
        self._count_chunks.append(np.add.reduceat(outcomes, start_offsets, axis=1, dtype=np.int64))

    def summarize(self) -> Comparison:
        name = str(self._other.directory) if isinstance(self._other, MaskedLMPredictor) else self._other.name
        counts, correct_counts, other_correct_counts = np.hstack(self._count_chunks)
        is_used = counts > 0
        if not is_used.any():
            raise UserError(
                f"no evaluated lexeme is a single token of `compare_to` ({name}); increase `draws`"
            )
        accuracies = correct_counts[is_used] / counts[is_used]
        other_accuracies = other_correct_counts[is_used] / counts[is_used]
        position_count = int(counts.sum())
        return Comparison(
            name,
            position_count,
            float(accuracies.mean()),
            float(other_accuracies.mean()),
            *compute_mean_interval(accuracies - other_accuracies),
            seconds_per_position=self._seconds / self._target_count,
            other_seconds_per_position=self._other_seconds / position_count,
        )
