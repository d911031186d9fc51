"""Findings in the formats that code-review tools read: SARIF 2.1.0 and GitHub workflow commands."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from hf_codenet.checking.findings import CheckResult, Finding
from hf_codenet.constants import VERSION
from hf_codenet.errors import sanitize_line
from hf_codenet.reporting.text import format_check_summary, format_finding_message
from hf_codenet.sources.project import find_repository_root, make_absolute

_RULES = {  # by kind of edit
    "replace": ("wrong-token", "A language model finds this token probably wrong."),
    "insert": ("missing-token", "A language model finds that a token is probably missing here."),
    "delete": ("extra-token", "A language model finds this token probably extra."),
}
_HELP = "A finding can be false. To suppress it, put the comment `hf-codenet: ignore` on its line."


def build_sarif(result: CheckResult) -> dict[str, Any]:
    rules = [
        {
            "id": rule_id,
            "shortDescription": {"text": description},
            "fullDescription": {"text": description},
            "help": {"text": _HELP},
        }
        for rule_id, description in _RULES.values()
    ]
    notifications = [
        {
            "level": "error",
            "message": _build_message(error.reason),
            "locations": [{"physicalLocation": {"artifactLocation": _build_artifact_location(error.path)}}],
        }
        for error in result.skipped
    ]
    run = {
        "tool": {"driver": {"name": "hf-codenet", "version": VERSION, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {"executionSuccessful": not result.skipped, "toolExecutionNotifications": notifications}
        ],
        "results": list(map(_build_sarif_result, result.findings)),
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def format_github_annotations(result: CheckResult) -> str:
    lines = []
    for finding in result.findings:
        path, end_column = (
            _get_workspace_path(finding.path),
            max(_get_end_column(finding) - 1, finding.column),
        )
        properties = (
            f"file={_escape_property(path)},line={finding.line},col={finding.column},endColumn={end_column}"
        )
        # GitHub shows only ten annotations. The others are read in the log, which omits their properties.
        message = sanitize_line(f"{path}:{finding.line}:{finding.column}: {_format_message(finding)}")
        lines.append(f"::warning {properties},title=hf-codenet::{_escape_data(message)}")
    for error in result.skipped:
        properties = f"file={_escape_property(_get_workspace_path(error.path))},title=hf-codenet"
        lines.append(f"::error {properties}::{_escape_data(str(error))}")
    return "\n".join([*lines, format_check_summary(result)])


def _build_sarif_result(finding: Finding) -> dict[str, Any]:
    artifact_location = _build_artifact_location(finding.path)
    region = _build_region(finding.line, finding.column, finding.line, _get_end_column(finding))
    return {
        "ruleId": _RULES[finding.kind][0],
        "level": "warning",
        "rank": round(100 * finding.probability, 2),
        "message": _build_message(_format_message(finding)),
        "locations": [{"physicalLocation": {"artifactLocation": artifact_location, "region": region}}],
        "partialFingerprints": {"lineTokens/v1": finding.fingerprint},
        "fixes": [_build_fix(edit, artifact_location) for edit in (finding, *finding.alternatives)],
    }


def _build_fix(finding: Finding, artifact_location: dict[str, str]) -> dict[str, Any]:
    replacement = {
        "deletedRegion": _build_region(*finding.splice_region),
        "insertedContent": {"text": finding.splice.text},
    }
    return {"artifactChanges": [{"artifactLocation": artifact_location, "replacements": [replacement]}]}


def _build_region(*coordinates: int) -> dict[str, int]:
    return dict(zip(("startLine", "startColumn", "endLine", "endColumn"), coordinates))


def _format_message(finding: Finding) -> str:
    alternatives = (f"or on line {other.line}, {other.message}" for other in finding.alternatives)
    return "; ".join([format_finding_message(finding), *alternatives])


def _build_message(text: str) -> dict[str, str]:
    """SARIF reads braces as placeholders and brackets as links."""
    return {"text": text.translate(str.maketrans({"{": "{{", "}": "}}", "[": "\\[", "]": "\\]"}))}


def _build_artifact_location(name: str) -> dict[str, str]:
    path = _get_workspace_path(name)
    return {"uri": Path(path).as_uri() if Path(path).is_absolute() else quote(path, errors="surrogateescape")}


def _get_workspace_path(name: str) -> str:
    """Return the path from the root of the working directory's repository, or else of the file's own."""
    if name.startswith("<"):  # standard input or a text
        return name
    path = make_absolute(name)
    for candidate in (path, path.resolve()):
        for root in (find_repository_root(Path.cwd()), find_repository_root(candidate), Path.cwd()):
            if root and candidate.is_relative_to(root):
                return candidate.relative_to(root).as_posix()
    return path.as_posix()


def _get_end_column(finding: Finding) -> int:
    return finding.column + len("".join(finding.found.splitlines()[:1]))


def _escape_data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape_data(text).replace(":", "%3A").replace(",", "%2C")
