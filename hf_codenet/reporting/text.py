"""Results as text for a terminal. The caller removes control characters."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hf_codenet.errors import sanitize_line
from hf_codenet.tokenization.lexer import LineIndex

if TYPE_CHECKING:
    from hf_codenet.checking.edits import Edit
    from hf_codenet.checking.findings import CheckResult, Finding
    from hf_codenet.inference.fill_mask import FillMaskResult
    from hf_codenet.publishing.hub import PushResult
    from hf_codenet.reporting.ranking import Ranking

_MAX_TABLE_ROWS = 20
_CONTEXT_LINE_COUNT = 2


def format_training_summary(metrics: Mapping[str, Any]) -> str:
    training, validation = metrics["training"], metrics["validation"]
    lines = [f"Trained {training['steps']:,} steps in {training['seconds']:,.0f} s ({training['hardware']})."]
    if validation:
        lines.append(f"validation: top-1 {validation['top1']:.2%}, top-5 {validation['top5']:.2%}")
    if metrics["test"]:
        lines.append(format_evaluation(metrics["test"]))
    return "\n".join(lines)


def format_evaluation(result: Mapping[str, Any]) -> str:
    """Format the dictionary form of an `EvaluationResult`."""
    is_lexeme = result.get("tokenization") == "lexeme"
    templates = [
        "{split}: {positions:,} positions in {programs:,} programs"
        + (", exact spelling" if is_lexeme else ", class tokens ({cut:,} truncated to {max_length} tokens)")
        + (", with context matching" if result.get("match_context") else ""),
        "  top-1     {top1:7.2%}  (95% interval {top1_low:.2%} to {top1_high:.2%})",
        "  top-5     {top5:7.2%}  (95% interval {top5_low:.2%} to {top5_high:.2%})",
        "  baseline  {baseline:7.2%}  (always predicting {baseline_token!r})",
    ]
    if is_lexeme:
        templates.append("  class     {class_top1:7.2%}  (top-1 of the class token)")
    templates.append("  expected calibration error {calibration_error:.2%}")
    if result.get("excluded"):
        templates.append("  excluded {excluded:,} programs that were in the training data or have no lexemes")
    if result.get("has_training_record") is False:
        templates.append("  the training record is missing, so this figure can include training programs")
    lines = [template.format(**result) for template in templates]
    for heading, key in (("kind", "by_kind"), ("token", "by_token")):
        if rows := list(result.get(key, {}).items())[:_MAX_TABLE_ROWS]:
            lines += ["", f"  {heading:<16}{'count':>10}{'top-1':>9}"]
            lines += [f"  {name:<16}{row['count']:>10,}{row['top1']:>9.1%}" for name, row in rows]
    if comparison := result.get("comparison"):
        templates = [
            "",
            "beside {model}, on the {positions:,} positions that both can predict:",
            "  this model   {top1:7.2%}  ({seconds_per_position:.2g} s per position)",
            "  that model   {other_top1:7.2%}  ({other_seconds_per_position:.2g} s per position)",
            "  difference   {difference:+7.2%}  "
            "(95% interval {difference_low:+.2%} to {difference_high:+.2%})",
        ]
        lines += [template.format(**comparison) for template in templates]
    return "\n".join(lines)


def format_fill_result(result: "FillMaskResult", only_context: bool) -> str:
    """Show the filled text, or with `only_context` the numbered lines around each answer."""
    lines = _format_context(result) if only_context else [re.sub(r"\r\n?", "\n", result.text).rstrip("\n")]
    lines.append("")
    for mask in result.blanks:
        candidates = "  ".join(
            f"{candidate.spelling} {candidate.probability:.1%}" for candidate in mask.candidates
        )
        lines.append(sanitize_line(f"{mask.line}:{mask.column}  {candidates}"))
    return "\n".join(lines)


def format_ranking(ranking: "Ranking") -> str:
    lines = []
    for path, token, text_before, text_from_token in ranking.flagged_tokens:
        lines.append(
            f"{path}:{token.line}:{token.column}: found {token.token}, expected {token.expected}"
            f" (probability {token.probability:.0e} against {token.expected_probability:.2f})"
        )
        lines += _format_source_line(token.line, text_before, text_from_token, ["^"])
    flagged_count = sum(summary.flagged_count for summary in ranking.summaries)
    lines += [f"Surprising tokens: {flagged_count:,}, of which {len(ranking.flagged_tokens):,} shown.", ""]
    lines.append("perplexity   tokens  unknown  surprises  file")
    for summary in ranking.get_ranked_summaries()[: ranking.limit]:
        perplexity = "-" if summary.perplexity is None else f"{summary.perplexity:.3f}"
        counts = f"{summary.token_count:>8,} {summary.unknown_count:>8,} {summary.flagged_count:>10,}"
        lines.append(f"{perplexity:>10} {counts}  {summary.path}")
    if len(ranking.summaries) > ranking.limit:
        lines.append(f"... and {len(ranking.summaries) - ranking.limit:,} more files")
    return "\n".join(map(sanitize_line, lines))


def format_finding_message(finding: "Finding") -> str:
    return f"{finding.message} ({format_error_probability(finding)})"


def format_error_probability(finding: "Finding") -> str:
    percentage = f"{min(finding.probability, 0.999):.1%}"  # rounding must not claim certainty
    return f"{percentage} likely to be wrong" if finding.kind == "replace" else f"{percentage} likely"


def format_check_result(result: "CheckResult") -> str:
    lines = []
    for finding in result.findings:
        for entry, label in ((finding, "warning:"), *((other, "note: or") for other in finding.alternatives)):
            offset = entry.source_line_offset
            lines.append(f"{entry.path}:{entry.line}:{entry.column}: {label} {format_finding_message(entry)}")
            lines += format_edit(entry, entry.source_line[:offset], entry.source_line[offset:])
    return "\n".join(map(sanitize_line, [*lines, format_check_summary(result)]))


def format_edit(edit: "Edit", text_before: str, text_from_token: str) -> list[str]:
    """Return the source line, a caret under the edit, and any new text under the caret."""
    underline = "^" + "~" * (_get_display_width(text_from_token[: len(edit.found)]) - 1)
    markers = [underline, edit.expected.strip()] if edit.expected else [underline]
    return _format_source_line(edit.line, text_before, text_from_token, markers)


def format_check_summary(result: "CheckResult") -> str:
    summary = f"{format_count(len(result.findings), 'finding')} in {format_count(result.file_count, 'file')}"
    if result.baselined_count:
        summary += f"; {result.baselined_count:,} more in the baseline"
    if result.skipped:
        summary += f"; {format_count(len(result.skipped), 'file')} skipped"
    return summary + "."


def format_push_result(result: "PushResult") -> str:
    action = "Pushed" if result.url else "Would push"
    visibility = {True: "public", False: "private", None: "visibility unknown"}[result.public]
    lines = [f"{action} {result.source_directory} to {result.repo_id} ({visibility}):"]
    lines += [f"  {name}" for name in result.files]
    lines += [
        f"  {name} ({'deleted' if result.url else 'would be deleted'})" for name in result.deleted_files
    ]
    return "\n".join(map(sanitize_line, [*lines, result.url] if result.url else lines))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_context(result: "FillMaskResult") -> list[str]:
    line_index = LineIndex(result.text.rstrip("\r\n"))
    offsets = range(-_CONTEXT_LINE_COUNT, _CONTEXT_LINE_COUNT + 1)
    line_numbers = {mask.line + offset for mask in result.blanks for offset in offsets}
    lines: list[str] = []
    for line in sorted(line_numbers.intersection(range(1, len(line_index) + 1))):
        if lines and line - 1 not in line_numbers:
            lines.append(f"{'...':>6} |")
        lines.append(f"{line:>6} | {line_index.get_text(line)}".rstrip())
    return lines


def _format_source_line(line: int, text_before: str, text_from_token: str, markers: list[str]) -> list[str]:
    """Return the source line, then each marker on its own line, aligned under the token."""
    indent = "".join(
        "\t" if character == "\t" else " " * _get_display_width(character) for character in text_before
    )
    return [
        f"{line:>6} | {text_before}{text_from_token}",
        *(f"{'':>6} | {indent}{marker}" for marker in markers),
    ]


def _get_display_width(text: str) -> int:
    if text.isascii():  # most lines then need no import
        return len(text)
    from wcwidth import wcswidth

    return max(wcswidth(sanitize_line(text).replace("\t", " ")), 0)
