"""Tabulate finished runs, and plot their validation accuracy against training time."""

import argparse
import json
from pathlib import Path

from common import format_accuracy, format_duration, print_header, print_row
from matplotlib.figure import Figure

import hf_codenet


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    print_header("Run", "Top-1", "Top-5", "Top-1 / top-5, more positions", "Weights", "Training")
    for directory in arguments.runs:
        metrics = json.loads((directory / "metrics.json").read_text())
        # One position per program has half a point of noise. A deep model needs a pass for each one.
        precise = hf_codenet.evaluate(directory, draws=20, all_positions=metrics["settings"]["layers"] == 1)
        device = metrics["training"]["hardware"].partition(",")[0]
        print_row(
            f"`{directory.name}`",
            *(format_accuracy(metrics["test"], name) for name in ("top1", "top5")),
            f"{100 * precise.top1:.2f} / {100 * precise.top5:.2f}",
            f"{(directory / 'model.safetensors').stat().st_size / 1e6:.1f} MB",
            f"{format_duration(metrics['training']['seconds'])}, {device}",
        )
        points = [
            (entry["seconds"], 100 * entry["eval_top1"])
            for entry in metrics["history"]
            if "eval_top1" in entry
        ]
        axes.plot(*zip(*points), "o-", markersize=3, label=f"{directory.name} ({device})")
    if arguments.plot:
        axes.set(xscale="log", xlabel="seconds of training", ylabel="validation top-1, %", ylim=(84, 100))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", loc="lower right")
        figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
