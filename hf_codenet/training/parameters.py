"""Find the hidden matrices, which Muon updates, among a model's parameters."""

from typing import Any

from torch import Tensor

from hf_codenet.errors import UserError

_MATRICES_PER_LAYER = 6
_EMBEDDING_COUNT = 3


def split_parameters(entries: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the trainable hidden matrices, and the other trainable parameters.

    Each entry is a (name, parameter) pair, a parameter, or an optimizer's group of either.
    """
    items: list[Any] = []
    for entry in entries:
        items += entry["params"] if isinstance(entry, dict) else [entry]
    if all(isinstance(item, tuple) for item in items):
        parameters = [parameter for _, parameter in items]
        matrices = [p for name, p in items if p.ndim == 2 and (".dense." in name or ".self." in name)]
    else:
        parameters = items
        matrices = _find_hidden_matrices_by_shape([p for p in parameters if p.ndim == 2])
    matrix_ids = set(map(id, matrices))
    return (
        [matrix for matrix in matrices if matrix.requires_grad],
        [p for p in parameters if p.requires_grad and id(p) not in matrix_ids],
    )


def _find_hidden_matrices_by_shape(matrices: list[Tensor]) -> list[Tensor]:
    """BERT has its embeddings first and its decoder last. Frozen or tied ones are absent."""
    spans = (
        matrices[embedding_count : len(matrices) - decoder_count]
        for embedding_count in range(_EMBEDDING_COUNT + 1)
        for decoder_count in (0, 1)
    )
    matches = [span for span in spans if _has_hidden_shapes(span)]
    if len(matches) != 1:
        raise UserError(
            "`MuonAdamW` cannot identify the hidden matrices among unnamed parameters; pass the model, "
            'as in optimizer_cls_and_kwargs=(MuonAdamW, {"model": model})'
        )
    return matches[0]


def _has_hidden_shapes(matrices: list[Tensor]) -> bool:
    """Each layer has four attention and two feed-forward matrices, and the head has one more."""
    if len(matrices) <= _MATRICES_PER_LAYER:
        return False
    intermediate_size, hidden_size = matrices[4].shape
    square = (hidden_size, hidden_size)
    layer_shapes = [square] * 4 + [(intermediate_size, hidden_size), (hidden_size, intermediate_size)]
    layer_count = len(matrices) // _MATRICES_PER_LAYER
    return [matrix.shape for matrix in matrices] == [*layer_shapes * layer_count, square]
