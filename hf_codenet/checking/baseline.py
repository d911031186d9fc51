"""A baseline: known findings, identified by their file and their line's tokens instead of its number."""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from hf_codenet.checking.findings import Finding
from hf_codenet.errors import UserError
from hf_codenet.files import read_json, validate_format, write_json
from hf_codenet.sources.inputs import SourceText
from hf_codenet.tokenization.lexer import LineIndex, lex_lexemes

BASELINE_FORMAT = 1


class Baseline:
    """Paths are relative to the baseline's directory, so that it works from any working directory."""

    def __init__(self, path: Path, must_exist: bool = True) -> None:
        self._path = path
        if must_exist and not path.exists():
            raise UserError(f"`baseline` ({path}) does not exist; create it with `write_baseline`")
        self._fingerprints = self._read_fingerprints()

    def select_new_findings(self, source: SourceText, findings: list[Finding]) -> list[Finding]:
        """Each entry matches one finding, so a copied line is reported."""
        entry_counts = Counter(self._fingerprints.get(self._to_relative_path(source.path), ()))
        matched_counts: Counter[str] = Counter()
        new_findings = []
        for finding in findings:
            entry_count = entry_counts[finding.fingerprint]
            if matched_counts[finding.fingerprint] < _count_free_entries(entry_count, source, finding.line):
                matched_counts[finding.fingerprint] += 1
            else:
                new_findings.append(finding)
        return new_findings

    def save(self, findings_by_path: Mapping[str, Iterable[Finding]]) -> None:
        """Replace the entries of the checked files, remove those of deleted files, and keep the others."""
        from filelock import FileLock

        with FileLock(self._get_lock_path()):  # pre-commit and `xargs -P` run several processes
            directory = self._path.resolve().parent
            fingerprints = {
                name: entries
                for name, entries in self._read_fingerprints().items()
                if name.startswith("<") or os.path.lexists(directory / name)
            }
            for path, findings in findings_by_path.items():
                fingerprints[self._to_relative_path(path)] = sorted(f.fingerprint for f in findings)
            baseline = {name: entries for name, entries in sorted(fingerprints.items()) if entries}
            write_json(self._path, {"format": BASELINE_FORMAT, "baseline": baseline})

    def _read_fingerprints(self) -> dict[str, list[str]]:
        path = self._path
        if not path.exists():
            return {}
        if not path.is_file():
            raise UserError(f"{path} is not a regular file, so it cannot be a baseline")
        document = read_json(path)
        if not isinstance(document.get("baseline"), dict):
            raise UserError(f"{path} is not a baseline")
        validate_format(path, document, BASELINE_FORMAT)
        for name, entries in document["baseline"].items():
            if not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
                raise UserError(f"{path}: the entry of {name!r} ({entries!r}) must be a list of strings")
        return dict(document["baseline"])

    def _get_lock_path(self) -> Path:
        """The lock stays out of the project, where it would be an untracked file."""
        key = os.fsencode(self._path.resolve()) + os.fsencode(os.path.expanduser("~"))  # noqa: PTH111
        return Path(tempfile.gettempdir(), f"hf-codenet-{hashlib.sha256(key).hexdigest()[:16]}.lock")

    def _to_relative_path(self, path: str) -> str:
        if path.startswith("<"):  # standard input or a text
            return path
        return Path(os.path.relpath(Path(path).resolve(), self._path.resolve().parent)).as_posix()


def _count_free_entries(entry_count: int, source: SourceText, line: int) -> int:
    """Equal lines that a diff leaves unchecked use the entries first, unless this line was only moved."""
    if not (entry_count and source.changes):
        return entry_count
    lexemes = lex_lexemes(LineIndex(source.text).get_text(line))
    kept_count, removed_count = (
        sum(lex_lexemes(text) == lexemes for text in texts)
        for texts in (source.changes.kept_texts, source.changes.removed_texts)
    )
    return max(entry_count - kept_count, min(entry_count, removed_count))
