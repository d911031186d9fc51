import io
import json
import subprocess
import tarfile
import time
from html.parser import HTMLParser
from pathlib import Path

import safetensors.torch

from hf_codenet.tokenization.lexer import lex_class_tokens

BUGGY_SOURCE = (Path(__file__).parents[1] / "docs/sum.c").read_text()
CORRECT_SOURCE = BUGGY_SOURCE.replace("i > n", "i < n")
BUG_LINE = "    for (i = 0; i > n; i++)"
TINY_MODEL_OPTIONS = {"hidden_size": 16, "heads": 2, "feed_forward": 16, "batch_size": 8}
STATEMENTS = [
    "a = a + 1;",
    "if (a > b) b = a;",
    'puts("ok");',
    "while (b) b--;",
    'scanf("%d", &a);',
    "b = abs(a);",
    "putchar('x');",
    "for (a = 0; a < 9; a++) b += a;",
]


def format_cli_flags(options):
    return [word for name, value in options.items() for word in ("--" + name.replace("_", "-"), str(value))]


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def run_git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def get_locations(result):
    return sorted((finding.path, finding.line) for finding in result.findings)


def build_tar_archive(files, mode="w:gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def format_class_tokens(code):
    return " ".join(lex_class_tokens(code))


def build_token_files(sources):
    """The layout of IBM's archive: 160 training and 40 test programs, four for each problem."""
    return {
        f"tokens/{'train' if i < 160 else 'test'}/p{i // 4:05}_{i}.toks": format_class_tokens(code) + "\n"
        for i, code in enumerate(sources)
    }


def generate_unique_source(number):
    """A short program whose class tokens encode `number`."""
    return "int main() { " + "".join(("x = 1; ", "f(x); ")[int(bit)] for bit in f"{number:b}") + "}\n"


def generate_random_source(rng, statement_count=14):
    body = "".join(f"  {rng.choice(STATEMENTS)}\n" for _ in range(statement_count))
    return f"#include <stdio.h>\nint main(void) {{\n  int a, b;\n{body}  return 0;\n}}\n"


def build_source_tree(directory_count=10, file_count=6):
    return {
        f"lib{i // file_count}/f{i}.c": generate_unique_source(i + 1)
        for i in range(directory_count * file_count)
    }


def format_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def get_split_texts(corpus):
    return {split: list(rows["text"]) for split, rows in corpus.items()}


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def load_weights(directory):
    return safetensors.torch.load_file(directory / "model.safetensors")


def has_identical_weights(first, second):
    return (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout_seconds} s"
        time.sleep(0.002)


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
