import shutil

import pytest
import torch
from transformers import TrainerCallback, TrainingArguments, set_seed

from hf_codenet import (
    CodeMLMTrainer,
    DataCollatorForCodeMLM,
    build_model,
    build_tokenizer,
    evaluate,
    load_corpus,
    train,
)
from tests.helpers import TINY_MODEL_OPTIONS, load_weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


def get_losses(history):
    return [entry["loss"] for entry in history if "loss" in entry]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preset": "every-token"},
        {"layers": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5},
        {"preset": "lexeme", "layers": 2},
    ],
)
def test_cuda_graph_updates_match_cpu(options, tmp_path):
    options = TINY_MODEL_OPTIONS | options | {"max_steps": 30, "precision": "fp32", "test": False}
    cpu, gpu = (train("sample", tmp_path / name, **options, use_cpu=name == "cpu") for name in ("cpu", "gpu"))
    assert get_losses(gpu["history"]) == pytest.approx(get_losses(cpu["history"]), abs=1e-3)
    torch.testing.assert_close(
        load_weights(tmp_path / "gpu"), load_weights(tmp_path / "cpu"), atol=1e-3, rtol=0
    )


def test_trainer_with_stock_arguments_matches_cpu(tmp_path):
    texts = list(load_corpus("sample")["train"]["text"])
    tokenizer = build_tokenizer(texts)
    losses = []
    for use_cpu in (True, False):
        set_seed(0)
        trainer = CodeMLMTrainer(
            build_model(tokenizer, hidden_size=16, heads=2),
            TrainingArguments(tmp_path, max_steps=30, logging_steps=5, learning_rate=0.01, use_cpu=use_cpu),
            DataCollatorForCodeMLM(tokenizer),
            [tokenizer(text) for text in texts],
        )
        trainer.train()
        losses.append(get_losses(trainer.state.log_history))
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)


def test_gpu_run_resumes_on_either_device(tmp_path):
    complete = tmp_path / "uninterrupted"
    train("sample", complete, **TINY_MODEL_OPTIONS, max_steps=20, save_steps=10, precision="fp32", test=False)
    for use_cpu in (True, False):
        directory = tmp_path / str(use_cpu)
        shutil.copytree(complete / "checkpoint-10", directory / "checkpoint-10")
        shutil.copy(complete / "run.json", directory)
        train(output_dir=directory, resume=True, use_cpu=use_cpu)
        torch.testing.assert_close(load_weights(directory), load_weights(complete), atol=1e-3, rtol=0)


@pytest.mark.parametrize("preset", ["tuned", "every-token", "notebook", "lexeme"])
def test_step_does_not_synchronize_device(preset, tmp_path):
    class SyncDetector(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if 10 <= state.global_step < 18 else "default")

    try:
        metrics = train(
            "sample", tmp_path, preset=preset, max_steps=100, test=False, callbacks=[SyncDetector()]
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["training"]["steps"] == 100


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_reaches_float32_accuracy(precision, tmp_path):
    options = {"preset": "every-token", "max_steps": 200, "muon_rate": 0.02, "test": False}
    metrics = train("sample", tmp_path / "mixed", **options, precision=precision)
    train("sample", tmp_path / "fp32", **options, precision="fp32")
    assert metrics["training"]["hardware"] == f"{torch.cuda.get_device_name()}, {precision}"
    mixed, reference = (evaluate(tmp_path / name, all_positions=True).top1 for name in ("mixed", "fp32"))
    assert mixed > reference - 0.02


def test_launcher_cpu_flag_trains_on_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    metrics = train("sample", tmp_path, **TINY_MODEL_OPTIONS, max_steps=5, test=False)
    assert "CPU" in metrics["training"]["hardware"]
