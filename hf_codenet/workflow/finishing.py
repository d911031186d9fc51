"""Turn a run's last checkpoint into a model directory with metrics, a card and a plot."""

import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hf_codenet.constants import METRICS_NAME, MODEL_CARD_NAME, TRAINING_PLOT_NAME, VERSION, TokenizationName
from hf_codenet.corpus.dataset import Corpus
from hf_codenet.corpus.training_record import RUN_FORMAT, RunManifest
from hf_codenet.errors import NoHeldOutDataError
from hf_codenet.evaluation.evaluator import evaluate
from hf_codenet.files import read_json, write_atomically, write_json, write_text
from hf_codenet.modeling.directory import list_model_files
from hf_codenet.publishing.model_card import render_model_card
from hf_codenet.reporting.plots import plot_training_curves
from hf_codenet.tokenization.schemes import get_tokenization
from hf_codenet.workflow.calibrating import write_calibration

logger = logging.getLogger(__name__)

# A source can be a local path, and the other two can be large.
_UNPUBLISHED_TEST_KEYS = ("data", "by_token", "confusions", "comparison", "match_context")


@dataclass(frozen=True)
class TrainingSummary:
    step_count: int
    epoch_count: float
    parameter_count: int
    vocabulary_size: int
    hardware: str


def write_run_artifacts(
    directory: Path, checkpoint: Path, manifest: RunManifest, summary: TrainingSummary, corpus: Corpus
) -> None:
    """Nothing written here contains a local path, since all of it can be pushed."""
    for name in list_model_files(checkpoint):
        with write_atomically(directory / name) as temporary_path:
            shutil.copyfile(checkpoint / name, temporary_path)
    tokenization = manifest.config.tokenization
    if get_tokenization(tokenization).has_spellings:
        write_calibration(directory, corpus)
    test = evaluate_test_split(directory, corpus, tokenization) if manifest.output_options.test else None

    history = read_json(checkpoint / "trainer_state.json")["log_history"]
    validations = [entry for entry in history if "eval_top1" in entry]
    metrics = {
        "format": RUN_FORMAT,
        "version": VERSION,
        "preset": manifest.preset,
        "continued": bool(manifest.base_model_directory),
        **_describe_provenance(manifest),
        "training": {
            "steps": summary.step_count,
            "epochs": round(summary.epoch_count, 2),
            "seconds": round(history[-1]["seconds"], 1) if history else 0,
            "parameters": summary.parameter_count,
            "vocabulary": summary.vocabulary_size,
            "hardware": summary.hardware,
        },
        "validation": {key: validations[-1][f"eval_{key}"] for key in ("top1", "top5", "loss")}
        if validations
        else None,
        "test": test,
        "settings": manifest.config.to_dict(),
        "history": history,
    }
    plot_training_curves(history, not manifest.config.train_on_validation, directory / TRAINING_PLOT_NAME)
    write_card_and_metrics(directory, metrics)


def update_provenance(directory: Path, manifest: RunManifest) -> None:
    """Rewrite the card of a finished run with a new data name or licence."""
    write_card_and_metrics(directory, read_json(directory / METRICS_NAME) | _describe_provenance(manifest))


def evaluate_test_split(
    directory: Path, corpus: Corpus, tokenization: TokenizationName
) -> dict[str, Any] | None:
    try:
        result = evaluate(directory, corpus, split="test", tokenization=tokenization).to_dict()
    except NoHeldOutDataError as error:  # a base model can have been trained on this data
        logger.warning("There is no test figure: %s.", error)
        return None
    return {key: value for key, value in result.items() if key not in _UNPUBLISHED_TEST_KEYS}


def _describe_provenance(manifest: RunManifest) -> dict[str, Any]:
    info = manifest.corpus_info
    data = {
        **asdict(manifest.dataset_metadata),
        "origin": info.origin,
        "sha256": info.sha256,
        "programs": info.program_counts,
    }
    return {"data": data, "license": manifest.output_options.license}


def write_card_and_metrics(directory: Path, metrics: dict[str, Any]) -> None:
    write_text(directory / MODEL_CARD_NAME, render_model_card(metrics))
    write_json(directory / METRICS_NAME, metrics)
