"""The masking recipe, vectorised over a batch."""

import numpy as np

from hf_codenet.ids.programs import round_up
from hf_codenet.ids.vocabulary import Vocabulary
from hf_codenet.settings import Settings

IGNORE = -100  # the label of a position that the loss does not read


def mask(
    ids: np.ndarray, settings: Settings, vocabulary: Vocabulary, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and labels for a padded batch. Special tokens are never targets or replacements."""
    ordinary = ids > vocabulary.unk
    chosen = ordinary & (rng.random(ids.shape, np.float32) < settings.mask_rate)
    values, fate = ids[chosen], rng.random(np.count_nonzero(chosen))
    randoms = rng.integers(vocabulary.unk + 1, vocabulary.mask, len(values))
    values = np.where(fate < settings.mask_share + settings.random_share, randoms, values)
    inputs = ids.copy()
    inputs[chosen] = np.where(fate < settings.mask_share, vocabulary.mask, values)
    return inputs, np.where(chosen if settings.objective == "masked" else ordinary, ids, IGNORE)


def gather_targets(labels: np.ndarray, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's target positions and their labels, padded with positions that are ignored."""
    ignored = labels == IGNORE
    count = round_up(max((~ignored).sum(1).max(), 1), multiple)
    positions = np.argsort(ignored, axis=1, kind="stable")[:, :count]
    return positions, np.take_along_axis(labels, positions, 1)
