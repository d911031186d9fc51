import bz2
import gzip
import json
import lzma
import os
import random
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

from hf_codenet import UserError, load_corpus, prepare
from hf_codenet.corpus import archives
from hf_codenet.sources import decoding
from tests.helpers import (
    build_source_tree,
    build_tar_archive,
    build_token_files,
    format_class_tokens,
    format_json_lines,
    get_split_texts,
    snapshot_directory,
    wait_until,
    write_files,
)

ROWS = [{"code": code, "problem": name.split("/")[0]} for name, code in build_source_tree().items()]
JSON_LINES = format_json_lines(ROWS)
FRAME = pandas.DataFrame(ROWS)


def count_rows(source, **options):
    return sum(load_corpus(source, **options).num_rows.values())


def test_archive_and_directory_give_same_corpus(sample_sources, tmp_path):
    files = build_token_files(sample_sources)
    write_files(tmp_path, {"é a.tar.gz": build_tar_archive(files)})
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, text in reversed(files.items()):
            archive.writestr(name, text)
    corpus = load_corpus(tmp_path / "é a.tar.gz")
    assert isinstance(corpus, DatasetDict) and (len(corpus["test"]), sum(corpus.num_rows.values())) == (
        40,
        200,
    )
    assert not set(corpus["train"]["group"]) & set(corpus["validation"]["group"])
    assert get_split_texts(load_corpus(write_files(tmp_path / "extracted", files))) == get_split_texts(corpus)
    assert get_split_texts(load_corpus(tmp_path / "a.zip")) == get_split_texts(corpus)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" ", "\t "),
        lambda text: f"\n \n{text}\n\n\x1a",
        lambda text: text.rstrip(),
        lambda text: text.replace(" id ", " identifier "),
    ],
)
def test_token_files_accept_bom_line_endings_and_ibm_spelling(transform, sample_sources, tmp_path):
    files = build_token_files(sample_sources)
    strays = {"tokens/.DS_Store": b"\0\1", "tokens/train/._x.toks": b"\0\5\x16", "tokens/README": "Hello."}
    expected = load_corpus(write_files(tmp_path / "plain", files))
    actual = load_corpus(
        write_files(tmp_path / "variant", {name: transform(text) for name, text in files.items()} | strays)
    )
    assert get_split_texts(actual) == get_split_texts(expected)
    assert sum(actual.report.skipped.values()) == len(strays)


def test_token_file_keeps_extra_token_and_rejects_raw_c(sample_sources, tmp_path):
    write_files(tmp_path, build_token_files(sample_sources) | {"tokens/test/p1_odd.toks": "_Bool id ;"})
    assert "_Bool id ;" in load_corpus(tmp_path)["test"]["text"]
    write_files(tmp_path, {"tokens/train/p1_raw.toks": sample_sources[0]})
    with pytest.raises(UserError, match=r"p1_raw\.toks:1 looks like raw C"):
        load_corpus(tmp_path)


def test_table_of_class_tokens_equals_token_file(sample_sources, tmp_path):
    lines = [format_class_tokens(code).replace("int id", "__int128 id") for code in sample_sources]
    write_files(
        tmp_path, {"a.toks": "\n".join(lines), "a.jsonl": format_json_lines({"code": line} for line in lines)}
    )
    assert get_split_texts(load_corpus(tmp_path / "a.jsonl")) == get_split_texts(
        load_corpus(tmp_path / "a.toks")
    )


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tables/a.jsonl", JSON_LINES)


def write_binary_parquet(path):
    pq.write_table(
        pa.Table.from_pylist([row | {"code": row["code"].encode() + b"// \xe9"} for row in ROWS]), path
    )


def write_arrow(path, new_writer):
    table = pa.Table.from_pylist(ROWS)
    with new_writer(path, table.schema) as writer:
        writer.write_table(table, 7)


def write_dictionary_parquet(path):
    FRAME.astype("category").assign(unused=[[{"a": 1}]] * len(ROWS)).to_parquet(path)


def write_zipped_dataset(path):
    Dataset.from_list(ROWS).save_to_disk(path.with_suffix(""))
    shutil.make_archive(path.with_suffix(""), "zip", path.parent, path.stem)


TABLE_WRITERS = {
    "pandas.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "pandas.csv": lambda path: FRAME.to_csv(path),
    "commas-in-header.tsv": lambda path: FRAME.assign(**{"a,b,c,d": 1}).to_csv(path, sep="\t"),
    "long-field.csv": lambda path: FRAME.assign(log=["x" * 200_000] + [""] * 59).to_csv(path),
    "a.csv.xz": lambda path: path.write_bytes(lzma.compress(FRAME.to_csv().encode())),
    "a.JSONL.BZ2": lambda path: path.write_bytes(bz2.compress(JSON_LINES.encode())),
    "a.jsonl.zst": lambda path: path.write_bytes(pa.compress(JSON_LINES.encode(), "zstd", asbytes=True)),
    "a.parquet.gz": lambda path: path.write_bytes(gzip.compress(FRAME.to_parquet())),
    "a.parquet.zst": lambda path: path.write_bytes(pa.compress(FRAME.to_parquet(), "zstd", asbytes=True)),
    "dictionary.parquet": write_dictionary_parquet,
    "file.arrow": lambda path: write_arrow(path, pa.ipc.new_file),
    "stream.arrow": lambda path: write_arrow(path, pa.ipc.new_stream),
    "wrapped.json": lambda path: path.write_text(json.dumps({"authors": [{"name": "a"}], "data": ROWS})),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "indented.jsonl": lambda path: path.write_text("".join(json.dumps(row, indent=2) for row in ROWS)),
    **{
        f"pandas-{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("columns", "index", "split", "table", "records")
    },
    "saved-test.zip": write_zipped_dataset,
    "a [1].jsonl": lambda path: path.write_text("\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"), newline=""),
    "latin.jsonl": lambda path: path.write_bytes(
        JSON_LINES.replace("int main", "/* é */ int main").encode("latin-1")
    ),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(JSON_LINES.encode())),
    "a.json.gz": lambda path: path.write_bytes(gzip.compress(JSON_LINES.encode())),
    "lines.json": lambda path: path.write_text(JSON_LINES),
    "array.json": lambda path: path.write_text("\n" + json.dumps(ROWS, indent=2)),
    "no-suffix": lambda path: path.write_text(JSON_LINES),
    "a.csv": lambda path: Dataset.from_list(ROWS).to_csv(path),
    "excel.csv": lambda path: Dataset.from_list(ROWS).to_csv(path, sep=";", header=["Code ", "PROBLEM"]),
    "a.tsv": lambda path: Dataset.from_list(ROWS).to_csv(path, sep="\t"),
    "a.parquet": lambda path: Dataset.from_list(ROWS).to_parquet(path),
    "binary.parquet": write_binary_parquet,
    "a.zip": write_zip,
    "saved": lambda path: Dataset.from_list(ROWS).save_to_disk(path),
    "saved-dict": lambda path: DatasetDict(train=Dataset.from_list(ROWS)).save_to_disk(path),
}


@pytest.mark.parametrize("name", TABLE_WRITERS)
def test_table_formats_equal_source_tree(name, tmp_path):
    TABLE_WRITERS[name](tmp_path / name)
    expected = get_split_texts(load_corpus(write_files(tmp_path / "tree", build_source_tree())))
    assert get_split_texts(load_corpus(tmp_path / name)) == expected


JSON_VALUES = [None, 0, 1.5, float("nan"), 10**30, True, "2020-01-01", "\ud800", [], [1, "a"], {"a": {}}, {}]


@pytest.mark.parametrize("seed", range(6))
def test_unused_columns_and_invalid_rows_do_not_change_other_rows(seed, tmp_path):
    rng = random.Random(seed)
    rows = [{rng.choice("abc"): rng.choice(JSON_VALUES)} | row for row in ROWS]
    invalid_rows = [{"code": value} for value in JSON_VALUES if not isinstance(value, str)] + [{}, 7, None]
    for row in rng.sample(invalid_rows, 5):
        rows.insert(rng.choice([0, rng.randrange(len(rows)), len(rows)]), row)
    name, text = rng.choice([("a.jsonl", format_json_lines(rows)), ("a.json", json.dumps(rows))])
    write_files(tmp_path, {name: text, "plain.jsonl": JSON_LINES})
    corpus = load_corpus(tmp_path / name)
    assert get_split_texts(corpus) == get_split_texts(load_corpus(tmp_path / "plain.jsonl"))
    assert sum(corpus.report.skipped.values()) == 5


def test_table_in_directory_is_read_after_large_unused_value(tmp_path):
    rows = [{"log": "x" * (11 << 20), "note": None} | ROWS[0], *(row | {"note": "late"} for row in ROWS[1:])]
    assert count_rows(write_files(tmp_path, {"a.json": format_json_lines(rows)})) == 60


def test_csv_row_with_extra_fields_is_skipped(tmp_path, caplog):
    write_files(tmp_path, {"a.csv": FRAME.to_csv(index=False) + "int a, b;,lib0\n"})
    assert count_rows(tmp_path / "a.csv") == 60 and "a.csv:61: more fields than the header" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"several arrays of rows \(train, test\)"),
        ("a.jsonl", JSON_LINES + '{"code": \n' + JSON_LINES, "damaged .*line 61"),
        ("a.jsonl.zst", pa.compress(JSON_LINES.encode(), "zstd", asbytes=True)[:-20], "truncated"),
        ("a.parquet", FRAME.to_parquet()[:-20], "truncated"),
        ("a.csv", "code,problem\n", "no rows"),
        ("a.csv", "Report\n" + FRAME.to_csv(), "no column 'code'; its columns are Report"),
    ],
    ids=lambda value: value[:11] if isinstance(value, str) else "bytes",
)
def test_unreadable_table_names_cause(name, content, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        load_corpus(write_files(tmp_path, {name: content}) / name)


def test_table_errors_name_cause(tmp_path):
    renamed = JSON_LINES.replace('"code"', '"source"')
    write_files(
        tmp_path,
        {"wide.jsonl": JSON_LINES.encode("utf-16"), "a.jsonl": renamed, "cut/test.jsonl": JSON_LINES[:-9]},
    )
    assert (
        count_rows(tmp_path / "wide.jsonl", encoding="utf-16")
        == count_rows(tmp_path / "a.jsonl", column="source")
        == 60
    )
    for name, message in {
        "wide.jsonl": "UTF-16",
        "a.jsonl": "its columns are source, problem",
        "cut": "truncated",
    }.items():
        with pytest.raises(UserError, match=message):
            load_corpus(tmp_path / name)


def test_every_unused_file_and_row_is_counted(tmp_path, caplog):
    unused = {
        "lib0/wide.c": "int x;".encode("utf-16"),
        "lib0/empty.h": "// nothing",
        "Makefile": "",
        "package.json": "{}",
    }
    write_files(
        tmp_path, build_source_tree() | unused | {"more.jsonl": '{"code": null}\n{"code": "goto x;"}\n'}
    )
    (tmp_path / "broken.c").symlink_to("nowhere")
    report = load_corpus(tmp_path).report
    assert (sum(report.row_counts.values()), sum(report.skipped.values())) == (61, 6)
    assert "lib0/wide.c" in caplog.text and "more.jsonl:1" in caplog.text


def test_links_are_followed_and_cycles_end(tmp_path):
    files = list(build_source_tree().items())
    source = write_files(tmp_path / "source", dict(files[:30]))
    (source / "linked").symlink_to(write_files(tmp_path / "target", dict(files[30:])))
    (source / "again").symlink_to("lib0")
    (source / "parent").symlink_to("..")
    (tmp_path / "target/cycle").symlink_to(source)
    report = load_corpus(source).report
    assert sum(report.row_counts.values()) == 60 and list(report.skipped.values()) == [3]


def test_glob_selects_other_suffixes(run_cli, tmp_path):
    source = write_files(
        tmp_path / "poj", {name.replace(".c", ".txt"): code for name, code in build_source_tree().items()}
    )
    assert "--glob" in run_cli("prepare", source, "--output", tmp_path / "out").stderr
    assert count_rows(source, glob="*.txt") == 60 and count_rows(source, glob="lib1/*") == 6


def test_builtin_name_beside_path_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "sample", build_source_tree())
    with pytest.raises(UserError, match=f"built-in corpus and the path {tmp_path}/sample"):
        load_corpus("sample")
    assert count_rows("./sample") == count_rows(Path("sample")) == 60


def test_rows_are_never_stale(tmp_path):
    path = write_files(tmp_path, {"a.jsonl": JSON_LINES}) / "a.jsonl"
    before, times = load_corpus(path), path.stat()
    path.write_text(JSON_LINES.replace("f(x); ", "goto x;"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "goto" not in str(get_split_texts(before)) and "goto" in str(get_split_texts(load_corpus(path)))


def test_hub_dataset_is_read_by_column_and_config(hub):
    card = (
        "---\nconfigs:\n"
        + "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in "ab")
        + "---\n"
    )
    files = {"README.md": card, "a.jsonl": JSON_LINES, "b.jsonl": format_json_lines(ROWS[:30])}
    hub.repos["me/c"] = {"private": False, "files": {name: text.encode() for name, text in files.items()}}
    assert count_rows("me/c", config="b") == 30
    with pytest.raises(UserError, match=r"has the configs \['a', 'b'\]; choose one with `config`"):
        load_corpus("me/c", column="code")
    with pytest.raises(UserError, match="me/none: no such path, and no such data set"):
        load_corpus("me/none", column="code")


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_chunked_lexing_gives_same_result(platform, tmp_path, monkeypatch):
    expected = get_split_texts(load_corpus(write_files(tmp_path, build_source_tree())))
    monkeypatch.setattr("hf_codenet.corpus.rows._CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(sys, "platform", platform)
    assert get_split_texts(load_corpus(tmp_path)) == expected


def test_script_without_main_guard_works_under_spawn(tmp_path):
    script = (
        "import multiprocessing, hf_codenet.corpus.rows\nmultiprocessing.set_start_method('spawn')\n"
        "hf_codenet.corpus.rows._CHUNK_CHARACTERS = 100\n"
        "print(sum(hf_codenet.load_corpus('c').num_rows.values()))"
    )
    write_files(tmp_path / "c", build_source_tree())
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, timeout=120) == b"60\n"


def test_prepared_corpus_opens_and_is_never_overwritten(tmp_path):
    source, output = write_files(tmp_path / "src", build_source_tree()), tmp_path / "my corpus é"
    report = prepare(source, output, tokenization="lexeme")
    assert (
        load_corpus(output)["test"].to_dict() == load_corpus(source, tokenization="lexeme")["test"].to_dict()
    )
    assert load_corpus(output).report.digest == report.digest
    before = snapshot_directory(tmp_path)
    with pytest.raises(UserError, match="already exists"):
        prepare(source, output)
    assert snapshot_directory(tmp_path) == before


def test_prepare_into_working_directory_keeps_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inode = tmp_path.stat().st_ino
    prepare("sample", ".")
    assert tmp_path.stat().st_ino == inode and count_rows(".") == 200 and not list(tmp_path.glob(".*"))


def test_damaged_prepared_corpus_is_rejected(tmp_path):
    prepare("sample", tmp_path / "corpus")
    with (tmp_path / "corpus/train/data-00000-of-00001.arrow").open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(4096))
    with pytest.raises(UserError, match="is damaged"):
        load_corpus(tmp_path / "corpus")


@pytest.mark.parametrize("function", ["rows.write_memory_mapped_table", "prepared._compute_checksums"])
def test_killed_prepare_leaves_no_process_or_directory(function, tmp_path):
    script = (
        "import time, hf_codenet\nfrom hf_codenet.corpus import prepared, rows\n"
        "rows._CHUNK_CHARACTERS = 100\n"
        "def pause(value, *rest):\n    if rest: next(value), next(value)\n"
        "    print(flush=True); time.sleep(120)\n"
        f"{function} = pause\nhf_codenet.prepare('sample', 'out')"
    )
    with psutil.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        children = process.children(recursive=True)
        process.send_signal(signal.SIGKILL)
    assert children
    wait_until(
        lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children)
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("mode", ["w:gz", "w"])
def test_truncated_archive_is_rejected(fraction, mode, sample_sources, tmp_path):
    complete = build_tar_archive(build_token_files(sample_sources), mode).rstrip(b"\0")
    write_files(tmp_path, {"a.tar.gz": complete[: int(len(complete) * fraction)]})
    with pytest.raises(UserError, match="truncated"):
        load_corpus(tmp_path / "a.tar.gz")


def test_deflate64_zip_gets_one_message(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.c", "int x;")
        archive.filelist[0].compress_type = 9
    with pytest.raises(UserError, match="extract it"):
        load_corpus(tmp_path / "a.zip")


def test_archive_member_paths_are_never_written(tmp_path, monkeypatch):
    files = build_source_tree() | {"../outside.c": "goto x;", f"{tmp_path}/absolute.c": "break;"}
    monkeypatch.chdir(write_files(tmp_path / "here", {"a.tar.gz": build_tar_archive(files)}))
    before = snapshot_directory(tmp_path)
    assert count_rows("a.tar.gz") == 62 and snapshot_directory(tmp_path) == before


def test_size_limits_are_enforced(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.tar.gz": build_tar_archive({"a.c": " " * 3_000_000}), "a.toks": "id " * 1000})
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(decoding, "MAX_LINE_LENGTH", 1000)
    with pytest.raises(UserError, match="expands to more than the limit"):
        load_corpus(tmp_path / "a.tar.gz")
    with pytest.raises(UserError, match=r"a\.toks:1 is longer than the limit"):
        load_corpus(tmp_path / "a.toks")
