import json
import random
import re
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import Dataset, DatasetDict
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
    BertTokenizer,
    PreTrainedTokenizerFast,
    RobertaConfig,
    RobertaForMaskedLM,
    pipeline,
)

from hf_codenet import UserError, evaluate, fill, load_corpus, load_model, tokenize, train
from hf_codenet.corpus.training_record import write_training_record
from hf_codenet.evaluation.file_rows import FileRows
from hf_codenet.evaluation.statistics import compute_calibration_residuals
from tests.helpers import (
    TINY_MODEL_OPTIONS,
    format_class_tokens,
    format_json_lines,
    generate_random_source,
    snapshot_directory,
    write_files,
)


def build_corpus(*test_texts):
    texts = {"train": ["id ;", "id id", "id {"], "test": list(test_texts)}
    return DatasetDict({split: Dataset.from_dict({"code": rows}) for split, rows in texts.items()})


def compute_pipeline_accuracy(directory, programs):
    """Return top-1 and top-5 over every position, with programs weighing equally."""
    fill_mask, accuracies = pipeline("fill-mask", model=str(directory)), []
    for tokens in programs:
        texts = [
            " ".join([*tokens[:i], fill_mask.tokenizer.mask_token, *tokens[i + 1 :]])
            for i in range(len(tokens))
        ]
        answers = [[candidate["token_str"] for candidate in candidates] for candidates in fill_mask(texts)]
        accuracies.append(
            [np.mean([token in top[:k] for token, top in zip(tokens, answers)]) for k in (1, 5)]
        )
    return np.mean(accuracies, 0)


def generate_sources(count, seed=0):
    rng = random.Random(seed)
    return {f"{seed}-{i}.c": generate_random_source(rng) for i in range(count)}


@pytest.mark.parametrize("fixture_name", ["one_layer_model_directory", "two_layer_model_directory"])
def test_all_positions_equals_stock_pipeline(fixture_name, request):
    directory = request.getfixturevalue(fixture_name)
    programs = [
        text.split()[:length] for text, length in zip(load_corpus("sample")["test"]["text"], (9, 60, 25))
    ]
    result = evaluate(directory, build_corpus(*map(" ".join, programs)), all_positions=True)
    assert (result.top1, result.top5) == pytest.approx(compute_pipeline_accuracy(directory, programs))
    assert sum(row["count"] for row in result.by_token.values()) == result.position_count == 94


def test_other_projects_bert_keeps_its_framing_tokens(tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "id", ";", "{", "}", "int", "(", ")"]
    BertTokenizer({token: i for i, token in enumerate(tokens)}).save_pretrained(tmp_path)
    torch.manual_seed(0)
    shape = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "initializer_range": 0.5}
    BertForMaskedLM(BertConfig(vocab_size=len(tokens), **shape)).save_pretrained(tmp_path)
    programs = ["int id ( ) { id ; id ( id ) ; }", "id ; { }"]
    result = evaluate(tmp_path, build_corpus(*programs), all_positions=True)
    assert (result.top1, result.top5) == pytest.approx(
        compute_pipeline_accuracy(tmp_path, map(str.split, programs))
    )


def test_draws_are_seeded_and_converge_to_all_positions(one_layer_model_directory):
    model = load_model(one_layer_model_directory)
    assert evaluate(model, seed=1) == evaluate(model, seed=1) != evaluate(model, seed=2)
    assert evaluate(model, draws=300).top1 == pytest.approx(
        evaluate(model, all_positions=True).top1, abs=0.015
    )


def test_runs_with_different_seeds_are_tested_on_same_positions(tmp_path):
    metrics = train("sample", tmp_path, **TINY_MODEL_OPTIONS, max_steps=2, seed=5)
    assert metrics["test"].items() <= evaluate(tmp_path, seed=0).to_dict().items()


def test_unknown_tokens_miss_and_long_programs_are_truncated(one_layer_model_directory):
    result = evaluate(one_layer_model_directory, build_corpus("setvbuf", "id " * 300), all_positions=True)
    assert result.by_token["[UNK]"] == {"count": 1, "top1": 0}
    assert (
        result.truncated_count,
        result.position_count,
        result.baseline_token,
        result.baseline_accuracy,
    ) == (1, 257, "id", 0.5)


def test_calibration_residuals_are_summed_by_bin():
    residuals = compute_calibration_residuals(
        np.array([0.9, 0.9, 0.7, 0.7]), np.array([1, 1, 1, 0]), np.ones(4, int)
    )
    assert residuals == pytest.approx([0] * 10 + [-0.4, 0, 0, 0.2, 0])


def test_chunk_size_does_not_change_result(one_layer_model_directory, monkeypatch):
    expected = evaluate(one_layer_model_directory, all_positions=True)
    monkeypatch.setattr("hf_codenet.evaluation.evaluator._CHUNK_ROW_COUNT", 3)
    actual = evaluate(one_layer_model_directory, all_positions=True)
    assert actual.by_token == expected.by_token
    for name in ("top1", "top5_low", "baseline_accuracy", "calibration_error"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=1e-5)


def test_objects_in_memory_are_evaluated_as_selected(one_layer_model_directory):
    model = BertForMaskedLM.from_pretrained(one_layer_model_directory).train()
    tokenizer, corpus = AutoTokenizer.from_pretrained(one_layer_model_directory), load_corpus("sample")
    assert (
        evaluate(model, corpus, tokenizer=tokenizer) == evaluate(one_layer_model_directory) and model.training
    )
    corpus["test"] = corpus["test"].shuffle().select(range(3))
    assert evaluate(model, corpus, tokenizer=tokenizer).program_count == 3
    with pytest.raises(UserError, match="`tokenizer` is needed"):
        evaluate(model, corpus)


@pytest.mark.parametrize(
    ("name", "label", "expected_split"),
    [
        ("test.jsonl", None, "all"),
        ("a.jsonl", None, "all"),
        ("a.jsonl", "test", "test"),
        ("a.jsonl", "dev", "validation"),
    ],
)
def test_unseen_data_is_evaluated_completely(
    name, label, expected_split, one_layer_model_directory, tmp_path
):
    rows = ({"code": code, "split": label} for code in generate_sources(50).values())
    write_files(tmp_path, {name: format_json_lines(rows)})
    result = evaluate(one_layer_model_directory, tmp_path / name)
    assert (result.split, result.program_count) == (expected_split, 50)


def test_test_figure_excludes_training_programs(tmp_path):
    files = generate_sources(100)
    source = write_files(tmp_path / "c", files)
    test_count = train(source, tmp_path / "run", max_steps=2, **TINY_MODEL_OPTIONS)["test"]["programs"]
    assert (evaluate(tmp_path / "run").data, evaluate(tmp_path / "run", source).split) == (
        str(source),
        "test",
    )
    held_out_count = len(files) - len(load_corpus(source)["train"])

    write_files(source, generate_sources(1, seed=1))
    with pytest.raises(UserError, match="changed after training"):
        evaluate(tmp_path / "run")
    result = evaluate(tmp_path / "run", source)
    assert result.program_count - test_count in (0, 1) and result.excluded_count == 0

    # A continued model inherits the record.
    train("sample", tmp_path / "continued", from_model=tmp_path / "run", max_steps=1, test=False)
    renamed = write_files(tmp_path / "renamed", {f"test/{name}": code for name, code in files.items()})
    write_files(renamed, {"train/a.c": "int x;"})
    for name in ("run", "continued", "run/checkpoint-2"):
        result = evaluate(tmp_path / name, renamed)
        assert (result.program_count, result.excluded_count) == (held_out_count, 100 - held_out_count)


@pytest.mark.parametrize("fixture_name", ["one_layer_model_directory", "lexeme_model_directory"])
def test_files_weigh_equally(fixture_name, request):
    model = load_model(request.getfixturevalue(fixture_name))
    sources = [*generate_sources(2).values(), "long table[] = {" + "1, -2, " * 120 + "};"]
    separate = [evaluate(model, build_corpus(code), all_positions=True) for code in sources]
    result = evaluate(model, build_corpus(*sources), all_positions=True, compare_to=model)
    assert result.program_count == 3 and result.top1 == pytest.approx(result.comparison.top1)
    for name in ("top1", "top5", "class_top1", "baseline_accuracy"):
        assert getattr(result, name) == pytest.approx(np.mean([getattr(one, name) for one in separate]))
    assert separate[2].top1_high - separate[2].top1_low > 0.75  # the interval of a sample of one

    corpus = load_corpus(build_corpus(*sources), tokenization=result.tokenization)
    corpus["test"] = corpus["test"].shuffle(seed=0)
    for data in (corpus, corpus["test"]):
        drawn = evaluate(model, data, draws=4)
        assert (drawn.program_count, drawn.position_count) == (3, 12)


def test_draws_are_uniform_over_file_and_skip_unselected_rows():
    files = FileRows.from_table(pa.table({"name": list("abaa")}), np.array([2, 1, 0, 3]))
    targets = files.select_targets(np.array([0]), files.draw_positions(1_000, seed=0))
    counts = Counter(zip(targets.row_indices.tolist(), targets.positions.tolist()))
    assert sorted(counts) == [(0, 0), (0, 1), (3, 0), (3, 1), (3, 2)] and min(counts.values()) > 160


def test_positions_in_short_programs_equal_released_ones():
    lengths = np.arange(1, 50)
    files = FileRows.from_table(pa.table({"name": list(map(str, -lengths))}), lengths)
    targets = files.select_targets(np.arange(49), files.draw_positions(1, seed=0))
    assert targets.positions.tolist() == np.random.default_rng(0).integers(lengths).tolist()


@pytest.fixture(scope="module")
def run_on_long_files(tmp_path_factory):
    rng, directory = random.Random(0), tmp_path_factory.mktemp("long-files")
    files = {f"{i}.c": generate_random_source(rng, 60) for i in range(40)}
    train(write_files(directory / "c", files), directory / "run", max_steps=1, **TINY_MODEL_OPTIONS)
    return (
        directory / "run",
        files,
        json.loads((directory / "run/metrics.json").read_text())["data"]["programs"],
    )


EDITS = {
    "include": lambda code: '#include "config.h"\n' + code,
    "function": lambda code: code + "static int get_zero(void) { return 0; }\n",
    "deleted line": lambda code: "".join(line for i, line in enumerate(code.splitlines(True)) if i != 30),
    "inserted line": lambda code: code.replace("  b = abs(a);", "  b = abs(a); goto end;", 1),
    "renamed": lambda code: re.sub(r"\ba\b", "total", code).replace("\n  ", "\n\t"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_training_files_are_excluded(edit, run_on_long_files, tmp_path):
    run, files, counts = run_on_long_files
    edited = {name: EDITS[edit](code) for name, code in files.items()}
    result = evaluate(run, write_files(tmp_path, edited))
    assert (result.split, result.program_count, result.excluded_count) == ("test", counts["test"], 0)
    result = evaluate(run, build_corpus(*edited.values()))
    assert (result.program_count, result.excluded_count) == (40 - counts["train"], counts["train"])


def test_merged_record_keeps_record_without_signatures(run_on_long_files, tmp_path):
    run, files, counts = run_on_long_files
    model = shutil.copytree(run, tmp_path / "run")
    np.save(model / "training-hashes.npy", np.load(run / "training-hashes.npy"))  # as version 0.2 wrote it
    data = build_corpus(*files.values(), *map(EDITS["include"], generate_sources(20).values()))
    assert evaluate(model, data).excluded_count == counts["train"]
    other = load_corpus(Dataset.from_dict({"code": list(generate_sources(20).values())}))
    write_training_record(model, other, base_model_directory=model)
    assert evaluate(model, data).excluded_count == counts["train"] + len(other["train"])


def test_split_token_files_lose_only_exact_duplicates(run_on_long_files, tmp_path):
    run, files, _ = run_on_long_files
    lines = [format_class_tokens(code) for code in files.values()]
    source = write_files(tmp_path, {"train.toks": "id ;", "test.toks": "\n".join(lines)})
    assert evaluate(run, source).program_count == 40


def test_missing_training_record_is_reported(run_on_long_files, tmp_path, caplog):
    run, _, counts = run_on_long_files
    source = run.with_name("c")
    assert evaluate(run / "checkpoint-1", source).has_training_record and "missing" not in caplog.text
    checkpoint = shutil.copytree(run / "checkpoint-1", tmp_path / "checkpoint-1")
    assert evaluate(checkpoint, source).to_dict()["has_training_record"] is False
    assert f"The training record (training-hashes.npy) of {checkpoint} is missing" in caplog.text
    shutil.copy(run / "training-hashes.npy", checkpoint)
    result = evaluate(checkpoint, source)
    assert result.has_training_record and result.program_count == counts["test"]


def test_lexeme_accuracy_equals_exact_spelling_of_fill(lexeme_model_directory):
    code = 'int rare_name, i; for (i = 0; i <= 987654; i++) { rare_name += i; puts("rare"); }'
    model, tokens = load_model(lexeme_model_directory), tokenize(code)
    answers = [fill(code, model, at=[(1, token.column)])[0].blanks[0].candidates for token in tokens]
    expected = [
        np.mean([t.spelling in [c.spelling for c in a[:k]] for t, a in zip(tokens, answers)]) for k in (1, 5)
    ]
    result = evaluate(model, build_corpus(code), all_positions=True)
    assert result.tokenization == "lexeme" and [result.top1, result.top5] == pytest.approx(expected)
    assert (
        result.by_kind["unknown literal"] == {"count": 2, "top1": 0} and result.by_kind["name"]["count"] == 7
    )


def test_lexeme_tokenization_needs_lexeme_model_and_data(lexeme_model_directory, one_layer_model_directory):
    assert evaluate(lexeme_model_directory, build_corpus("int id ;")).tokenization == "class"
    with pytest.raises(UserError, match="has only class tokens"):
        evaluate(lexeme_model_directory, build_corpus("int id ;"), tokenization="lexeme")
    with pytest.raises(UserError, match="requires a lexeme model"):
        evaluate(one_layer_model_directory, tokenization="lexeme")


def test_comparison_is_paired_on_same_positions(
    one_layer_model_directory, two_layer_model_directory, run_cli
):
    same = evaluate(one_layer_model_directory, draws=5, compare_to=one_layer_model_directory).comparison
    assert (same.difference_low, same.difference, same.difference_high) == (0, 0, 0)
    result = evaluate(one_layer_model_directory, draws=20, compare_to=two_layer_model_directory)
    comparison = result.comparison
    assert (comparison.top1, comparison.other_top1) == pytest.approx(
        (result.top1, evaluate(two_layer_model_directory, draws=20).top1)
    )
    assert (
        0 < comparison.difference_low < comparison.top1 - comparison.other_top1 < comparison.difference_high
    )
    assert (
        "difference"
        in run_cli(
            "evaluate", "--model", one_layer_model_directory, "--compare-to", two_layer_model_directory
        ).stdout
    )


def test_subword_comparison_uses_single_token_lexemes(lexeme_model_directory, tmp_path, monkeypatch):
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["int x ; return x ;"] * 2, special_tokens=["<s>", "<pad>", "</s>", "<mask>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="<mask>", pad_token="<pad>")
    tokenizer.save_pretrained(tmp_path)
    model = RobertaForMaskedLM(RobertaConfig(vocab_size=len(tokenizer), hidden_size=12, num_hidden_layers=1))
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(";")] = 100  # its best lexeme is always `;`
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(["<pad>", "Ġ"])] = 200  # these are no lexemes
    model.save_pretrained(tmp_path)
    corpus = build_corpus("int x ; /* comment */ return several_subwords ;")
    comparison = evaluate(lexeme_model_directory, corpus, all_positions=True, compare_to=tmp_path).comparison
    assert (comparison.position_count, comparison.other_top1) == (5, 2 / 5)

    inputs, forward = [], RobertaForMaskedLM.forward
    monkeypatch.setattr(RobertaForMaskedLM, "forward", lambda m, ids: inputs.append(ids) or forward(m, ids))
    evaluate(lexeme_model_directory, build_corpus("int x ;\n" * 4), all_positions=True, compare_to=tmp_path)
    assert tokenizer.decode(inputs[0][0]) == "<mask> x ;\nint x ;\nint x ;<mask>int x ;"


def test_command_writes_plot_only_into_run_or_where_asked(
    one_layer_model_directory, run_cli, tmp_path, monkeypatch
):
    directory = shutil.copytree(one_layer_model_directory, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    result = json.loads(run_cli("evaluate", "--model", directory, "--all-positions", "--json").stdout)
    assert 0.6 < result["top1"] < result["top5"] <= 1 and result["data"] == "sample"
    assert (directory / "confusions.png").read_bytes().startswith(b"\x89PNG")

    (directory / "confusions.png").unlink()
    (directory / "confusions.png").mkdir()  # unwritable, even for root
    unwritable = run_cli("evaluate", "--model", directory, "--all-positions")
    assert unwritable.status == 0 and "top-1" in unwritable.stdout and "--plot" in unwritable.stderr
    (directory / "run.json").unlink()
    before = snapshot_directory(tmp_path)
    assert run_cli("evaluate", "--model", directory, "--data", "sample", "--all-positions").status == 0
    assert snapshot_directory(tmp_path) == before


def test_run_finishes_without_test_figure_if_base_model_saw_every_test_program(
    one_layer_model_directory, tmp_path
):
    corpus = load_corpus("sample")
    corpus["train"], corpus["test"] = corpus["test"], corpus["train"]
    assert train(corpus, tmp_path, from_model=one_layer_model_directory, max_steps=1)["test"] is None
    with pytest.raises(UserError, match="trained on every program"):
        evaluate(tmp_path, corpus)
