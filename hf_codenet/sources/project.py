"""Find the root of the project or repository that contains a path."""

import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from hf_codenet.constants import StrPath
from hf_codenet.errors import UserError

_SETTINGS_NAME = "hf-codenet.toml"
_TABLE_NAME = "hf-codenet"


class SettingsFile(NamedTuple):
    path: Path
    settings: dict[str, Any]


def make_absolute(path: StrPath) -> Path:
    """Unlike `Path.resolve`, keep the names of links, by which a project refers to its files."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def find_repository_root(path: Path) -> Path | None:
    """Return the nearest of the absolute `path` and its parents that is the top of a git working tree."""
    return next(
        (candidate for candidate in (path, *path.parents) if os.path.lexists(candidate / ".git")), None
    )


def find_settings_file(directory: Path) -> SettingsFile | None:
    """Return the nearest settings, between the absolute `directory` and its repository's root."""
    repository_root = find_repository_root(directory)
    for candidate in (directory, *directory.parents):
        for path in (candidate / _SETTINGS_NAME, candidate / "pyproject.toml"):
            if path.is_file() and (settings := _read_settings(path)) is not None:
                return SettingsFile(path, settings)
        if candidate == repository_root:
            break
    return None


def find_project_root(path: Path) -> Path:
    """Return the directory of the settings, or else the repository's root, or else the working directory.

    A `path` outside all three is its own root.
    """
    directory = path if path.is_dir() else path.parent
    if settings_file := find_settings_file(directory):
        return settings_file.path.parent
    return find_repository_root(directory) or (Path.cwd() if path.is_relative_to(Path.cwd()) else directory)


def _read_settings(path: Path) -> dict[str, Any] | None:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error
    tools = document.pop("tool", {})
    if not isinstance(tools, dict):
        raise UserError(f"{path}: tool ({tools!r}) must be a table")
    settings = tools.get(_TABLE_NAME)
    if not isinstance(settings, dict | None):
        raise UserError(f"{path}: tool.{_TABLE_NAME} ({settings!r}) must be a table")
    return document | (settings or {}) if path.name == _SETTINGS_NAME else settings
