"""Summarize scored files one at a time."""

import heapq
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hf_codenet.inference.scoring import ScoredFile, ScoredToken
from hf_codenet.tokenization.lexer import LineIndex


class FlaggedToken(NamedTuple):
    path: str
    token: ScoredToken
    text_before: str  # the source line up to the token
    text_from_token: str


class FileSummary(NamedTuple):
    path: str
    perplexity: float | None
    token_count: int
    unknown_count: int
    flagged_count: int

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "perplexity": self.perplexity,
            "tokens": self.token_count,
            "unknown": self.unknown_count,
            "surprises": self.flagged_count,
        }


@dataclass
class Ranking:
    """The `limit` least probable tokens, and a summary of every file."""

    limit: int
    flagged_tokens: list[FlaggedToken] = field(default_factory=list)
    summaries: list[FileSummary] = field(default_factory=list)

    def add(self, file: ScoredFile) -> None:
        self.summaries.append(
            FileSummary(file.path, file.perplexity, file.token_count, file.unknown_count, len(file.surprises))
        )
        if file.surprises:
            line_index = LineIndex(file.source)
            self.flagged_tokens += [
                FlaggedToken(file.path, token, *line_index.split_line(token.start))
                for token in file.surprises[: self.limit]
            ]
            self.flagged_tokens = heapq.nsmallest(
                self.limit, self.flagged_tokens, lambda entry: entry.token.probability or 0
            )

    def get_ranked_summaries(self) -> list[FileSummary]:
        return sorted(self.summaries, key=lambda summary: -(summary.perplexity or 0))
