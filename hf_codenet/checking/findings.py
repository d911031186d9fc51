"""The results of `check`."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from hf_codenet.checking.edits import Edit, Splice
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.ranking import RankedProposal
from hf_codenet.errors import InvalidFileError
from hf_codenet.tokenization.lexer import lex_lexemes


@dataclass(frozen=True)
class Finding(Edit):
    """An edit that a file probably needs."""

    path: str
    probability: float  # that the token is wrong, extra or missing
    expected_probability: float  # that `expected` is the correct token
    alternatives: tuple["Finding", ...]  # less probable findings that this edit would remove
    source_line: str = field(repr=False)  # shortened around the token if it is very long
    source_line_offset: int = field(repr=False)  # of the token in `source_line`
    splice_region: tuple[int, int, int, int] = field(repr=False)  # its first and last line and column

    @classmethod
    def from_ranked_proposal(cls, path: str, source: LexedSource, entry: RankedProposal) -> "Finding":
        proposal, line_index = entry.proposal, source.line_index
        edit = proposal.to_edit(source)
        text_before, text_from_token = line_index.split_line(edit.start)
        choice_probability = proposal.choices[0].probability if proposal.kind == "replace" else 1
        return cls(
            **vars(edit),
            path=path,
            probability=entry.probability,
            expected_probability=entry.probability * choice_probability,
            alternatives=tuple(cls.from_ranked_proposal(path, source, other) for other in entry.alternatives),
            source_line=text_before + text_from_token,
            source_line_offset=len(text_before),
            splice_region=(*line_index.locate(edit.splice.start), *line_index.locate(edit.splice.end)),
        )

    @property
    def fingerprint(self) -> str:
        """A hash of the line's tokens and the position among them, which survives moving the line."""
        offset = self.source_line_offset
        marker = "\0" if self.kind == "replace" else f"\0{self.kind}"
        tokens = [*lex_lexemes(self.source_line[:offset]), marker, *lex_lexemes(self.source_line[offset:])]
        return hashlib.sha256("\n".join(tokens).encode(errors="replace")).hexdigest()[:16]

    def to_dict(self) -> dict[str, Any]:
        document = {"path": self.path, **super().to_dict(), "probability": self.probability}
        if self.alternatives:
            document["alternatives"] = [alternative.to_dict() for alternative in self.alternatives]
        return document


@dataclass(frozen=True)
class CheckedFile:
    path: str
    source: str = field(repr=False)
    findings: list[Finding]


@dataclass(frozen=True)
class CheckResult:
    findings: list[Finding]  # most probable first
    skipped: list[InvalidFileError]
    file_count: int
    baselined_count: int  # findings hidden by the baseline

    def to_dict(self) -> dict[str, Any]:
        return {
            "findings": [finding.to_dict() for finding in self.findings],
            "skipped": [error.to_dict() for error in self.skipped],
        }


def serialize_findings(findings: list[Finding]) -> bytes:
    return json.dumps(list(map(asdict, findings))).encode()


def deserialize_findings(data: bytes, path: str) -> list[Finding]:
    """The stored findings can be those of another file with the same content."""

    def build_finding(stored: dict[str, Any]) -> Finding:
        stored |= {name: tuple(stored[name]) for name in ("alternatives", "splice_region")}
        stored |= {"path": path, "splice": Splice(*stored["splice"])}
        return Finding(**stored)

    return list(json.loads(data, object_hook=build_finding))
