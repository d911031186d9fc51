"""Missing, extra and misspelt tokens, and the calibration that ranks them."""

import gzip
import json
import shutil
from dataclasses import replace

import pytest
from transformers import AutoTokenizer, BertForMaskedLM

from hf_codenet import Checker, UserError, check, load_model, pretrained_path, push
from hf_codenet.checking.brackets import BracketAnalysis
from hf_codenet.checking.edits import build_edit
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.ordinary_c import OrdinaryCFilter
from hf_codenet.checking.proposals import Choice, Proposal
from hf_codenet.modeling.calibration import Calibration
from hf_codenet.modeling.onnx_backend import OnnxBackend
from hf_codenet.tokenization.lexer import lex_lexemes
from hf_codenet.tokenization.spelling import replace_spans
from tests.helpers import BUGGY_SOURCE, CORRECT_SOURCE, Page, write_files

MISTAKES = [
    ('"%d", &n', '"%d", n', "missing `&` before `n`"),
    ("sum = 0;", "sum = 0", "missing `;` after `0`"),
    ("i++)\n        sum", "i++);\n        sum", "extra `;`"),
    ("printf", "pritnf", "found `pritnf`, expected `printf`"),
]


@pytest.fixture(scope="module")
def checker():
    return Checker()


def parse_marked_source(text):
    """`@` marks a lexeme. Return the source without it, and that lexeme's index."""
    return LexedSource(text.replace("@", "")), len(lex_lexemes(text.partition("@")[0]))


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES)
def test_beginner_mistake_gets_one_finding_that_restores_text(old, new, message, checker):
    source = CORRECT_SOURCE.replace(old, new)
    (finding,) = checker.check(texts=source).findings
    assert finding.message == message and replace_spans(source, [finding.splice]) == CORRECT_SOURCE


def test_threshold_prunes_no_finding_in_files_with_and_without_main(checker):
    programs = [CORRECT_SOURCE.replace(old, new) for old, new, _ in MISTAKES]
    texts = [text for program in programs for text in (program, program.replace("main", "print_sum"))]
    actual = checker.check(texts=texts).findings
    unpruned = check(texts=texts, model=checker.model, threshold=0.01).findings
    expected = [finding for finding in unpruned if finding.probability >= checker.threshold]
    assert [(f.path, f.message) for f in actual] == [(f.path, f.message) for f in expected]
    assert len(actual) > len(programs)


def test_insertion_and_deletion_reach_every_format(run_cli, tmp_path, monkeypatch):
    files = {
        f"{index}.c": CORRECT_SOURCE.replace(old, new) for index, (old, new, _) in enumerate(MISTAKES[1:3])
    }
    monkeypatch.chdir(write_files(tmp_path, files))
    findings = json.loads(run_cli("check", ".", "--json", "--html", "a.html").stdout)["findings"]
    assert sorted((finding["found"], finding["expected"]) for finding in findings) == [("", ";"), (";", "")]
    pages = sorted(tmp_path.glob("a_files/*"))
    assert [Page(page).get_values("data-text") for page in pages] == [["insert ;"], ["delete ;"]]
    results = json.loads(run_cli("check", ".", "--format", "sarif").stdout)["runs"][0]["results"]
    assert {result["ruleId"] for result in results} == {"missing-token", "extra-token"}
    run_cli("check", ".", "--write-baseline", "known.json")
    assert (
        run_cli("check", ".", "--baseline", "known.json").stdout
        == "0 findings in 2 files; 2 more in the baseline.\n"
    )


@pytest.mark.parametrize(
    ("text", "count", "lexeme", "expected"),
    [
        ("f(a, b @c);", 0, ",", "f(a, b, c);"),
        ("f(a,b,&c@&d);", 0, ",", "f(a,b,&c,&d);"),
        ("x = 1 // one\n@y;", 0, ";", "x = 1; // one\ny;"),
        ("for (@i = 0;;)", 0, "int", "for (int i = 0;;)"),
        ("x = a @b;", 0, "*", "x = a * b;"),
        ("f(x, @y);", 0, "&", "f(x, &y);"),
        ("  if (a) {\r\n    b; // c\r\n  @d;", 0, "}", "  if (a) {\r\n    b; // c\r\n  }\r\n  d;"),
        ("a;\n  @}\nb;", 1, "", "a;\nb;"),
        ("a; @int x;", 1, "", "a; x;"),
        ("return@(x;", 1, "", "return x;"),
    ],
)
def test_edit_is_spaced_like_its_neighbors(text, count, lexeme, expected):
    source, index = parse_marked_source(text)
    start, end, new_text = build_edit(source, index, count, lexeme).splice
    assert source.text[:start] + new_text + source.text[end:] == expected


@pytest.mark.parametrize(
    ("text", "lexeme", "is_ordinary"),
    [
        ("void f(void) {\n  UNUSED(x)\n  @g();\n}", ";", True),
        ("BEGIN_DECLS\n@int x;", ";", True),
        ("#define lock(m) m++;\nvoid f(void) { lock(m)\n  @g(); }", ";", True),
        ("#define twice(x) f(x)\n@int y;", ";", True),
        ("void f(void) {\n#if A\n if (a) {\n#else\n if (b) {\n#endif\n g(); }\n}\n@int x;", "}", True),
        ("void f(void) { if (a) { g(); @h(); } }", "}", True),
        ("void f(void) {\n  g(x)\n  @h();\n}", ";", False),
        ("void f(void) {\n  x = MAX(a, b)\n  @h();\n}", ";", False),
        ("void f(void) {\n#if A\n  g();\n#endif\n  h();\n@int x;", "}", False),
    ],
)
def test_macros_and_conditional_branches_are_ordinary(text, lexeme, is_ordinary, checker):
    source, index = parse_marked_source(text)
    proposal = Proposal("insert", index, 9, (Choice(lexeme, 1),))
    assert OrdinaryCFilter(source, BracketAnalysis(source)).is_ordinary(proposal) == is_ordinary
    if is_ordinary:
        assert checker.check(texts=source.text).findings == []


@pytest.mark.parametrize(
    "source",
    [
        "void f(item *first) { item *it; other_t *p; it = first; }",
        "if (~w->flags & BELL) return;",
        "int table[] = {0, 0, 0, 5, 0, 0, 0};",
        "void f(void) { longjmp(jump_buffer, 1); }",
        "#define NAME(a, b) #b\nint a;",
    ],
)
def test_library_idiom_is_not_reported(source, checker):
    assert checker.check(texts=source).findings == []


def build_area_program(type_name, input_format, output_format):
    return f"""#include <stdio.h>
int main(void) {{
    {type_name} r;
    scanf("{input_format}", &r);
    printf("{output_format}\\n", 3.14 * r * r);
    return 0;
}}"""


@pytest.mark.parametrize(("type_name", "input_format"), [("float", "%f"), ("double", "%lf")])
def test_rare_format_is_not_reported(type_name, input_format, checker):
    assert checker.check(texts=build_area_program(type_name, input_format, "%f")).findings == []


def test_finding_that_likelier_fix_removes_is_its_alternative(checker):
    (finding,) = check(
        texts=build_area_program("float", "%lf", "%.2f"), model=checker.model, threshold=0.1
    ).findings
    assert {edit.expected for edit in (finding, *finding.alternatives)} == {"double", '"%f"'}
    independent = BUGGY_SOURCE.replace("sum = 0;", "sum = 0")
    assert len(checker.check(texts=independent).findings) == 2


@pytest.mark.parametrize("threshold", [0.3, 0.6, 0.99])
@pytest.mark.parametrize("is_bug_first", [True, False])
def test_files_without_candidates_share_batch_with_bug(threshold, is_bug_first, checker):
    clean = CORRECT_SOURCE.replace("values", "my_values").replace("100", "MY_SIZE")
    texts = [BUGGY_SOURCE, clean, clean + "\n", clean + "\n\n"][:: 1 if is_bug_first else -1]
    findings = check(texts=texts, model=checker.model, threshold=threshold).findings
    assert [finding.line for finding in findings] == [11] * (threshold < 0.9)


def test_real_bugs_rank_first(reference_data_directory, checker):
    with gzip.open(reference_data_directory / "one-token-bugs.jsonl.gz", "rt") as lines:
        bugs = [b for b in map(json.loads, lines) if b["split"] == "test" and not b["is_text_literal"]][::8]
    texts = {str(index): bug["code"] for index, bug in enumerate(bugs)}
    findings = check(texts=texts, model=checker.model, top_per_file=1).findings
    hits = [
        f for f in findings if (f.line, f.column) == (bugs[int(f.path)]["line"], bugs[int(f.path)]["column"])
    ]
    assert len(hits) >= 0.25 * len(bugs) and sum(
        f.probability >= checker.threshold for f in hits
    ) >= 0.05 * len(bugs)


def test_calibration_belongs_to_one_models_weights(checker, lexeme_model_directory, tmp_path):
    directory = shutil.copytree(pretrained_path(), tmp_path / "model")
    model, tokenizer = BertForMaskedLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    assert load_model(model, tokenizer).calibration == checker.model.calibration != Calibration()
    model.cls.predictions.transform.dense.bias.data += 0.01
    assert load_model(model, tokenizer).calibration == Calibration()
    (directory / "calibration.json").write_text('{"format": 1}')
    with pytest.raises(UserError, match=r"calibration\.json is damaged"):
        load_model(directory)
    (directory / "calibration.json").unlink()
    assert [finding.line for finding in check(texts=BUGGY_SOURCE, model=directory).findings] == [11]


def test_run_chooses_threshold_that_flags_few_correct_programs(lexeme_model_directory, sample_sources):
    model = load_model(lexeme_model_directory)
    flagged_paths = {finding.path for finding in check(texts=sample_sources[::2], model=model).findings}
    assert (lexeme_model_directory / "calibration.json").is_file() and len(flagged_paths) <= 8
    assert model.calibration == replace(Calibration(), threshold=model.calibration.threshold)


def test_hub_model_has_calibration_and_export(hub, checker):
    push("me/model", pretrained_path())
    model = load_model("me/model")
    assert isinstance(model.backend, OnnxBackend) and model.calibration == checker.model.calibration
    assert check(texts=BUGGY_SOURCE, model=model).findings == checker.check(texts=BUGGY_SOURCE).findings
