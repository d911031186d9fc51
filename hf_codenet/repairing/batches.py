"""Compile many versions of a program into one executable. Starting the compiler costs ten times one version.

Each version's file-scope names get a suffix, and `batch_driver.c` runs the versions in child processes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.compiler import Compiler, decode_text
from hf_codenet.repairing.processes import Deadline
from hf_codenet.tokenization.rules import C_KEYWORDS

_DRIVER = (Path(__file__).parent / "batch_driver.c").read_text()
_DECLARATOR_ENDS = frozenset("([=,;{}")
_RECORD_HEADER = re.compile(rb"(-?\d+) (\d+)\n")
_MAX_COMPILE_COUNT = 3


class BatchCompiler:
    def __init__(
        self, compiler: Compiler, headers: Mapping[str, bytes], source: LexedSource, deadline: Deadline
    ) -> None:
        """`source` is the program of which the later texts are versions."""
        self._compiler, self._headers, self._deadline = compiler, headers, deadline
        self._global_names = sorted(_find_global_names(source))
        definitions = (
            indices for indices in source.directives if source.get_directive_name(indices) == "define"
        )
        self._macro_names = sorted({source.get_lexeme(indices.start + 2) for indices in definitions})

    def compile_batch(self, texts: Sequence[str]) -> tuple[bytes | None, list[int]]:
        """Return the executable, and the indices of the texts in it. The others do not compile."""
        indices = list(range(len(texts)))
        for _ in range(_MAX_COMPILE_COUNT):
            entries = ", ".join(
                f"(int (*)(int, char **))main_{i}" if i in indices else "0" for i in range(len(texts))
            )
            table = f"static int (*hf_codenet_versions[])(int, char **) = {{{entries}}};"
            text = "".join(
                [*(self._isolate_version(texts[index], index) for index in indices), table, _DRIVER]
            )
            compilation = self._compiler.compile_source(text, self._headers, self._deadline, ["-w"])
            if compilation.program:
                return compilation.program, indices
            invalid_names = {error.file_name for error in compilation.errors}
            undefined = compilation.undefined_symbols
            invalid_names |= set(re.findall(r"in function `\w+_(\d+)'", compilation.log) if undefined else ())
            remaining = [index for index in indices if str(index) not in invalid_names]
            if remaining in ([], indices):
                break
            indices = remaining
        return None, []

    def run_batch(
        self, program: bytes, indices: Sequence[int], stdin: bytes, cpu_seconds: float, max_output_bytes: int
    ) -> list[str | None]:
        """Return each version's output, or `None` if it crashed or exceeded a limit."""
        arguments = list(map(str, [round(1000 * cpu_seconds), max_output_bytes, *indices]))
        limits = 1 + cpu_seconds * len(indices), (max_output_bytes + 32) * len(indices)
        result = self._compiler.run_program(program, arguments, stdin, *limits, self._deadline)
        outputs = list(_iter_outputs(result.stdout))[: len(indices)]
        return outputs + [None] * (len(indices) - len(outputs))

    def _isolate_version(self, text: str, index: int) -> str:
        """The names are macros only after the last `#include`, so that no header sees them."""
        includes = list(re.finditer(r"(?m)^[ \t]*#[ \t]*include.*\n", text))
        offset = includes[-1].end() if includes else 0
        renames = "".join(f"#define {name} {name}_{index}\n" for name in self._global_names)
        undefinitions = "".join(f"#undef {name}\n" for name in [*self._global_names, *self._macro_names])
        return f'#line 1 "{index}"\n{text[:offset]}{renames}{text[offset:]}\n\n{undefinitions}'


def _find_global_names(source: LexedSource) -> Iterator[str]:
    """Yield each name that is declared at file scope, with the constants of enumerations."""
    depth, is_in_enumeration, is_initializer, names = 0, False, False, set()
    for index, lexeme in enumerate(source.lexemes):
        if source.get_directive(index):
            continue
        depth += (lexeme in "([{") - (lexeme in ")]}")
        is_in_enumeration = (is_in_enumeration or (lexeme == "enum" and not depth)) and lexeme != ";"
        is_initializer = (is_initializer or (lexeme == "=" and not depth)) and lexeme not in ",;"
        is_declared = depth <= is_in_enumeration and source.get_lexeme(index + 1) in _DECLARATOR_ENDS
        is_name = lexeme.isidentifier() and lexeme not in C_KEYWORDS
        if is_name and is_declared and not is_initializer and lexeme not in names:
            names.add(lexeme)
            yield lexeme


def _iter_outputs(data: bytes) -> Iterator[str | None]:
    offset = 0
    while header := _RECORD_HEADER.match(data, offset):
        offset = header.end() + int(header[2])
        was_signalled = int(header[1]) & 0x7F
        yield None if was_signalled else decode_text(data[header.end() : offset])
