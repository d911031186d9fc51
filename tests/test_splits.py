import random
import shutil
from collections import Counter
from itertools import cycle

import pandas
import pytest
from datasets import Dataset, DatasetDict

from hf_codenet import UserError, load_corpus
from tests.helpers import (
    build_source_tree,
    build_tar_archive,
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


ROOT_NAMES = ["c-training-data", "repo-dev", "train_test_split", "test", "train", "p1_eval", "corpus"]
SPLIT_SPELLINGS = [("train", "Training", "train_0"), ("dev", "valid", "val-2"), ("test", "eval", "TestSet")]


def write_layouts(rows, root, rng):
    """Yield the same rows of `code`, `problem` and optionally `split` as each kind of source."""
    frame = pandas.DataFrame(rows)
    files = {
        "/".join(filter(None, [row.get("split"), row["problem"], f"{index}.c"])): row["code"]
        for index, row in enumerate(rows)
    }
    yield write_files(root, files)
    yield root.parent
    yield shutil.make_archive(root, "zip", root.parent, root.name)
    yield shutil.make_archive(root, "gztar", root)
    frame.to_csv(root.with_suffix(".csv"))
    yield root.with_suffix(".csv")
    dataset = Dataset.from_list(rows)
    if "split" in frame:
        by_split = {name: split_rows.drop(columns="split") for name, split_rows in frame.groupby("split")}
        tables = {f"{root.name}/{root.name}-{name}.csv": part.to_csv() for name, part in by_split.items()}
        yield write_files(root.parent / "tables", {"a.tgz": build_tar_archive(tables)}) / "a.tgz"
        yield DatasetDict({name: Dataset.from_pandas(part) for name, part in by_split.items()})
        dataset = dataset.class_encode_column("split")
    dataset.to_parquet(root.with_suffix(".parquet"))
    yield root.with_suffix(".parquet")
    dataset.save_to_disk(saved_directory := root.parent / "saved" / root.name)
    yield saved_directory
    yield shutil.make_archive(saved_directory, "zip", saved_directory.parent, root.name)
    yield DatasetDict({rng.choice(["train", "data"]): dataset})


@pytest.mark.parametrize(
    ("root_name", "given_splits"),
    [*zip(ROOT_NAMES, cycle([(0, 2), (0, 1, 2), (0, 1)])), *((name, ()) for name in ROOT_NAMES)],
    ids=str,
)
def test_splits_do_not_depend_on_layout_or_root_name(root_name, given_splits, generate_sources, tmp_path):
    rng = random.Random(f"{root_name}{given_splits}")
    names = {split: rng.choice(SPLIT_SPELLINGS[split]) for split in given_splits}
    rows = [{"code": code, "problem": f"lib{i // 2}"} for i, code in enumerate(generate_sources(40))]
    for row in rows if names else ():
        row["split"] = names[rng.choice([0, 0, *names])]
    expected = get_split_texts(load_corpus(Dataset.from_list(rows)))
    for split, name in list(names.items())[1:]:
        given_texts = [format_class_tokens(row["code"]) for row in rows if row["split"] == name]
        assert sorted(list(expected.values())[split]) == sorted(given_texts)
    assert all(expected.values()) and sum(map(len, expected.values())) == 40
    for source in write_layouts(rows, tmp_path / root_name, rng):
        assert get_split_texts(load_corpus(source)) == expected, source


def test_held_out_files_do_not_depend_on_archive_root(generate_sources, tmp_path):
    files = {f"{i}.c": code for i, code in enumerate(generate_sources(50))}
    archive = build_tar_archive({f"repo-dev/src/{name}": code for name, code in files.items()})
    actual = load_corpus(write_files(tmp_path, {"repo-dev.tar.gz": archive}) / "repo-dev.tar.gz")
    assert get_split_texts(actual) == get_split_texts(load_corpus(write_files(tmp_path / "c", files)))


@pytest.mark.parametrize("label", ["holdout", "2", "train/test"])
@pytest.mark.parametrize("layout", ["column", "dataset", "tables", "directories"])
def test_unknown_split_name_is_rejected(layout, label, generate_sources, tmp_path):
    label = label if layout == "column" else label.replace("/", "_")
    splits = {"train": generate_sources(40), label: generate_sources(10)}
    files = {
        "column": {"a.jsonl": "".join(format_table(codes, split=name) for name, codes in splits.items())},
        "tables": {f"{name}.jsonl": format_table(codes) for name, codes in splits.items()},
        "directories": {f"{name}/{i}.c": code for name in splits for i, code in enumerate(splits[name])},
    }
    in_memory = DatasetDict({name: Dataset.from_dict({"code": codes}) for name, codes in splits.items()})
    with pytest.raises(UserError, match=f"{label}.* not (named )?train, validation or test"):
        load_corpus(in_memory if layout == "dataset" else write_files(tmp_path, files[layout]))


def test_empty_or_contradicting_label_is_rejected(generate_sources, tmp_path):
    train, test = format_table(generate_sources(20), split="train"), generate_sources(5)
    with pytest.raises(UserError, match="the split column is empty in 5 of its rows"):
        load_corpus(write_files(tmp_path / "a", {"a.jsonl": train + format_table(test, split=None)}))
    files = {"train.jsonl": train, "test.jsonl": format_table(test, split="train")}
    with pytest.raises(UserError, match="is the test split, but has the label 'train'"):
        load_corpus(write_files(tmp_path / "b", files))


@pytest.mark.parametrize("train_layout", ["table", "directory"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.csv", 'code\nint x;\n"int main() {'),
        ("test.csv", ""),
        ("test.csv", "code\n"),
        ("test.csv", "source\nint x;\n"),
        ("dev.json", '[{"code": "int x;"}, {"co'),
        ("test.jsonl", '{"code": null}\n'),
        ("test.xlsx", "PK"),
        ("test.toks", ""),
        ("test/a.c", "int x;".encode("utf-16")),
    ],
)
def test_unreadable_split_is_rejected(name, content, train_layout, generate_sources, tmp_path):
    sources = generate_sources(20)
    files = {f"train/{i}.c": code for i, code in enumerate(sources)}
    if train_layout == "table":
        files = {"train.jsonl": format_table(sources)}
    with pytest.raises(UserError, match=name):
        load_corpus(write_files(tmp_path, files | {name: content}))


@pytest.mark.parametrize(
    "fixtures",
    [
        {"test/status.csv": "code,message\n200,OK\n404,Not Found\n", "test/events.jsonl": '{"event": 1}\n'},
        {"test.csv": "code\n" + "E42\n" * 500, "dev.parquet": "PAR1", "test/cut.jsonl": '{"code": "a;"}\n{'},
        {"data/train.jsonl": '{"code": "int x;"}', "data/test.jsonl": '{"code": "int y = 1;"}'},
        {"test/cases.csv": "code,split\nint x;,left\n", "test/errors.json": '[{"code": 1}, {"code": 2}]'},
    ],
)
def test_tables_in_project_are_skipped(fixtures, generate_sources, tmp_path):
    write_files(tmp_path, {f"src/{i}.c": code for i, code in enumerate(generate_sources(40))})
    expected = get_split_texts(load_corpus(tmp_path))
    corpus = load_corpus(write_files(tmp_path, fixtures))
    assert get_split_texts(corpus) == expected and sum(corpus.report.skipped.values()) == len(fixtures)


@pytest.mark.parametrize(
    "directories", [("examples/train", "examples/test"), ("test", "dev"), ("train-schedule", "expr-eval")]
)
def test_keyword_directories_in_project_are_not_splits(directories, generate_sources, tmp_path):
    names = [*directories, "src", "src", "src"]
    write_files(tmp_path, {f"{names[i % 5]}/{i}.c": code for i, code in enumerate(generate_sources(40))})
    report = load_corpus(tmp_path).report
    assert not report.has_given_splits and sum(report.program_counts.values()) == 40


def test_metadata_beside_splits_is_skipped(generate_sources, tmp_path):
    files = {
        f"data/{'train' if i < 30 else 'test'}/{i}.c": code for i, code in enumerate(generate_sources(40))
    }
    others = {"data/test/labels.csv": "file,label\n30.c,1\n", "train.py": "", "include/a.h": "int x;"}
    report = load_corpus(write_files(tmp_path, files | others)).report
    assert (report.program_counts["test"], sum(report.skipped.values())) == (10, 3)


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
    assert sum(corpus.report.to_dict()["programs"].values()) == 61 < sum(corpus.report.row_counts.values())
