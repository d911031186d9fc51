import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_codenet import UserError, evaluate, load_corpus, train
from hf_codenet.corpus import codenet
from tests.helpers import (
    TINY_MODEL_OPTIONS,
    build_tar_archive,
    generate_unique_source,
    get_split_texts,
    write_files,
)

MIRROR_CARD = b"---\nconfigs:\n- config_name: C\n  data_files:\n  - split: train\n    path: C/train-*\n---\n"


def generate_submissions():
    for problem in (*range(10), 3418, 3700):
        for number in range(250):
            size = 900 if number < 10 else 300
            yield {
                "p_id": f"p{problem:05}",
                "s_id": f"s{problem * 1000 + number:09}",
                "status": "Wrong Answer" if number % 2 else "Accepted",
                "code": generate_unique_source(problem * 1000 + number).ljust(size),
                "code_size": size,
            }


def build_codenet_files():
    sources, metadata = {}, {}
    for row in generate_submissions():
        sources[f"Project_CodeNet/data/{row['p_id']}/C/{row['s_id']}.c"] = row["code"]
        name = f"Project_CodeNet/metadata/{row['p_id']}.csv"
        metadata[name] = (
            metadata.get(name, "submission_id,language,status\n") + f"{row['s_id']},C,{row['status']}\n"
        )
    return sources, metadata


def serve_mirror(hub, rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(rows)), buffer)
    files = {"README.md": MIRROR_CARD, "C/train-00000-of-00001.parquet": buffer.getvalue()}
    hub.repos[codenet.MIRROR_REPO_ID] = {"private": False, "files": files}


@pytest.mark.parametrize("metadata_position", ["first", "last", "absent"])
def test_selection_from_full_archive(metadata_position, tmp_path):
    sources, metadata = build_codenet_files()
    others = {f"Project_CodeNet/data/p00000/C++/s{number:09}.cpp": "" for number in range(1_000)}
    files = {
        "first": metadata | sources | others,
        "last": sources | others | metadata,
        "absent": others | sources,
    }
    write_files(tmp_path, {"Project_CodeNet.tar.gz": build_tar_archive(files[metadata_position])})

    corpus = load_corpus(tmp_path / "Project_CodeNet.tar.gz")
    numbers = range(10, 110) if metadata_position == "absent" else range(10, 210, 2)
    assert sorted(corpus["test"]["name"]) == [f"p03418/s{3418_000 + number:09}.c" for number in numbers]
    assert len(corpus["train"]) + len(corpus["validation"]) == 10 * codenet.MAX_PROGRAMS_PER_PROBLEM
    assert sum(corpus.num_rows.values()) + sum(corpus.report.skipped.values()) == len(sources | others)
    assert ("verdicts are unknown" in str(corpus.report)) == (metadata_position == "absent")


def test_data_directory_and_mirror_give_same_selection(hub, tmp_path):
    sources, metadata = build_codenet_files()
    expected = get_split_texts(load_corpus(write_files(tmp_path, sources | metadata) / "Project_CodeNet"))
    assert get_split_texts(load_corpus(tmp_path / "Project_CodeNet/data")) == expected
    serve_mirror(hub, generate_submissions())
    assert get_split_texts(load_corpus()) == expected


def test_default_run_falls_back_to_mirror_and_names_it(hub, reference_data_directory, run_cli, tmp_path):
    paths = sorted((reference_data_directory / "codenet-c").glob("*.jsonl.gz"))
    rows = [json.loads(line) for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]
    serve_mirror(
        hub,
        (
            {"s_id": f"s{i:09}", "p_id": row.pop("problem"), "status": "Accepted", **row}
            for i, row in enumerate(rows)
        ),
    )

    result = run_cli("train", "--output-dir", tmp_path, "--max-steps", 2, "--hidden-size", 16, "--json")
    counts = json.loads(result.stdout)["data"]["programs"]
    assert counts["test"] == 434 and 7_070 < counts["train"] + counts["validation"] <= 7_082
    for text in (result.stderr, (tmp_path / "run.json").read_text(), (tmp_path / "README.md").read_text()):
        assert codenet.MIRROR_REPO_ID in text
    assert evaluate(tmp_path).program_count == 434


def test_unavailable_codenet_names_every_source(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(codenet, "MIRROR_REPO_ID", "absent/CodeNet")
    with pytest.raises(UserError, match=r"(?s)/no/mlm.*absent/CodeNet.*pass `data`"):
        train(output_dir=tmp_path / "run", **TINY_MODEL_OPTIONS)
    assert not list(tmp_path.iterdir())
