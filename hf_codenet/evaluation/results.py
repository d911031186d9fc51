"""The result of an evaluation, accumulated chunk by chunk."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_codenet.constants import TokenizationName
from hf_codenet.evaluation.predictions import MaskedPredictions
from hf_codenet.evaluation.statistics import (
    CALIBRATION_BIN_COUNT,
    compute_accuracy_intervals,
    compute_calibration_residuals,
    compute_position_weights,
    compute_sequence_accuracies,
    compute_sequence_means,
)
from hf_codenet.tokenization.vocabulary import Vocabulary

_MAX_CONFUSION_COUNT = 15

AccuracyTable = dict[str, dict[str, float]]  # each row has `count` and `top1`


@dataclass(frozen=True)
class Comparison:
    """The top-1 accuracy of two models on the positions that both can predict."""

    model: str
    position_count: int
    top1: float
    other_top1: float
    difference: float  # top1 - other_top1, paired by program
    difference_low: float
    difference_high: float
    seconds_per_position: float
    other_seconds_per_position: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "positions": self.position_count,
            "top1": self.top1,
            "other_top1": self.other_top1,
            "difference": self.difference,
            "difference_low": self.difference_low,
            "difference_high": self.difference_high,
            "seconds_per_position": self.seconds_per_position,
            "other_seconds_per_position": self.other_seconds_per_position,
        }


@dataclass(frozen=True)
class EvaluationResult:
    """Accuracies are fractions, and each `_low` to `_high` is a 95% interval."""

    data: str
    split: str
    tokenization: TokenizationName
    match_context: bool
    program_count: int
    position_count: int
    max_length: int
    truncated_count: int
    excluded_count: int
    # False if training programs could not be excluded; `None` for a split from which none are excluded.
    has_training_record: bool | None = field(compare=False)
    top1: float
    top1_low: float
    top1_high: float
    top5: float
    top5_low: float
    top5_high: float
    class_top1: float
    baseline_token: str
    baseline_accuracy: float
    calibration_error: float
    by_kind: AccuracyTable
    by_token: AccuracyTable
    confusions: list[tuple[str, str, int]]
    comparison: Comparison | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "data": self.data,
            "split": self.split,
            "tokenization": self.tokenization,
            "match_context": self.match_context,
            "programs": self.program_count,
            "positions": self.position_count,
            "max_length": self.max_length,
            "cut": self.truncated_count,
            "excluded": self.excluded_count,
            "has_training_record": self.has_training_record,
            "top1": self.top1,
            "top1_low": self.top1_low,
            "top1_high": self.top1_high,
            "top5": self.top5,
            "top5_low": self.top5_low,
            "top5_high": self.top5_high,
            "class_top1": self.class_top1,
            "baseline_token": self.baseline_token,
            "baseline": self.baseline_accuracy,
            "calibration_error": self.calibration_error,
            "by_kind": self.by_kind,
            "by_token": self.by_token,
            "confusions": self.confusions,
            "comparison": self.comparison and self.comparison.to_dict(),
        }


class ResultAccumulator:
    """Keeps a few numbers for each program, so that all positions of any corpus fit in memory."""

    def __init__(self, vocabulary: Vocabulary, baseline_token_id: int) -> None:
        self._vocabulary = vocabulary
        self._baseline_token_id = baseline_token_id
        self._accuracies: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._baseline_sum = self._class_accuracy_sum = 0.0
        self._calibration_residuals = np.zeros(CALIBRATION_BIN_COUNT)
        self._label_counts = np.zeros(len(vocabulary), int)
        self._label_weights, self._correct_weights = np.zeros((2, len(vocabulary)))
        self._confusion_counts: Counter[tuple[int, int]] = Counter()
        self._program_count = 0

    def add(self, predictions: MaskedPredictions, counts: np.ndarray) -> None:
        labels, is_correct = predictions.labels, predictions.ranks == 0
        self._program_count += len(counts)
        for k, accuracies in compute_sequence_accuracies(predictions.ranks, counts).items():
            self._accuracies[k].append(accuracies)
        self._baseline_sum += compute_sequence_means(labels == self._baseline_token_id, counts).sum()
        is_correct_class = predictions.predicted_class_ids == self._vocabulary.class_token_ids[labels]
        self._class_accuracy_sum += compute_sequence_means(is_correct_class, counts).sum()
        # A placeholder predicts "a lexeme that is not in view", and is calibrated as that prediction.
        is_predicted = predictions.is_predicted
        self._calibration_residuals += compute_calibration_residuals(
            predictions.confidences, is_predicted, counts
        )
        self._label_counts += np.bincount(labels, minlength=len(self._vocabulary))
        weights = compute_position_weights(counts)
        np.add.at(self._label_weights, labels, weights)
        np.add.at(self._correct_weights, labels, weights * is_correct)
        self._confusion_counts.update(
            zip(labels[~is_predicted].tolist(), predictions.predicted_ids[~is_predicted].tolist())
        )

    def summarize(self, by_kind: bool, by_token: bool) -> dict[str, Any]:
        """Return the fields of `EvaluationResult` that depend on the predictions."""
        accuracies = {k: np.concatenate(chunks) for k, chunks in self._accuracies.items()}
        token_ids = range(len(self._vocabulary))
        names = [self._get_display_name(token_id) for token_id in token_ids]
        confusions: Counter[tuple[str, str]] = Counter()
        for (label, predicted_id), count in self._confusion_counts.items():
            confusions[names[label], names[predicted_id]] += count
        most_frequent = [(*pair, count) for pair, count in confusions.most_common(_MAX_CONFUSION_COUNT)]
        return {
            **compute_accuracy_intervals(accuracies),
            "program_count": self._program_count,
            "position_count": int(self._label_counts.sum()),
            "class_top1": float(self._class_accuracy_sum / self._program_count),
            "baseline_token": self._vocabulary.tokens[self._baseline_token_id],
            "baseline_accuracy": float(self._baseline_sum / self._program_count),
            "calibration_error": float(np.abs(self._calibration_residuals).sum() / self._program_count),
            "by_kind": self._tabulate(list(map(self._get_kind, token_ids))) if by_kind else {},
            "by_token": self._tabulate(names) if by_token else {},
            "confusions": most_frequent if by_token else [],
        }

    def _tabulate(self, row_names: list[str]) -> AccuracyTable:
        names, name_indices = np.unique(row_names, return_inverse=True)
        counts, label_weights, correct_weights = (
            np.bincount(name_indices, values)
            for values in (self._label_counts, self._label_weights, self._correct_weights)
        )
        return {
            str(names[index]): {
                "count": int(counts[index]),
                "top1": float(correct_weights[index] / label_weights[index]),
            }
            for index in np.argsort(-counts, kind="stable")
            if counts[index]
        }

    def _get_display_name(self, token_id: int) -> str:
        if token_id in self._vocabulary.slot_token_ids:
            return f"{self._vocabulary.tokens[self._vocabulary.class_token_ids[token_id]]} in view"
        return self._vocabulary.tokens[token_id]

    def _get_kind(self, token_id: int) -> str:
        class_token = self._vocabulary.tokens[self._vocabulary.class_token_ids[token_id]]
        kinds = {
            "id": "name",
            "operator": "operator",
            "number": "literal",
            "string": "literal",
            "character": "literal",
        }
        if class_token not in kinds:
            return "other"
        return (
            f"unknown {kinds[class_token]}"
            if token_id in self._vocabulary.placeholder_ids
            else kinds[class_token]
        )
