import gzip
import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_codenet import tokenize
from hf_codenet.constants import MAX_FILE_BYTES
from hf_codenet.errors import InvalidFileError
from hf_codenet.sources.decoding import decode_source
from hf_codenet.tokenization.class_text import detect_class_tokens
from hf_codenet.tokenization.lexer import classify_lexeme, iter_comments, lex_class_tokens, scan_masked_text
from hf_codenet.tokenization.rules import CLASS_TOKENS
from tests.helpers import write_files

FRAGMENTS = [*"\"'/*\\\n\r <>=.#[]()+-&|;:%019exuLR_$@é\u3000\x1a\x01\x1c", "//", "/*", "*/", "\\\n", "int"]
FRAGMENTS += ["0x", "u8", "[mask]", "[MASK]", "<mask>", "mask", "dp", "strlen", "id", "operator", "..."]
FRAGMENTS += ["\ufeff", "number", " string ", 'R"(', ')"', "\\u00f6", '"%d"', "'a'"]
RANDOM_SOURCE_STRATEGY = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
VALID_SOURCE = '#include <stdio.h>\nint main() { // a note\n  puts("text"); /* more */\n}\n'


def scan_class_tokens(text):
    tokens, _, is_class_text = scan_masked_text(text)
    return [token if is_class_text or token == "[mask]" else classify_lexeme(token) for token in tokens]


def test_tokenize_matches_reference_programs(reference_data_directory, run_cli, tmp_path):
    with gzip.open(reference_data_directory / "c-sources.jsonl.gz") as lines:
        rows = [json.loads(line) for line in lines]
    write_files(tmp_path, {f"{i}.c": row["code"] for i, row in enumerate(rows)})
    result = run_cli("tokenize", *(tmp_path / f"{i}.c" for i in range(3000)))
    assert result.stdout.splitlines() == [row["tokens"] for row in rows]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("#include <string.h>", "# include < id . id >"),
        ("int number, character, new;", "int id , id , new ;"),
        ("a<<=1e+5f>>0xe+1", "id operator number operator number operator number"),
        ("L'\\''u8\"//\"/*\"*/x", "character string id"),
        ("case 1...5: 1'000 .5", "case number ... number : number number"),
        ("str\\\nlen /\\\r\n/ gone \\\n gone too\rx", "strlen id"),
        ("#error don't\nint", "# id id character int"),
        ("x /* never closed", "id"),
        ("größe = a[mask] + [mask]", "id = id [ id ] operator [ id ]"),
        ("int v<:2:> = <% 1, 2 %>;", "int id [ number ] = { number , number } ;"),
        ("%:define f(a, b) a %:%: b", "# define id ( id , id ) id ## id"),
        ("int gr\\u00f6sse, \\U0001F600;", "int id , id ;"),
        ('char *s = R"(a "for" b)";', "char operator id = string ;"),
        ('LR"end(a )" \n // b)end" x', "string id"),
    ],
)
def test_lexer_rules(code, expected):
    assert lex_class_tokens(code) == expected.split()


def test_tokens_keep_spelling_and_location():
    actual = [(t.token, t.spelling, t.line, t.column) for t in tokenize("a\r\n  +\\\n= 'x'\r;")]
    assert actual == [
        ("id", "a", 1, 1),
        ("operator", "+\\\n=", 2, 3),
        ("character", "'x'", 3, 3),
        (";", ";", 4, 1),
    ]


def test_header_name_contains_no_comment():
    assert lex_class_tokens("#include <a//b.h>\nx//y") == lex_class_tokens("#include <a / / b.h> x")


def test_comments_exclude_string_contents():
    code = 'a; /* one */ "// no" // two\n'
    assert [code[start:end] for start, end in iter_comments(code)] == ["/* one */", "// two"]


@given(RANDOM_SOURCE_STRATEGY | st.text())
def test_tokenize_agrees_with_class_token_lexer(code):
    tokens = tokenize(code)
    assert [token.token for token in tokens] == lex_class_tokens(code)
    assert all(
        token.token in CLASS_TOKENS and code[token.start : token.end] == token.spelling for token in tokens
    )


@given(offset=st.integers(0, len(VALID_SOURCE)), line_ending=st.sampled_from(["\n", "\r\n"]))
def test_line_splice_is_ignored_at_any_offset(offset, line_ending):
    spliced = f"{VALID_SOURCE[:offset]}\\{line_ending}{VALID_SOURCE[offset:]}"
    assert lex_class_tokens(spliced) == lex_class_tokens(VALID_SOURCE)


def test_repetitive_input_does_not_backtrack():
    """Quadratic matching would take hours here. A regex cannot be interrupted, hence the subprocess."""
    units = ["/*", '"\\', "'", "/* *", "\\\n", "\\ ", " ", "a[mask]", "//\n", 'R"(', 'R"a()', "\\u00"]
    script = (
        "from hf_codenet.tokenization.lexer import scan_masked_text\n"
        f"for unit in {units!r}: print(*scan_masked_text('x; ' + unit * 200_000 + '\\n*/ [mask]').tokens[:2])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output == "x ;\n" * len(units)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("([mask]);", "( [mask] ) ;"),
        ("x=[MASK]+<mask>", "id = [mask] operator [mask]"),
        ("dp[mask][mask] f()[mask] a<mask>b", "id [ id ] [ id ] id ( ) [ id ] id < id > id"),
        ("dp[[mask]] 0[mask][mask]", "id [ [mask] ] number [mask] [mask]"),
        ('"[mask]" /* [mask] */ // [mask]', "string"),
        ("id [mask] number", "id [mask] number"),
        ("int number=[mask];", "int id = [mask] ;"),
    ],
)
def test_scan_finds_masks_but_not_subscripts(text, expected):
    assert scan_class_tokens(text) == expected.split()
    spellings = [text[start:end].lower()[1:-1] for start, end in scan_masked_text(text).mask_spans]
    assert spellings == ["mask"] * expected.count("[mask]")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("__int128 id = number ;", "__int128 id = number ;"),
        ("identifier -> identifier ;", "id -> id ;"),
        ("int id = 0 ;", None),
        ("return id;", None),
        ("a = b ;", None),
    ],
)
def test_class_token_text_is_told_from_c(text, expected):
    assert detect_class_tokens(text) == (expected and expected.split())


@pytest.mark.parametrize(
    "data",
    [
        VALID_SOURCE.encode("utf-8-sig"),
        VALID_SOURCE.replace("\n", "\r\n").encode() + b"\x1a",
        VALID_SOURCE.replace("\n", "\r").encode(),
        VALID_SOURCE.replace("note", "café").replace("text", "über").encode("latin-1"),
        VALID_SOURCE.replace("note", "合計").replace("text", "表示").encode("shift_jis"),
    ],
)
def test_decode_accepts_bom_line_endings_and_legacy_encodings(data):
    assert lex_class_tokens(decode_source(data, "a.c")) == lex_class_tokens(VALID_SOURCE)


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("text", "表", "shift_jis"),
        ("note", "で能", "shift_jis"),
        ("text", 'é\\"', "latin-1"),
        ("", "", "utf-16"),
    ],
)
def test_decode_rejects_ambiguous_bytes_until_encoding_is_given(old, new, encoding):
    data = VALID_SOURCE.replace(old, new).encode(encoding)
    with pytest.raises(InvalidFileError, match="`encoding`"):
        decode_source(data, "a.c")
    assert lex_class_tokens(decode_source(data, "a.c", encoding)) == lex_class_tokens(VALID_SOURCE)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_decode_rejects_plain_text_as_wide_encoding(encoding):
    with pytest.raises(InvalidFileError, match=encoding):
        decode_source(b"int x;\n\n", "plain.c", encoding)


def test_tokenize_reports_invalid_files_and_keeps_lines_aligned(run_cli, tmp_path):
    write_files(
        tmp_path, {"é a.c": "int a;", "b.c": b"\0\1", "c.c": b";" * (MAX_FILE_BYTES + 1), "d.c": "d();"}
    )
    result = run_cli("tokenize", *(tmp_path / name for name in ("é a.c", "b.c", "c.c", "gone.c", "d.c")))
    assert (result.status, result.stdout) == (2, "int id ;\n\n\n\nid ( ) ;\n")
    assert all(
        message in result.stderr for message in ("b.c: binary", "c.c: larger than", "gone.c: No such file")
    )


def test_tokenize_does_not_lex_token_files(run_cli, tmp_path):
    path = write_files(tmp_path, {"a.toks": "__int128 id = number ;\r\n\r\nstring ;"}) / "a.toks"
    assert run_cli("tokenize", path).stdout == "__int128 id = number ;\nstring ;\n"
    (document,) = json.loads(run_cli("tokenize", path, "--json").stdout)
    assert document["tokens"][5] == {
        "token": "string",
        "spelling": "string",
        "start": 26,
        "end": 32,
        "line": 3,
        "column": 1,
    }


def test_sample_programs_are_distinct_and_compile(sample_sources, tmp_path):
    assert len({tuple(lex_class_tokens(code)) for code in sample_sources}) == 200
    assert all(200 <= len(code.encode()) <= 500 for code in sample_sources)
    if not shutil.which("gcc"):
        pytest.skip("gcc is absent")
    paths = write_files(tmp_path, {f"{i}.c": code for i, code in enumerate(sample_sources)}).glob("*.c")
    assert subprocess.run(["gcc", "-fsyntax-only", "-w", *paths]).returncode == 0
