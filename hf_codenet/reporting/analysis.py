"""`check` and `score` as functions: from sources, through the cache, to results and an HTML report."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from hf_codenet.constants import StrPath
from hf_codenet.errors import InvalidFileError, validate_range
from hf_codenet.files import expand_path
from hf_codenet.inference.scoring import DEFAULT_SCORE_THRESHOLD, ScoredFile, iter_scored_files
from hf_codenet.modeling.loading import ModelSource, load_model
from hf_codenet.sources.exclusion import ExcludePatterns
from hf_codenet.sources.inputs import Paths, SkipCallback, SourceSet, Texts, to_list

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from hf_codenet.checking.findings import CheckedFile, CheckResult
    from hf_codenet.reporting.html import HtmlReport


def check(
    paths: Paths = (),
    model: ModelSource = None,
    *,
    texts: Texts = (),
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    threshold: float | None = None,
    top_per_file: int | None = None,
    diff: str | None = None,
    staged: bool = False,
    baseline: StrPath | None = None,
    write_baseline: StrPath | None = None,
    exclude: str | Iterable[str] = (),
    gitignore: bool = True,
    html: StrPath | None = None,
    encoding: str | None = None,
    threads: int | None = None,
    cache: bool = True,
    on_file: "Callable[[CheckedFile], None] | None" = None,
) -> "CheckResult":
    """Report tokens that are probably wrong, missing or extra. For many calls, build one `Checker`.

    Args:
        paths: C files, directories or `-`. A string with `;`, `{` or a newline that names no file is
            source text.
        model: See `Checker`.
        texts: Source texts, or a mapping from names to texts. These are never taken for paths.
        tokenizer: See `Checker`.
        threshold: See `Checker`.
        top_per_file: See `Checker`.
        diff: A git revision. Only lines that differ from its merge base with HEAD are checked.
        staged: Check the text in git's index, and only its lines that differ from HEAD, or from `diff`.
        baseline: See `Checker`.
        write_baseline: Record the findings in this file. Its entries for other source files are kept.
        exclude: See `Checker`.
        gitignore: See `Checker`.
        html: Also write a report to this `.html` file.
        encoding: See `Checker`.
        threads: See `Checker`.
        cache: See `Checker`.
        on_file: Called with each file's source and findings, as soon as it is checked.

    Returns:
        The findings, most probable first, and the files that could not be read.

    Raises:
        UserError: If an argument or the model is invalid, a path is missing, or the only file is unreadable.
    """
    from hf_codenet.checking.checker import Checker

    checker = Checker(
        model,
        tokenizer=tokenizer,
        threshold=threshold,
        top_per_file=top_per_file,
        baseline=baseline,
        exclude=exclude,
        gitignore=gitignore,
        encoding=encoding,
        threads=threads,
        cache=cache,
    )
    with open_report(html, "check") as report:

        def record_file(file: "CheckedFile") -> None:
            if report:
                report.add_checked_file(file)
            if on_file:
                on_file(file)

        result = checker.check(
            paths, texts=texts, diff=diff, staged=staged, write_baseline=write_baseline, on_file=record_file
        )
        if report:
            report.skipped += result.skipped
    return result


def score(
    paths: Paths = (),
    model: ModelSource = None,
    *,
    texts: Texts = (),
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    threshold: float = DEFAULT_SCORE_THRESHOLD,
    top: int | None = None,
    screen: bool | None = None,
    exclude: str | Iterable[str] = (),
    html: StrPath | None = None,
    encoding: str | None = None,
    threads: int | None = None,
    cache: bool = True,
    on_skip: SkipCallback | None = None,
) -> Iterator[ScoredFile]:
    """Compute each class token's probability when it is masked, a few files at a time.

    Args:
        paths: C files, directories or `-`. A string with `;`, `{` or a newline that names no file is
            source text.
        model: Any `model` of `load_model`, or its result.
        texts: Source texts, or a mapping from names to texts. These are never taken for paths.
        tokenizer: The tokenizer of a `BertForMaskedLM`.
        threshold: Tokens less probable than this are a file's `surprises`.
        top: The maximum number of a file's `surprises`. Default: no limit.
        screen: With several layers, `False` runs one pass for each token, which is exact and slow.
            By default many tokens share a pass, and the improbable ones are then scored again.
        exclude: See `Checker`.
        html: Also write a report to this `.html` file. Every file is then scored before this returns.
        encoding: The encoding of the files. Default: UTF-8, tolerating invalid bytes.
        threads: The number of CPU threads.
        cache: Whether to reuse and store the scores of files. Texts are never stored.
        on_skip: Called with an `InvalidFileError` for each file that is skipped. Those are also logged.

    Returns:
        An iterator with one result for each file or text.

    Raises:
        UserError: If an argument or the model is invalid, a path is missing, or the only file is unreadable.
    """
    validate_range("threshold", threshold, 0, 1)
    if top is not None:
        validate_range("top", top, 0)
    sources = SourceSet.collect(paths, texts, encoding, [ExcludePatterns(to_list(exclude))])
    predictor = load_model(model, tokenizer, threads=threads)

    def iter_results() -> Iterator[ScoredFile]:
        with open_report(html, "score") as report:

            def record_skipped(error: InvalidFileError) -> None:
                if report:
                    report.skipped.append(error)
                if on_skip:
                    on_skip(error)

            for file in iter_scored_files(
                predictor,
                sources,
                threshold=threshold,
                is_exact=screen is False,
                cache=cache,
                on_skip=record_skipped,
            ):
                if report:
                    report.add_scored_file(file)
                yield replace(file, max_surprise_count=top)

    return iter(list(iter_results())) if html else iter_results()


def open_report(
    path: StrPath | None, command: Literal["check", "score"]
) -> "AbstractContextManager[HtmlReport | None]":
    if path is None:
        return nullcontext()
    from hf_codenet.reporting.html import HtmlReport

    return HtmlReport(expand_path(path), command)
