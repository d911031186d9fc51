import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from transformers import BertForMaskedLM

import hf_codenet
from hf_codenet.modeling.onnx_backend import OnnxBackend
from hf_codenet.modeling.torch_backend import TorchBackend
from tests.helpers import snapshot_directory


@pytest.fixture(scope="module")
def exported_directory(one_layer_model_directory, tmp_path_factory):
    directory = shutil.copytree(one_layer_model_directory, tmp_path_factory.mktemp("exported") / "my model é")
    hf_codenet.export(directory)
    return directory


def test_stock_graph_accepts_any_batch_and_length(exported_directory):
    session = onnxruntime.InferenceSession(exported_directory / "onnx/model.onnx")
    reference = BertForMaskedLM.from_pretrained(exported_directory)
    for shape in ((1, 3), (7, 200)):
        input_ids, attention_mask = torch.randint(2, 50, shape), torch.ones(shape, dtype=torch.long)
        (logits,) = session.run(
            None, {"input_ids": input_ids.numpy(), "attention_mask": attention_mask.numpy()}
        )
        np.testing.assert_allclose(logits, reference(input_ids, attention_mask).logits.detach(), atol=1e-3)


def test_export_scores_as_torch_and_contains_no_path(
    exported_directory, one_layer_model_directory, sample_sources
):
    assert isinstance(hf_codenet.load_model(exported_directory).backend, OnnxBackend)
    text = "".join(sample_sources[:30])  # enough batches to run them concurrently
    (actual,), (expected,) = (
        hf_codenet.score(text, model) for model in (exported_directory, one_layer_model_directory)
    )
    np.testing.assert_allclose(actual.scores.log_probabilities, expected.scores.log_probabilities, atol=1e-3)
    assert (
        exported_directory / "onnx/everywhere.onnx"
    ).stat().st_size < 50_000  # no second copy of the weights
    for data in filter(None, snapshot_directory(exported_directory / "onnx").values()):
        assert b"site-packages" not in data and str(Path(hf_codenet.__file__).parent).encode() not in data


def test_export_command_handles_lexeme_model_and_keeps_other_files(
    lexeme_model_directory, sample_sources, run_cli, tmp_path
):
    directory = shutil.copytree(lexeme_model_directory, tmp_path / "model")
    (directory / "onnx").mkdir()
    (directory / "onnx/notes.txt").write_text("mine")
    errors = json.loads(run_cli("export", "--model", directory, "--json").stdout)
    assert [Path(path).name for path in errors] == [
        "model.onnx",
        "at_targets.onnx",
        "hidden_states.onnx",
    ] and max(errors.values()) < 1e-4
    assert (directory / "onnx/notes.txt").read_text() == "mine"
    actual, expected = (
        {f.start: f.probability for f in hf_codenet.check(sample_sources[0], model, threshold=0).findings}
        for model in (directory, lexeme_model_directory)
    )
    assert actual == pytest.approx(expected, abs=1e-4) and actual


def test_stale_export_is_ignored(exported_directory, tmp_path, caplog):
    directory = shutil.copytree(exported_directory, tmp_path / "model")
    weights = bytearray((directory / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (directory / "model.safetensors").write_bytes(weights)
    assert (
        isinstance(hf_codenet.load_model(directory).backend, TorchBackend)
        and "hf-codenet export" in caplog.text
    )


@pytest.mark.parametrize("name", ["at_targets.onnx", "at_targets.json"])
def test_truncated_or_missing_graph_gets_one_message(name, exported_directory, run_cli, tmp_path):
    path = shutil.copytree(exported_directory, tmp_path / "model") / "onnx" / name
    for damage in (lambda: path.write_bytes(path.read_bytes()[:500]), path.unlink):
        damage()
        result = run_cli("fill", "int [mask];", "--model", tmp_path / "model")
        assert result.status == 2 and "at_targets.onnx is missing or damaged" in result.stderr
