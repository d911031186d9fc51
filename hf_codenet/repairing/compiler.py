"""The user's compiler, and its diagnostics. gcc and clang print them in the same form."""

import codecs
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hf_codenet.errors import UserError
from hf_codenet.repairing.processes import Deadline, ProcessResult
from hf_codenet.repairing.sandbox import Job, Sandbox

SOURCE_NAME = "submission.c"
PROGRAM_NAME = "program"
_CPU_SECONDS = 10
_COMPILER_MEMORY_BYTES = 2 << 30
_PROGRAM_MEMORY_BYTES = 1 << 30
_MAX_PROGRAM_BYTES = 32 << 20
_SCRIPT = f'"$@" >&2 && cat {PROGRAM_NAME}'  # the working directory ends with the job
_PATH_FLAG = re.compile(r"(-I|-L|-isystem|-iquote|-include|@|)([^-].*)")
_TOOLCHAIN_DIRECTORIES = ("bin", "include", "lib", "lib64", "libexec", "*-linux-*")
_DIAGNOSTIC = re.compile(r"(?m)^([^:\n]+):(\d+):(?:(\d+):)? (?:fatal )?(error|warning|note): (.*)")
# An edit that compiles but causes one of these warnings is rarely what the author meant.
_WARNING_FLAGS = ("-Wunused-value", "-Wempty-body", "-Wformat")
_SUSPICIOUS_WARNING = re.compile(
    r": warning: (.*\[-W(?:unused-value|empty-body|format|int-conversion|incompatible-pointer|multichar).*)"
)
_FIX_IT = re.compile(rf'(?m)^fix-it:"{SOURCE_NAME}":\{{(\d+):(\d+)-(\d+):(\d+)\}}:"(.*)"')
_UNDEFINED_SYMBOL = re.compile(r"undefined (?:reference to [`']|symbol: )(\w+)|\"_(\w+)\", referenced from")


class Diagnostic(NamedTuple):
    file_name: str
    line: int
    column: int
    message: str


class FixIt(NamedTuple):
    """A replacement that the compiler suggests. Columns count bytes."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str


@dataclass(frozen=True)
class Compilation:
    program: bytes | None
    log: str

    @property
    def errors(self) -> list[Diagnostic]:
        return [
            Diagnostic(name, int(line), int(column or 1), message)
            for name, line, column, severity, message in _DIAGNOSTIC.findall(self.log)
            if severity == "error"
        ]

    @property
    def suspicious_warnings(self) -> Counter[str]:
        return Counter(_SUSPICIOUS_WARNING.findall(self.log))

    @property
    def undefined_symbols(self) -> list[str]:
        return list(dict.fromkeys(map("".join, _UNDEFINED_SYMBOL.findall(self.log))))

    def iter_fix_its(self) -> Iterator[FixIt]:
        for *numbers, escaped_text in _FIX_IT.findall(self.log):
            line, column, end_line, end_column = map(int, numbers)
            text = (
                codecs.decode(escaped_text, "unicode_escape")
                .encode("latin-1", "replace")
                .decode(errors="replace")
            )
            yield FixIt((line, column), (end_line, end_column), text)


class Compiler:
    def __init__(self, command: str | Sequence[str], sandbox: Sandbox) -> None:
        try:
            words = shlex.split(command) if isinstance(command, str) else list(command)
        except ValueError as error:
            raise UserError(f"`compiler` ({command}): {error}") from error
        self.name = shlex.join(words)
        if not (words and (executable := shutil.which(words[0]))):
            raise UserError(f"`compiler` ({self.name}) is not installed; pass one such as gcc or clang")
        self._sandbox = sandbox
        self._executable = Path(executable).absolute()
        self._readable_paths = _list_toolchain_paths(self._executable)
        self._flags = [self._resolve_flag(word) for word in words[1:] if word not in ("-c", "-fsyntax-only")]
        self.links = len(self._flags) == len(words) - 1
        if not any(flag.startswith(("-Werror", "-pedantic-errors", "@")) for flag in self._flags):
            self._flags += _WARNING_FLAGS

    def compile_source(
        self, text: str, headers: Mapping[str, bytes], deadline: Deadline, extra_flags: Sequence[str] = ()
    ) -> Compilation:
        output_flags = ["-o", PROGRAM_NAME, "-lm" if self.links else "-c"]
        diagnostic_flags = ["-fdiagnostics-parseable-fixits", "-fdiagnostics-color=never"]
        command = [
            str(self._executable),
            SOURCE_NAME,
            *self._flags,
            *extra_flags,
            *diagnostic_flags,
            *output_flags,
        ]
        job = Job(
            ["sh", "-c", _SCRIPT, "sh", *command],
            {**headers, SOURCE_NAME: encode_text(text)},
            _CPU_SECONDS,
            _MAX_PROGRAM_BYTES,
            _COMPILER_MEMORY_BYTES,
            is_trusted=True,
            readable_paths=self._readable_paths,
        )
        result = self._sandbox.run_job(job, deadline)
        log = result.stderr.decode(errors="replace") + (
            f"compiler: {result.failure}" if result.failure else ""
        )
        return Compilation(None if result.status or result.failure else result.stdout, log)

    def run_program(
        self,
        program: bytes,
        arguments: Sequence[str],
        stdin: bytes,
        cpu_seconds: float,
        max_output_bytes: int,
        deadline: Deadline,
    ) -> ProcessResult:
        has_sanitizer = any(flag.startswith("-fsanitize=") and "address" in flag for flag in self._flags)
        memory_bytes = None if has_sanitizer else _PROGRAM_MEMORY_BYTES
        command, files = [f"./{PROGRAM_NAME}", *arguments], {PROGRAM_NAME: program}
        return self._sandbox.run_job(
            Job(command, files, cpu_seconds, max_output_bytes, memory_bytes, stdin), deadline
        )

    def _resolve_flag(self, word: str) -> str:
        """A path that the user gives the compiler, as in `-Iinclude`, is made absolute and readable."""
        match = _PATH_FLAG.fullmatch(word)
        if not (match and Path(match[2]).exists()):
            return word
        self._readable_paths.append(Path(match[2]).resolve())
        return f"{match[1]}{self._readable_paths[-1]}"


def encode_text(text: str) -> bytes:
    """Bytes that are not UTF-8 pass unchanged between files, the compiler and a program's output."""
    return text.encode(errors="surrogateescape")


def decode_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _list_toolchain_paths(executable: Path) -> list[Path]:
    """Return what a compiler outside /usr needs, but nothing else of a directory such as the user's home."""
    resolved = executable.resolve()
    paths = [
        path for path in {executable, resolved} if not path.is_relative_to("/usr") and path.parts[1] != "bin"
    ]
    if resolved in paths and resolved.parent.name == "bin" and (resolved.parents[1] / "lib").is_dir():
        prefix = resolved.parents[1]
        paths = [path for path in paths if not path.is_relative_to(prefix)]
        paths += [path for pattern in _TOOLCHAIN_DIRECTORIES for path in prefix.glob(pattern)]
    return paths
