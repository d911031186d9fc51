"""Make a trained model deeper or wider, so that training can continue from what it has learned."""

import copy

import torch
from torch import Tensor, nn
from transformers import BertForMaskedLM
from transformers.models.bert.modeling_bert import BertLayer, BertSelfAttention

from hf_codenet.configuration import TrainingConfig


def grow_model(model: BertForMaskedLM, config: TrainingConfig) -> BertForMaskedLM:
    """Return `model` with the sizes of `config`, none of which may be smaller than its own."""
    widths = (config.num_attention_heads, config.intermediate_size)
    if widths != (model.config.num_attention_heads, model.config.intermediate_size):
        model = widen_model(model, *widths)
    deepen_model(model, config.num_hidden_layers)
    return model


@torch.no_grad()
def deepen_model(model: BertForMaskedLM, layer_count: int) -> None:
    """Insert copies of evenly spaced layers until there are `layer_count`, without changing the output."""
    layers = model.bert.encoder.layer
    base_count, added_count = len(layers), layer_count - len(layers)
    for added_index in reversed(range(added_count)):
        index = (added_index + 1) * base_count // (added_count + 1)
        input_norm = layers[index - 1].output.LayerNorm if index else model.bert.embeddings.LayerNorm
        layers.insert(index, _copy_as_identity(layers[index], input_norm))
    model.config.num_hidden_layers = len(layers)


@torch.no_grad()
def widen_model(base_model: BertForMaskedLM, head_count: int, intermediate_size: int) -> BertForMaskedLM:
    """Return a model with more heads of the same size and more feed-forward units, and similar output.

    Weights that read the hidden state keep their random values for new dimensions, heads and units, and
    weights that write it start without any effect from them. If both were zero, neither would get a gradient.
    The queries and keys of new heads are the exception: they are copied from trained heads.
    """
    config, base_size = copy.deepcopy(base_model.config), base_model.config.hidden_size
    config.hidden_size = base_size // config.num_attention_heads * head_count
    config.num_attention_heads, config.intermediate_size = head_count, intermediate_size
    model = BertForMaskedLM(config)
    for name, parameter in model.named_parameters():
        base_parameter = base_model.get_parameter(name)
        parameter[tuple(map(slice, base_parameter.shape))] = base_parameter

    # A new dimension holds the mean of the others, which LayerNorm maps to zero.
    for name, module in model.bert.named_modules():
        if isinstance(module, nn.Embedding):
            _pad_with_mean(module.weight.T, base_size)
        elif isinstance(module, nn.LayerNorm):
            _pad_with_mean(module.bias, base_size)
            module.weight.mul_((base_size / config.hidden_size) ** 0.5)  # the padding lowers the variance
        elif isinstance(module, nn.Linear) and name.endswith("output.dense"):
            module.weight[:, base_model.bert.get_submodule(name).in_features :] = 0
            _pad_with_mean(module.weight, base_size)
            _pad_with_mean(module.bias, base_size)

    # An activation precedes the head's LayerNorm, so only copies of its units keep the mean and variance.
    transform, unit_indices = model.cls.predictions.transform, torch.arange(config.hidden_size) % base_size
    for parameter in transform.dense.parameters():
        parameter.copy_(parameter[unit_indices])
    for parameter in transform.LayerNorm.parameters():
        parameter[base_size:] = 0

    for layer in model.bert.encoder.layer:
        _copy_attention_patterns(layer.attention.self, base_size)
    return model


def _copy_as_identity(layer: BertLayer, input_norm: nn.LayerNorm) -> BertLayer:
    """Return a copy of `layer` to insert after `input_norm`, whose scale and shift move into the copy.

    With zero output projections a layer only normalizes, which leaves a normalized input unchanged.
    """
    inserted = copy.deepcopy(layer)
    inserted.attention.self.config = layer.attention.self.config  # shared with the model
    for projection in (inserted.attention.output.dense, inserted.output.dense):
        projection.weight.zero_()
        projection.bias.zero_()
    # Without the scale and shift that they were trained on, the heads would attend almost uniformly.
    attention = inserted.attention.self
    for projection in (attention.query, attention.key, attention.value):
        _fold_affine(input_norm, projection)
    _fold_affine(inserted.attention.output.LayerNorm, inserted.intermediate.dense)
    inserted.attention.output.LayerNorm.reset_parameters()
    inserted.output.LayerNorm.load_state_dict(input_norm.state_dict())
    input_norm.reset_parameters()
    return inserted


def _fold_affine(norm: nn.LayerNorm, linear: nn.Linear) -> None:
    """Make `linear` apply the scale and shift of `norm` to its input."""
    linear.bias.add_(linear.weight @ norm.bias)
    linear.weight.mul_(norm.weight)


def _copy_attention_patterns(attention: BertSelfAttention, base_size: int) -> None:
    """Give the added heads the queries and keys of the last trained heads.

    A randomly initialized head attends uniformly, and beside trained heads it stays uniform in training.
    The last heads are copied because the first ones are initialized to attend to one fixed neighbour.
    """
    source_rows = torch.arange(base_size - attention.all_head_size, 0) % base_size
    for parameter in (*attention.query.parameters(), *attention.key.parameters()):
        parameter[base_size:] = parameter[source_rows]


def _pad_with_mean(tensor: Tensor, base_size: int) -> None:
    tensor[base_size:] = tensor[:base_size].mean(0)
