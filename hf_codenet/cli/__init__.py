"""The `hf-codenet` command."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from hf_codenet.cli.commands import COMMANDS, ERROR_STATUS
from hf_codenet.cli.parser import build_parser, replace_parameters_with_flags
from hf_codenet.errors import TrainingInterrupted, UserError, replace_control_characters, require_full_install


class _MessageHandler(logging.Handler):
    """Writes log messages to stderr, with flags for parameter names and no control characters."""

    def __init__(self, command: str) -> None:
        super().__init__()
        self._command = command

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None:
            message = replace_parameters_with_flags(record.getMessage(), self._command)
            with suppress(OSError):  # after its launcher is killed, a worker must still save a checkpoint
                print(replace_control_characters(message), file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command, and exit with its status unless that is 0."""
    options = vars(build_parser().parse_args(sys.argv[1:] if argv is None else argv))
    command = options.pop("command")
    # These libraries show progress bars for loads that take milliseconds here.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("hf_codenet"), _MessageHandler(command)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with require_full_install(command):
            status = COMMANDS[command](**options)
    except (UserError, OSError, MemoryError) as error:
        logger.error("error: %s", str(error) or "out of memory")
        status = ERROR_STATUS
    except KeyboardInterrupt as interruption:
        logger.error("%s", interruption)
        status = 128 + (
            interruption.signal_number if isinstance(interruption, TrainingInterrupted) else signal.SIGINT
        )
    finally:
        logger.removeHandler(handler)
    if status:
        sys.exit(status)
