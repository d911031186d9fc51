import shutil
from dataclasses import replace

import pytest

from hf_codenet import check, load_model, pretrained_path, score
from hf_codenet.sources import cache
from tests.helpers import BUGGY_SOURCE, CORRECT_SOURCE, write_files


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.chdir(write_files(tmp_path, {"a.c": BUGGY_SOURCE, "b.c": CORRECT_SOURCE, "empty.c": ""}))
    return tmp_path / "cache/results"


@pytest.fixture
def model():
    """The shipped model, which counts its passes."""
    model = load_model()
    compute_logits, model.pass_count = model.backend.compute_target_logits, 0

    def count_pass(*arguments):
        model.pass_count += 1
        return compute_logits(*arguments)

    model.backend.compute_target_logits = count_pass
    return model


def run_check(path, model, **options):
    return check(path, model, **options).findings


def run_score(path, model, **options):
    return [(file.path, list(file.tokens())) for file in score(path, model, **options)]


@pytest.mark.parametrize("run", [run_check, run_score])
def test_repeated_run_is_equal_and_damaged_entry_is_miss(run, model, cache_directory):
    expected, pass_count = run(".", model), model.pass_count
    assert run(".", model) == expected and model.pass_count == pass_count
    for path, damage in zip(cache_directory.iterdir(), (lambda b: b[:-1], lambda b: b"", lambda b: b[::-1])):
        path.write_bytes(damage(path.read_bytes()))
    assert run(".", model) == expected and model.pass_count == 2 * pass_count
    assert run(".", model, cache=False) == expected and model.pass_count == 3 * pass_count


def test_key_is_content_model_and_settings(model, tmp_path):
    assert len(run_check("a.c", model)) == 1
    shutil.copy("a.c", "copy.c")
    assert [finding.path for finding in run_check("copy.c", model)] == ["copy.c"] and model.pass_count == 1
    assert len(run_check("a.c", model, top_per_file=3)) == 3
    directory = shutil.copytree(pretrained_path(), tmp_path / "model")
    replace(model.calibration, check_weights={"replace:bias": -9}).save(directory)
    assert run_check("a.c", directory, threshold=model.calibration.threshold) == []
    write_files(tmp_path, {"a.c": CORRECT_SOURCE})
    assert run_check("a.c", model) == []


def test_size_is_bounded_and_texts_are_not_stored(model, cache_directory, monkeypatch, run_cli):
    check(texts=BUGGY_SOURCE, model=model)
    assert run_cli("check", "a.c", "--no-cache").status == 1 and not cache_directory.exists()
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2 * 4096)
    check(".", model)
    assert len(list(cache_directory.iterdir())) == 2 and cache_directory.stat().st_mode & 0o77 == 0


def test_unwritable_cache_changes_no_result(model, monkeypatch):
    monkeypatch.setenv(cache.CACHE_DIRECTORY_VARIABLE, "a.c")
    assert len(run_check("a.c", model)) == 1
