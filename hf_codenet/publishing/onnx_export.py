"""Export to ONNX: the stock model for other programs, and the fast passes for this package."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import safetensors
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn
from transformers import BertForMaskedLM

from hf_codenet.constants import ONNX_DIRECTORY_NAME, WEIGHTS_NAME, StrPath
from hf_codenet.errors import UserError
from hf_codenet.files import expand_path, write_atomically, write_json
from hf_codenet.modeling.directory import find_model_directory
from hf_codenet.modeling.forward import (
    compute_all_position_logits,
    compute_target_logits,
)
from hf_codenet.modeling.onnx_backend import (
    ALL_POSITION_GRAPH_NAME,
    EXPORT_MANIFEST_NAME,
    HIDDEN_STATE_GRAPH_NAME,
    IDS_INPUT,
    MASK_INPUT,
    POSITIONS_INPUT,
    STOCK_GRAPH_NAME,
    TARGET_GRAPH_NAME,
    build_export_manifest,
    open_session,
)
from hf_codenet.modeling.persistence import load_weights
from hf_codenet.publishing.unpadded_passes import (
    compute_unpadded_hidden_states,
    compute_unpadded_target_logits,
)
from hf_codenet.tokenization.tokenizer import load_vocabulary

_STOCK_INPUT_NAMES = ("input_ids", "attention_mask")
_MAX_PROBABILITY_ERROR = 1e-3
# With tied embeddings, the safetensors file has these tensors under the other name only.
_TIED_WEIGHT_NAMES = {
    "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}


def export(model: StrPath) -> dict[str, float]:
    """Write ONNX graphs into the model's `onnx/` directory, after checking each against torch.

    Args:
        model: A local model directory.

    Returns:
        For each graph's path, its maximum absolute error in probability.

    Raises:
        UserError: If the model is invalid, or a graph differs from torch. Nothing is then written.
    """
    if not expand_path(model).is_dir():
        raise UserError(f"{model}: no such model directory")
    directory = find_model_directory(model)
    bert = load_weights(directory).eval()
    bert.set_attn_implementation("eager")
    passes = {
        STOCK_GRAPH_NAME: _ForwardPass(bert, _compute_stock_logits, _STOCK_INPUT_NAMES),
        TARGET_GRAPH_NAME: _ForwardPass(bert, compute_unpadded_target_logits, (IDS_INPUT, POSITIONS_INPUT)),
        HIDDEN_STATE_GRAPH_NAME: _ForwardPass(bert, compute_unpadded_hidden_states, (IDS_INPUT,)),
    }
    if bert.config.num_hidden_layers == 1:
        # Its rows cost so little that one padded batch is faster than a call for each length.
        input_names = IDS_INPUT, MASK_INPUT, POSITIONS_INPUT
        passes[TARGET_GRAPH_NAME] = _ForwardPass(bert, compute_target_logits, input_names)
        function = partial(
            compute_all_position_logits, mask_token_id=load_vocabulary(directory).mask_token_id
        )
        passes[ALL_POSITION_GRAPH_NAME] = _ForwardPass(bert, function, (IDS_INPUT, MASK_INPUT))

    errors = {}
    with write_atomically(directory / ONNX_DIRECTORY_NAME) as temporary_directory:
        temporary_directory.mkdir()
        for name, forward_pass in passes.items():
            session = _write_graph(forward_pass.eval(), temporary_directory / name, directory)
            max_absolute_error = _measure_error(forward_pass, session)
            if not max_absolute_error < _MAX_PROBABILITY_ERROR:
                raise UserError(
                    f"{name} differs from torch by {max_absolute_error:.1e}, so nothing was exported"
                )
            errors[str(directory / ONNX_DIRECTORY_NAME / name)] = max_absolute_error
        write_json(temporary_directory / EXPORT_MANIFEST_NAME, build_export_manifest(directory))
    return errors


class _ForwardPass(nn.Module):
    def __init__(
        self, model: BertForMaskedLM, function: Callable[..., Tensor], input_names: Sequence[str]
    ) -> None:
        super().__init__()
        self.model, self.function, self.input_names = model, function, input_names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self.model, *inputs)

    def build_example(self, batch_size: int, length: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(length)
        input_ids = torch.randint(self.model.config.vocab_size, (batch_size, length), generator=generator)
        attention_mask = torch.arange(length) < (length - torch.arange(batch_size))[:, None].clamp(min=1)
        positions = torch.randint(length, (batch_size, batch_size + 1), generator=generator)
        tensors = {IDS_INPUT: input_ids, MASK_INPUT: attention_mask, POSITIONS_INPUT: positions}
        tensors |= dict(zip(_STOCK_INPUT_NAMES, (input_ids, attention_mask.long())))
        return {name: tensors[name] for name in self.input_names}


def _compute_stock_logits(model: BertForMaskedLM, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    return model(input_ids, attention_mask).logits


def _write_graph(forward_pass: _ForwardPass, path: Path, model_directory: Path) -> Any:
    """Trace and save the pass, and return a session that runs the saved file."""
    graph = _trace(forward_pass)
    if path.name == STOCK_GRAPH_NAME:
        onnx.save(graph, path)
        return onnxruntime.InferenceSession(path)
    write_json(path.with_suffix(".json"), _externalize_weights(graph, model_directory))
    onnx.save(graph, path)
    return open_session(path, model_directory, thread_count=1)


def _trace(forward_pass: _ForwardPass) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example = forward_pass.build_example(3, min(12, forward_pass.model.config.max_position_embeddings))
    axes = tuple({0: "batch", 1: "targets" if name == POSITIONS_INPUT else "length"} for name in example)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            forward_pass,
            tuple(example.values()),
            input_names=list(example),
            output_names=["logits"],
            dynamic_shapes=(axes,),
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # Nodes that read weights are not folded, so that the weights keep their names; onnxruntime folds them.
    optimizer.fold_constants(program.model, should_fold=lambda node: False if _reads_weights(node) else None)
    optimizer.remove_unused_nodes(program.model)
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # the metadata contains local paths
    return program.model_proto


def _reads_weights(node: ir.Node) -> bool:
    return any(value is not None and value.name.startswith("model.") for value in node.inputs)


def _externalize_weights(graph: onnx.ModelProto, model_directory: Path) -> dict[str, str]:
    """Remove each initializer that `model.safetensors` has too, and return its name there."""
    if not (model_directory / WEIGHTS_NAME).is_file():  # sharded weights stay in the graph
        return {}
    with safetensors.safe_open(model_directory / WEIGHTS_NAME, "pt") as file:
        saved_names = {name for name in file.keys() if file.get_slice(name).get_dtype() == "F32"}  # noqa: SIM118
    weight_names = {}
    for initializer in graph.graph.initializer:
        name = initializer.name.removeprefix("model.")
        name = name if name in saved_names else _TIED_WEIGHT_NAMES.get(name, name)
        if name in saved_names:
            weight_names[initializer.name] = name
            onnx.external_data_helper.set_external_data(initializer, WEIGHTS_NAME)
            initializer.ClearField("raw_data")
    return weight_names


@torch.no_grad()
def _measure_error(forward_pass: _ForwardPass, session: Any) -> float:
    """Compare probabilities on shapes other than the traced one."""
    errors = []
    for batch_size, length in ((1, 1), (5, forward_pass.model.config.max_position_embeddings)):
        example = forward_pass.build_example(batch_size, length)
        (logits,) = session.run(None, {name: tensor.numpy() for name, tensor in example.items()})
        expected = forward_pass(*example.values()).softmax(-1)
        errors.append((torch.from_numpy(logits).softmax(-1) - expected).abs().max())
    return float(np.max(errors))
