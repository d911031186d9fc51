import io
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hf_codenet import Checker, UserError, check, load_model, pretrained_path, score
from tests.helpers import BUG_LINE, BUGGY_SOURCE, CORRECT_SOURCE, Page, get_locations, run_git, write_files


@pytest.fixture(scope="module")
def model():
    return load_model()


def test_finding_is_printed_with_fix_under_caret(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"bug.c": BUGGY_SOURCE, "ok.c": CORRECT_SOURCE}))
    result = run_cli("check", ".")
    message, *lines = result.stdout.splitlines()
    assert result.status == 1 and re.fullmatch(
        r"bug\.c:11:19: warning: found `>`, expected `<` \([7-9]\d\.\d% likely to be wrong\)", message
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
        "probability": pytest.approx(0.85, abs=0.15),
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


def test_exclude_and_gitignore_leave_files_out(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_git("init")
    names = ["a.c", "build/b.c", "src/vendor/c.c", "src/d_gen.c", "src/vendored.c"]
    write_files(Path(), dict.fromkeys(names, BUGGY_SOURCE) | {".gitignore": "build/\n"})
    assert get_locations(check(".", model, exclude=["vendor", "*_gen.c"])) == [
        ("a.c", 11),
        ("src/vendored.c", 11),
    ]
    assert check(".", model, gitignore=False).file_count == 5
    assert check("build", model).file_count == check("build/b.c", model).file_count == 1
    assert check("src/d_gen.c", model, exclude="src/*_gen.c").file_count == 0


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("build", ["a.c", "src/a.c"]),
        ("/a.c", ["src/a.c", "src/build/b.c"]),
        ("./src/build/", ["a.c", "src/a.c"]),
        ("src/*.c", ["a.c", "src/build/b.c"]),
    ],
)
@pytest.mark.parametrize("working_directory", ["", "build/[2027] lab", "build/[2027] lab/src"])
def test_exclude_applies_from_project_root(
    pattern, expected, working_directory, model, tmp_path, monkeypatch
):
    root = write_files(tmp_path / "build/[2027] lab", dict.fromkeys(["a.c", "src/a.c", "src/build/b.c"], ";"))
    run_git("init", root)
    monkeypatch.chdir(tmp_path / working_directory)
    files = []
    check(os.path.relpath(root), model, exclude=pattern, on_file=files.append)
    assert [Path(file.path).resolve().relative_to(root).as_posix() for file in files] == expected
    write_files(root, {"hf-codenet.toml": f"exclude = [{json.dumps(pattern)}]"})
    assert Checker.from_project(root / "src", model=model).check(root).file_count == len(expected)


def test_concurrent_baseline_writers_keep_every_entry(model, tmp_path):
    paths = list(write_files(tmp_path, {f"{i}.c": BUGGY_SOURCE for i in range(8)}).iterdir())
    baseline = tmp_path / "known.json"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: check(path, model, write_baseline=baseline), paths))
    assert check(tmp_path, model, baseline=baseline).baselined_count == 8
    paths[0].unlink()
    check(paths[1], model, write_baseline=baseline)
    assert json.loads(baseline.read_text())["baseline"].keys() == {path.name for path in paths[1:]}


def test_released_baseline_hides_its_finding(model, tmp_path):
    baseline = {"format": 1, "baseline": {"a.c": ["4595d5019fb48979"]}}
    write_files(tmp_path, {"a.c": BUGGY_SOURCE, "known.json": json.dumps(baseline)})
    assert check(tmp_path, model, baseline=tmp_path / "known.json").baselined_count == 1


@pytest.mark.parametrize(
    ("files", "flags", "expected_message"),
    [
        ({}, "--write-baseline new.json --top-per-file 1", "cannot be combined with --top-per-file"),
        ({}, "--write-baseline fifo", "not a regular file"),
        (
            {"b.json": '{"format": 1, "baseline": {"a.c": 3}}'},
            "--baseline b.json",
            "must be a list of strings",
        ),
        ({"hf-codenet.toml": "threshold = true"}, "", "threshold (True) must be a number"),
        ({"hf-codenet.toml": "exclude = [1]"}, "", "must be a list of strings"),
        ({"hf-codenet.toml": "model = 'someone/model'"}, "", "is not a local directory"),
        ({"pyproject.toml": "tool = 1"}, "", "tool (1) must be a table"),
        ({"pyproject.toml": "tool.hf-codenet = []"}, "", "must be a table"),
    ],
)
def test_invalid_baseline_or_settings_gives_one_message(
    files, flags, expected_message, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(write_files(tmp_path, {"a.c": BUGGY_SOURCE} | files))
    os.mkfifo("fifo")
    result = run_cli("check", "a.c", *flags.split())
    assert (result.status, result.stdout) == (2, "") and expected_message in result.stderr
    assert Path("fifo").is_fifo() and not Path("new.json").exists()


def test_output_names_model_from_settings_and_other_language(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"a.cpp": CORRECT_SOURCE, "hf-codenet.toml": "model = 'local'"}))
    Path("local").symlink_to(pretrained_path())
    assert run_cli("check", "a.cpp").stderr.splitlines() == [
        f"Using the model {tmp_path}/local, from {tmp_path}/hf-codenet.toml.",
        "The model knows only C, and reads a.cpp as C.",
    ]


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
    ("name", "header"),
    [
        ("pyproject.toml", "[tool.hf-codenet]\n"),
        ("hf-codenet.toml", ""),
        ("hf-codenet.toml", "[tool.hf-codenet]\n"),
    ],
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
    monkeypatch.chdir(write_files(tmp_path / "src", {"a, b%\n::c.c": BUGGY_SOURCE}))
    run_git("init", tmp_path)
    document = json.loads(run_cli("check", tmp_path, "--format", "sarif").stdout)
    (result,) = document["runs"][0]["results"]
    region = {"startLine": 11, "startColumn": 19, "endLine": 11, "endColumn": 20}
    assert result["locations"] == [
        {"physicalLocation": {"artifactLocation": {"uri": "src/a%2C%20b%25%0A%3A%3Ac.c"}, "region": region}}
    ]
    assert result["fixes"][0]["artifactChanges"][0]["replacements"] == [
        {"deletedRegion": region, "insertedContent": {"text": "<"}}
    ]
    annotation, _ = run_cli("check", ".", "--format", "github").stdout.splitlines()
    assert annotation.startswith(
        "::warning file=src/a%2C b%25%0A%3A%3Ac.c,line=11,col=19,endColumn=19,title=hf-codenet"
        "::src/a, b%25\ufffd::c.c:11:19: found"
    )
    rules = document["runs"][0]["tool"]["driver"]["rules"]
    assert all(rule.keys() == {"id", "shortDescription", "fullDescription", "help"} for rule in rules)


def test_class_token_model_is_rejected(one_layer_model_directory):
    with pytest.raises(UserError, match="reads only class tokens"):
        check(texts="int x;", model=one_layer_model_directory)


def test_html_index_links_into_page_of_each_file(run_cli, tmp_path):
    source = write_files(tmp_path / "source", {"a.c": CORRECT_SOURCE, "b.c": BUGGY_SOURCE})
    score(texts=["int x;"] * 7, html=tmp_path / "report.html", top=1)
    write_files(tmp_path / "report_files", {"source-9.html": "mine", "source-2024-notes.html": "mine"})
    assert run_cli("check", source, "--html", tmp_path / "report.html").status == 1
    assert (tmp_path / "report_files").stat().st_mode == source.stat().st_mode
    name, anchor = Page(tmp_path / "report.html").get_values("href")[0].split("#")
    page = Page(tmp_path / name)
    assert (
        anchor in page.get_values("id")
        and page.get_values("data-text") == ["> → <"]
        and BUGGY_SOURCE in page.text
    )
    assert sorted(path.name for path in (tmp_path / "report_files").iterdir()) == [
        "source-1.html",
        "source-2.html",
        "source-2024-notes.html",
        "source-9.html",
    ]


@pytest.mark.parametrize("name", ["report.html", "report_files/source-2.html", "report_files"])
def test_html_replaces_no_other_file_and_findings_are_printed(name, run_cli, tmp_path):
    write_files(tmp_path, {"a.c": BUGGY_SOURCE, "b.c": CORRECT_SOURCE, name: "<!doctype html>mine"})
    result = run_cli("check", tmp_path, "--html", tmp_path / "report.html")
    assert result.status == 2 and "1 finding in 2 files" in result.stdout and "--html" in result.stderr
    assert (tmp_path / name).read_text() == "<!doctype html>mine"


def test_html_groups_by_file_shades_by_probability_and_marks_cuts(model, tmp_path):
    long_line = BUGGY_SOURCE.replace(
        BUG_LINE, f"int first_very_long_name = 0, second_very_long_name = 0; {BUG_LINE}"
    )
    result = check(texts=[long_line, BUGGY_SOURCE], model=model, top_per_file=3, html=tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    pages = [url.partition("#")[0] for url in page.get_values("href")[:6]]
    assert pages == pages[:1] * 3 + pages[-1:] * 3 and re.search(r"…\W+0; +for", page.text)
    assert len(set(page.get_values("style"))) > 2 and len(result.findings) == 6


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


@pytest.mark.parametrize("count", [1, 4])
def test_top_per_file_equals_head_of_complete_ranking(count, model, sample_sources):
    for source in sample_sources[:10]:
        expected = check(texts=source, model=model, threshold=0).findings[:count]
        assert check(texts=source, model=model, top_per_file=count).findings == expected


def test_threshold_equals_filter_of_complete_ranking(model, sample_sources):
    source = "\n".join(sample_sources[:10])
    expected = [f for f in check(texts=source, model=model, threshold=0).findings if f.probability >= 0.05]
    assert check(texts=source, model=model, threshold=0.05).findings == expected != []
