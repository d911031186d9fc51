"""Exceptions for invalid input. Messages put parameter names in backticks, which the CLI turns into flags."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

# C0 and C1 controls other than tab and newline, and the bidirectional overrides.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FULL_INSTALL_MODULES = frozenset(
    {"accelerate", "datasets", "evaluate", "matplotlib", "onnx", "onnxscript", "pandas", "pyarrow"}
    | {"requests", "torch", "transformers", "urllib3"}
)


def replace_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret with U+FFFD."""
    return _CONTROL_CHARACTER.sub("\ufffd", text)


def sanitize_line(text: str) -> str:
    """Like `replace_control_characters`, for text that must stay on one line, such as a file name."""
    return replace_control_characters(text).replace("\n", "\ufffd")


class UserError(Exception):
    """Invalid argument or input data. The CLI prints the message and exits with status 2."""

    def __str__(self) -> str:
        return replace_control_characters(super().__str__())


class InvalidFileError(UserError):
    """One unusable file or row. Functions that read many files report it and continue."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return sanitize_line(f"{self.path}: {self.reason}")

    def to_dict(self) -> dict[str, str]:
        return {"path": self.path, "reason": self.reason}


class NoHeldOutDataError(UserError):
    """The model was trained on every program that was to be evaluated."""


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training. A checkpoint has been saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def require_full_install(subject: str) -> Iterator[None]:
    """Turn the import error of a library that the light install lacks into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _FULL_INSTALL_MODULES:
            raise
        raise UserError(
            f"{subject} needs torch, transformers and datasets, which the light install lacks (no module "
            f"{error.name}); to add them, run `pip install .` in a clone, or `pip install git+URL`"
        ) from error


def validate_choice(parameter: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"`{parameter}` ({value!r}) must be one of {', '.join(choices)}")


def validate_range(parameter: str, value: float, minimum: float, maximum: float = float("inf")) -> None:
    """Raise `UserError` unless `value` is finite and within the inclusive bounds."""
    if not (minimum <= value <= maximum and value < float("inf")):
        bounds = f"at least {minimum}" if maximum == float("inf") else f"between {minimum} and {maximum}"
        raise UserError(f"`{parameter}` ({value}) must be {bounds}")
