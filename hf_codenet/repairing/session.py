"""Repair many submissions on all cores."""

import logging
import math
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.repairing.cases import Case
from hf_codenet.repairing.compiler import Compiler
from hf_codenet.repairing.processes import Deadline
from hf_codenet.repairing.repairer import Repairer
from hf_codenet.repairing.results import RepairedFile
from hf_codenet.repairing.sandbox import BubblewrapSandbox, NoSandbox, Sandbox, SandboxUnavailableError
from hf_codenet.repairing.submissions import Submission
from hf_codenet.sources.inputs import SkipCallback, SourceSet, show_progress

logger = logging.getLogger(__name__)

_PROBE_PROGRAM = "int main(void)\n{\n    return 0;\n}\n"
_PENDING_FILES_PER_THREAD = 64  # results keep their order, so others must continue behind a slow file


def open_compiler(command: str | Sequence[str], cases: Sequence[Case], use_sandbox: bool) -> Compiler:
    """Return a compiler that is known to work, so that its own failure is never blamed on a submission."""
    if os.name != "posix":
        raise UserError("repair needs Linux or macOS; on Windows, use WSL")
    compiler = Compiler(command, _open_sandbox(bool(cases)) if use_sandbox else NoSandbox())
    if cases and not compiler.links:
        raise UserError(f"`compiler` ({compiler.name}) does not link, so it cannot run `tests`")
    compilation = compiler.compile_source(_PROBE_PROGRAM, {}, Deadline(math.inf, threading.Event()))
    is_linked_with_main = "multiple definition of `main'" in compilation.log  # a course's own test driver
    if compilation.program is None and not (is_linked_with_main or compilation.undefined_symbols):
        reason = compilation.log.strip().partition("\n")[0]
        raise UserError(f"`compiler` ({compiler.name}) cannot compile an empty program: {reason}")
    return compiler


def iter_repaired_files(
    repairer: Repairer, sources: SourceSet, thread_count: int, in_place: bool, on_skip: SkipCallback
) -> Generator[RepairedFile, None, None]:
    """Yield the results in the order of `sources`. When this ends for any reason, so does every process."""

    def report_invalid(error: InvalidFileError) -> None:
        if len(sources) == 1:
            raise error
        logger.warning("skipped %s", error)
        on_skip(error)

    def iter_futures(pool: ThreadPoolExecutor) -> Iterator[tuple[Submission, Future[RepairedFile]]]:
        pending: deque[tuple[Submission, Future[RepairedFile]]] = deque()
        for source in sources.iter_sources(on_skip):
            try:
                submission = Submission.from_source(source, sources.encoding)
            except InvalidFileError as error:
                report_invalid(error)
                continue
            pending.append((submission, pool.submit(repairer.repair_submission, submission)))
            if len(pending) > _PENDING_FILES_PER_THREAD * thread_count:
                yield pending.popleft()
        yield from pending

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            for submission, future in show_progress(iter_futures(pool), len(sources)):
                result = future.result()
                if in_place and result.repaired_code is not None and submission.data is not None:
                    try:
                        submission.write_text(result.repaired_code)
                    except InvalidFileError as error:
                        logger.warning("%s", error)
                        on_skip(error)
                yield result
        finally:
            repairer.cancelled.set()


def _open_sandbox(runs_programs: bool) -> Sandbox:
    try:
        return BubblewrapSandbox()
    except SandboxUnavailableError as error:
        if runs_programs:
            raise UserError(
                f"`tests` runs the programs, and needs a sandbox, but {error}. "
                "To run them with access to your files and network, pass --no-sandbox (sandbox=False)"
            ) from error
        logger.warning("The compiler runs without a sandbox, since %s.", error)
        return NoSandbox()
