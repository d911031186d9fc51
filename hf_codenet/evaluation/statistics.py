"""The one definition of accuracy, its confidence interval and calibration. Programs weigh equally."""

from collections.abc import Mapping

import numpy as np

TOP_KS = (1, 5)
CALIBRATION_BIN_COUNT = 15
_Z_95 = 1.96


def compute_sequence_means(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the mean of each run of `counts` consecutive values."""
    return np.add.reduceat(values, counts.cumsum() - counts, dtype=np.float64) / counts


def compute_position_weights(counts: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1 over each run of `counts` consecutive positions."""
    return np.repeat(1 / counts, counts)


def compute_sequence_accuracies(ranks: np.ndarray, counts: np.ndarray) -> dict[int, np.ndarray]:
    """Return each sequence's top-k accuracy, for each k. `ranks` count from 0."""
    return {k: compute_sequence_means(ranks < k, counts) for k in TOP_KS}


def compute_accuracy_intervals(sequence_accuracies: Mapping[int, np.ndarray]) -> dict[str, float]:
    """Return `top1`, `top1_low`, `top1_high` and the same for `top5`. The interval is Wilson's, at 95%."""
    result = {}
    for k, accuracies in sequence_accuracies.items():
        mean, variance = accuracies.mean(), accuracies.var()
        # Several positions per sequence count as the number of single ones that has the same variance.
        effective_size = len(accuracies) * (mean * (1 - mean) / variance if variance > 1e-12 else 1)
        z_squared_over_n = _Z_95**2 / effective_size
        center = mean + z_squared_over_n / 2
        margin = np.sqrt(z_squared_over_n * mean * (1 - mean) + z_squared_over_n**2 / 4)
        result[f"top{k}"] = float(mean)
        result[f"top{k}_low"] = float(max((center - margin) / (1 + z_squared_over_n), 0))
        result[f"top{k}_high"] = float(min((center + margin) / (1 + z_squared_over_n), 1))
    return result


def compute_mean_interval(values: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of `values` and the bounds of its 95% interval, by the normal approximation."""
    mean = float(values.mean())
    margin = _Z_95 * float(values.std(ddof=1)) / len(values) ** 0.5 if len(values) > 1 else 2.0
    return mean, max(mean - margin, -1), min(mean + margin, 1)


def compute_calibration_residuals(
    confidences: np.ndarray, is_correct: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """For equal-width confidence bins, return accuracy minus confidence, summed over the sequences."""
    bins = np.clip(np.nan_to_num(confidences * CALIBRATION_BIN_COUNT), 0, CALIBRATION_BIN_COUNT - 1).astype(
        int
    )
    return np.bincount(
        bins, compute_position_weights(counts) * (is_correct - confidences), CALIBRATION_BIN_COUNT
    )
