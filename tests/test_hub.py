import json
import os
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from transformers import pipeline

from hf_codenet import UserError, pretrained_path, train
from hf_codenet.publishing.model_card import render_model_card
from tests.helpers import (
    TINY_MODEL_OPTIONS,
    build_tar_archive,
    build_token_files,
    format_cli_flags,
    generate_unique_source,
    write_files,
)

SNIPPET = "for (i = 0; i < [mask](s); i++) putchar(s[i]);"
FILE_NAMES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
FILE_NAMES += ["README.md", "metrics.json", "training.png"]
TINY_RUN_FLAGS = format_cli_flags(TINY_MODEL_OPTIONS | {"max_steps": 2})


@pytest.fixture
def push(hub, one_layer_model_directory, run_cli):
    return lambda *arguments: run_cli("push", *arguments, "--model", one_layer_model_directory)


def test_push_is_one_private_commit_that_loads_back(hub, push, one_layer_model_directory, run_cli):
    assert str(one_layer_model_directory) in push("tiny").stdout
    assert hub.commits == [FILE_NAMES] and hub.repos["me/tiny"]["private"]
    assert (one_layer_model_directory / "model.safetensors").read_bytes() in hub.blobs.values()  # through LFS
    names = "me/tiny", str(one_layer_model_directory)
    remote, local = (pipeline("fill-mask", model=name)(SNIPPET) for name in names)
    assert remote == local
    remote, local = (
        json.loads(run_cli("evaluate", "--model", name, "--data", "sample", "--json").stdout)
        for name in names
    )
    assert remote == local


@pytest.mark.parametrize("tokenization", ["class", "lexeme"])
def test_push_uploads_nothing_private(tokenization, hub, run_cli, tmp_path):
    files = {
        f"zebra{i // 4}/zebra{i}.c": generate_unique_source(i + 1) + 'zebra("zebra");' for i in range(40)
    }
    source, directory = write_files(tmp_path / "zebra", files), tmp_path / "zebra-run"
    assert (
        run_cli(
            "train",
            "--data",
            source,
            "--output-dir",
            directory,
            "--tokenization",
            tokenization,
            *TINY_RUN_FLAGS,
        ).status
        == 0
    )
    write_files(directory, {".env": "zebra", "notes.json": "zebra"})
    assert run_cli("train", "--output-dir", directory, "--resume", "--push-to-hub", "me/own").status == 0
    calibration_names = ["calibration.json"] if tokenization == "lexeme" else []
    assert list(map(sorted, hub.commits)) == [sorted(FILE_NAMES + calibration_names)]
    for data in hub.repos["me/own"]["files"].values():
        assert not any(text.encode() in data for text in ("zebra", str(tmp_path), os.environ["HF_TOKEN"]))


def test_push_without_model_is_rejected(hub, run_cli):
    result = run_cli("push", "me/a")
    assert result.status == 2 and "pass --model" in result.stderr and not hub.repos


def test_dry_run_shows_deletions_and_true_visibility(hub, push):
    stale_names = ["special_tokens_map.json", "pytorch_model.bin", "onnx/model.onnx"]
    kept_names = [".gitattributes", "notes/vocab.txt", "LICENSE"]
    hub.repos["me/a"] = {"private": False, "files": dict.fromkeys(stale_names + kept_names, b"old")}
    result = json.loads(push("me/a", "--dry-run", "--json").stdout)
    assert (result["files"], result["deleted"], result["public"], hub.commits) == (
        FILE_NAMES,
        stale_names,
        True,
        [],
    )
    assert "pass --public" in push("me/a").stderr and not hub.commits
    assert push("me/a", "--public").status == 0
    assert set(hub.repos["me/a"]["files"]) == {*FILE_NAMES, *kept_names} and len(hub.commits) == 1


def test_new_repository_is_public_only_on_request(hub, push):
    assert json.loads(push("me/new", "--dry-run", "--json").stdout)["public"] is False and not hub.repos
    assert push("me/new", "--public").status == 0 and not hub.repos["me/new"]["private"]


def test_private_vocabulary_needs_flag(hub, sample_sources, run_cli, tmp_path):
    files = {
        name: text.replace("int id", "int AcmeKey")
        for name, text in build_token_files(sample_sources).items()
    }
    command = [
        "train",
        "--data",
        write_files(tmp_path / "c", files),
        "--output-dir",
        tmp_path / "run",
        *TINY_RUN_FLAGS,
    ]
    assert (
        "AcmeKey" in run_cli(*command, "--push-to-hub", "me/a").stderr
        and not (tmp_path / "run/run.json").exists()
    )
    assert run_cli(*command).status == 0
    result = run_cli("push", "me/a", "--model", tmp_path / "run")
    assert result.status == 2 and "AcmeKey. Pass --allow-extra-tokens" in result.stderr and not hub.repos
    assert run_cli("push", "me/a", "--model", tmp_path / "run", "--allow-extra-tokens").status == 0


def test_lfs_pointer_is_not_pushed(hub, one_layer_model_directory, run_cli, tmp_path):
    directory = shutil.copytree(one_layer_model_directory, tmp_path / "clone")
    (directory / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    )
    assert "LFS pointer" in run_cli("push", "me/a", "--model", directory).stderr and not hub.repos


@pytest.mark.parametrize(("token", "expected_message"), [("", "not logged in"), ("hf_wrong", "401")])
def test_train_checks_login_first(token, expected_message, hub, run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    result = run_cli("train", "--data", "sample", "--output-dir", tmp_path / "run", "--push-to-hub")
    assert result.status == 2 and expected_message in result.stderr and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("faults", "expected_message"),
    [({"/create": 403}, "403"), ({"/commit": 429}, "429"), ({"/blobs": "drop"}, "uploading")],
)
def test_failed_push_leaves_run_complete(faults, expected_message, hub, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's back-off
    hub.faults, directory = faults, tmp_path / "a run"
    result = run_cli(
        "train", "--data", "sample", "--output-dir", directory, *TINY_RUN_FLAGS, "--push-to-hub", "me/tiny"
    )
    assert result.status == 2 and expected_message in result.stderr and not hub.commits
    assert f"hf-codenet push me/tiny --model '{directory}'" in result.stderr
    hub.faults = {}
    assert run_cli("push", "me/tiny", "--model", directory).status == 0 and hub.commits == [FILE_NAMES]


def test_card_has_run_figures_and_no_licence_by_default(one_layer_model_directory):
    card = ModelCard.load(one_layer_model_directory / "README.md")
    metrics = json.loads((one_layer_model_directory / "metrics.json").read_text())
    assert card.data.eval_results[0].metric_value == round(metrics["test"]["top1"], 4)
    assert card.data.license is None and "Licence of the weights: not stated" in card.text
    assert card.data["widget"] and "model-written" in card.text


def test_card_does_not_infer_provenance_from_file_name(sample_sources, tmp_path):
    write_files(
        tmp_path, {"Project_CodeNet_MLM.tar.gz": build_tar_archive(build_token_files(sample_sources))}
    )
    train(
        tmp_path / "Project_CodeNet_MLM.tar.gz",
        tmp_path / "run",
        **TINY_MODEL_OPTIONS,
        max_steps=2,
        license="mit",
    )
    card = ModelCard.load(tmp_path / "run/README.md")
    assert (card.data.license, card.data.eval_results[0].dataset_name) == ("mit", "a private corpus of C")


def test_user_text_stays_text_in_card(one_layer_model_directory):
    metrics = json.loads((one_layer_model_directory / "metrics.json").read_text())
    metrics["data"]["name"] = metrics["license"] = text = 'x"}\n---\n<script>[a](b) {{ 1 }}'
    card = ModelCard(render_model_card(metrics))
    assert (card.data.eval_results[0].dataset_name, card.data.license) == (text, "other")
    assert "<script>" not in card.text and "[a](b)" not in card.text


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Apache-2.0", "apache-2.0"), ("Apache 2.0", "apache-2.0"), ("MIT", "mit"), ("GPL-3.0-only", "gpl-3.0")],
)
def test_license_is_normalized_for_hub(name, expected, hub, run_cli, one_layer_model_directory, tmp_path):
    directory = shutil.copytree(one_layer_model_directory, tmp_path / "run")
    assert train(output_dir=directory, resume=True, license=name)["license"] == expected
    assert run_cli("push", "me/tiny", "--model", directory).status == 0
    assert ModelCard(hub.repos["me/tiny"]["files"]["README.md"].decode()).data.license == expected


def test_unknown_license_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match=r"`license` \('Apache2'\).*apache-2.0"):
        train("sample", tmp_path / "run", license="Apache2")
    assert not (tmp_path / "run").exists()


def test_card_gives_vocabulary_size_and_only_effective_settings(
    one_layer_model_directory, two_layer_model_directory, lexeme_model_directory
):
    conditional_keys = {"mask_rate", "mask_share", "random_share", "edit_fraction", "init", "muon_rate"}
    for directory, expected_keys in [
        (one_layer_model_directory, {"init", "muon_rate"}),
        (two_layer_model_directory, conditional_keys - {"edit_fraction"}),
        (lexeme_model_directory, conditional_keys - {"mask_share", "random_share"}),
    ]:
        card = Path(directory, "README.md").read_text()
        settings = dict(re.findall(r"^\| `(\w+)` \| (\S+) \|$", card, re.MULTILINE))
        assert (
            int(settings["vocab_size"])
            == json.loads(Path(directory, "config.json").read_text())["vocab_size"]
        )
        assert settings.keys() & conditional_keys == expected_keys


def test_shipped_card_is_current_and_omits_initialization():
    card = Path(pretrained_path(), "README.md").read_text()
    assert card == render_model_card(json.loads(Path(pretrained_path(), "metrics.json").read_text()))
    assert "`init`" not in card  # the model was continued


def test_card_with_invalid_license_creates_no_repository(hub, run_cli, one_layer_model_directory, tmp_path):
    directory = shutil.copytree(one_layer_model_directory, tmp_path / "run")
    (directory / "README.md").write_text('---\nlicense: "Apache-2.0"\n---\n')
    result = run_cli("push", "me/tiny", "--model", directory)
    assert result.status == 2 and '"license" must be one of' in result.stderr and not hub.repos
