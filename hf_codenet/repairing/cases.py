"""An exercise's tests: pairs of input and output files, named as judges and courses name them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from hf_codenet.constants import MAX_TEST_BYTES
from hf_codenet.errors import UserError
from hf_codenet.files import iter_files
from hf_codenet.repairing.compiler import decode_text

_ROLE_WORD = re.compile(
    r"(?i)(?<![a-z])(?:(?P<input>inputs?|inp?|stdin)"
    r"|(?:expected[-_ ]?)?(?:outputs?|out|stdout)|ans|answers?|expected|(?<=\.)(?:exp|sol|ok|a)\Z)(?![a-z])"
)
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


@dataclass(frozen=True)
class Case:
    name: str  # of the input file
    stdin: bytes
    expected_output: str  # normalized


def normalize_output(text: str) -> str:
    """White space at the end of a line, or of the output, does not count."""
    return "\n".join(line.rstrip(" \t\r\f\v") for line in text.split("\n")).rstrip("\n")


def load_cases(directory: Path) -> list[Case]:
    """Pair the files whose paths differ only in a word such as `in` and `out`, in natural order."""
    if not directory.is_dir():
        raise UserError(f"`tests` ({directory}) is not a directory")
    files_by_key: defaultdict[str, dict[bool, list[Path]]] = defaultdict(lambda: {True: [], False: []})
    for path in map(Path, iter_files(directory, lambda *_: None)):
        name = path.relative_to(directory).as_posix().removesuffix(".txt")
        if (roles := list(_ROLE_WORD.finditer(name))) and path.suffix not in (
            ".c",
            ".h",
            ".md",
            ".py",
            ".sh",
        ):
            key = re.sub(r"\W|_", " ", _ROLE_WORD.sub(" ", name))
            files_by_key[" ".join(key.lower().split())][bool(roles[-1]["input"])].append(path)
    if not files_by_key:
        raise UserError(
            f"`tests` ({directory}) has no test files, such as 1.in and 1.out, or input1.txt and output1.txt"
        )
    keys = sorted(files_by_key, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(12), key))
    return [_load_case(directory, files_by_key[key][True], files_by_key[key][False]) for key in keys]


def _load_case(directory: Path, inputs: list[Path], outputs: list[Path]) -> Case:
    if not (inputs and outputs):
        raise UserError(
            f"the test file {[*inputs, *outputs][0]} has no {'output' if inputs else 'input'} file"
        )
    stdin_contents = set(map(_read_test_file, inputs))
    output_contents = {normalize_output(decode_text(_read_test_file(path))) for path in outputs}
    if len(stdin_contents) > 1 or len(output_contents) > 1:
        raise UserError(
            f"the test files {', '.join(map(str, inputs + outputs))} are not one pair; rename some"
        )
    return Case(inputs[0].relative_to(directory).as_posix(), stdin_contents.pop(), output_contents.pop())


def _read_test_file(path: Path) -> bytes:
    """A test that was saved on Windows gives a program the same input as any other."""
    if path.stat().st_size > MAX_TEST_BYTES:
        raise UserError(f"the test file {path} is larger than the limit of {MAX_TEST_BYTES >> 20} MiB")
    data = path.read_bytes()
    if data.startswith(_UTF16_MARKS):
        raise UserError(f"the test file {path} is UTF-16; save it as UTF-8")
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
