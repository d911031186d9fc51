"""Give a finished lexeme model its own default threshold for `check`."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.ranking import EditRanker
from hf_codenet.constants import SAMPLE_PATH
from hf_codenet.corpus.dataset import Corpus
from hf_codenet.corpus.tables import DEFAULT_COLUMN
from hf_codenet.modeling.loading import load_model

_MAX_FLAGGED_FRACTION = 0.08
_MAX_PROGRAM_COUNT = 100
_MAX_THRESHOLD = 0.99


def write_calibration(directory: Path, corpus: Corpus) -> None:
    """Raise the threshold until few correct programs are flagged, in the validation split and elsewhere.

    A model that is continued on one course's solutions finds other programs stranger than it did. The
    packaged sample stands for those. The weights describe people's mistakes, so they stay as they were.
    """
    model = load_model(directory)
    validation = corpus.get_table("validation")[DEFAULT_COLUMN].drop_null()
    validation_texts = validation.take(_spread_indices(len(validation))).to_pylist()
    sample_lines = SAMPLE_PATH.read_text().splitlines()
    sample_texts = [json.loads(sample_lines[index])["code"] for index in _spread_indices(len(sample_lines))]
    threshold, ranker = model.calibration.threshold, EditRanker(model)
    for texts in filter(None, (validation_texts, sample_texts)):
        probabilities = ranker.compute_top_probabilities(list(map(LexedSource, texts)), threshold)
        highest_unflagged = sorted(probabilities, reverse=True)[int(_MAX_FLAGGED_FRACTION * len(texts))]
        threshold = max(threshold, min(math.floor(100 * highest_unflagged + 1) / 100, _MAX_THRESHOLD))
    replace(model.calibration, threshold=threshold).save(directory)


def _spread_indices(count: int) -> np.ndarray:
    sample_size = min(count, _MAX_PROGRAM_COUNT)
    return np.arange(sample_size) * count // max(sample_size, 1)
