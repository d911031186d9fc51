"""`repair` as a function: from sources to verified repairs and an HTML report."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from hf_codenet.constants import StrPath
from hf_codenet.errors import InvalidFileError, UserError, validate_range
from hf_codenet.files import expand_path
from hf_codenet.hardware import get_physical_core_count
from hf_codenet.modeling.loading import ModelSource, load_model
from hf_codenet.repairing.cases import load_cases
from hf_codenet.repairing.model_edits import ModelEdits
from hf_codenet.repairing.repairer import Repairer
from hf_codenet.repairing.results import RepairedFile, RepairResult
from hf_codenet.repairing.session import iter_repaired_files, open_compiler
from hf_codenet.sources.decoding import STDIN_PATH
from hf_codenet.sources.exclusion import ExcludePatterns
from hf_codenet.sources.inputs import Paths, SourceSet, Texts, to_list

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def repair(
    paths: Paths = (),
    model: ModelSource = None,
    *,
    texts: Texts = (),
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    tests: StrPath | None = None,
    compiler: str | Sequence[str] = "cc",
    max_attempts: int = 1_000,
    timeout: float = 28,
    test_timeout: float = 2,
    in_place: bool = False,
    sandbox: bool = True,
    exclude: str | Iterable[str] = (),
    html: StrPath | None = None,
    encoding: str | None = None,
    threads: int | None = None,
    on_file: Callable[[RepairedFile], None] | None = None,
) -> RepairResult:
    """Search the model's edits, most probable first, for a program that compiles and passes its tests.

    Args:
        paths: C files, directories or `-`. Each `.c` file is one program.
        model: A lexeme model: any `model` of `load_model`, or its result.
        texts: Source texts, or a mapping from names to texts. These are never taken for paths.
        tokenizer: The tokenizer of a `BertForMaskedLM`.
        tests: A directory of input and output files. Without it, a program only has to compile.
        compiler: The command of gcc or clang, with any flags.
        max_attempts: The number of edited programs to try for each file.
        timeout: The seconds after which a file is given up.
        test_timeout: The CPU seconds of a program on one test.
        in_place: Write each repair to its file. Otherwise no file is changed.
        sandbox: `False` runs the compiler and the programs with access to your files and network.
        exclude: See `Checker`.
        html: Also write a report to this `.html` file.
        encoding: The encoding of the files. Default: UTF-8, keeping invalid bytes as they are.
        threads: The number of files to repair at once. Default: one for each core.
        on_file: Called with each file's result, in order, as soon as it is known.

    Returns:
        The result of each file, and the files that could not be read or written.

    Raises:
        UserError: If an argument, the model, the compiler or a test is invalid, or `tests` has no sandbox.
    """
    validate_range("max_attempts", max_attempts, 1)
    validate_range("timeout", timeout, 0.1)
    validate_range("test_timeout", test_timeout, 0.1)
    validate_range("threads", 1 if threads is None else threads, 1)
    cases = load_cases(expand_path(tests)) if tests is not None else []
    sources = SourceSet.collect(paths, texts, encoding, [ExcludePatterns(to_list(exclude))], suffixes=(".c",))
    if in_place and (sources.texts or STDIN_PATH in sources.paths):
        raise UserError("`in_place` needs files, not text or standard input")
    thread_count = max(min(threads or get_physical_core_count(), len(sources)), 1)
    model_edits = ModelEdits(load_model(model, tokenizer, threads=1 if thread_count > 1 else threads))
    limits = max_attempts, timeout, test_timeout
    repairer = Repairer(
        model_edits, open_compiler(compiler, cases, sandbox), cases, *limits, threading.Event()
    )

    skipped: list[InvalidFileError] = []
    result = RepairResult([], skipped)
    with ExitStack() as stack:
        if html is not None:
            from hf_codenet.reporting.repairs import open_repair_pages, publish_repair_report

            pages = stack.enter_context(closing(open_repair_pages(expand_path(html))))
        files = iter_repaired_files(repairer, sources, thread_count, in_place, skipped.append)
        for file in stack.enter_context(closing(files)):
            result.files.append(file)
            if on_file:
                on_file(file)
        if html is not None:
            publish_repair_report(pages, result)
    return result
