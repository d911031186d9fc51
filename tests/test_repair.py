import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hf_codenet import UserError, load_model, repair
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.cases import load_cases
from hf_codenet.repairing.plausibility import PlausibilityFilter, discards_computation
from hf_codenet.repairing.versions import Candidate, Change, Version
from hf_codenet.tokenization.lexer import LineIndex, lex_lexemes
from tests.helpers import BUGGY_SOURCE, CORRECT_SOURCE, Page, run_git, snapshot_directory, write_files

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and shutil.which("bwrap")), reason="needs gcc and bwrap"
)
SUM_TESTS = {
    "1.in": "3\n1 2 3\n",
    "1.out": "6\n",
    "2.in": "2\n5 7\n",
    "2.out": "12 \r\n\n",
    "3.in": "1\n-4",
    "3.out": "-4",
}


@pytest.fixture(scope="module")
def model():
    return load_model(threads=1)


@pytest.fixture
def tests_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_files(tmp_path / "tests", SUM_TESTS)


def break_source(*replacements):
    source = CORRECT_SOURCE
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new, 1)
    return source


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_compile_errors_get_authors_fix(compiler, model):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    mistakes = [
        [("sum = 0;", "sum = 0")],
        [("printf", "pritnf")],
        [("stdio", "studio")],
        [('"%d\\n"', '"%d\\n')],
        [('"%d\\n"', "\u201c%d\\n\u201d")],
        [("return 0;\n}", "return 0;")],
        [("sum = 0;", "sum = 0"), ("&n);", "&n;"), ("printf", "Printf")],
    ]
    files = repair(texts=[break_source(*edits) for edits in mistakes], model=model, compiler=compiler).files
    assert [file.repaired_code and file.repaired_code.rstrip() for file in files] == [
        CORRECT_SOURCE.rstrip()
    ] * 7


@pytest.mark.parametrize(
    ("body", "expected_edits"),
    [
        ('char s[]; scanf("%s", s); puts(s);', [("", "1000")]),
        ('char c = getchar(); if (c == y) puts("yes");', [("y", "'y'")]),
        ("int a = getchar(); if (a) a++; a *= 2; else a--; putchar(a);", [("", "{"), ("", "}")]),
        ('puts("a"); return0;', [("return0", "return 0")]),
        ("int n = getchar(); while (n ! 0) n--;", [("!", "!=")]),
        ("struct { int x; } p; p->x = getchar(); putchar(p.x);", [("->", ".")]),
        ("\n#define N 10;\nint a[N]; a[0] = getchar(); putchar(a[0]);", [(";", "")]),
    ],
)
def test_beginner_mistake_gets_teachers_fix(body, expected_edits, model):
    (file,) = repair(texts=f"#include <stdio.h>\nint main(void) {{ {body} }}\n", model=model).files
    assert [(edit.found, edit.expected.strip()) for edit in file.edits] == expected_edits


@pytest.mark.parametrize(
    ("before", "found", "after", "is_discarding"),
    [
        ("a = (k + i) ", "", "(k + i) + t;", True),
        ("{ printf ", "", '"x";', True),
        ("{ ", "break", " }", True),
        ("{ a = 1 ", "", "f(a);", False),
        ("for (i = 0; i < n ", ",", " i++) f();", False),
    ],
)
def test_semicolon_that_discards_computation_is_recognized(before, found, after, is_discarding):
    change = Change(len(lex_lexemes(before)), int(bool(found)), ";")
    assert discards_computation(LexedSource(before + found + after), change) == is_discarding


def test_undeclared_name_and_missing_header_are_added_under_werror(model):
    source = break_source(("#include <stdio.h>\n\n", ""), ("i, n,", "n, unused,"))
    (file,) = repair(texts=source, model=model, compiler="gcc -Wall -Werror -std=c89 -pedantic").files
    expected = break_source(
        ("<stdio.h>\n\n", "<stdio.h>\n"), ("[100];\n    int i, n,", "[100], i;\n    int n,")
    )
    assert file.repaired_code == expected


def test_file_that_passes_or_is_one_of_several_is_left_alone(model, tmp_path):
    files = {
        "a.c": CORRECT_SOURCE,
        "main.c": '#include "lib/util.h"\nint main(void) { return twice(LIMIT); }\n',
        "lib/util.h": "#define LIMIT 2\nint twice(int);\n",
        "lib/util.c": "int twice(int n) { return 2 * n; }\n",
    }
    result = repair(write_files(tmp_path, files), model, in_place=True)
    assert [(file.status, file.repaired_code, file.attempt_count) for file in result.files] == [
        ("passed", None, 0)
    ] * 3


@pytest.mark.parametrize(
    "replacements",
    [
        [("i < n; i++)\n        sum", "i > n; i++)\n        sum")],
        [('"%d\\n", sum', '"Sum: %d.\\n", sum')],
        [('scanf("%d", &n)', 'scanf("%d", n)')],
        [('scanf("%d", &n)', 'scanf("%d", n)'), ("i++)\n        sum", "i++);\n        sum")],
        [
            ('    scanf("%d", &n)', '    printf("How many? ");\n    scanf("%d", &n)'),
            ("sum +=", "sum -="),
            ("0;\n}", "0\n}"),
        ],
    ],
)
def test_failing_program_gets_authors_fix(replacements, model, tests_directory):
    (file,) = repair(texts=break_source(*replacements), model=model, tests=tests_directory).files
    assert (file.status, file.repaired_code, file.test_count) == ("repaired", CORRECT_SOURCE, 3)


def test_message_and_precision_come_from_expected_output(model, tmp_path):
    source = (
        '#include <stdio.h>\nint main(void) { double x; scanf("%lf", &x); printf("half %f\\n", x / 2); }\n'
    )
    tests = {"a.in": "3", "a.ans": 'Half: "1.50" %\n', "b.in": "8", "b.ans": 'Half: "4.00" %\n'}
    (file,) = repair(texts=source, model=model, tests=write_files(tmp_path, tests)).files
    assert file.repaired_code == source.replace("half %f", 'Half: \\"%.2f\\" %%')
    assert [(edit.line, edit.column) for edit in file.edits] == [(2, 53)]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [('printf("%d\\n", 1)', "42"), ('puts("total")', "total 42"), ('puts("")', "word")],
)
def test_computed_value_is_never_written(statement, expected, model, tmp_path):
    tests = write_files(tmp_path, {"1.in": "6 7 word", "1.out": expected})
    source = f"#include <stdio.h>\nint main(void) {{ {statement}; return 0; }}\n"
    (file,) = repair(texts=source, model=model, tests=tests, max_attempts=60).files
    assert (file.status, file.repaired_code, file.failed_test.expected_output) == ("failed", None, expected)


@pytest.mark.parametrize(
    ("before", "found", "text", "after", "is_plausible"),
    [
        ("if (a ", "<", "<=", " c) b--;", True),
        ("if (a)", "", ";", " b--;", False),
        ("a = b * ", "c", "0", ";", False),
        ("if (a < ", "b", "a", ") f();", False),
        ("a ", "+=", "+", " b;", False),
    ],
)
def test_edit_that_disables_computation_is_refused(before, found, text, after, is_plausible):
    candidate = Candidate(0, [Change(len(lex_lexemes(before)), int(bool(found)), text)])
    assert PlausibilityFilter([]).is_plausible(LexedSource(before + found + after), candidate) == is_plausible


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip().encode("latin-1"),
    ],
)
def test_output_is_patch_and_in_place_keeps_other_bytes(encode, tests_directory):
    comment = ("void)\n", "void) /* é */\n")
    broken, expected = encode(break_source(comment, ("sum = 0;", "sum = 0"))), encode(break_source(comment))
    path = write_files(Path(), {"my dir/é.c": broken}) / "my dir/é.c"
    path.chmod(0o640)
    command = [sys.executable, "-m", "hf_codenet", "repair", "my dir", "--tests", "tests"]
    Path("fix.patch").write_bytes(subprocess.check_output(command))
    assert path.read_bytes() == broken and b"passes 3 of 3 tests" in Path("fix.patch").read_bytes()
    run_git("apply", "fix.patch")
    assert path.read_bytes() == expected
    path.write_bytes(broken)
    path.chmod(0o640)
    repair(path, in_place=True)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (expected, 0o640)


def test_command_reports_class_as_json_text_and_html(run_cli, tests_directory):
    hopeless = '#include <stdio.h>\nint main(void) { puts("<script>\\033[2J"); }\n'
    files = {"a.c": BUGGY_SOURCE, "b.c": BUGGY_SOURCE, "ok.c": CORRECT_SOURCE, "<x>.c": hopeless}
    before = snapshot_directory(write_files(Path("class"), files))
    arguments = ["repair", "class", "--tests", "tests", "--max-attempts", 25]
    result = run_cli(*arguments, "--json", "--html", "report.html")
    document = json.loads(result.stdout)
    assert [file["status"] for file in document["files"]] == ["failed", "repaired", "repaired", "passed"]
    assert document["files"][1]["edits"] == [{"line": 11, "column": 19, "found": ">", "expected": "<"}]
    assert result.status == 1 and snapshot_directory(Path("class")) == before
    assert "2found >, expected <" in Page(Path("report.html")).text
    page = Page(Path("report_files/source-1.html"))
    assert "<script>" in page.text and "script" not in [tag for tag, _ in page.elements]
    text = run_cli(*arguments[:1], "class/<x>.c", *arguments[2:]).stdout
    assert "expected | 6" in text and "actual | <script>\ufffd[2J" in text


@pytest.mark.parametrize(
    "names",
    [
        ("1.in", "1.out"),
        ("1.in", "1.ans"),
        ("input1.txt", "output1.txt"),
        ("in/a.txt", "out/a.txt"),
        ("t_1.in.txt", "t_1.expected"),
    ],
)
def test_cases_are_paired_by_name(names, tmp_path):
    write_files(tmp_path, dict(zip(names, ["\ufeff1\r\n", "2 \r\n\r\n"])) | {"README.md": "", "main.c": ""})
    assert [(case.name, case.stdin, case.expected_output) for case in load_cases(tmp_path)] == [
        (names[0], b"1\n", "2")
    ]


@pytest.mark.parametrize(
    ("files", "options", "expected_message"),
    [
        ({"t/notes.txt": ""}, {"tests": "t"}, "has no test files"),
        ({"t/1.in": "", "t/1.out": "", "t/2.in": ""}, {"tests": "t"}, "2.in has no output file"),
        ({"t/1.in": "", "t/1.out": "x" * (5 << 20)}, {"tests": "t"}, "larger than the limit"),
        ({"a.c": "//" + "x" * (200 << 10)}, {}, "larger than the limit"),
        ({}, {"compiler": "no-such-compiler"}, "is not installed"),
        ({}, {"compiler": "gcc --no-such-flag"}, "cannot compile an empty program"),
    ],
)
def test_invalid_input_names_its_cause(files, options, expected_message, model, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"a.c": CORRECT_SOURCE} | files))
    with pytest.raises(UserError, match=expected_message):
        repair("a.c", model, **options)


@pytest.mark.parametrize("seed", range(30))
def test_successive_edits_are_located_in_original(seed):
    rng, version = random.Random(seed), Version(LineIndex(CORRECT_SOURCE))
    for _ in range(6):
        lexemes, count = version.source.lexemes, rng.randint(0, 1)
        index, text = (
            rng.randrange(7, len(lexemes)),
            rng.choice(["x", ";", "}", "&", "int", ","] + [""] * count),
        )
        if edited := version.apply_candidate(Candidate(0, [Change(index, count, text)])):
            assert edited.source.lexemes == [
                *lexemes[:index],
                *filter(None, [text]),
                *lexemes[index + count :],
            ]
            version = edited
    assert version.edits and all(
        CORRECT_SOURCE[edit.start : edit.end] == edit.found for edit in version.edits
    )
