"""Train a model like the shipped one, in one run on a GPU, and install it in the package.

Run the command again to resume. Afterwards, run fit_matching_weights.py, fit_check_weights.py and
measure_pipelines.py.
"""

import argparse
import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

import hf_codenet
from hf_codenet.configuration import PRESETS
from hf_codenet.constants import (
    METRICS_NAME,
    MODEL_CARD_NAME,
    ONNX_DIRECTORY_NAME,
    PRETRAINED_DIRECTORY,
    TRAINING_PLOT_NAME,
)
from hf_codenet.corpus.training_record import write_training_record
from hf_codenet.evaluation.predictions import EncodedRows
from hf_codenet.files import read_json
from hf_codenet.modeling.directory import list_model_files
from hf_codenet.modeling.onnx_backend import STOCK_GRAPH_NAME
from hf_codenet.tokenization.schemes import LEXEME_TOKENIZATION
from hf_codenet.tokenization.tokenizer import load_vocabulary, save_tokenizer
from hf_codenet.workflow.finishing import evaluate_test_split, write_card_and_metrics

JUDGE_LICENSE = "most judge programs carry no licence to redistribute, and none is included here"
DATA_DESCRIPTION = {
    "name": "C from Debian source packages and online-judge programs",
    "license": f"see below for the packages; {JUDGE_LICENSE}",
}
# About two billion lexemes.
TRAINING_OPTIONS = {
    "preset": "lexeme",
    "batch_size": 256,
    "max_steps": 38_000,
    "mask_rate": 0.2,
    "learning_rate": 0.002,
    "muon_rate": 0.004,
}
INVERSE_TEMPERATURES = np.arange(0.7, 1.1, 0.01)


def fit_inverse_temperature(model_directory, table):
    """Return the factor for the logits that gives single masks in `table` the least loss."""
    model = hf_codenet.load_model(model_directory)
    encoded = EncodedRows.from_table(table, model.vocabulary, LEXEME_TOKENIZATION, model.max_length)
    targets = encoded.select_targets(np.arange(len(table)), encoded.draw_positions(1, seed=0))
    windows, positions = encoded.get_windows(targets, model.max_length)
    original_ids = windows.ids[windows.start_offsets + positions]
    losses = np.zeros(len(INVERSE_TEMPERATURES))
    for batch in model.predict_positions(windows, positions, tokenization=LEXEME_TOKENIZATION):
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


def copy_model(run_directory, corpus, base_model_directory):
    """Replace the packaged model. The record lets `evaluate` exclude the programs that it was trained on."""
    write_training_record(PRETRAINED_DIRECTORY, corpus, base_model_directory=base_model_directory)
    shutil.rmtree(PRETRAINED_DIRECTORY / ONNX_DIRECTORY_NAME, ignore_errors=True)
    for name in (*list_model_files(run_directory), TRAINING_PLOT_NAME):
        shutil.copyfile(run_directory / name, PRETRAINED_DIRECTORY / name)
    save_tokenizer(
        load_vocabulary(run_directory), PRETRAINED_DIRECTORY, PRESETS["lexeme"].max_position_embeddings
    )


def export_model(directory):
    hf_codenet.export(directory)
    (directory / ONNX_DIRECTORY_NAME / STOCK_GRAPH_NAME).unlink()  # a second copy of the weights


def install_model(run_directory, corpus, packages_path, earlier_training):
    """The trained model is overconfident on a single mask, so it is calibrated before it is tested."""
    metrics = read_json(run_directory / METRICS_NAME)
    factor = fit_inverse_temperature(run_directory, corpus.get_table("validation"))
    copy_model(run_directory, corpus, PRETRAINED_DIRECTORY if metrics["continued"] else None)
    scale_logits(PRETRAINED_DIRECTORY, factor)
    export_model(PRETRAINED_DIRECTORY)

    metrics["test"] = evaluate_test_split(PRETRAINED_DIRECTORY, corpus, "lexeme")
    metrics["license"] = "apache-2.0"
    metrics["data"] |= DATA_DESCRIPTION | {
        "sha256": corpus.report.sha256,
        "programs": corpus.report.program_counts,
        "packages": json.loads(packages_path.read_text()),
    }
    metrics["training"] |= {"earlier_training": earlier_training, "logit_scale": factor}
    write_shipped_card(metrics)


def write_shipped_card(metrics):
    write_card_and_metrics(PRETRAINED_DIRECTORY, metrics)
    shutil.copyfile(PRETRAINED_DIRECTORY / MODEL_CARD_NAME, Path(__file__).parents[1] / "model_card.md")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training_data", type=Path, help="the output of build_training_data.py")
    parser.add_argument(
        "--run", type=Path, default=Path("runs/pretrained"), help="a finished run is only installed"
    )
    parser.add_argument(
        "--earlier-training", help="for a run that continued the shipped model: the card's account of that"
    )
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_codenet").setLevel(logging.INFO)

    corpus = hf_codenet.load_corpus(arguments.training_data / "mixture", tokenization="lexeme")
    if not (arguments.run / METRICS_NAME).is_file():
        hf_codenet.train(corpus, arguments.run, resume=True, test=False, **TRAINING_OPTIONS)
    install_model(
        arguments.run, corpus, arguments.training_data / "packages.json", arguments.earlier_training
    )


if __name__ == "__main__":
    main()
