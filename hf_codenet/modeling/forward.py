"""Forward passes over a stock `BertForMaskedLM`'s own modules that compute only the logits that are used.

Shapes: B sequences, L tokens, T targets, N heads of size D, H = N * D hidden size, V vocabulary size.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import BertForMaskedLM
from transformers.models.bert.modeling_bert import BertLayer, BertSelfAttention

_MASKED_ATTENTION_SCORE = -1e9  # its softmax weight is exactly zero
# Padding for the auxiliary key: one position and one channel would do, but even sizes run faster.
_AUXILIARY_POSITIONS = 8
_AUXILIARY_CHANNELS = 2

LayerFunction = Callable[[BertLayer, Tensor, Tensor, Tensor | None], Tensor]


def apply_layer(layer: BertLayer, targets: Tensor, hidden: Tensor, padding_bias: Tensor | None) -> Tensor:
    """Run one encoder layer for the queries `targets` (B, T, H), attending to `hidden` (B, L, H)."""
    attention = layer.attention.self
    query = _split_heads(attention, attention.query(targets))
    key, value = (
        _split_heads(attention, attention.key(hidden)),
        _split_heads(attention, attention.value(hidden)),
    )
    return apply_output_and_feed_forward(
        layer, _compute_attention(attention, query, key, value, padding_bias), targets
    )


def compute_target_logits(
    model: BertForMaskedLM,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    positions: Tensor | None,
    layer_function: LayerFunction = apply_layer,
) -> Tensor:
    """Return the stock model's logits (B, T, V) at `positions` (B, T), or at every position if it is `None`.

    `attention_mask` is boolean, or `None` without padding. `layer_function` can be a compiled `apply_layer`.
    """
    *lower_layers, last_layer = model.bert.encoder.layer
    padding_bias = _build_padding_bias(input_ids, attention_mask)
    if positions is not None and not lower_layers:
        return model.cls(_apply_only_layer(model, input_ids, padding_bias, positions))

    hidden = _embed(model, input_ids)
    for layer in lower_layers:
        hidden = layer_function(layer, hidden, hidden, padding_bias)
    targets = hidden if positions is None else _gather_positions(hidden, positions)
    return model.cls(layer_function(last_layer, targets, hidden, padding_bias))


def compute_hidden_states(
    model: BertForMaskedLM,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    layer_function: LayerFunction = apply_layer,
) -> Tensor:
    """Return the last layer's output (B, L, H)."""
    hidden, padding_bias = _embed(model, input_ids), _build_padding_bias(input_ids, attention_mask)
    for layer in model.bert.encoder.layer:
        hidden = layer_function(layer, hidden, hidden, padding_bias)
    return hidden


def compute_all_position_logits(
    model: BertForMaskedLM, input_ids: Tensor, attention_mask: Tensor, mask_token_id: int
) -> Tensor:
    """For a one-layer model, return the logits (B, L, V) at each position when only that token is masked.

    In one layer, no key or value depends on other tokens. Masking position i therefore only replaces key i
    and value i with those of a mask at i. The original pair gets a weight of exactly zero, and cannot leak.
    """
    (layer,) = model.bert.encoder.layer
    attention = layer.attention.self
    hidden = _embed(model, input_ids)
    mask_hidden = _embed(model, torch.full_like(input_ids[:1], mask_token_id))  # (1, L, H)
    query = _split_heads(attention, attention.query(mask_hidden))
    mask_key = _split_heads(attention, attention.key(mask_hidden))
    mask_value = _split_heads(attention, attention.value(mask_hidden))

    context, mask_weight = _attend_with_replaced_diagonal(
        attention,
        query,
        key=_split_heads(attention, attention.key(hidden)),
        value=_split_heads(attention, attention.value(hidden)),
        diagonal_scores=(query * mask_key).sum(-1, keepdim=True).to(query.dtype),
        attention_mask=attention_mask,
    )
    return model.cls(apply_output_and_feed_forward(layer, context + mask_weight * mask_value, mask_hidden))


def _attend_with_replaced_diagonal(
    attention: BertSelfAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    diagonal_scores: Tensor,
    attention_mask: Tensor,
) -> tuple[Tensor, Tensor]:
    """Attend with `diagonal_scores` (1, L, N, 1) in place of each query's score for its own position.

    Returns the context from the other positions (B, L, N, D), and the diagonal's weight (B, L, N, 1).
    The fused kernel returns no weights, so an auxiliary key and value at index L represent the diagonal.
    Both are 1 in an extra channel, where the query holds its diagonal score and the output gets the weight.
    """
    length, head_size = key.shape[1], attention.attention_head_size
    key_positions = torch.arange(length + _AUXILIARY_POSITIONS, device=key.device)
    is_auxiliary = key_positions == length
    auxiliary_entry = F.pad(
        is_auxiliary[:, None, None].to(query.dtype), (head_size + _AUXILIARY_CHANNELS - 1, 0)
    )
    padding = (0, _AUXILIARY_CHANNELS, 0, 0, 0, _AUXILIARY_POSITIONS)
    key = F.pad(key, padding).add_(auxiliary_entry)
    value = F.pad(value, padding).add_(auxiliary_entry)
    query = torch.cat([F.pad(query, (0, _AUXILIARY_CHANNELS - 1)), diagonal_scores], -1)

    is_padding = ~(F.pad(attention_mask, (0, _AUXILIARY_POSITIONS)) | is_auxiliary)
    is_diagonal = key_positions[:length, None] == key_positions
    bias = _build_attention_bias(is_padding[:, None, None] | is_diagonal, query.dtype)
    output = _compute_attention(attention, query.expand(key.shape[0], -1, -1, -1), key, value, bias)
    return output[..., :head_size], output[..., -1:]


def _apply_only_layer(
    model: BertForMaskedLM, input_ids: Tensor, padding_bias: Tensor | None, positions: Tensor
) -> Tensor:
    """Choose the cheapest of three equal computations for a one-layer model."""
    (layer,) = model.bert.encoder.layer
    attention, embeddings = layer.attention.self, model.bert.embeddings
    use_absorbed_attention = (
        torch.compiler.is_exporting()
        or _is_cpu_bfloat16(
            input_ids, _get_compute_dtype(input_ids)
        )  # few large products beat many small ones
        or positions.shape[1] * attention.num_attention_heads <= attention.all_head_size
    )
    has_embedding_dropout = embeddings.training and embeddings.dropout.p > 0
    if not use_absorbed_attention and input_ids.is_cpu and not has_embedding_dropout:
        return _apply_layer_to_distinct_pairs(model, input_ids, padding_bias, positions)
    hidden = _embed(model, input_ids)
    targets = _gather_positions(hidden, positions)
    if not use_absorbed_attention:
        return apply_layer(layer, targets, hidden, padding_bias)
    context = _compute_absorbed_attention(attention, targets, hidden, padding_bias)
    return apply_output_and_feed_forward(layer, context, targets)


def _apply_layer_to_distinct_pairs(
    model: BertForMaskedLM, input_ids: Tensor, padding_bias: Tensor | None, positions: Tensor
) -> Tensor:
    """In the first layer a key or value depends only on a token and its position, and most pairs repeat."""
    (layer,) = model.bert.encoder.layer
    attention, length = layer.attention.self, input_ids.shape[1]
    pairs, pair_indices = (input_ids * length + torch.arange(length)).unique(return_inverse=True)
    hidden = _embed(model, pairs // length, pairs % length)  # (pair_count, H)
    targets = F.embedding(pair_indices.gather(1, positions), hidden)
    key = _split_heads(attention, F.embedding(pair_indices, attention.key(hidden)))
    value = _split_heads(attention, F.embedding(pair_indices, attention.value(hidden)))
    query = _split_heads(attention, attention.query(targets))
    return apply_output_and_feed_forward(
        layer, _compute_attention(attention, query, key, value, padding_bias), targets
    )


def _compute_absorbed_attention(
    attention: BertSelfAttention, targets: Tensor, hidden: Tensor, padding_bias: Tensor | None
) -> Tensor:
    """Attention for few targets, with the key and value projections applied on the query's side.

    q.(Wx + b) = (qW).x + constant, and sum(p (Wx + b)) = W sum(p x) + b sum(p).
    """
    (B, T, H), N, D = targets.shape, attention.num_attention_heads, attention.attention_head_size
    query = (attention.query(targets) * D**-0.5).view(B * T, N, D).transpose(0, 1)
    query = (query @ attention.key.weight.view(N, D, H)).transpose(0, 1).reshape(B, T * N, H)
    scores = query @ hidden.mT  # (B, T * N, L)
    if padding_bias is not None:
        scores = scores.add_(padding_bias[:, 0])
    weights = attention.dropout(scores.softmax(-1))
    weighted_hidden = (weights @ hidden).view(B * T, N, H).transpose(0, 1)
    context = (weighted_hidden @ attention.value.weight.view(N, D, H).mT).transpose(0, 1)  # (B * T, N, D)
    weight_sums = weights.sum(-1).view(B * T, N, 1) if attention.training and attention.dropout.p else 1
    return (context + weight_sums * attention.value.bias.view(N, D).to(context.dtype)).reshape(B, T, N, D)


def _compute_attention(
    attention: BertSelfAttention, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Tensor:
    """Scaled dot-product attention. Inputs and output have shape (B, length, N, D)."""
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    scale = attention.attention_head_size**-0.5
    # In bfloat16, the fused CPU kernel is four times slower than plain products.
    if _is_cpu_bfloat16(query, query.dtype) or torch.compiler.is_exporting():
        scores = (query * scale).contiguous() @ key.contiguous().mT
        weights = (scores if bias is None else scores.add_(bias)).softmax(-1)
        context = attention.dropout(weights) @ value.contiguous()
    else:
        dropout = attention.dropout.p * attention.training
        context = F.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)
    return context.transpose(1, 2)


def apply_output_and_feed_forward(layer: BertLayer, context: Tensor, residual: Tensor) -> Tensor:
    attention_output = layer.attention.output(context.flatten(2), residual)
    return layer.output(layer.intermediate(attention_output), attention_output)


def _embed(model: BertForMaskedLM, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
    embeddings = model.bert.embeddings
    position_table = embeddings.position_embeddings.weight + embeddings.token_type_embeddings.weight[0]
    if position_ids is None:
        position_embeddings = position_table[: input_ids.shape[1]]
    else:
        position_embeddings = F.embedding(position_ids, position_table)
    words = embeddings.word_embeddings
    summed = F.embedding(input_ids, words.weight, words.padding_idx).add_(position_embeddings)
    # On a GPU, autocast's LayerNorm returns float32 for any input, so a cast would only lose precision.
    return embeddings.dropout(
        embeddings.LayerNorm(summed.to(_get_compute_dtype(input_ids)) if summed.is_cpu else summed)
    )


def _gather_positions(hidden: Tensor, positions: Tensor) -> Tensor:
    return hidden.gather(1, positions[..., None].expand(-1, -1, hidden.shape[2]))


def _split_heads(attention: BertSelfAttention, states: Tensor) -> Tensor:
    """(B, L, H) to (B, L, N, D)."""
    return states.unflatten(-1, (attention.num_attention_heads, attention.attention_head_size))


def _build_padding_bias(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor | None:
    if attention_mask is None:
        return None
    return _build_attention_bias(~attention_mask, _get_compute_dtype(input_ids))[:, None, None]


def _build_attention_bias(is_masked: Tensor, dtype: torch.dtype) -> Tensor:
    return is_masked.to(dtype) * max(_MASKED_ATTENTION_SCORE, torch.finfo(dtype).min / 2)


def _get_compute_dtype(tensor: Tensor) -> torch.dtype:
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32


def _is_cpu_bfloat16(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.is_cpu and dtype == torch.bfloat16
