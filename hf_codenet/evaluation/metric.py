"""Top-1 and top-5 accuracy for `Trainer`, and as an `evaluate.Metric` that needs no network."""

import tempfile
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.errors import UserError
from hf_codenet.evaluation.statistics import TOP_KS, compute_accuracy_intervals, compute_sequence_accuracies

_MAX_K = max(TOP_KS)


class MaskedAccuracy(evaluate.Metric):
    """Top-1 and top-5 accuracy, each with a 95% interval.

    `compute` takes `predictions`, a list of token ids for each masked position with the most probable first,
    and `references`, the correct id for each position. A reference of -100 is ignored. It returns `top1`,
    `top1_low`, `top1_high` and the same for `top5`, and raises `UserError` if there is no reference.

    Example:
        >>> MaskedAccuracy().compute(predictions=[[7, 3], [4, 9]], references=[7, 9])["top1"]
        0.5
    """

    def _info(self) -> evaluate.MetricInfo:
        token_id = datasets.Value("int32")
        return evaluate.MetricInfo(
            description="Top-1 and top-5 accuracy on masked tokens.",
            citation="",
            inputs_description="predictions: ranked token ids per position. references: the correct ids.",
            features=[
                datasets.Features({"predictions": datasets.List(token_id), "references": token_id}),
                datasets.Features({"predictions": token_id, "references": token_id}),
            ],
        )

    def _compute(
        self, predictions: Sequence[Sequence[int] | int], references: Sequence[int]
    ) -> dict[str, float]:
        ranks = []
        for prediction, reference in zip(predictions, references):
            ranked_ids = [prediction] if isinstance(prediction, int) else list(prediction)
            if reference != IGNORE_INDEX:
                ranks.append(ranked_ids.index(reference) if reference in ranked_ids else _MAX_K)
        if not ranks:
            raise UserError("`references` contains no label")
        return compute_accuracy_intervals(
            compute_sequence_accuracies(np.array(ranks), np.ones(len(ranks), int))
        )


def preprocess_logits_for_metrics(logits: Any, labels: torch.Tensor | None) -> torch.Tensor:
    """Reduce logits to five ids per position, so that `Trainer` does not accumulate every logit.

    Args:
        logits: A tensor of shape (batch, length, vocabulary), or a tuple that starts with one.
        labels: Unused; `Trainer` passes it.

    Returns:
        The most probable token ids, best first, with shape (batch, length, 5).
    """
    logits = logits[0] if isinstance(logits, tuple) else logits
    return logits.topk(min(_MAX_K, logits.shape[-1])).indices.int()


def compute_metrics(eval_prediction: Any) -> dict[str, float]:
    """Compute accuracy over all labelled positions, for the `compute_metrics` argument of `Trainer`.

    Args:
        eval_prediction: An `EvalPrediction` of logits, or of the ids from `preprocess_logits_for_metrics`.

    Returns:
        `top1` and `top5`, as fractions.

    Raises:
        UserError: If no position has a label.
    """
    predictions, labels = eval_prediction[0], eval_prediction[1]
    has_label = labels != IGNORE_INDEX
    ranked_ids = predictions[has_label]
    if np.issubdtype(ranked_ids.dtype, np.floating):
        ranked_ids = preprocess_logits_for_metrics(torch.from_numpy(ranked_ids), None).numpy()
    if not len(ranked_ids):
        raise UserError("`eval_prediction` contains no label")
    with tempfile.TemporaryDirectory() as cache_directory:
        metric = MaskedAccuracy(cache_dir=cache_directory, seed=0)
        scores = metric.compute(predictions=ranked_ids.tolist(), references=labels[has_label].tolist())
    return {f"top{k}": scores[f"top{k}"] for k in TOP_KS}
