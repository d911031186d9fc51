import copy
import shutil

import pytest
import torch
from transformers import TrainerCallback, TrainingArguments, set_seed

from hf_codenet import (
    CodeMLMTrainer,
    DataCollatorForCodeMLM,
    MuonAdamW,
    build_model,
    build_tokenizer,
    evaluate,
    load_corpus,
    train,
)
from hf_codenet.hardware import get_physical_core_count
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
        {"preset": "lexeme", "layers": 1, "batch_size": 130, "max_length": 64, "dataloader_num_workers": 0},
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


def test_changes_by_callback_reach_cuda_graph_steps(tmp_path):
    class ChangeModel(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step in (8, 12):
                model.bert.embeddings.requires_grad_(state.global_step == 12)
            elif state.global_step == 16:
                self.hook = model.bert.encoder.layer[0].register_forward_hook(lambda *args: args[2] * 0.5)
            elif state.global_step == 20:
                self.hook.remove()

    options = TINY_MODEL_OPTIONS | {"max_steps": 30, "precision": "fp32", "test": False}
    cpu, gpu = (
        train("sample", tmp_path / name, **options, use_cpu=name == "cpu", callbacks=[ChangeModel()])
        for name in ("cpu", "gpu")
    )
    assert get_losses(gpu["history"]) == pytest.approx(get_losses(cpu["history"]), abs=1e-3)


def test_workers_build_batches_by_default(tmp_path):
    class RecordWorkerCount(TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
            worker_counts.append(train_dataloader.num_workers)

    worker_counts = []
    train("sample", tmp_path, **TINY_MODEL_OPTIONS, max_steps=5, test=False, callbacks=[RecordWorkerCount()])
    assert worker_counts == [min(get_physical_core_count() - 1, 8)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no second CUDA GPU")
def test_optimizer_updates_parameters_on_second_gpu():
    reference = build_model(build_tokenizer("int x;"), hidden_size=16, heads=2)
    model = copy.deepcopy(reference).to("cuda:1")
    for module in (reference, model):
        optimizer, generator = MuonAdamW(module), torch.Generator().manual_seed(0)
        for _ in range(3):
            for parameter in module.parameters():
                parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.device)
            optimizer.step()
    torch.testing.assert_close(model.cpu().state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
