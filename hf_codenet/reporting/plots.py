"""The plots that accompany a run."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from hf_codenet.files import write_atomically


def plot_training_curves(history: list[dict[str, Any]], is_validation_held_out: bool, path: Path) -> None:
    def get_series(key: str, scale: float = 1) -> tuple[list[int], list[float]]:
        entries = [entry for entry in history if key in entry]
        return [entry["step"] for entry in entries], [scale * entry[key] for entry in entries]

    validation_label = "validation" if is_validation_held_out else "validation (trained on)"
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    loss_axes.plot(*get_series("loss"), label="training", linewidth=1)
    loss_axes.plot(*get_series("eval_loss"), "o-", label=f"{validation_label}, one mask", markersize=4)
    loss_axes.set(title="Loss", yscale="log")
    loss_axes.yaxis.set_major_formatter("{x:g}")
    loss_axes.yaxis.set_minor_formatter(_DecimalLogFormatter(minor_thresholds=(3, 0.5)))
    for k in (1, 5):
        accuracy_axes.plot(*get_series(f"eval_top{k}", 100), "o-", label=f"top-{k}", markersize=4)
    accuracy_axes.set(title=f"Accuracy on {validation_label}, %")
    for axes in (loss_axes, accuracy_axes):
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
        axes.legend()
    _save_figure(figure, path)


def plot_confusions(confusions: list[tuple[str, str, int]], path: Path) -> None:
    figure = Figure(figsize=(7, 1.2 + 0.28 * len(confusions)), layout="constrained")
    axes = figure.subplots()
    rows = range(len(confusions))
    axes.bar_label(axes.barh(rows, [count for _, _, count in confusions]), fmt="{:,.0f}", padding=3)
    labels = [f"{label}  →  {prediction}" for label, prediction, _ in confusions]
    axes.set_yticks(rows, labels, family="monospace", parse_math=False)
    axes.set(title="Most frequent confusions: label → prediction", xlabel="positions")
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    _save_figure(figure, path)


class _DecimalLogFormatter(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def _save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
