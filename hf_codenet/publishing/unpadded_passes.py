"""The passes that are exported without an attention mask, for onnxruntime's fastest attention kernel."""

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import BertForMaskedLM
from transformers.models.bert.modeling_bert import BertLayer

from hf_codenet.modeling.forward import (
    apply_layer,
    apply_output_and_feed_forward,
    compute_hidden_states,
    compute_target_logits,
)


def compute_unpadded_target_logits(model: BertForMaskedLM, input_ids: Tensor, positions: Tensor) -> Tensor:
    return compute_target_logits(model, input_ids, None, positions, _apply_fused_layer)


def compute_unpadded_hidden_states(model: BertForMaskedLM, input_ids: Tensor) -> Tensor:
    return compute_hidden_states(model, input_ids, None, _apply_fused_layer)


def _apply_fused_layer(
    layer: BertLayer, targets: Tensor, hidden: Tensor, padding_bias: Tensor | None
) -> Tensor:
    """The fused operator exists only in a graph. Outside an export, this is the reference for that graph."""
    if not torch.compiler.is_exporting():
        return apply_layer(layer, targets, hidden, padding_bias)
    attention = layer.attention.self
    inputs = (
        F.linear(targets, attention.query.weight),
        F.linear(hidden, attention.key.weight),
        F.linear(hidden, attention.value.weight),
        torch.cat([attention.query.bias, attention.key.bias, attention.value.bias]),
    )
    context = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        inputs,
        {"num_heads": attention.num_attention_heads},
        dtype=targets.dtype,
        shape=targets.shape,
        version=1,
    )
    return apply_output_and_feed_forward(layer, context, targets)
