"""Initial weights that train faster than BERT's."""

import math

import torch
from torch import Tensor, nn
from transformers import BertForMaskedLM

_EMBEDDING_SCALE = 0.1
_LOCAL_HEAD_FRACTION = 0.75
_QUERY_KEY_INIT_SCALE = 0.8  # enough to prefer one neighbour, but not to saturate the softmax


@torch.no_grad()
def initialize_weights(model: BertForMaskedLM, scheme: str) -> None:
    """Overwrite BERT's own initialization, unless `scheme` is `bert`."""
    if scheme == "notebook":
        _initialize_as_notebook(model)
    elif scheme != "bert":  # `local`, or the retired `matching` of a stored run
        _initialize_local_heads(model)


def _compute_sinusoids(length: int, frequencies: Tensor) -> Tensor:
    angles = torch.arange(length)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def _initialize_as_notebook(model: BertForMaskedLM) -> None:
    """Keras's default initializers, and the notebook's position embeddings."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
    embeddings = model.bert.embeddings
    length, hidden_size = embeddings.position_embeddings.weight.shape
    embeddings.word_embeddings.weight.uniform_(-0.05, 0.05)
    embeddings.token_type_embeddings.weight.zero_()
    frequencies = 10_000 ** -(torch.arange(0, hidden_size, 2) / hidden_size)
    embeddings.position_embeddings.weight.copy_(_compute_sinusoids(length, frequencies)[:, :hidden_size])
    embeddings.position_embeddings.weight[0] = 0


def _initialize_local_heads(model: BertForMaskedLM) -> None:
    """Point most heads at one neighbour each. From random embeddings, that takes an epoch to learn."""
    embeddings, config = model.bert.embeddings, model.config
    head_size = config.hidden_size // config.num_attention_heads
    frequency_count = config.hidden_size // 4
    position_size = 2 * frequency_count  # positions use half of the dimensions, and words the other half
    frequencies = torch.logspace(math.log10(2.5), math.log10(0.02), frequency_count)
    sinusoids = _compute_sinusoids(config.max_position_embeddings, frequencies)
    embeddings.token_type_embeddings.weight.zero_()
    embeddings.position_embeddings.weight.zero_()
    embeddings.position_embeddings.weight[:, :position_size] = sinusoids * _EMBEDDING_SCALE * 2**0.5
    embeddings.word_embeddings.weight.normal_(std=_EMBEDDING_SCALE)
    embeddings.word_embeddings.weight[:, :position_size] = 0

    stride = max(position_size // head_size, 1)  # each head samples the complete frequency range
    for layer in model.bert.encoder.layer:
        query, key = layer.attention.self.query.weight, layer.attention.self.key.weight
        for head in range(int(config.num_attention_heads * _LOCAL_HEAD_FRACTION)):
            offset = (head // 2 + 1) * (1 if head % 2 else -1)  # -1, 1, -2, 2, ...
            frequency_indices = range(head // 2 % stride, frequency_count, stride)
            for pair_index, frequency_index in zip(range(head_size // 2), frequency_indices):
                # Rotating the query by the offset makes it match the key at that distance.
                angle = offset * frequencies[frequency_index]
                rotation = torch.tensor(
                    [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
                )
                row, column = head * head_size + 2 * pair_index, 2 * frequency_index
                query[row : row + 2, column : column + 2] = rotation * _QUERY_KEY_INIT_SCALE
                key[row : row + 2, column : column + 2] = torch.eye(2) * _QUERY_KEY_INIT_SCALE
