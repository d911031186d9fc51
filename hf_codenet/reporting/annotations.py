"""Findings in the formats that code-review tools read: SARIF 2.1.0 and GitHub workflow commands."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from hf_codenet.constants import VERSION
from hf_codenet.inference.findings import CheckResult, Finding
from hf_codenet.reporting.text import format_check_summary, format_finding_message

_RULE_ID = "wrong-token"


def build_sarif(result: CheckResult) -> dict[str, Any]:
    rule = {"id": _RULE_ID, "shortDescription": {"text": "A language model finds this token probably wrong."}}
    notifications = [
        {
            "level": "error",
            "message": _build_message(error.reason),
            "locations": [{"physicalLocation": {"artifactLocation": _build_artifact_location(error.path)}}],
        }
        for error in result.skipped
    ]
    run = {
        "tool": {"driver": {"name": "hf-codenet", "version": VERSION, "rules": [rule]}},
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
        location = f"line={finding.line},col={finding.column},endColumn={_get_end_column(finding) - 1}"
        properties = f"file={_escape_property(_get_workspace_path(finding.path))},{location},title=hf-codenet"
        lines.append(f"::warning {properties}::{_escape_data(format_finding_message(finding))}")
    for error in result.skipped:
        properties = f"file={_escape_property(_get_workspace_path(error.path))},title=hf-codenet"
        lines.append(f"::error {properties}::{_escape_data(error.reason)}")
    return "\n".join([*lines, format_check_summary(result)])


def _build_sarif_result(finding: Finding) -> dict[str, Any]:
    artifact_location = _build_artifact_location(finding.path)
    region = {"startLine": finding.line, "startColumn": finding.column, "endColumn": _get_end_column(finding)}
    replacement = {"deletedRegion": region, "insertedContent": {"text": finding.expected}}
    return {
        "ruleId": _RULE_ID,
        "level": "warning",
        "rank": round(100 * finding.probability, 2),
        "message": _build_message(format_finding_message(finding)),
        "locations": [{"physicalLocation": {"artifactLocation": artifact_location, "region": region}}],
        "partialFingerprints": {"lineTokens/v1": finding.fingerprint},
        "fixes": [
            {"artifactChanges": [{"artifactLocation": artifact_location, "replacements": [replacement]}]}
        ],
    }


def _build_message(text: str) -> dict[str, str]:
    """SARIF reads braces as placeholders and brackets as links."""
    return {"text": text.translate(str.maketrans({"{": "{{", "}": "}}", "[": "\\[", "]": "\\]"}))}


def _build_artifact_location(name: str) -> dict[str, str]:
    path = _get_workspace_path(name)
    return {"uri": Path(path).as_uri() if Path(path).is_absolute() else quote(path, errors="surrogateescape")}


def _get_workspace_path(name: str) -> str:
    path = Path(name)
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def _get_end_column(finding: Finding) -> int:
    return finding.column + len(finding.found.splitlines()[0])


def _escape_data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape_data(text).replace(":", "%3A").replace(",", "%2C")
