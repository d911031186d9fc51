"""The version, packaged data, file names and input limits."""

import os
from pathlib import Path
from typing import Literal

VERSION = "0.3.0"

StrPath = str | os.PathLike[str]
TokenizationName = Literal["class", "lexeme"]

DATA_DIRECTORY = Path(__file__).parent / "data"
PRETRAINED_DIRECTORY = DATA_DIRECTORY / "pretrained"
SAMPLE_PATH = DATA_DIRECTORY / "sample.jsonl"

CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
WEIGHTS_INDEX_NAME = "model.safetensors.index.json"
TOKENIZER_NAME = "tokenizer.json"
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
MODEL_CARD_NAME = "README.md"
CALIBRATION_NAME = "calibration.json"
ONNX_DIRECTORY_NAME = "onnx"
METRICS_NAME = "metrics.json"
TRAINING_PLOT_NAME = "training.png"
CONFUSIONS_PLOT_NAME = "confusions.png"
# These two describe private data, so they are never pushed.
RUN_MANIFEST_NAME = "run.json"
TRAINING_HASHES_NAME = "training-hashes.npy"

IGNORE_INDEX = -100  # the label of a position that the loss ignores

MAX_FILE_BYTES = 16 << 20  # SQLite's amalgamation is 9 MB
MAX_LINE_LENGTH = 32 << 20
MAX_MASK_COUNT = 1_000
MAX_REPAIR_BYTES = 128 << 10
MAX_TEST_BYTES = 4 << 20
# An archive may expand to MAX_UNPACKED_BYTES plus MAX_UNPACKED_RATIO times its size. C compresses 20:1.
MAX_UNPACKED_BYTES = 1 << 30
MAX_UNPACKED_RATIO = 200


def pretrained_path() -> str:
    """Return the directory of the lexeme model that ships with the package."""
    return str(PRETRAINED_DIRECTORY)
