"""Top-1 and top-5 accuracy for `Trainer`, and as an `evaluate.Metric` that needs no network."""

import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch
from accelerate.state import GradientState

from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.errors import UserError
from hf_codenet.evaluation.statistics import TOP_KS, compute_accuracy_intervals, compute_sequence_accuracies
from hf_codenet.tokenization.rules import CLASS_TOKENS
from hf_codenet.training.labels import find_masked_positions

_MAX_K = max(TOP_KS)
_MIN_LEXEME_LABEL_FRACTION = 0.9
_MIN_LEXEME_ROW_LENGTH = 4  # a shorter row can consist of masks

_MaskedBatch = tuple[np.ndarray, np.ndarray]  # the ranked ids and the label of each masked position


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
        labels: The batch's labels, which `Trainer` passes.

    Returns:
        The most probable token ids, best first, with shape (batch, length, 5). For a batch that
        `DataCollatorForCodeMLM` made of lexemes, they are -100 at each position that is not masked.
    """
    logits = logits[0] if isinstance(logits, tuple) else logits
    ranked_ids = logits.topk(min(_MAX_K, logits.shape[-1])).indices.int()
    is_masked = find_masked_positions(labels)
    return ranked_ids if is_masked is None else ranked_ids.where(is_masked[..., None], IGNORE_INDEX)


def compute_metrics(eval_prediction: Any, compute_result: bool | None = None) -> dict[str, float]:
    """Compute accuracy at the masked positions, for the `compute_metrics` argument of `Trainer`.

    With class tokens, those are all labelled positions. A lexeme batch labels its other positions too.

    Args:
        eval_prediction: An `EvalPrediction` of logits, or of the ids from `preprocess_logits_for_metrics`.
        compute_result: With `batch_eval_metrics`, whether this is the last batch. `Trainer` passes it.

    Returns:
        `top1` and `top5`, as fractions; nothing before the last batch.

    Raises:
        UserError: If no position has a label, or nothing shows which lexemes were masked.
    """
    batches = [_select_masked_positions(*batch) for batch in _split_into_batches(eval_prediction)]
    if compute_result is not None:
        batches = _BATCH_ACCUMULATOR.extend(batches, is_last=compute_result)
        if not compute_result:
            return {}
    ranked_ids, labels = (np.concatenate(arrays) for arrays in zip(*batches))
    if not len(ranked_ids):
        raise UserError("`eval_prediction` contains no label")
    with tempfile.TemporaryDirectory() as cache_directory:
        metric = MaskedAccuracy(cache_dir=cache_directory, seed=0)
        scores = metric.compute(predictions=ranked_ids.tolist(), references=labels.tolist())
    return {f"top{k}": scores[f"top{k}"] for k in TOP_KS}


class _BatchAccumulator(threading.local):
    """Holds one evaluation's batches. Those of an interrupted evaluation are discarded by the next."""

    def __init__(self) -> None:
        self._batches: list[_MaskedBatch] = []
        self._dataloader: object = None

    def extend(self, batches: list[_MaskedBatch], is_last: bool) -> list[_MaskedBatch]:
        """Return all batches of the current evaluation."""
        dataloader = GradientState().active_dataloader
        all_batches = self._batches + batches if dataloader is self._dataloader else batches
        self._batches, self._dataloader = ([], None) if is_last else (all_batches, dataloader)
        return all_batches


_BATCH_ACCUMULATOR = _BatchAccumulator()


def _split_into_batches(eval_prediction: Any) -> Iterable[tuple[Any, Any, Any]]:
    """Return (predictions, labels, input ids or `None`) for each batch."""
    predictions, labels = eval_prediction[0], eval_prediction[1]
    inputs = getattr(eval_prediction, "inputs", None)
    if isinstance(labels, list):  # with `eval_do_concat_batches=False`
        return zip(predictions, labels, inputs or [None] * len(labels))
    return [(predictions, labels, inputs["input_ids"] if isinstance(inputs, Mapping) else inputs)]


def _select_masked_positions(predictions: Any, labels: Any, input_ids: Any) -> _MaskedBatch:
    predictions = predictions[0] if isinstance(predictions, tuple) else predictions
    is_masked = find_masked_positions(labels)
    predictions, labels = torch.as_tensor(predictions), torch.as_tensor(labels)
    is_selected = labels != IGNORE_INDEX
    is_excluded = is_selected & (predictions[..., 0] == IGNORE_INDEX)
    if is_masked is not None:
        is_selected &= is_masked
    elif is_excluded.any():
        is_selected &= ~is_excluded
    elif _has_lexeme_labels(labels):
        if input_ids is None:
            raise UserError(
                "`eval_prediction` has a label for every lexeme, and nothing shows which were masked; pass "
                'preprocess_logits_for_metrics to `Trainer`, or set include_for_metrics=["inputs"]'
            )
        input_ids = torch.as_tensor(input_ids)[: len(labels), : labels.shape[1]]
        is_selected &= input_ids == input_ids.max()  # the mask token has a vocabulary's highest id
    ranked_ids = predictions[is_selected]
    if ranked_ids.is_floating_point():
        ranked_ids = preprocess_logits_for_metrics(ranked_ids, None)
    return ranked_ids.cpu().numpy(), labels[is_selected].cpu().numpy()


def _has_lexeme_labels(labels: torch.Tensor) -> bool:
    """Return whether nearly every position up to each row's end has a label, and some are no class tokens."""
    if labels.ndim != 2 or not labels.numel():
        return False
    has_label = labels != IGNORE_INDEX
    row_lengths = (has_label * torch.arange(1, labels.shape[1] + 1, device=labels.device)).amax(1)
    is_dense = has_label.sum() > _MIN_LEXEME_LABEL_FRACTION * row_lengths.sum()
    is_long = row_lengths.max() > _MIN_LEXEME_ROW_LENGTH
    return bool(is_dense and is_long and labels.max() > len(CLASS_TOKENS) + 1)
