import errno
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from datasets import Dataset
from filelock import FileLock
from transformers import EarlyStoppingCallback, TrainerCallback, pipeline
from transformers.integrations import INTEGRATION_TO_CALLBACK

from hf_codenet import CodeMLMTrainer, UserError, load_corpus, load_model, prepare, pretrained_path, train
from hf_codenet.configuration import PRESETS
from hf_codenet.errors import TrainingInterrupted
from hf_codenet.hardware import get_physical_core_count
from hf_codenet.tokenization.rules import CLASS_TOKENS
from tests.helpers import (
    TINY_MODEL_OPTIONS,
    build_source_tree,
    format_cli_flags,
    has_identical_weights,
    load_weights,
    snapshot_directory,
    wait_until,
    write_files,
)

TRAIN_SCRIPT = str(Path(__file__).parents[1] / "scripts" / "train.py")
SHORT_RUN_OPTIONS = TINY_MODEL_OPTIONS | {
    "max_steps": 12,
    "save_steps": 4,
    "eval_steps": 12,
    "test": False,
    "use_cpu": True,
}


def start_launcher(*launcher_flags, options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--main_process_port",
        port,
        *launcher_flags,
    ]
    command += [TRAIN_SCRIPT, "--data", "sample", "--use-cpu", "--json", *format_cli_flags(options)]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_launcher(*launcher_flags, options):
    process = start_launcher(*launcher_flags, options=options)
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    return json.loads(stdout)  # which also shows that only one process printed


def list_checkpoint_steps(directory):
    return sorted(int(path.name.split("-")[1]) for path in directory.glob("checkpoint-*"))


def test_run_learns_and_is_stock_model(one_layer_model_directory):
    metrics = json.loads((one_layer_model_directory / "metrics.json").read_text())
    assert metrics["test"]["top1"] > 0.6 and metrics["settings"]["objective"] == "every-token"
    assert (one_layer_model_directory / "training.png").read_bytes().startswith(b"\x89PNG")
    fill = pipeline("fill-mask", model=str(one_layer_model_directory))
    assert (
        type(fill.model).__name__ == "BertForMaskedLM" and fill.model.config.attention_probs_dropout_prob == 0
    )
    assert fill("# include < id . id > int [mask] ( ) { }")[0]["token_str"] == "main"


def test_seed_fixes_weights_and_validation_does_not_affect_them(tmp_path):
    for name, options in {"a": {}, "b": {"eval_steps": 2}, "c": {"seed": 1}}.items():
        torch.seed()
        train("sample", tmp_path / name, **SHORT_RUN_OPTIONS | options, dropout=0.1)
    assert has_identical_weights(tmp_path / "a", tmp_path / "b")
    assert not has_identical_weights(tmp_path / "a", tmp_path / "c")


def test_in_memory_data_gives_same_weights_as_path(tmp_path, sample_sources):
    train("sample", tmp_path / "path", **SHORT_RUN_OPTIONS)
    train(load_corpus("sample"), tmp_path / "corpus", **SHORT_RUN_OPTIONS)
    assert has_identical_weights(tmp_path / "path", tmp_path / "corpus")
    metrics = train(Dataset.from_dict({"text": sample_sources}), tmp_path / "dataset", **SHORT_RUN_OPTIONS)
    assert sum(metrics["data"]["programs"].values()) == 200


def test_callback_that_stops_training_finishes_run(tmp_path):
    class StopAfterFiveSteps(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 5

    metrics = train("sample", tmp_path, **SHORT_RUN_OPTIONS, callbacks=[StopAfterFiveSteps()])
    assert metrics["training"]["steps"] == 5 and has_identical_weights(tmp_path, tmp_path / "checkpoint-5")


@pytest.mark.parametrize("preset", PRESETS)
def test_resume_gives_identical_weights(preset, one_layer_model_directory, send_signal_at_step, tmp_path):
    options = SHORT_RUN_OPTIONS | {"preset": preset}
    if preset == "continue":
        options = {name: value for name, value in options.items() if name not in TINY_MODEL_OPTIONS}
        options["from_model"] = shutil.copytree(one_layer_model_directory, tmp_path / "base")
    train("sample", tmp_path / "uninterrupted", **options)
    send_signal_at_step(6)
    with pytest.raises(TrainingInterrupted, match=r"(?s)checkpoint-6.*--resume"):
        train("sample", tmp_path / "stopped", **options)
    shutil.rmtree(tmp_path / "base", ignore_errors=True)
    shutil.copytree(tmp_path / "stopped", tmp_path / "damaged")
    (tmp_path / "damaged/checkpoint-6/optimizer.pt").write_bytes(b"truncated")
    for name in ("stopped", "damaged"):
        train(output_dir=tmp_path / name, resume=True)
        assert has_identical_weights(tmp_path / "uninterrupted", tmp_path / name)


def test_resume_after_sigkill_gives_identical_weights(tmp_path):
    options = SHORT_RUN_OPTIONS | {"max_steps": 60, "save_steps": 1}  # the kill most likely interrupts a save
    command = [sys.executable, TRAIN_SCRIPT, "--data", "sample", *format_cli_flags(options)]
    with subprocess.Popen([*command, "--output-dir", tmp_path / "killed"]) as process:
        wait_until(lambda: process.poll() is not None or any((tmp_path / "killed").glob("checkpoint-[1-5]?")))
        process.kill()
    assert not (tmp_path / "killed/metrics.json").exists()
    train(output_dir=tmp_path / "killed", resume=True, save_steps=25)
    train("sample", tmp_path / "uninterrupted", **options | {"save_steps": 60})
    assert has_identical_weights(tmp_path / "uninterrupted", tmp_path / "killed")
    assert list_checkpoint_steps(tmp_path / "killed") == [50, 60]


def test_resume_after_last_step_takes_no_step(tmp_path):
    train("sample", tmp_path / "a", **SHORT_RUN_OPTIONS)
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("metrics.json"))
    before = snapshot_directory(tmp_path / "a")
    for name in "ab":
        assert train(output_dir=tmp_path / name, resume=True)["history"][-1]["step"] == 12
    assert snapshot_directory(tmp_path / "a") == before and has_identical_weights(
        tmp_path / "a", tmp_path / "b"
    )


def test_resume_keeps_options_unless_given_again(send_signal_at_step, tmp_path):
    send_signal_at_step(9)
    with pytest.raises(TrainingInterrupted):
        train("sample", tmp_path, **SHORT_RUN_OPTIONS, save_total_limit=9, license="mit", data_name="first")
    metrics = train(output_dir=tmp_path, resume=True, data_name="second")
    assert list_checkpoint_steps(tmp_path) == [4, 8, 9, 12]
    assert (metrics["test"], metrics["license"], metrics["data"]["name"]) == (None, "mit", "second")
    train(output_dir=tmp_path, resume=True, data_name="third")
    assert "trained from scratch on third" in (tmp_path / "README.md").read_text()


def test_sigint_prints_resume_command_and_other_runs_are_rejected(send_signal_at_step, run_cli, tmp_path):
    directory, other_data = tmp_path / "my run", write_files(tmp_path / "c", build_source_tree())
    send_signal_at_step(3, signal.SIGINT)
    stopped = run_cli(
        "train", "--data", "sample", "--output-dir", directory, *format_cli_flags(SHORT_RUN_OPTIONS)
    )
    assert stopped.status == 130 and f"hf-codenet train --output-dir '{directory}' --resume" in stopped.stderr
    before = snapshot_directory(directory)
    for arguments, expected_message in [
        (["--resume", "--seed", 1], "--seed was 0, not 1"),
        (["--resume", "--num_hidden_layers", 2], "--layers was 1, not 2"),
        (["--resume", "--preset", "best"], "--preset was tuned, not best"),
        (["--resume", "--data", other_data], "--data is not"),
        (["--data", "sample"], "pass --resume"),
    ]:
        result = run_cli("train", "--output-dir", directory, *arguments)
        assert result.status == 2 and expected_message in result.stderr
    with FileLock(directory / ".lock"):
        assert "in use by another run" in run_cli("train", "--output-dir", directory, "--resume").stderr
    assert snapshot_directory(directory).items() >= before.items() - {(directory / ".lock", b"")}


def test_home_directory_is_expanded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "home/other", {"checkpoint-500/model.safetensors": "precious"})
    with pytest.raises(UserError, match="is not empty"):
        train("sample", "~/other", **SHORT_RUN_OPTIONS)
    prepare("sample", "~/corpus")
    train("~/corpus", "~/run", **SHORT_RUN_OPTIONS)
    assert load_model("~/run").directory == tmp_path / "home/run" and not (tmp_path / "~").exists()
    assert (tmp_path / "home/other/checkpoint-500/model.safetensors").read_text() == "precious"


def test_checkpoints_of_other_runs_are_never_loaded_or_deleted(send_signal_at_step, tmp_path):
    train("sample", tmp_path / "expected", **SHORT_RUN_OPTIONS)
    train("sample", tmp_path / "other", **SHORT_RUN_OPTIONS, seed=1)
    send_signal_at_step(2)
    with pytest.raises(TrainingInterrupted):
        train("sample", tmp_path / "run", **SHORT_RUN_OPTIONS)
    shutil.copytree(tmp_path / "other/checkpoint-8", tmp_path / "run/checkpoint-8")
    with pytest.raises(UserError, match="checkpoint-8 was not written by this run"):
        train(output_dir=tmp_path / "run", resume=True)
    (tmp_path / "run/checkpoint-8").rename(tmp_path / "run/checkpoint-80")
    write_files(tmp_path / "run", {"checkpoint-1/notes.txt": "mine"})
    train(output_dir=tmp_path / "run", resume=True)
    assert list_checkpoint_steps(tmp_path / "run") == [1, 8, 12, 80]
    assert has_identical_weights(tmp_path / "run", tmp_path / "expected")


def test_full_disk_keeps_earlier_checkpoints(tmp_path, monkeypatch):
    def save(value, path, original_save=torch.save, **options):
        if "checkpoint-8" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        original_save(value, path, **options)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="Is the disk full"):
        patch.setattr(torch, "save", save)
        train("sample", tmp_path, **SHORT_RUN_OPTIONS, save_total_limit=1)
    assert list_checkpoint_steps(tmp_path) == [4]
    assert train(output_dir=tmp_path, resume=True)["training"]["steps"] == 12


def test_nan_loss_stops_run(tmp_path):
    with pytest.raises(UserError, match="NaN"):
        train("sample", tmp_path, **SHORT_RUN_OPTIONS, learning_rate=1e30)
    assert not (tmp_path / "model.safetensors").exists()


def test_step_reads_no_value_from_device(tmp_path, monkeypatch):
    steps_with_reads, completed_steps = set(), []
    for name in ("item", "__bool__", "__int__", "__float__", "tolist"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda self, f=original: steps_with_reads.add(len(completed_steps)) or f(self)
        )
    compute_loss = CodeMLMTrainer.compute_loss
    monkeypatch.setattr(
        CodeMLMTrainer, "compute_loss", lambda *a, **k: completed_steps.append(0) or compute_loss(*a, **k)
    )
    train(
        "sample",
        tmp_path,
        **SHORT_RUN_OPTIONS | {"batch_size": 3, "max_steps": 50, "eval_steps": 25, "save_steps": 50},
    )
    assert len(completed_steps) == 50 and {step % 5 for step in steps_with_reads} == {0}  # the logging steps


@pytest.mark.parametrize("preset", ["tuned", "every-token"])
def test_ranks_and_accumulation_give_same_update(preset, tmp_path):
    options = TINY_MODEL_OPTIONS | {
        "batch_size": 7,
        "max_steps": 4,
        "eval_steps": 4,
        "preset": preset,
        "precision": "fp32",
    }
    single = train("sample", tmp_path / "single", **options, use_cpu=True)
    train(
        "sample", tmp_path / "accumulated", **options, use_cpu=True, gradient_accumulation_steps=3, test=False
    )
    ranks = run_launcher(
        "--multi_gpu", "--num_processes", "2", options=options | {"output_dir": tmp_path / "ranks"}
    )
    assert ranks["training"]["hardware"].startswith("2 x ")
    assert ranks["validation"] == pytest.approx(single["validation"], abs=5e-3)
    losses = [[entry["loss"] for entry in result["history"] if "loss" in entry] for result in (single, ranks)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
    for name in ("accumulated", "ranks"):
        torch.testing.assert_close(
            load_weights(tmp_path / name), load_weights(tmp_path / "single"), atol=1e-4, rtol=0
        )


def test_launcher_uses_every_core_and_its_mixed_precision(tmp_path):
    options = TINY_MODEL_OPTIONS | {"max_steps": 2, "output_dir": tmp_path}
    metrics = run_launcher("--mixed_precision", "bf16", options=options)
    assert metrics["training"]["hardware"] == f"{get_physical_core_count()}-thread CPU, bf16"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_worker_saves_and_stops_when_launcher_is_terminated(signal_number, tmp_path):
    options = TINY_MODEL_OPTIONS | {
        "max_steps": 10**6,
        "save_steps": 10**6,
        "threads": 1,
        "output_dir": tmp_path,
    }
    launcher = start_launcher(options=options)
    wait_until((tmp_path / "run.json").exists)
    (worker,) = launcher.children()
    launcher.send_signal(signal_number)
    try:
        launcher.communicate(timeout=120)  # the worker holds standard output open until it exits
    finally:
        if worker.is_running():
            worker.kill()
    assert list(tmp_path.glob("checkpoint-*/checksums.json"))


@pytest.mark.parametrize(
    ("variable", "value", "expected_message"),
    [("USE_FSDP", "true", "FSDP"), ("USE_DEEPSPEED", "true", "DeepSpeed"), ("MIXED_PRECISION", "fp8", "fp8")],
)
def test_unsupported_launcher_config_is_rejected_by_name(
    variable, value, expected_message, tmp_path, monkeypatch
):
    monkeypatch.setenv(f"ACCELERATE_{variable}", value)
    with pytest.raises(UserError, match=expected_message):
        train("sample", tmp_path, **SHORT_RUN_OPTIONS)


def test_launcher_cpu_setting_overrides_available_gpu(tmp_path, monkeypatch):
    from hf_codenet.configuration import RuntimeConfig
    from hf_codenet.workflow.arguments import build_training_arguments

    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    arguments = build_training_arguments(tmp_path, PRESETS["tuned"], RuntimeConfig())
    assert arguments.use_cpu and arguments.device.type == "cpu"


def test_training_arguments_spellings_are_accepted(run_cli, tmp_path):
    flags = (
        "--max_steps -1 --num_train_epochs 1 --save_steps 0.5 --bf16 False --per_device_train_batch_size 27"
    )
    flags += (
        " --warmup_ratio 0.5 --report_to none --num_attention_heads 2 --hidden_size 8 --disable_tqdm True"
    )
    settings = json.loads(
        run_cli("train", "--data", "sample", "--output_dir", tmp_path, "--json", *flags.split()).stdout
    )["settings"]
    assert [settings[key] for key in ("max_steps", "precision", "batch_size", "warmup_steps", "heads")] == [
        None,
        "fp32",
        27,
        0.5,
        2,
    ]
    assert list_checkpoint_steps(tmp_path) == [3, 6]


def test_torch_compile_gives_same_losses(tmp_path, monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    # This backend traces both passes as inductor does, without a minute of C++ compilation.
    backend, original_compile = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **options: original_compile(function, **options | {"backend": backend}),
    )
    monkeypatch.setattr(os, "environ", dict(os.environ))
    eager, compiled = (
        train(
            "sample",
            tmp_path / str(flag),
            **SHORT_RUN_OPTIONS,
            layers=2,
            precision="fp32",
            torch_compile=flag,
        )
        for flag in (False, True)
    )
    assert backend.frame_count > 0
    assert compiled["validation"]["loss"] == pytest.approx(eager["validation"]["loss"], abs=1e-3)


def test_tracker_receives_every_setting_and_metric(tmp_path, monkeypatch):
    received = {}

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            received.update(args.to_dict() | logs)

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "wandb", Tracker)
    metrics = train("sample", tmp_path, **SHORT_RUN_OPTIONS, report_to="wandb", muon_rate=0.02)
    assert (
        received.keys() >= {"loss", "eval_top1", "preset", *metrics["settings"]}
        and received["muon_rate"] == 0.02
    )


def test_notebook_preset_trains_on_validation_with_fixed_positions(tmp_path):
    metrics = train("sample", tmp_path, preset="notebook", test=False, num_train_epochs=1, eval_steps=6)
    assert metrics["training"]["steps"] == 6 and metrics["training"]["epochs"] == 1  # 180 programs
    position_embeddings = load_weights(tmp_path)["bert.embeddings.position_embeddings.weight"]
    assert not position_embeddings[0].any()
    torch.testing.assert_close(position_embeddings[3, :2], torch.tensor([0.14112, -0.98999]))


def continue_without_learning(base_directory, source, directory, **options):
    train(
        source,
        directory,
        from_model=base_directory,
        max_steps=1,
        learning_rate=0,
        muon_rate=0,
        test=False,
        **options,
    )
    return load_model(base_directory).vocabulary, load_model(directory).vocabulary


def test_continuing_with_larger_sizes_trains_the_new_weights(one_layer_model_directory, tmp_path):
    base_config = json.loads((one_layer_model_directory / "config.json").read_text())
    base_size, head_count = base_config["hidden_size"], base_config["num_attention_heads"]
    sizes = {"layers": 2, "hidden_size": 2 * base_size, "heads": 2 * head_count, "feed_forward": 200}
    train("sample", tmp_path, from_model=one_layer_model_directory, max_steps=5, test=False, **sizes)

    weights = load_weights(tmp_path)
    assert weights["bert.encoder.layer.1.intermediate.dense.weight"].shape == (200, 2 * base_size)
    assert weights["bert.encoder.layer.0.attention.output.dense.weight"][:, base_size:].all()
    assert weights["cls.predictions.transform.LayerNorm.weight"][base_size:].all()


def test_continuing_extends_class_vocabulary_and_keeps_weights(one_layer_model_directory, tmp_path):
    source = write_files(
        tmp_path / "c", {name: code + "setvbuf(x);" for name, code in build_source_tree().items()}
    )
    old, new = continue_without_learning(one_layer_model_directory, source, tmp_path / "run")
    assert new.tokens == (*old.tokens[:-1], "setvbuf", "[mask]")
    for name in ("bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"):
        kept_rows = load_weights(tmp_path / "run")[name][[*range(old.mask_token_id), new.mask_token_id]]
        assert torch.equal(kept_rows, load_weights(one_layer_model_directory)[name])


def test_continuing_lexeme_model_takes_no_user_names(lexeme_model_directory, tmp_path):
    source = write_files(
        tmp_path / "c", {name: code + 'secret("secret");' for name, code in build_source_tree().items()}
    )
    old, new = continue_without_learning(lexeme_model_directory, source, tmp_path / "run")
    assert new == old and b"secret(" not in (tmp_path / "run/tokenizer.json").read_bytes()
    torch.testing.assert_close(
        load_weights(tmp_path / "run"), load_weights(lexeme_model_directory), rtol=0, atol=0
    )


def test_continuing_converts_between_tokenizations(
    lexeme_model_directory, two_layer_model_directory, tmp_path
):
    prepare("sample", tmp_path / "classes")
    _, vocabulary = continue_without_learning(lexeme_model_directory, tmp_path / "classes", tmp_path / "a")
    assert vocabulary.token_to_id.keys() == CLASS_TOKENS
    _, vocabulary = continue_without_learning(
        two_layer_model_directory, "sample", tmp_path / "b", tokenization="lexeme"
    )
    assert vocabulary.has_slots
    with pytest.raises(UserError, match="has only class tokens"):
        train(tmp_path / "classes", tmp_path / "c", preset="lexeme")


def test_stored_run_with_retired_initialization_resumes(send_signal_at_step, tmp_path):
    send_signal_at_step(11)
    with pytest.raises(TrainingInterrupted):
        train("sample", tmp_path, **SHORT_RUN_OPTIONS)
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["settings"]["init"] = "matching"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    metrics = train(output_dir=tmp_path, resume=True)
    assert (metrics["settings"]["init"], metrics["training"]["steps"]) == ("matching", 12)


@pytest.mark.parametrize(
    "options",
    [
        {"tokenization": "lexeme", "mask_share": 0.8},
        {"preset": "lexeme", "random_share": 0.1},
        {"preset": "best", "tokenization": "lexeme", "random_share": 0},
        {"from_model": pretrained_path(), "mask_share": 0.5},
    ],
)
def test_class_masking_settings_are_refused_for_lexemes(options, tmp_path):
    with pytest.raises(UserError, match=r"_share` .* applies only to class tokens"):
        train("sample", tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_class_masking_settings_work_when_lexeme_model_becomes_class_model(lexeme_model_directory, tmp_path):
    prepare("sample", tmp_path / "classes")
    options = {"from_model": lexeme_model_directory, "mask_share": 0.5, "max_steps": 1, "test": False}
    for name, data, extra in [("a", "sample", {"tokenization": "class"}), ("b", tmp_path / "classes", {})]:
        settings = train(data, tmp_path / name, **options, **extra)["settings"]
        assert (settings["tokenization"], settings["mask_share"]) == ("class", 0.5)


def test_stored_lexeme_run_keeps_masking_settings_and_license(lexeme_model_directory, tmp_path):
    directory = shutil.copytree(lexeme_model_directory, tmp_path / "run")
    (directory / "metrics.json").unlink()
    manifest = json.loads((directory / "run.json").read_text())
    manifest["settings"]["mask_share"], manifest["output"]["license"] = 0.5, "Internal use"
    (directory / "run.json").write_text(json.dumps(manifest))
    metrics = train(output_dir=directory, resume=True, mask_share=0.5, license="Internal use", test=False)
    assert (
        metrics["license"] == "Internal use" and 'license: "other"' in (directory / "README.md").read_text()
    )


def test_early_stopping_keeps_best_model_across_resume(send_signal_at_step, tmp_path):
    options = SHORT_RUN_OPTIONS | {"max_steps": 50, "eval_steps": 1, "save_steps": 50, "save_total_limit": 1}
    options |= {"learning_rate": 1.0, "warmup_steps": 2, "layers": 2}  # the loss falls, and then rises
    metrics = train("sample", tmp_path / "a", **options, callbacks=[EarlyStoppingCallback(3)])
    best_step, last_step = list_checkpoint_steps(tmp_path / "a")
    history = json.loads((tmp_path / f"a/checkpoint-{last_step}/trainer_state.json").read_text())[
        "log_history"
    ]
    assert metrics["validation"]["loss"] == min(
        entry["eval_loss"] for entry in history if "eval_loss" in entry
    )
    assert metrics["training"]["steps"] == best_step == last_step - 3
    assert has_identical_weights(tmp_path / "a", tmp_path / f"a/checkpoint-{best_step}")

    send_signal_at_step(last_step - 1)
    with pytest.raises(TrainingInterrupted, match=f"checkpoint-{last_step - 1}"):
        train("sample", tmp_path / "b", **options, callbacks=[EarlyStoppingCallback(3)])
    moved = (tmp_path / "b").rename(tmp_path / "moved")
    train(output_dir=moved, resume=True, callbacks=[EarlyStoppingCallback(3)])
    assert list_checkpoint_steps(moved) == [best_step, last_step] and has_identical_weights(
        moved, tmp_path / "a"
    )


@pytest.mark.parametrize(("signal_number", "worker_count"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_signal_to_every_process_saves_checkpoint(signal_number, worker_count, tmp_path):
    class SignalEveryProcess(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                workers.extend(set(multiprocessing.active_children()) - earlier_children)
                process_ids = " ".join(str(process.pid) for process in [*workers, psutil.Process()])
                subprocess.run(f"kill -{int(signal_number)} {process_ids}", shell=True, check=True)

        def on_train_end(self, args, state, control, **kwargs):
            assert len(workers) == worker_count and all(worker.is_alive() for worker in workers)

    workers, earlier_children = [], set(multiprocessing.active_children())
    options = SHORT_RUN_OPTIONS | {"dataloader_num_workers": worker_count}
    with pytest.raises(TrainingInterrupted):
        train("sample", tmp_path, **options, callbacks=[SignalEveryProcess()])
    assert (tmp_path / "checkpoint-3/checksums.json").is_file()
    wait_until(lambda: not any(worker.is_alive() for worker in workers), timeout_seconds=30)


@pytest.mark.parametrize(
    ("requested", "use_cpu", "core_count", "local_rank_count", "expected"),
    [
        (None, False, 16, 4, 3),
        (None, False, 64, 1, 8),
        (None, False, 2, 4, 0),
        (None, True, 16, 1, 0),
        (0, False, 16, 1, 0),
    ],
)
def test_default_workers_use_spare_cores_on_cuda(
    requested, use_cpu, core_count, local_rank_count, expected, monkeypatch
):
    from hf_codenet.workflow import arguments

    monkeypatch.setattr(arguments, "get_physical_core_count", lambda: core_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_rank_count))
    assert arguments.resolve_worker_count(requested, use_cpu) == expected


def test_callback_hook_runs_or_is_refused(tmp_path):
    class AddHook(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.bert.encoder.register_forward_hook(
                lambda module, inputs, output: modes.add(module.training)
            )

    modes, options = set(), SHORT_RUN_OPTIONS | {"max_steps": 1, "layers": 2, "callbacks": [AddHook()]}
    train("sample", tmp_path / "masked", **options)
    assert modes == {True, False}
    with pytest.raises(UserError, match="cannot run hooks"):
        train("sample", tmp_path / "every-token", preset="every-token", **options | {"layers": 1})
