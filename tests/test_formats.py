"""What each format saved must still open. Never regenerate these archives; add one for a new format."""

import json
import shutil
from pathlib import Path

import pytest

from hf_codenet import UserError, evaluate, fill, load_corpus, load_model, score, train
from hf_codenet.modeling.onnx_backend import OnnxBackend
from tests.helpers import write_files

ARCHIVES = sorted(Path(__file__).with_name("formats").glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def format_fixture(request, tmp_path):
    """A prepared `corpus`, a finished `model`, the same `exported`, two stopped runs, and their results."""
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path, json.loads((tmp_path / "answers.json").read_text())


def test_prepared_corpus_keeps_its_splits(format_fixture):
    directory, expected = format_fixture
    corpus = load_corpus(directory / "corpus")
    assert {split: list(rows["text"]) for split, rows in corpus.items()} == expected["corpus"]


def test_damage_to_prepared_corpus_is_detected(format_fixture):
    path = format_fixture[0] / "corpus/train/data-00000-of-00001.arrow"
    path.write_bytes(path.read_bytes().replace(b"return number", bytes(13), 1))
    with pytest.raises(UserError, match="is damaged"):
        load_corpus(format_fixture[0] / "corpus")


@pytest.mark.parametrize("name", ["model", "exported"])
def test_saved_model_gives_same_candidates(name, format_fixture):
    directory, expected = format_fixture
    model = load_model(directory / name)
    assert isinstance(model.backend, OnnxBackend) == (name == "exported")
    (mask,) = fill(expected["text"], model)[0].blanks
    actual = {candidate.token: candidate.probability for candidate in mask.candidates}
    assert actual == pytest.approx(expected["candidates"], abs=1e-5)


def test_saved_export_scores_as_torch(format_fixture):
    (actual,), (expected,) = (
        score(texts="int x = 1;", model=format_fixture[0] / name) for name in ("exported", "model")
    )
    assert actual.perplexity == pytest.approx(expected.perplexity, rel=1e-4)


def test_resume_from_saved_format_matches_expected_loss(format_fixture):
    directory, expected = format_fixture
    metrics = train(directory / "corpus", directory / "stopped", resume=True, use_cpu=True)
    assert metrics["validation"]["loss"] == pytest.approx(expected["validation_loss"], abs=1e-3)


def test_resume_on_raw_sources_keeps_original_splits(format_fixture):
    directory, expected = format_fixture
    metrics = train(directory / "sources", directory / "stopped-on-sources", resume=True, use_cpu=True)
    assert metrics["validation"]["loss"] == pytest.approx(expected["sources_validation_loss"], abs=1e-3)
    assert metrics["test"]["programs"] == len(set(expected["sources"]["test"]))
    # The current rule rejects these sources, and `run.json` has been written again.
    result = evaluate(directory / "stopped-on-sources", directory / "sources")
    assert metrics["test"].items() <= result.to_dict().items()
    with pytest.raises(UserError, match="beside given splits"):
        load_corpus(directory / "sources")


def test_format1_run_is_not_tested_on_its_training_programs(tmp_path):
    shutil.unpack_archive(ARCHIVES[0], tmp_path)
    run, sources = tmp_path / "stopped-on-sources", tmp_path / "sources"
    manifest = json.loads((run / "run.json").read_text())
    manifest["data"]["source"] = str(sources)
    (run / "run.json").write_text(json.dumps(manifest))
    splits = json.loads((tmp_path / "answers.json").read_text())["sources"]
    counts = {split: len(set(names)) for split, names in splits.items()}
    files = {f"test/{path.name}": path.read_text() for path in sources.rglob("*.c")} | {"train/a.c": "int x;"}
    result = evaluate(run / "checkpoint-10", write_files(tmp_path / "renamed", files))
    assert (result.program_count, result.excluded_count) == (
        counts["validation"] + counts["test"],
        counts["train"],
    )
    shutil.rmtree(sources / "train")
    with pytest.raises(UserError, match="did not record its programs"):
        evaluate(run / "checkpoint-10", sources)


@pytest.mark.parametrize("name", ["corpus/corpus.json", "stopped/run.json", "exported/onnx/export.json"])
def test_newer_format_is_rejected(name, format_fixture):
    path = format_fixture[0] / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    directory = format_fixture[0] / Path(name).parts[0]
    functions = {
        "corpus": load_corpus,
        "stopped": lambda path: train(None, path, resume=True),
        "exported": load_model,
    }
    with pytest.raises(UserError, match=r"has format 99.*upgrade"):
        functions[directory.name](directory)
