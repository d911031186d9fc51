"""Train the shipped model and install it in the package. Run the command again to resume."""

import argparse
import json
import logging
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

import hf_codenet
from hf_codenet.constants import (
    METRICS_NAME,
    MODEL_CARD_NAME,
    PRETRAINED_DIRECTORY,
    TRAINING_HASHES_NAME,
    TRAINING_PLOT_NAME,
)
from hf_codenet.corpus.loading import CorpusLoader
from hf_codenet.evaluation.predictions import EncodedRows
from hf_codenet.files import read_json
from hf_codenet.modeling.directory import list_model_files
from hf_codenet.modeling.onnx_backend import ONNX_DIRECTORY_NAME
from hf_codenet.publishing.onnx_export import STOCK_GRAPH_NAME
from hf_codenet.workflow.finishing import evaluate_test_split, write_card_and_metrics

JUDGE_LICENSE = "most judge programs carry no licence to redistribute, and none is included here"
LEXEME_MODEL_OPTIONS = {
    "preset": "lexeme",
    "learning_rate": 0.002,
    "muon_rate": 0.004,
    "warmup_steps": 100,
    "data_name": "C from Debian source packages and online-judge programs",
    "data_license": f"see below for the packages; {JUDGE_LICENSE}",
}
WIDE_STAGE_OPTIONS = {
    "hidden_size": 192,
    "heads": 6,
    "batch_size": 64,
    "mask_rate": 0.2,
    "lr_scheduler_type": "constant",
    "eval_steps": 0.5,
    "save_steps": 250,
}
# (max_steps, learning_rate). The rates approximate a plateau and one linear decay.
WIDE_STAGE_RATES = [
    (3_200, 0.002),
    (3_100, 0.002),
    (3_000, 0.002),
    (3_100, 0.002),
    (2_900, 0.0016),
    (2_200, 0.0013),
    (1_850, 0.001),
    (2_200, 0.0008),
    (2_500, 0.00055),
    (1_500, 0.00035),
    (600, 0.0002),
]
FINAL_STAGE_OPTIONS = {
    "max_steps": 400,
    "learning_rate": 0.00015,
    "muon_rate": 0.0003,
    "lr_scheduler_type": "linear",
    "warmup_steps": 20,
}
# Each stage continues the one before it, and the first continues a run of the `best` preset.
LEXEME_STAGES = [
    {"max_steps": 14_500, "batch_size": 16, "learning_rate": 0.003},
    {"max_steps": 5_000, "batch_size": 32, "layers": 6, "lr_scheduler_type": "constant", "mask_rate": 0.2},
    {"max_steps": 3_500, "batch_size": 32},
    *[
        WIDE_STAGE_OPTIONS | {"max_steps": steps, "learning_rate": rate, "muon_rate": 2 * rate}
        for steps, rate in WIDE_STAGE_RATES
    ],
    WIDE_STAGE_OPTIONS | FINAL_STAGE_OPTIONS,
]
INVERSE_TEMPERATURES = np.arange(0.7, 1.1, 0.01)

train = partial(hf_codenet.train, resume=True, license="apache-2.0")


def fit_inverse_temperature(model_directory, table):
    """Return the factor for the logits that gives single masks in `table` the least loss."""
    model = hf_codenet.load_model(model_directory)
    encoded = EncodedRows.from_table(table, model.vocabulary, "lexeme", model.max_length)
    targets = encoded.select_targets(np.arange(len(table)), encoded.draw_positions(1, seed=0))
    windows, positions = encoded.get_windows(targets, model.max_length)
    original_ids = windows.ids[windows.start_offsets + positions]
    losses = np.zeros(len(INVERSE_TEMPERATURES))
    for batch in model.predict_positions(windows, positions, tokenization="lexeme"):
        label_logits = batch.get_log_probabilities(batch.to_token_ids(original_ids[batch.target_indices]))
        for index, factor in enumerate(INVERSE_TEMPERATURES.tolist()):
            normalizers = np.log(np.exp(factor * batch.log_probabilities).sum(1))
            losses[index] += (normalizers - factor * label_logits).sum()
    return round(float(INVERSE_TEMPERATURES[losses.argmin()]), 2)


def scale_logits(model_directory, factor):
    """Scale the input and bias of the decoder, whose weight can be tied to the embeddings."""
    weights_path = model_directory / "model.safetensors"
    weights = safetensors.numpy.load_file(weights_path)
    for name in weights:
        if re.fullmatch(r"cls\.predictions\.(transform\.LayerNorm\..*|(decoder\.)?bias)", name):
            weights[name] = weights[name] * factor
    safetensors.numpy.save_file(weights, weights_path, {"format": "pt"})


def copy_model(run_directory, target_directory):
    """Replace the packaged model. The hashes let `evaluate` exclude the programs that it was trained on."""
    shutil.rmtree(target_directory, ignore_errors=True)
    target_directory.mkdir(parents=True)
    for name in (*list_model_files(run_directory), TRAINING_PLOT_NAME, TRAINING_HASHES_NAME):
        shutil.copyfile(run_directory / name, target_directory / name)


def export_model(directory):
    hf_codenet.export(directory)
    (directory / ONNX_DIRECTORY_NAME / STOCK_GRAPH_NAME).unlink()  # a second copy of the weights


def install_model(run_directory, data, packages_path):
    """The trained model is overconfident on a single mask, so it is calibrated before it is tested."""
    corpus = CorpusLoader(tokenization="lexeme").load(data)
    factor = fit_inverse_temperature(run_directory, corpus.get_table("validation"))
    copy_model(run_directory, PRETRAINED_DIRECTORY)
    scale_logits(PRETRAINED_DIRECTORY, factor)
    export_model(PRETRAINED_DIRECTORY)

    metrics = read_json(run_directory / METRICS_NAME)
    metrics["test"] = evaluate_test_split(PRETRAINED_DIRECTORY, corpus, "lexeme")
    metrics["data"]["packages"] = json.loads(packages_path.read_text())
    metrics["training"] |= {
        "earlier_steps": [stage["max_steps"] for stage in LEXEME_STAGES[:-1]],
        "logit_scale": factor,
    }
    write_card_and_metrics(PRETRAINED_DIRECTORY, metrics)
    shutil.copyfile(PRETRAINED_DIRECTORY / MODEL_CARD_NAME, Path(__file__).parents[1] / "model_card.md")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge_c", help="judge-c.tar.gz, for the first run, on class tokens")
    parser.add_argument("--training-data", type=Path, required=True, help="from build_training_data.py")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to train (default: runs)")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_codenet").setLevel(logging.INFO)

    data, model_directory = arguments.training_data / "mixture", arguments.runs / "best"
    train(arguments.judge_c, model_directory, preset="best")
    for index, stage in enumerate(LEXEME_STAGES):
        run_directory, options = arguments.runs / f"lexeme-{index}", LEXEME_MODEL_OPTIONS | stage
        train(data, run_directory, from_model=model_directory, seed=index, test=False, **options)
        model_directory = run_directory
    install_model(model_directory, data, arguments.training_data / "packages.json")


if __name__ == "__main__":
    main()
