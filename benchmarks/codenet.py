"""Apply the notebook's selection to CodeNet submissions, then train and evaluate on all positions."""

import argparse
from pathlib import Path

from common import format_accuracy, format_duration, print_header, print_row, read_json_lines
from datasets import Dataset, DatasetDict

import hf_codenet
from hf_codenet.corpus.codenet import CodeNetSelector
from hf_codenet.corpus.documents import ReadLog


def select_submissions(directory):
    selector = CodeNetSelector(ReadLog())
    rows = (row for split in ("train", "test") for row in read_json_lines(directory / f"{split}.jsonl.gz"))
    for index, row in enumerate(rows):
        selector.add_verdict(f"s{index:09}", "Accepted")
        selector.add_submission(row["problem"], f"s{index:09}", row["code"].encode(), row["code_size"])
    splits = {"train": [], "test": []}
    for document in selector.iter_selected_submissions():
        row = {"name": document.name, "group": document.group, "text": document.text}
        splits[document.location.label].append(row)
    return DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()})


def main():
    models = ["notebook", "tuned", "every-token", "shipped"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory with {train,test}.jsonl.gz")
    parser.add_argument("--runs", type=Path, default=Path("runs/codenet"), help="where to train")
    parser.add_argument("--only", nargs="+", choices=models, default=models)
    arguments = parser.parse_args()

    corpus = hf_codenet.load_corpus(select_submissions(arguments.data))
    print(corpus.report)
    print_header("Model", "Top-1", "Top-5", "Programs", "Training")
    for name in arguments.only:
        directory, duration = None, ""
        if name != "shipped":
            directory = arguments.runs / name
            metrics = hf_codenet.train(corpus, directory, preset=name, resume=True)
            duration = format_duration(metrics["training"]["seconds"])
        result = hf_codenet.evaluate(directory, corpus, all_positions=True)
        top1 = format_accuracy(result.to_dict())
        print_row(name, top1, f"{100 * result.top5:.2f}", result.program_count, duration)


if __name__ == "__main__":
    main()
