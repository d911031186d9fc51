"""Run one command with limits on its time and output, and end it with everything that it started."""

import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple

_POLL_SECONDS = 0.05
_MAX_STDERR_BYTES = 256 << 10
# A shell and bubblewrap report a signal as 128 plus its number. Other statuses can be those of a `void main`.
_CRASH_SIGNALS = ("SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL", "SIGSEGV", "SIGXFSZ")

Failure = Literal["timeout", "output limit", "crash"]


class DeadlineExceeded(Exception):
    """A file's time is over, or the command was interrupted."""


@dataclass(frozen=True)
class Deadline:
    end_time: float
    cancelled: threading.Event

    def validate(self) -> None:
        if self.cancelled.is_set() or time.monotonic() >= self.end_time:
            raise DeadlineExceeded


class ProcessResult(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    failure: Failure | None
    seconds: float


def run_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    timeout: float,
    max_output_bytes: int,
    deadline: Deadline,
    **popen_options: Any,
) -> ProcessResult:
    deadline.validate()
    start_time = time.monotonic()
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=environment, start_new_session=True, **pipes, **popen_options
    ) as process:
        try:
            assert process.stdout and process.stderr
            outputs = {process.stdout: bytearray(), process.stderr: bytearray()}
            failure = _read_outputs(process, outputs, start_time + timeout, max_output_bytes, deadline)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    status = process.returncode if process.returncode >= 0 else 128 - process.returncode
    if failure is None and status == 128 + signal.SIGXCPU:
        failure = "timeout"
    elif failure is None and status - 128 in [getattr(signal, name) for name in _CRASH_SIGNALS]:
        failure = "crash"
    stdout, stderr = map(bytes, outputs.values())
    return ProcessResult(status, stdout, stderr, failure, time.monotonic() - start_time)


def _read_outputs(
    process: subprocess.Popen[bytes],
    outputs: dict[IO[bytes], bytearray],
    end_time: float,
    max_output_bytes: int,
    deadline: Deadline,
) -> Failure | None:
    """Read until the process exits. A child that it leaves behind can keep the pipes open."""
    with selectors.DefaultSelector() as selector:
        for pipe, output in outputs.items():
            selector.register(pipe, selectors.EVENT_READ, output)
        while True:
            deadline.validate()
            has_exited = process.poll() is not None
            events = selector.select(0 if has_exited else _POLL_SECONDS) if selector.get_map() else []
            for key, _ in events:
                if not (chunk := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fileobj)
                elif key.fileobj is process.stdout or len(key.data) < _MAX_STDERR_BYTES:
                    key.data.extend(chunk)
                if key.fileobj is process.stdout and len(key.data) > max_output_bytes:
                    return "output limit"
            if has_exited and not events:
                return None
            if time.monotonic() >= end_time:
                return "timeout"
            if not selector.get_map():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
