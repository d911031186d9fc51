"""Read the settings of `check` from `hf-codenet.toml` or `pyproject.toml`."""

import logging
from pathlib import Path
from typing import Any

from hf_codenet.errors import UserError, sanitize_line
from hf_codenet.sources.exclusion import ExcludePatterns
from hf_codenet.sources.project import find_settings_file

logger = logging.getLogger(__name__)

_SETTING_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "threshold": ("a number", (int, float)),
    "top-per-file": ("an integer", (int,)),
    "exclude": ("a list of strings", (list,)),
    "gitignore": ("true or false", (bool,)),
    "baseline": ("a string", (str,)),
    "model": ("a string", (str,)),
    "encoding": ("a string", (str,)),
    "threads": ("an integer", (int,)),
    "cache": ("true or false", (bool,)),
}


def load_project_settings(
    directory: Path, overrides: dict[str, Any]
) -> tuple[dict[str, Any], ExcludePatterns]:
    """Return the keywords of `Checker`, from the nearest settings and `overrides`, and the patterns."""
    settings_file = find_settings_file(directory)
    if settings_file is None:
        return overrides, ExcludePatterns([])
    path, settings = settings_file
    for key, value in settings.items():
        _validate_setting(path, key, value)
    options = {key.replace("-", "_"): value for key, value in settings.items()}
    patterns = ExcludePatterns(options.pop("exclude", []), path.parent)
    if "threshold" in overrides:
        options.pop("top_per_file", None)
    if "baseline" in options:
        options["baseline"] = path.parent / options["baseline"]
    if "model" in options and "model" not in overrides:
        options["model"] = _locate_local_model(path, options["model"])
    return options | overrides, patterns


def _validate_setting(path: Path, key: str, value: Any) -> None:
    if key not in _SETTING_TYPES:
        raise UserError(f"{path}: unknown setting {key!r}; the settings are {', '.join(_SETTING_TYPES)}")
    description, types = _SETTING_TYPES[key]
    items = value if isinstance(value, list) else []
    if type(value) not in types or not all(isinstance(item, str) for item in items):
        raise UserError(f"{path}: {key} ({value!r}) must be {description}")


def _locate_local_model(path: Path, name: str) -> Path:
    """A cloned repository must not be able to start a download."""
    directory = path.parent / name
    if not directory.is_dir():
        raise UserError(f"{path}: model ({name!r}) is not a local directory; pass a Hub id as `model`")
    logger.info("%s", sanitize_line(f"Using the model {directory}, from {path}."))
    return directory
