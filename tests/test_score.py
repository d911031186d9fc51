import io
import json
import subprocess
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer, BertForMaskedLM, pipeline

from hf_codenet import load_model, score, tokenize
from hf_codenet.inference import masked_probabilities
from hf_codenet.tokenization.lexer import lex_class_tokens
from tests.helpers import write_files

MISMATCHED_BRACKET_SOURCE = (
    '#include <stdio.h>\nint main() {\n\tint n;\n\tscanf("%d", &n);\n\tprintf("%d\\n", n];\n\treturn 0;\n}\n'
)


@pytest.fixture(scope="module")
def model(one_layer_model_directory):
    return load_model(one_layer_model_directory)


def compute_pipeline_probabilities(directory, masked_index_groups):
    """Mask each group of tokens together, and return each token's probability by its index."""
    fill_mask, tokens = (
        pipeline("fill-mask", model=str(directory)),
        lex_class_tokens(MISMATCHED_BRACKET_SOURCE),
    )
    probabilities = {}
    for indices in masked_index_groups:
        text = " ".join("[mask]" if index in indices else token for index, token in enumerate(tokens))
        for number, index in enumerate(indices):
            answers = fill_mask(text, targets=[tokens[index]])
            probabilities[index] = (answers[number] if len(indices) > 1 else answers)[0]["score"]
    return [probabilities[index] for index in range(len(tokens))]


@pytest.mark.parametrize("fixture_name", ["one_layer_model_directory", "two_layer_model_directory"])
def test_exact_scores_equal_masked_copies(fixture_name, request):
    directory = request.getfixturevalue(fixture_name)
    (file,) = score(texts=MISMATCHED_BRACKET_SOURCE, model=directory, screen=False)
    expected = compute_pipeline_probabilities(directory, ([index] for index in range(file.token_count)))
    assert [token.probability for token in file.tokens()] == pytest.approx(expected, rel=1e-3)
    assert file.perplexity == pytest.approx(np.exp(-np.log(expected).mean()), rel=1e-3)


def test_screening_masks_every_nth_token_and_rescores_improbable_ones(two_layer_model_directory, monkeypatch):
    monkeypatch.setattr(masked_probabilities, "RESCORING_PASS", masked_probabilities.MaskingPass(64, 64))
    monkeypatch.setattr(masked_probabilities, "_RESCORE_THRESHOLD", 0.02)
    (exact,), (actual,) = (
        score(MISMATCHED_BRACKET_SOURCE, two_layer_model_directory, screen=flag) for flag in (False, None)
    )
    spacing = masked_probabilities.SCREENING_PASS.spacing
    groups = [range(offset, exact.token_count, spacing) for offset in range(spacing)]
    screened = np.array(compute_pipeline_probabilities(two_layer_model_directory, groups))
    is_rescored = screened < masked_probabilities._RESCORE_THRESHOLD
    expected = np.where(is_rescored, np.exp(exact.scores.log_probabilities), screened)
    assert (
        np.exp(actual.scores.log_probabilities) == pytest.approx(expected, rel=1e-4)
        and 0 < is_rescored.mean() < 1
    )


@pytest.mark.parametrize("length", [0, 1, 256, 257, 448, 449, 1000])
def test_every_token_of_long_file_is_scored(length, model, sample_sources):
    source = "".join(sample_sources[:12])
    tokens = tokenize(source)[:length]
    first, file, last = score(
        texts=["int x;", source[: tokens[-1].end] if tokens else "", "int y;"], model=model
    )
    assert first.perplexity == pytest.approx(last.perplexity)
    assert [token[:6] for token in file.tokens()] == tokens and (file.scores.log_probabilities != 0).all()
    if length == 1000:  # the third of five windows owns tokens 400 to 599, with 28 more on each side
        (window,) = score(texts=" ".join(token.spelling for token in tokens[372:628]), model=model)
        np.testing.assert_allclose(window.scores[0][28:228], file.scores[0][400:600], atol=1e-3)


def test_unknown_token_has_no_probability(model):
    (file,) = score("setvbuf(x);", model)
    assert [token.probability is None for token in file.tokens()] == [True, False, False, False, False]
    assert file.unknown_count == 1 and np.isfinite(file.perplexity)


def test_score_accepts_model_in_memory_and_standard_input(model, run_cli, monkeypatch):
    torch_model, tokenizer = (
        BertForMaskedLM.from_pretrained(model.directory),
        AutoTokenizer.from_pretrained(model.directory),
    )
    (file,) = score(texts={"a.c": "int x;"}, model=torch_model, tokenizer=tokenizer)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"int x;")))
    (actual,) = json.loads(run_cli("score", "-", "--model", model.directory, "--json").stdout)["files"]
    assert (file.path, actual["path"], actual["perplexity"]) == (
        "a.c",
        "<stdin>",
        pytest.approx(file.perplexity),
    )


def test_command_lists_surprises_ranks_files_and_reports_skipped(model, run_cli, tmp_path):
    files = {"a.c": MISMATCHED_BRACKET_SOURCE.replace("n]", "n)"), "bad\x1b[2J.c": b"\0", "notes.txt": "]"}
    source = write_files(tmp_path / "source", files)
    (source / "b").symlink_to(write_files(tmp_path / "linked", {"é b.c": MISMATCHED_BRACKET_SOURCE}))
    result = run_cli("score", source, "--model", model.directory, "--threshold", 0.02)
    message, line, caret = result.stdout.splitlines()[:3]
    assert message.startswith(f"{source}/b/é b.c:5:18: found ], expected ")
    assert line.endswith('\tprintf("%d\\n", n];') and line[caret.index("^")] == "]"
    assert result.status == 2 and "bad\ufffd[2J.c" in result.stderr and "--encoding" in result.stderr
    document = json.loads(run_cli("score", source, "--model", model.directory, "--json").stdout)
    assert [file["path"] for file in document["ranking"]] == [f"{source}/b/é b.c", f"{source}/a.c"]
    assert len(document["files"][0]["tokens"]) == len(lex_class_tokens(MISMATCHED_BRACKET_SOURCE))
    assert [entry["path"] for entry in document["skipped"]] == [f"{source}/bad\x1b[2J.c"]


def test_caret_accounts_for_wide_and_combining_characters(model, run_cli, tmp_path):
    write_files(tmp_path, {"a.c": MISMATCHED_BRACKET_SOURCE.replace('\tprintf("%d', 'printf("合計e\u0301%d')})
    line, caret = run_cli(
        "score", tmp_path, "--model", model.directory, "--threshold", 0.02
    ).stdout.splitlines()[1:3]
    assert caret.index("^") == line.index("]") + 2 - 1


def test_html_is_written_when_reader_closes_pipe(sample_sources, tmp_path):
    write_files(tmp_path, {"a.c": "".join(sample_sources[:10])})
    command = [sys.executable, "-m", "hf_codenet", "score", "a.c", "--json", "--html", "page.html"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0 and "Surprising tokens" in (tmp_path / "page.html").read_text()
