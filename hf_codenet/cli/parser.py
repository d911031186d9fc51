"""The flags. One that is not given is omitted, so that each default is defined only in its function."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, _SubParsersAction
from dataclasses import fields
from functools import cache
from typing import Any, Literal, NoReturn, get_args, get_origin

from hf_codenet.configuration import PRESETS, RuntimeConfig, TrainingConfig, get_setting_names
from hf_codenet.constants import VERSION, TokenizationName, pretrained_path
from hf_codenet.errors import replace_control_characters

OUTPUT_FORMATS = ("text", "json", "sarif", "github")
_DATA_HELP = "codenet, sample, a directory, an archive, a table, a URL, or a Hub id with --column"
_BOOLEANS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)


class _Parser(ArgumentParser):
    commands: "_SubParsersAction[_Parser]"

    def error(self, message: str) -> NoReturn:
        self.exit(2, replace_control_characters(f"error: {message} (see {self.prog} --help)\n"))

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Also accept flags with underscores, as `TrainingArguments` spells them."""
        dashed_arguments = []
        for argument in args:
            name, separator, value = argument.partition("=")
            is_flag = name.startswith("--") and name[2:].replace("-", "_").isidentifier()
            dashed_arguments.append(format_flag(name[2:]) + separator + value if is_flag else argument)
        return super().parse_args(dashed_arguments, namespace)


def format_flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def replace_parameters_with_flags(message: str, command: str) -> str:
    """Replace each parameter name in backticks with the command's flag, if it has one."""
    usage = build_parser().commands.choices[command].format_usage() if "`" in message else ""
    flags = set(re.findall(r"--[\w-]+", usage))
    return re.sub(
        r"`(\w+)`",
        lambda match: format_flag(match[1]) if format_flag(match[1]) in flags else match[0],
        message,
    )


@cache
def build_parser() -> _Parser:
    root = _Parser(prog="hf-codenet", description="A small, fast masked language model for C.")
    root.add_argument("--version", action="version", version=f"hf-codenet {VERSION}")
    root.commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, description: str) -> ArgumentParser:
        parser = root.commands.add_parser(
            name, help=description, description=description, argument_default=SUPPRESS
        )
        parser.add_argument("--json", action="store_true", dest="as_json", help="print one JSON document")
        return parser

    _add_train_flags(add_command("train", "Train a model, then evaluate it on the test split."))
    _add_evaluate_flags(add_command("evaluate", "Measure top-1 and top-5 accuracy."))
    _add_tokenize_flags(add_command("tokenize", "Print a line of class tokens for each C file."))
    _add_prepare_flags(add_command("prepare", "Turn C sources into a corpus with splits."))
    _add_fill_flags(add_command("fill", "Fill each [mask] in C source."))
    _add_check_flags(add_command("check", "Report tokens that are probably wrong, missing or extra."))
    _add_repair_flags(add_command("repair", "Find edits with which a program compiles and passes its tests."))
    _add_score_flags(
        add_command("score", "List the least probable class tokens, and each file's perplexity.")
    )
    _add_push_flags(add_command("push", "Upload a model to the Hub."))
    export = add_command("export", "Write ONNX graphs, with which fill, check and score start without torch.")
    export.add_argument("--model", required=True, help="a model directory")
    return root


def _add_train_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", help=f"{_DATA_HELP} (default: codenet)")
    parser.add_argument("--output-dir", help="a new directory (default: runs/PRESET)")
    parser.add_argument("--preset", choices=PRESETS, help="default: tuned, or continue with --from-model")
    parser.add_argument(
        "--from-model",
        nargs="?",
        const=pretrained_path(),
        help="a model to continue (alone: the shipped one)",
    )
    parser.add_argument("--resume", action="store_true", help="continue from the latest valid checkpoint")
    _add_boolean_flag(parser, ["test"], "evaluate on the test split (default: True)")
    parser.add_argument("--license", help="the licence of the weights, for the model card (default: none)")
    parser.add_argument("--data-name", help="the model card's name for the data")
    parser.add_argument("--data-license", help="the licence of the data, for the model card")
    parser.add_argument(
        "--push-to-hub", nargs="?", const=True, metavar="REPO_ID", help="push the finished model"
    )
    parser.add_argument(
        "--hub-model-id", metavar="REPO_ID", help="the repository (default: the directory's name)"
    )
    _add_publishing_flags(parser)
    _add_reader_flags(parser)
    settings = _add_config_flags(parser, TrainingConfig, "settings (defaults are the tuned preset's)")
    for precision in ("bf16", "fp16"):
        _add_boolean_flag(settings, [precision], f"--precision {precision}")
    settings.add_argument(
        "--per-device-train-batch-size", type=int, metavar="N", help="--batch-size per micro-batch"
    )
    _add_config_flags(parser, RuntimeConfig, "runtime (these can change on --resume)")


def _add_evaluate_flags(parser: ArgumentParser) -> None:
    _add_model_flags(parser)
    parser.add_argument("--data", help=f"{_DATA_HELP} (default: what the model's run recorded)")
    parser.add_argument(
        "--split", help="train, validation, test or all (default: test, or all of unseen, unsplit data)"
    )
    parser.add_argument(
        "--tokenization", choices=get_args(TokenizationName), help="default: the run's, or else class"
    )
    parser.add_argument("--seed", type=int, help="for the drawn positions (default: 0)")
    parser.add_argument("--draws", type=int, help="positions drawn in each program (default: 1)")
    parser.add_argument("--all-positions", action="store_true", help="mask every token in turn")
    parser.add_argument(
        "--match-context", action="store_true", help="add context matching to a lexeme model, as fill does"
    )
    parser.add_argument(
        "--compare-to", metavar="MODEL", help="any masked language model, on the same positions"
    )
    parser.add_argument(
        "--plot", help="where --all-positions draws confusions (default: in the run's directory)"
    )
    _add_reader_flags(parser)


def _add_tokenize_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a C file, a .toks file, or - for standard input"
    )
    _add_encoding_flag(parser)


def _add_prepare_flags(parser: ArgumentParser) -> None:
    parser.add_argument("source", help=_DATA_HELP)
    parser.add_argument("--output", required=True, help="a new or empty directory")
    parser.add_argument(
        "--tokenization",
        choices=get_args(TokenizationName),
        help="lexeme also keeps the source (default: class)",
    )
    parser.add_argument(
        "--split-by",
        choices=("group", "within"),
        help="hold out complete problems or directories (default), or files",
    )
    parser.add_argument(
        "--test-size", type=float, help="the expected fraction in the test split (default: 0.1)"
    )
    parser.add_argument("--seed", type=int, help="for the split (default: 0)")
    _add_reader_flags(parser)


def _add_fill_flags(parser: ArgumentParser) -> None:
    parser.add_argument("text", nargs="?", help="C source, a file, or - for standard input (the default)")
    parser.add_argument("--top-k", type=int, help="candidates to show for each mask (default: 5)")
    parser.add_argument(
        "--no-match-context",
        action="store_false",
        dest="match_context",
        help="use the model alone, without similar passages elsewhere in the text",
    )
    parser.add_argument(
        "--tokenization",
        choices=get_args(TokenizationName),
        help="lexeme reads the text as C (default: detected)",
    )
    parser.add_argument(
        "--at",
        action="append",
        type=_parse_location,
        metavar="LINE:COL",
        help="mask the token there; repeatable",
    )
    _add_model_flags(parser)
    _add_encoding_flag(parser)


def _add_check_flags(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 without findings, 1 with findings, 2 after an error."
    _add_source_flags(parser, path_count="*")
    _add_cache_flag(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="report findings with at least this probability (default: the model's own)",
    )
    parser.add_argument(
        "--top-per-file",
        type=int,
        metavar="N",
        help="report each file's N most probable findings instead",
    )
    parser.add_argument(
        "--diff", metavar="REVISION", help="check only the lines changed since the merge base with this"
    )
    parser.add_argument("--staged", action="store_true", help="check only the lines that are staged in git")
    parser.add_argument("--exit-zero", action="store_true", help="exit with status 0 even with findings")
    parser.add_argument("--baseline", metavar="FILE", help="hide the findings that this file records")
    parser.add_argument(
        "--write-baseline", metavar="FILE", help="record the findings in this file, and exit with status 0"
    )
    parser.add_argument(
        "--no-gitignore", action="store_false", dest="gitignore", help="also check files that git ignores"
    )
    parser.add_argument("--format", choices=OUTPUT_FORMATS, dest="output_format", help="default: text")


def _add_repair_flags(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 if every file passes or was repaired, 1 if not, 2 after an error."
    _add_source_flags(parser)
    parser.add_argument("--tests", metavar="DIRECTORY", help="input and output files, such as 1.in and 1.out")
    parser.add_argument("--compiler", metavar="COMMAND", help="gcc or clang, with any flags (default: cc)")
    parser.add_argument("--max-attempts", type=int, metavar="N", help="for each file (default: 1000)")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for each file (default: 28)")
    parser.add_argument(
        "--test-timeout", type=float, metavar="SECONDS", help="CPU time of one test (default: 2)"
    )
    parser.add_argument("--in-place", action="store_true", help="write each repair to its file")
    parser.add_argument(
        "--no-sandbox", action="store_false", dest="sandbox", help="give the programs your files and network"
    )


def _add_score_flags(parser: ArgumentParser) -> None:
    _add_source_flags(parser)
    _add_cache_flag(parser)
    parser.add_argument("--threshold", type=float, help="report tokens less probable than this")
    parser.add_argument(
        "--no-screen", action="store_false", dest="screen", help="one pass per token: exact, and slow"
    )
    parser.add_argument(
        "--top", type=int, help="the maximum number of tokens and files to list (default: 20)"
    )


def _add_push_flags(parser: ArgumentParser) -> None:
    parser.add_argument("repo_id", help="NAME or OWNER/NAME")
    parser.add_argument("--model", help="the model directory (required)")
    parser.add_argument("--dry-run", action="store_true", help="only show what would be added and deleted")
    _add_publishing_flags(parser)


def _add_cache_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-cache", action="store_false", dest="cache", help="neither read nor store results"
    )


def _add_source_flags(parser: ArgumentParser, path_count: str = "+") -> None:
    parser.add_argument(
        "paths", nargs=path_count, metavar="PATH", help="a C file, a directory, or - for standard input"
    )
    parser.add_argument(
        "--exclude",
        action="append",
        metavar="PATTERN",
        help="leave out files, as a gitignore line does; repeatable",
    )
    parser.add_argument("--html", metavar="FILE", help="also write a report that shows the source")
    _add_model_flags(parser)
    _add_encoding_flag(parser)


def _add_model_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help="a directory or Hub id (default: the shipped model)")
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: one for each core)")


def _add_encoding_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", help="of the input files (default: UTF-8, tolerating invalid bytes)")


def _add_reader_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--column", help="the table column that contains the code (default: code)")
    parser.add_argument("--group-column", help="the table column that names the problem (default: problem)")
    parser.add_argument("--glob", help="the files to read as C, such as '*.txt' (default: .c and .h)")
    parser.add_argument("--config", help="the config of a Hub data set")
    parser.add_argument("--revision", help="the revision of a Hub data set")
    _add_encoding_flag(parser)


def _add_publishing_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--public", action="store_true", help="allow a public repository on the Hub")
    parser.add_argument(
        "--allow-extra-tokens",
        action="store_true",
        help="allow uploading a vocabulary with words from your data",
    )


def _add_config_flags(parser: ArgumentParser, config_class: type, title: str) -> Any:
    group = parser.add_argument_group(title)
    for setting in fields(config_class):
        names = get_setting_names(setting)
        help_text = setting.metadata["help"] + (
            "" if setting.default is None else f" (default: {setting.default})"
        )
        if setting.type is bool:
            _add_boolean_flag(group, names, help_text)
        elif get_origin(setting.type) is Literal:
            group.add_argument(*map(format_flag, names), choices=get_args(setting.type), help=help_text)
        else:
            value_type: Any = next(iter(get_args(setting.type)), setting.type)
            metavar = {int: "N", float: "X", str: "TEXT"}[value_type]
            group.add_argument(*map(format_flag, names), type=value_type, metavar=metavar, help=help_text)
    return group


def _add_boolean_flag(parser: Any, names: list[str], help_text: str) -> None:
    """Accept `--flag`, `--no-flag` and, as `TrainingArguments` does, `--flag False`."""
    parser.add_argument(
        *map(format_flag, names), nargs="?", const=True, type=_parse_boolean, metavar="BOOL", help=help_text
    )
    parser.add_argument(format_flag(f"no_{names[0]}"), action="store_false", dest=names[0])


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ArgumentTypeError(f"{text!r} is not true or false")
    return _BOOLEANS[text.lower()]


def _parse_location(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch("([0-9]+):([0-9]+)", text)):
        raise ArgumentTypeError(f"{text!r} is not LINE:COL, such as 12:5")
    return int(match[1]), int(match[2])
