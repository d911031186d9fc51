"""Each command calls one library function, prints its result, and returns any non-zero exit status."""

import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from hf_codenet.cli.output import print_json, print_patch, print_text
from hf_codenet.cli.parser import replace_parameters_with_flags
from hf_codenet.constants import CONFUSIONS_PLOT_NAME, RUN_MANIFEST_NAME
from hf_codenet.errors import InvalidFileError, UserError, validate_range
from hf_codenet.files import expand_path
from hf_codenet.reporting import text as text_format
from hf_codenet.sources.decoding import STDIN_PATH, read_source
from hf_codenet.tokenization.class_text import TOKEN_FILE_SUFFIX, parse_token_file
from hf_codenet.tokenization.lexer import Token, iter_tokens, lex_class_tokens

logger = logging.getLogger(__name__)

FINDINGS_STATUS = 1
ERROR_STATUS = 2
_C_FILE_NAME = re.compile(r"[^\[<;\n]*\.[chCH]")


def run_train(as_json: bool = False, push_to_hub: str | bool = False, **options: Any) -> None:
    from hf_codenet.workflow.run import train

    if isinstance(push_to_hub, str) and push_to_hub.lower() in ("true", "false"):
        push_to_hub = push_to_hub.lower() == "true"
    if push_to_hub:
        directory_name = expand_path(options.get("output_dir", "hf_codenet")).resolve().name
        options.setdefault("hub_model_id", directory_name if push_to_hub is True else push_to_hub)
    elif "hub_model_id" in options:
        raise UserError("`hub_model_id` needs `push_to_hub`")
    if metrics := train(**options):  # only the first process has any
        _print_result(as_json, metrics, text_format.format_training_summary(metrics))


def run_evaluate(
    as_json: bool = False, model: str | None = None, plot: str | None = None, **options: Any
) -> None:
    from hf_codenet.evaluation.evaluator import evaluate

    if plot and not options.get("all_positions"):
        raise UserError("`plot` needs `all_positions`")
    if plot and not plot.lower().endswith((".png", ".svg", ".pdf")):
        raise UserError(f"`plot` ({plot}) must end in .png, .svg or .pdf")
    result = evaluate(model, **options)
    _print_result(
        as_json, result.to_dict(), f"{result.data}, {text_format.format_evaluation(result.to_dict())}"
    )

    is_run = model is not None and (expand_path(model) / RUN_MANIFEST_NAME).is_file()
    if result.confusions and (plot or is_run):
        from hf_codenet.reporting.plots import plot_confusions

        path = expand_path(plot or Path(str(model), CONFUSIONS_PLOT_NAME))
        try:
            plot_confusions(result.confusions, path)
            logger.info("The confusions are drawn in %s", path)
        except OSError as error:
            if plot:
                raise
            logger.warning("Cannot write %s (%s); `plot` chooses another path.", path, error.strerror)


def run_tokenize(files: list[str], as_json: bool = False, encoding: str | None = None) -> None:
    errors = []

    def iter_sources() -> Iterator[tuple[str, str]]:
        for path in files:
            try:
                yield path, read_source(path, encoding)
            except InvalidFileError as error:
                errors.append(str(error))
                if len(files) > 1:
                    yield path, ""  # an empty line keeps the output aligned with the files

    def iter_file_tokens(path: str, code: str) -> Iterator[Token]:
        is_token_file = path.lower().endswith(TOKEN_FILE_SUFFIX)
        return chain.from_iterable(parse_token_file(path, code)) if is_token_file else iter_tokens(code)

    if as_json:
        print_json(
            {"path": path, "tokens": map(Token.to_dict, iter_file_tokens(path, code))}
            for path, code in iter_sources()
        )
    else:
        for path, code in iter_sources():
            if path.lower().endswith(TOKEN_FILE_SUFFIX):
                print_text(
                    "\n".join(
                        " ".join(token.token for token in line) for line in parse_token_file(path, code)
                    )
                )
            else:
                print_text(" ".join(lex_class_tokens(code)))
    if errors:
        raise UserError("\n".join(errors))


def run_prepare(as_json: bool = False, **options: Any) -> None:
    from hf_codenet.corpus.loading import prepare

    report = prepare(**options)
    _print_result(
        as_json,
        report.to_dict(),
        f"{replace_parameters_with_flags(str(report), 'prepare')}\nSaved in {options['output']}",
    )


def run_fill(
    text: str = STDIN_PATH, as_json: bool = False, encoding: str | None = None, **options: Any
) -> None:
    from hf_codenet.inference.fill_mask import fill

    is_file = text == STDIN_PATH or os.path.isfile(expand_path(text)) or bool(_C_FILE_NAME.fullmatch(text))  # noqa: PTH113
    (result,) = fill(read_source(text, encoding) if is_file else text, **options)
    _print_result(
        as_json, result.to_dict(), text_format.format_fill_result(result, is_file and "at" in options)
    )


def run_check(
    paths: list[str] | None = None,
    as_json: bool = False,
    output_format: str = "text",
    html: str | None = None,
    exit_zero: bool = False,
    diff: str | None = None,
    staged: bool = False,
    write_baseline: str | None = None,
    **options: Any,
) -> int:
    from hf_codenet.checking.checker import Checker
    from hf_codenet.reporting.analysis import open_report
    from hf_codenet.reporting.annotations import build_sarif, format_github_annotations

    if not (paths or staged or diff is not None):
        raise UserError("pass a file or directory to check, or `diff` or `staged`")
    # The report is written last, so that a target which cannot be written loses no finding.
    with open_report(html, "check") as report:
        result = Checker.from_project(**options).check(
            list(map(_to_path, paths or ["."])),
            diff=diff,
            staged=staged,
            write_baseline=write_baseline,
            on_file=report.add_checked_file if report else None,
        )
        if report:
            report.skipped = result.skipped
        if as_json or output_format == "json":
            print_json(result.to_dict())
        elif output_format == "sarif":
            print_json(build_sarif(result))
        elif output_format == "github":
            print_text(format_github_annotations(result))
        elif write_baseline:
            print_text(f"{text_format.format_check_summary(result)} Recorded in {write_baseline}.")
        else:
            print_text(text_format.format_check_result(result))
    if result.skipped:
        return ERROR_STATUS
    return FINDINGS_STATUS if result.findings and not (write_baseline or exit_zero) else 0


def run_score(
    paths: list[str], as_json: bool = False, top: int = 20, html: str | None = None, **options: Any
) -> int:
    from hf_codenet.inference.scoring import ScoredFile, ScoredToken
    from hf_codenet.reporting.analysis import open_report, score
    from hf_codenet.reporting.ranking import Ranking

    validate_range("top", top, 0)
    ranking = Ranking(top)
    skipped: list[InvalidFileError] = []

    def record_file(file: ScoredFile) -> dict[str, Any]:
        ranking.add(file)
        if report:
            report.add_scored_file(file)
        surprises, tokens = map(ScoredToken.to_dict, file.surprises), map(ScoredToken.to_dict, file.tokens())
        return {"path": file.path, "perplexity": file.perplexity, "surprises": surprises, "tokens": tokens}

    def iter_ranking() -> Iterator[dict[str, Any]]:
        yield from (summary.to_dict() for summary in ranking.get_ranked_summaries())

    with open_report(html, "score") as report:
        files = map(record_file, score(list(map(_to_path, paths)), on_skip=skipped.append, **options))
        if as_json:
            print_json(
                {"files": files, "ranking": iter_ranking(), "skipped": map(InvalidFileError.to_dict, skipped)}
            )
        if report or not as_json:
            deque(files, maxlen=0)  # whatever the JSON output did not consume
        if report:
            report.skipped = skipped
        if not as_json:
            print_text(text_format.format_ranking(ranking))
    return ERROR_STATUS if skipped else 0


def run_repair(paths: list[str], as_json: bool = False, **options: Any) -> int:
    from tqdm import tqdm

    from hf_codenet.repairing.results import RepairedFile
    from hf_codenet.reporting.repair_command import repair
    from hf_codenet.reporting.repairs import format_repair_summary, format_repaired_file

    def print_file(file: RepairedFile) -> None:
        with tqdm.external_write_mode():
            print_patch(format_repaired_file(file))

    result = repair(list(map(_to_path, paths)), on_file=None if as_json else print_file, **options)
    _print_result(as_json, result.to_dict(), format_repair_summary(result, "in_place" in options))
    if result.skipped:
        return ERROR_STATUS
    return FINDINGS_STATUS if any(file.status == "failed" for file in result.files) else 0


def run_push(as_json: bool = False, **options: Any) -> None:
    from hf_codenet.publishing.hub import push

    result = push(**options)
    _print_result(as_json, result.to_dict(), text_format.format_push_result(result))


def run_export(model: str, as_json: bool = False) -> None:
    from hf_codenet.publishing.onnx_export import export

    errors = export(model)
    lines = (f"{path}: within {error:.0e} of torch's probabilities" for path, error in errors.items())
    _print_result(as_json, errors, "\n".join(lines))


COMMANDS: dict[str, Callable[..., int | None]] = {
    "train": run_train,
    "evaluate": run_evaluate,
    "tokenize": run_tokenize,
    "prepare": run_prepare,
    "fill": run_fill,
    "check": run_check,
    "repair": run_repair,
    "score": run_score,
    "push": run_push,
    "export": run_export,
}


def _print_result(as_json: bool, document: Any, text: str) -> None:
    if as_json:
        print_json(document)
    else:
        print_text(text)


def _to_path(argument: str) -> str | Path:
    """A `Path` is never taken for source text."""
    return argument if argument == STDIN_PATH else Path(argument)
