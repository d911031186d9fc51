"""Where strangers' programs are compiled and run: in bubblewrap, or on request in a temporary directory."""

import math
import os
import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from hf_codenet.errors import UserError
from hf_codenet.repairing.processes import Deadline, ProcessResult, run_process

_SYSTEM_DIRECTORIES = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_WORKING_DIRECTORY = "/tmp/work"
_DISK_BYTES = 64 << 20
_MAX_PROCESS_COUNT = 32
_NOBODY = "65534"
# A sanitizer reserves terabytes of addresses, so it has to enforce the memory limit itself.
_SANITIZER_OPTIONS = "hard_rss_limit_mb=512:abort_on_error=1:detect_leaks=0"


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    files: Mapping[str, bytes]  # the content of the working directory
    cpu_seconds: float
    max_output_bytes: int
    memory_bytes: int | None
    stdin: bytes = b""
    is_trusted: bool = False  # the compiler is; what it produces is not
    readable_paths: Sequence[Path] = field(default=())

    @property
    def timeout(self) -> float:
        """The limit on elapsed time, which leaves room for a busy machine."""
        return 2 * self.cpu_seconds + 0.5


class Sandbox(Protocol):
    def run_job(self, job: Job, deadline: Deadline) -> ProcessResult: ...


class SandboxUnavailableError(UserError):
    """bubblewrap is not installed, or cannot create namespaces."""


class BubblewrapSandbox:
    """Each job gets new namespaces: no network, read-only system directories, and a small /tmp in memory."""

    def __init__(self) -> None:
        if not (program := shutil.which("bwrap")):
            raise SandboxUnavailableError("bubblewrap (bwrap) is not installed")
        self._arguments = [
            program,
            "--unshare-all",
            "--unshare-user",
            "--die-with-parent",
            "--cap-drop",
            "ALL",
        ]
        for path in filter(Path.exists, map(Path, _SYSTEM_DIRECTORIES)):
            is_link = path.is_symlink() and path.parent == path.parent.parent
            self._arguments += ["--symlink", str(path.readlink())] if is_link else ["--ro-bind", str(path)]
            self._arguments.append(str(path))
        self._arguments += ["--proc", "/proc", "--dev", "/dev", "--size", str(_DISK_BYTES), "--tmpfs", "/tmp"]
        result = self.run_job(Job(["true"], {}, 5, 0, None), Deadline(math.inf, threading.Event()))
        if result.status:
            reason = result.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise SandboxUnavailableError(f"bubblewrap 0.7 or later does not start ({reason})")

    def run_job(self, job: Job, deadline: Deadline) -> ProcessResult:
        with ExitStack() as stack:
            arguments = [*self._arguments, "--dir", _WORKING_DIRECTORY, "--chdir", _WORKING_DIRECTORY]
            for path in map(str, job.readable_paths):
                arguments += ["--ro-bind", path, path]
            descriptors = [stack.enter_context(_open_bytes(data)).fileno() for data in job.files.values()]
            for name, descriptor in zip(job.files, descriptors):
                arguments += ["--perms", "0755", "--file", str(descriptor), f"{_WORKING_DIRECTORY}/{name}"]
            arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--"]
            arguments += [*_build_limit_command(job), f"--nproc={_MAX_PROCESS_COUNT}", "--", *job.command]
            if os.geteuid() == 0 and not job.is_trusted:  # the limit on processes does not apply to root
                arguments = ["setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", *arguments]
            stdin = stack.enter_context(_open_bytes(job.stdin))
            environment = _build_environment(_SYSTEM_PATH, "/tmp")
            limits = job.timeout, job.max_output_bytes, deadline
            return run_process(arguments, environment, *limits, stdin=stdin, pass_fds=descriptors, cwd="/")


class NoSandbox:
    """Only the limits on time, memory and output apply."""

    def run_job(self, job: Job, deadline: Deadline) -> ProcessResult:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
            _open_bytes(job.stdin) as stdin,
        ):
            for name, data in job.files.items():
                path = Path(directory, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                path.chmod(0o700)
            limit_command = [*_build_limit_command(job), "--"] if shutil.which("prlimit") else []
            environment = _build_environment(os.environ.get("PATH", _SYSTEM_PATH), directory)
            limits = job.timeout, job.max_output_bytes, deadline
            return run_process(
                [*limit_command, *job.command], environment, *limits, stdin=stdin, cwd=directory
            )


def _build_limit_command(job: Job) -> list[str]:
    seconds = math.ceil(job.cpu_seconds)
    limits = [f"--cpu={seconds}:{seconds + 1}", f"--fsize={_DISK_BYTES}", "--core=0", "--nofile=64"]
    return ["prlimit", *limits, *([f"--as={job.memory_bytes}"] if job.memory_bytes else [])]


def _build_environment(search_path: str, temporary_directory: str) -> dict[str, str]:
    return {
        "PATH": search_path,
        "TMPDIR": temporary_directory,
        "LC_ALL": "C",
        "ASAN_OPTIONS": _SANITIZER_OPTIONS,
    }


def _open_bytes(data: bytes) -> IO[bytes]:
    """Return a read-only file without a name, so that no path and no writable file enters the sandbox."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return Path(file.name).open("rb")
