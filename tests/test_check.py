import io
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from hf_codenet import UserError, check, load_model
from tests.helpers import write_files

BUGGY_SOURCE = (Path(__file__).parents[1] / "docs/sum.c").read_text()
CORRECT_SOURCE = BUGGY_SOURCE.replace("i > n", "i < n")
BUG_LINE = "    for (i = 0; i > n; i++)"


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture
def run_git(tmp_path, monkeypatch):
    def run(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)

    monkeypatch.chdir(tmp_path)
    run("init")
    return run


def get_locations(result):
    return sorted((finding.path, finding.line) for finding in result.findings)


def test_finding_is_printed_with_fix_under_caret(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"bug.c": BUGGY_SOURCE, "ok.c": CORRECT_SOURCE}))
    result = run_cli("check", ".")
    message, *lines = result.stdout.splitlines()
    assert result.status == 1 and re.fullmatch(
        r"bug\.c:11:19: warning: found `>`, expected `<` \(9\d\.\d% likely to be wrong\)", message
    )
    assert lines == [
        f"    11 | {BUG_LINE}",
        f"       | {'^':>19}",
        f"       | {'<':>19}",
        "1 finding in 2 files.",
    ]
    assert run_cli("check", "ok.c").status == 0


def test_json_lists_findings_and_skipped_files(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"binary.c": b"\0"}))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(BUGGY_SOURCE.encode())))
    result = run_cli("check", "-", "binary.c", "--json", "--threads", 1)
    document = json.loads(result.stdout)
    expected = {
        "path": "<stdin>",
        "line": 11,
        "column": 19,
        "found": ">",
        "expected": "<",
        "probability": pytest.approx(1, abs=0.1),
    }
    assert (result.status, document["findings"], document["skipped"][0]["path"]) == (
        2,
        [expected],
        "binary.c",
    )


def test_short_correct_file_has_no_finding(model):
    texts = ["int x;", "int x = 1;", "#define N 10", "int main(void) { return 0; }"]
    assert check(texts=texts, model=model).findings == []


def test_top_per_file_ranks_concrete_replacements(model):
    findings = check(texts=[BUGGY_SOURCE, CORRECT_SOURCE, ""], model=model, top_per_file=30).findings
    assert len(findings) == 60 and (findings[0].path, findings[0].line) == ("<text 1>", 11)
    assert [f.probability for f in findings] == sorted((f.probability for f in findings), reverse=True)
    assert not any(re.fullmatch(r"<\w+>", f.expected) or f.expected == f.found for f in findings)


def test_files_with_other_line_endings_and_encodings_give_same_finding(model, tmp_path):
    variants = [
        BUGGY_SOURCE.encode("utf-8-sig"),
        BUGGY_SOURCE.replace("\n", "\r\n").encode(),
        BUGGY_SOURCE.replace("\n", "\r").encode(),
    ]
    variants.append(BUGGY_SOURCE.replace("void)", "void) /* é */").encode("latin-1"))
    findings = check(
        write_files(tmp_path, {f"{i}.c": data for i, data in enumerate(variants)}), model
    ).findings
    assert [(f.line, f.column, f.source_line) for f in findings] == [(11, 19, BUG_LINE)] * len(variants)


@pytest.mark.parametrize(
    ("replacement", "expected_count"),
    [
        (f"{BUG_LINE} // hf-codenet: ignore", 0),
        (f"/* hf-codenet: ignore-next-line\n because */\n{BUG_LINE}", 0),
        (f"{BUG_LINE}\n// hf-codenet: ignore-file", 0),
        (f"// hf-codenet: ignore\n{BUG_LINE}", 1),
        (f'puts("// hf-codenet: ignore"); {BUG_LINE}', 1),
    ],
)
def test_suppression_comment_hides_its_line(replacement, expected_count, model):
    assert (
        len(check(texts=BUGGY_SOURCE.replace(BUG_LINE, replacement), model=model).findings) == expected_count
    )


def test_exclude_and_gitignore_leave_files_out(model, run_git):
    names = ["a.c", "build/b.c", "src/vendor/c.c", "src/d_gen.c", "src/vendored.c"]
    write_files(Path(), dict.fromkeys(names, BUGGY_SOURCE) | {".gitignore": "build/\n"})
    assert get_locations(check(".", model, exclude=["vendor", "*_gen.c"])) == [
        ("a.c", 11),
        ("src/vendored.c", 11),
    ]
    assert check(".", model, gitignore=False).file_count == 5
    assert check("build", model).file_count == check("build/b.c", model).file_count == 1
    assert check("src/d_gen.c", model, exclude="src/*_gen.c").file_count == 0


def test_diff_checks_only_changed_lines_and_their_windows(model, run_git, monkeypatch):
    long_source = BUGGY_SOURCE + CORRECT_SOURCE * 40
    write_files(Path(), {"src/é a.c": long_source + CORRECT_SOURCE, "old.c": BUGGY_SOURCE})
    run_git("add", ".")
    run_git("commit", "-m", "initial")
    assert check(".", model, diff="HEAD").file_count == 0
    write_files(Path(), {"src/é a.c": long_source + BUGGY_SOURCE, "src/new.c": BUGGY_SOURCE})
    monkeypatch.chdir("src")
    complete = check("é a.c", model, threshold=0.5)

    window_counts, compute_logits = [], model.backend.compute_target_logits
    monkeypatch.setattr(
        model.backend,
        "compute_target_logits",
        lambda ids, *rest: window_counts.append(len(ids)) or compute_logits(ids, *rest),
    )
    result = check(".", model, diff="HEAD", threshold=0.5)
    changed_line = long_source.count("\n") + 11
    assert get_locations(result) == [("new.c", 11), ("é a.c", changed_line)] and sum(window_counts) == 2
    actual, expected = (next(f for f in r.findings if f.line == changed_line) for r in (result, complete))
    assert actual.probability == pytest.approx(expected.probability, abs=1e-4)
    for revision in ("missing", "--output=x"):
        with pytest.raises(UserError, match=f"`diff` \\({revision}\\)"):
            check(".", model, diff=revision)


def test_baseline_survives_moved_lines_but_not_copies(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"src/a.c": BUGGY_SOURCE, "b.c": BUGGY_SOURCE}))
    for path in ("src", "b.c"):  # the second call keeps the first one's entries
        assert run_cli("check", path, "--write-baseline", "known.json").status == 0
    write_files(tmp_path, {"src/a.c": "// moved\n\n" + BUGGY_SOURCE.replace("    ", "\t")})
    monkeypatch.chdir("src")
    result = run_cli("check", "..", "--baseline", "../known.json")
    assert (result.status, result.stdout) == (0, "0 findings in 2 files; 2 more in the baseline.\n")
    write_files(tmp_path, {"src/copy.c": BUGGY_SOURCE})
    assert run_cli("check", ".", "--baseline", "../known.json").stdout.startswith("copy.c:11:19")
    assert run_cli("check", ".", "--write-baseline", "a.c").status == 2 and "main" in Path("a.c").read_text()


@pytest.mark.parametrize(
    ("name", "header"), [("pyproject.toml", "[tool.hf-codenet]\n"), ("hf-codenet.toml", "")]
)
def test_settings_file_applies_from_subdirectory_and_flags_override(
    name, header, run_cli, tmp_path, monkeypatch
):
    files = {
        name: header + 'exclude = ["src/vendor"]\ntop-per-file = 2',
        "src/a.c": BUGGY_SOURCE,
        "src/vendor/b.c": BUGGY_SOURCE,
    }
    monkeypatch.chdir(write_files(tmp_path, files) / "src")
    assert run_cli("check", ".").stdout.endswith("2 findings in 1 file.\n")
    assert run_cli("check", ".", "--threshold", 0.8).stdout.endswith("1 finding in 1 file.\n")
    write_files(tmp_path, {name: header + "treshold = 1"})
    assert "unknown setting 'treshold'" in run_cli("check", ".").stderr


def test_sarif_and_github_formats_locate_finding(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"a, b%\n::c.c": BUGGY_SOURCE}))
    document = json.loads(run_cli("check", tmp_path, "--format", "sarif").stdout)
    (result,) = document["runs"][0]["results"]
    region = {"startLine": 11, "startColumn": 19, "endColumn": 20}
    assert result["locations"] == [
        {"physicalLocation": {"artifactLocation": {"uri": "a%2C%20b%25%0A%3A%3Ac.c"}, "region": region}}
    ]
    assert result["fixes"][0]["artifactChanges"][0]["replacements"] == [
        {"deletedRegion": region, "insertedContent": {"text": "<"}}
    ]
    annotation, _ = run_cli("check", ".", "--format", "github").stdout.splitlines()
    assert annotation.startswith(
        "::warning file=a%2C b%25%0A%3A%3Ac.c,line=11,col=19,endColumn=19,title=hf-codenet::found"
    )


def test_class_token_model_is_rejected(one_layer_model_directory):
    with pytest.raises(UserError, match="reads only class tokens"):
        check(texts="int x;", model=one_layer_model_directory)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.elements = "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


def test_html_index_links_into_page_of_each_file(run_cli, tmp_path):
    source = write_files(tmp_path / "source", {"a.c": CORRECT_SOURCE, "b.c": BUGGY_SOURCE})
    write_files(tmp_path / "report_files", {"source-7.html": "stale", "notes.txt": "mine"})
    assert run_cli("check", source, "--html", tmp_path / "report.html").status == 1
    name, anchor = Page(tmp_path / "report.html").get_values("href")[0].split("#")
    page = Page(tmp_path / name)
    assert (
        anchor in page.get_values("id")
        and page.get_values("data-text") == ["> → <"]
        and BUGGY_SOURCE in page.text
    )
    assert sorted(path.name for path in (tmp_path / "report_files").iterdir()) == [
        "notes.txt",
        "source-1.html",
        "source-2.html",
    ]


@pytest.mark.parametrize("arguments", [["score", "--threshold", 1], ["check", "--top-per-file", 99]])
def test_source_stays_text_in_html_and_terminal(arguments, run_cli, tmp_path):
    source = 'if (a < b && c) ] "</div></script><script>alert(1)</script> &amp; {{ 1 }}"; // \x1b[2J\n'
    write_files(tmp_path, {'<img src="x">.c': source})
    result = run_cli(*arguments, tmp_path, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    tags = [tag for tag, _ in page.elements]
    assert (
        "\x1b" not in result.stdout
        and source.replace("\x1b", "\ufffd") in page.text
        and '<img src="x">.c' in page.text
    )
    assert "mark" in tags and tags.count("script") == 1 and not page.get_values("src")


@pytest.mark.parametrize(
    ("source", "unreported_token"),
    [
        ("void f(item *first) { item *it; other_t *p; it = first; }", "item"),
        ("if (~w->flags & BELL) return;", "~"),
        ("int table[] = {0, 0, 0, 5, 0, 0, 0};", "5"),
        ("void f(void) { longjmp(jump_buffer, 1); }", "longjmp"),
        ("#define NAME(a, b) #b\nint a;", "#b"),
    ],
)
def test_known_kinds_of_false_report_are_removed(source, unreported_token, model):
    findings = check(texts=source, model=model, threshold=0).findings
    offset = source.index(unreported_token) + unreported_token.count("#")
    assert findings and offset not in [finding.start for finding in findings]


@pytest.mark.parametrize("count", [1, 4])
def test_top_per_file_equals_head_of_complete_ranking(count, model, sample_sources):
    for source in sample_sources[:10]:
        expected = check(texts=source, model=model, threshold=0).findings[:count]
        assert check(texts=source, model=model, top_per_file=count).findings == expected


def test_threshold_equals_filter_of_complete_ranking(model, sample_sources):
    source = "\n".join(sample_sources[:10])
    expected = [f for f in check(texts=source, model=model, threshold=0).findings if f.probability >= 0.05]
    assert check(texts=source, model=model, threshold=0.05).findings == expected != []
