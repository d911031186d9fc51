import random
from collections import Counter

import pytest
from datasets import Dataset, DatasetDict

from hf_codenet import load_corpus
from tests.helpers import (
    build_source_tree,
    build_token_files,
    format_class_tokens,
    format_json_lines,
    generate_random_source,
    generate_unique_source,
    get_split_texts,
    write_files,
)


@pytest.fixture
def generate_sources():
    rng = random.Random(0)
    return lambda count, statement_count=14: [
        generate_random_source(rng, statement_count) for _ in range(count)
    ]


def format_table(sources, **columns):
    return format_json_lines({"code": code, **columns} for code in sources)


def get_split_by_name(corpus):
    return {name: split for split, rows in corpus.items() for name in rows["name"]}


@pytest.mark.parametrize(
    "names", [("train", "dev", "test"), ("training", "valid", "eval"), ("train_0", "val-2", "testing")]
)
@pytest.mark.parametrize("layout", ["tables", "directories", "token files", "column", "dataset"])
def test_given_splits_are_kept(layout, names, generate_sources, tmp_path):
    splits = {name: generate_sources(count) for name, count in zip(names, (60, 20, 20))}
    files = {
        "tables": {f"{name}.jsonl": format_table(sources) for name, sources in splits.items()},
        "directories": {
            f"{name}/{i}.c": code for name, sources in splits.items() for i, code in enumerate(sources)
        },
        "token files": {
            f"{name}.toks": "\n".join(map(format_class_tokens, sources)) for name, sources in splits.items()
        },
        "column": {
            "all.jsonl": "".join(format_table(sources, split=name) for name, sources in splits.items())
        },
    }
    in_memory = DatasetDict(
        {name: Dataset.from_dict({"source": sources}) for name, sources in splits.items()}
    )
    corpus = load_corpus(in_memory if layout == "dataset" else write_files(tmp_path, files[layout]))
    expected = [sorted(map(format_class_tokens, sources)) for sources in splits.values()]
    assert [sorted(texts) for texts in get_split_texts(corpus).values()] == expected


@pytest.mark.parametrize("layout", ["tables", "directories"])
def test_stray_file_beside_splits_is_skipped(layout, generate_sources, tmp_path):
    splits = {"train": generate_sources(80), "test": generate_sources(20)}
    files = {f"{name}/{i}.c": code for name, sources in splits.items() for i, code in enumerate(sources)}
    if layout == "tables":
        files = {f"{name}.jsonl": format_table(sources) for name, sources in splits.items()}
    report = load_corpus(write_files(tmp_path, files | {"common.h": "int counter;"})).report
    assert (report.row_counts["test"], sum(report.row_counts.values())) == (20, 100)
    assert report.skipped == {"outside the train, validation and test splits": 1}


def test_project_with_test_directory_is_one_pool(generate_sources, tmp_path):
    files = {f"{'src' if i % 2 else 'test'}/{i}.c": code for i, code in enumerate(generate_sources(100))}
    corpus = load_corpus(write_files(tmp_path, files))
    assert set(corpus["train"]["group"]) == {"src", "test"} and sum(corpus.num_rows.values()) == 100


def test_missing_test_split_is_held_out_of_train(generate_sources, tmp_path):
    validation = generate_sources(20)
    write_files(
        tmp_path,
        {"train.jsonl": format_table(generate_sources(80)), "validation.jsonl": format_table(validation)},
    )
    texts = get_split_texts(load_corpus(tmp_path))
    assert sorted(texts["validation"]) == sorted(map(format_class_tokens, validation))
    assert texts["test"] and len(texts["train"]) + len(texts["test"]) == 80


def test_duplicates_of_test_rows_leave_train(generate_sources, tmp_path):
    shared = generate_sources(20)
    files = {
        "train.jsonl": format_table([*generate_sources(60), *shared, ";"]),
        "test.jsonl": format_table(shared),
    }
    corpus = load_corpus(write_files(tmp_path, files))
    assert len(corpus["test"]) == 20 and not set(corpus["test"]["text"]) & set(corpus["train"]["text"])
    assert corpus.report.skipped == {"the same class tokens as a program in another split": 20}


def test_duplicates_between_token_files_are_kept_and_counted(sample_sources, tmp_path):
    files = build_token_files(sample_sources)
    files["tokens/train/p00000_copy.toks"] = files["tokens/test/p00049_199.toks"]
    report = load_corpus(write_files(tmp_path, files)).report
    assert sum(report.row_counts.values()) == 201 and "1 programs have duplicates" in str(report)


def test_judge_c_keeps_every_program(reference_data_directory):
    counts = load_corpus(reference_data_directory / "judge-c.tar.gz").num_rows
    assert (counts["train"] + counts["validation"], counts["test"]) == (32_000, 5_000)


def test_directories_stay_complete_and_duplicates_are_dropped(tmp_path):
    copies = {
        f"copy{i}/f.c": "/* copy */" + generate_unique_source(i + 1).replace("x", "y") for i in range(60)
    }
    corpus = load_corpus(write_files(tmp_path, build_source_tree() | copies))
    assert max(Counter(text for texts in get_split_texts(corpus).values() for text in texts).values()) == 1
    assert max(Counter(group for rows in corpus.values() for group in set(rows["group"])).values()) == 1
    assert corpus.report.skipped == {"the same class tokens as another program": 60}
    assert all(corpus.num_rows.values())


@pytest.mark.parametrize("seed", range(3))
def test_near_duplicate_files_share_split(seed, generate_sources, tmp_path):
    files = {}
    for i, code in enumerate(generate_sources(20, statement_count=300)):
        files |= {f"v1/m{i}/a.c": code, f"v2/m{i}/a.c": f"#include <limits.h>\n{code}"}
    splits = get_split_by_name(load_corpus(write_files(tmp_path, files), test_size=0.3, seed=seed))
    assert all(splits[f"v1/m{i}/a.c"] == splits[f"v2/m{i}/a.c"] for i in range(20))
    assert set(splits.values()) == {"train", "validation", "test"}


@pytest.mark.parametrize("directory_count", [1, 10])
def test_split_of_file_survives_additions_and_edits(directory_count, generate_sources, tmp_path):
    write_files(
        tmp_path, {f"d{i % directory_count}/{i}.c": code for i, code in enumerate(generate_sources(200))}
    )
    before = get_split_by_name(load_corpus(tmp_path))
    changed_names = ["d0/0.c", *(f"d0/new{i}.c" for i in range(10))]
    write_files(tmp_path, dict(zip(changed_names, generate_sources(11))))
    assert get_split_by_name(load_corpus(tmp_path)).items() > before.items()


def test_split_of_row_does_not_depend_on_its_number(generate_sources, tmp_path):
    sources = generate_sources(100)
    write_files(tmp_path, {"a.jsonl": format_table(sources[5:]), "b.jsonl": format_table(sources)})
    fewer, more = (get_split_texts(load_corpus(tmp_path / name)) for name in ("a.jsonl", "b.jsonl"))
    assert all(set(fewer[split]) <= set(more[split]) for split in fewer)


def test_split_within_and_with_few_directories_is_by_file(tmp_path):
    within = load_corpus(write_files(tmp_path / "many", build_source_tree(6, 50)), split_by="within")
    assert set(within["test"]["group"]) == set(within["train"]["group"])
    few = load_corpus(write_files(tmp_path / "few", build_source_tree(2, 150))).report
    assert 15 <= few.row_counts["test"] <= 45 and "split by file: 300 programs" in str(few)


def test_long_file_becomes_ordered_windows_in_one_split(tmp_path):
    code = "// start\n" + "".join(map(generate_unique_source, range(1000, 1040)))
    corpus = load_corpus(
        write_files(tmp_path, build_source_tree() | {"lib0/long.c": code}), tokenization="lexeme"
    )
    rows = [(split, row) for split in corpus for row in corpus[split] if row["name"] == "lib0/long.c"]
    assert len({split for split, _ in rows}) == 1
    assert all(len(row["text"].split()) == len(row["lexemes"].split("\n")) <= 256 for _, row in rows)
    assert " ".join(row["text"] for _, row in rows) == format_class_tokens(code)
    assert "".join(row["code"] for _, row in rows) == code
