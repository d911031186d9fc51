"""Run the exported passes on onnxruntime, which starts in a tenth of torch's time."""

import logging
import threading
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hf_codenet.constants import CONFIG_NAME, ONNX_DIRECTORY_NAME, WEIGHTS_NAME
from hf_codenet.errors import UserError
from hf_codenet.files import read_json, validate_format
from hf_codenet.hardware import get_physical_core_count
from hf_codenet.modeling.directory import compute_model_fingerprint

logger = logging.getLogger(__name__)

EXPORT_FORMAT = 2  # in format 1, every graph takes an attention mask
STOCK_GRAPH_NAME = "model.onnx"
EXPORT_MANIFEST_NAME = "export.json"
TARGET_GRAPH_NAME = "at_targets.onnx"
ALL_POSITION_GRAPH_NAME = "everywhere.onnx"
HIDDEN_STATE_GRAPH_NAME = "hidden_states.onnx"
IDS_INPUT, MASK_INPUT, POSITIONS_INPUT = "ids", "real", "positions"
_ARCHITECTURE_KEYS = (
    "dtype",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "layer_norm_eps",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "type_vocab_size",
    "vocab_size",
)


def build_export_manifest(directory: Path) -> dict[str, Any]:
    return {"format": EXPORT_FORMAT, "fingerprint": compute_model_fingerprint(directory)}


def is_export_current(directory: Path, fingerprint: str | None = None) -> bool:
    """Return whether the model has graphs that were traced from its current files."""
    path = directory / ONNX_DIRECTORY_NAME / EXPORT_MANIFEST_NAME
    if not path.is_file():
        return False
    manifest = read_json(path)
    validate_format(path, manifest, EXPORT_FORMAT)
    is_current = manifest.get("fingerprint") == (fingerprint or compute_model_fingerprint(directory))
    if not is_current:
        logger.warning(
            "%s changed after its export, which is ignored; run `hf-codenet export` again.", directory
        )
    return is_current


def has_architecture(config: dict[str, Any], directory: Path) -> bool:
    """Return whether the encoder of `config` computes the same graph as that in `directory`."""
    stored_config = read_json(directory / CONFIG_NAME)
    return all(config.get(key) == stored_config.get(key) for key in _ARCHITECTURE_KEYS)


def list_export_files(directory: Path) -> list[str]:
    """Return the files of a current export, relative to the model's directory."""
    graphs = [Path(name) for name in (TARGET_GRAPH_NAME, ALL_POSITION_GRAPH_NAME, HIDDEN_STATE_GRAPH_NAME)]
    names = [
        STOCK_GRAPH_NAME,
        *graphs,
        *(graph.with_suffix(".json") for graph in graphs),
        EXPORT_MANIFEST_NAME,
    ]
    paths = [f"{ONNX_DIRECTORY_NAME}/{name}" for name in names] if is_export_current(directory) else []
    return [path for path in paths if (directory / path).is_file()]


class OnnxBackend:
    def __init__(
        self, directory: Path, graph_directory: Path, layer_count: int, thread_count: int | None = None
    ) -> None:
        self._directory, self._graph_directory = directory, graph_directory
        # A small batch fits in the cache, but with one layer the cost of each call matters more.
        self.max_batch_tokens = 1024 if layer_count == 1 else 512
        self.concurrent_batch_count = thread_count or get_physical_core_count()
        self._sessions: dict[tuple[str, int], Any] = {}
        self._session_lock = threading.Lock()

    def compute_target_logits(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, positions: np.ndarray, is_concurrent: bool
    ) -> np.ndarray:
        return self._run(TARGET_GRAPH_NAME, is_concurrent, input_ids, attention_mask, positions)

    def compute_all_position_logits(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, is_concurrent: bool
    ) -> np.ndarray:
        return self._run(ALL_POSITION_GRAPH_NAME, is_concurrent, input_ids, attention_mask)

    def compute_hidden_states(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, is_concurrent: bool
    ) -> np.ndarray:
        return self._run(HIDDEN_STATE_GRAPH_NAME, is_concurrent, input_ids, attention_mask)

    def _run(self, graph_name: str, is_concurrent: bool, *arrays: np.ndarray) -> np.ndarray:
        session = self._get_session(graph_name, 1 if is_concurrent else self.concurrent_batch_count)
        inputs = dict(zip((IDS_INPUT, MASK_INPUT, POSITIONS_INPUT), arrays))
        if any(graph_input.name == MASK_INPUT for graph_input in session.get_inputs()):
            return session.run(None, inputs)[0]
        return _run_without_padding(session, inputs)

    def _get_session(self, graph_name: str, thread_count: int) -> Any:
        with self._session_lock:
            if (graph_name, thread_count) not in self._sessions:
                path = self._graph_directory / graph_name
                self._sessions[graph_name, thread_count] = open_session(path, self._directory, thread_count)
        return self._sessions[graph_name, thread_count]


def _run_without_padding(session: Any, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Run a graph that takes no attention mask on the rows of each length."""
    lengths, padded_length = inputs.pop(MASK_INPUT).sum(1), inputs[IDS_INPUT].shape[1]
    if lengths.min() == padded_length:
        return session.run(None, inputs)[0]
    output_shape = *inputs.get(POSITIONS_INPUT, inputs[IDS_INPUT]).shape, session.get_outputs()[0].shape[-1]
    outputs = np.zeros(output_shape, np.float32)
    for length in np.unique(lengths):
        rows = {name: array[lengths == length] for name, array in inputs.items()}
        (output,) = session.run(None, rows | {IDS_INPUT: rows[IDS_INPUT][:, :length]})
        outputs[lengths == length, : output.shape[1]] = output
    return outputs


def open_session(graph_path: Path, model_directory: Path, thread_count: int) -> Any:
    """Open a graph without weights. The JSON file beside it names each weight in the safetensors file."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    options.enable_mem_pattern = False  # it would keep a memory plan for every input shape
    try:
        weight_names = read_json(graph_path.with_suffix(".json"))
        weights = safetensors.numpy.load_file(model_directory / WEIGHTS_NAME) if weight_names else {}
        weights |= {f"bert.{name}": array for name, array in weights.items()}  # a `BertModel` has no prefix
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(weights[name]) for name in weight_names.values()]
        options.add_external_initializers(list(weight_names), values)
        # The fused kernel for a residual sum and its LayerNorm takes twice as long as the separate ones.
        return onnxruntime.InferenceSession(
            graph_path, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )
    except Exception as error:  # onnxruntime's errors have no common base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{graph_path} is missing or damaged ({reason}); run `hf-codenet export` again"
        ) from error
