"""The shipped model, and the examples in the docs."""

import inspect
import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
from transformers import pipeline

import hf_codenet
from hf_codenet.constants import PRETRAINED_DIRECTORY
from hf_codenet.modeling.onnx_backend import is_export_current
from hf_codenet.publishing.model_card import render_model_card
from hf_codenet.tokenization.tokenizer import load_vocabulary
from hf_codenet.tokenization.vocabulary import Vocabulary
from tests.helpers import write_files

ROOT = Path(__file__).parents[1]


def find_code_blocks(language):
    pages = (path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))))
    return [block for page in pages for block in re.findall(rf"(?s)```{language}\n(.*?)```", page)]


def test_shipped_card_and_export_are_current():
    metrics = json.loads((PRETRAINED_DIRECTORY / "metrics.json").read_text())
    assert (PRETRAINED_DIRECTORY / "README.md").read_text() == render_model_card(metrics)
    assert is_export_current(PRETRAINED_DIRECTORY)


def test_shipped_model_has_public_vocabulary_and_small_weights():
    assert load_vocabulary(PRETRAINED_DIRECTORY) == Vocabulary.from_lexeme_table()
    assert (ROOT / "model_card.md").read_text() == (PRETRAINED_DIRECTORY / "README.md").read_text()
    assert (PRETRAINED_DIRECTORY / "model.safetensors").stat().st_size < 16e6


def test_class_token_accuracy_exceeds_that_of_one_layer_presets(reference_data_directory, tmp_path):
    with tarfile.open(reference_data_directory / "judge-c.tar.gz") as archive:
        members = [member for member in archive if "/test/" in member.name and member.isfile()][::5]
        files = {Path(member.name).name: archive.extractfile(member).read() for member in members}
    result = hf_codenet.evaluate(data=write_files(tmp_path, files))
    assert (result.tokenization, len(files)) == ("class", 1_000) and result.top1 >= 0.955


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("for (i = 0; i < [mask](s); i++) putchar(s[i]);", "strlen"),
        ('while ([mask]("%d", &n) != EOF) {', "scanf"),
        ("case 1: x = 2; [mask]; case 2: x = 3;", "break"),
        ("int n; scanf([mask], &n);", '"%d"'),
        pytest.param(
            "long long n; scanf([mask], &n);",
            '"%lld"',
            marks=pytest.mark.xfail(strict=True, reason='the shipped model predicts "%d"'),
        ),
        ("if (p [mask] NULL) return -1;", "=="),
    ],
)
def test_fill_equals_stock_pipeline_on_snippets(text, expected):
    actual = hf_codenet.fill(text)[0].blanks[0].answer
    reference = pipeline("fill-mask", model=hf_codenet.pretrained_path())(text)[0]
    assert actual.spelling == reference["token_str"] == expected
    assert actual.probability == pytest.approx(reference["score"], abs=0.01)


def test_fill_copies_name_outside_vocabulary():
    code = "for (i = 0; i < strlen(user_name); i++) putchar([mask][i]);"
    answer = hf_codenet.fill(code)[0].blanks[0].answer
    assert (answer.token, answer.spelling) == ("id", "user_name")


def test_fill_copies_name_that_occurs_only_in_its_declaration():
    code = "size_t buffer_length = strlen(user_input); char *duplicate = malloc([mask] + 1);"
    answer = hf_codenet.fill(code)[0].blanks[0].answer
    assert (answer.token, answer.spelling) == ("id", "buffer_length")


@pytest.mark.parametrize("block", find_code_blocks("console"))
def test_documented_command_output_is_current(block, run_cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    for example in block.split("$ hf-codenet ")[1:]:
        command, _, expected = example.partition("\n")
        if command.startswith("repair") and not (shutil.which("cc") and shutil.which("bwrap")):
            pytest.skip("`repair` needs a C compiler and bwrap")
        assert run_cli(*shlex.split(command)).stdout == expected


@pytest.mark.parametrize("block", find_code_blocks("python"))
def test_documented_python_output_is_current(block, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(block, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", block) != []


@pytest.mark.parametrize("name", hf_codenet.__all__)
def test_export_is_in_reference_and_documents_its_parameters(name):
    value = getattr(hf_codenet, name)
    assert f"`{name}" in (ROOT / "docs/api.md").read_text()
    parameters = inspect.signature(value).parameters if inspect.isfunction(value) else []
    assert [parameter for parameter in parameters if f"{parameter}: " not in value.__doc__] == []
