"""A version of a program: the submitted text with some edits, all located in that text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hf_codenet.checking.edits import Edit, Splice, build_edit
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.tokenization.lexer import LineIndex


class Change(NamedTuple):
    """Replace `removed_count` lexemes from `lexeme_index` with `text`."""

    lexeme_index: int
    removed_count: int
    text: str


class Candidate(NamedTuple):
    """Changes that are tried together. `cost` is about the negative logarithm of their probability."""

    cost: float
    changes: Sequence[Change | Edit]
    is_message: bool = False  # whether it changes only how results are printed


@dataclass(frozen=True)
class Version:
    original: LineIndex
    edits: tuple[Edit, ...] = ()  # in source order

    @cached_property
    def text(self) -> str:
        segments, offset = [], 0
        for start, end, text in (edit.splice for edit in self.edits):
            segments += [self.original.text[offset:start], text]
            offset = end
        return "".join(segments) + self.original.text[offset:]

    @cached_property
    def source(self) -> LexedSource:
        return LexedSource(self.text)

    def apply_candidate(self, candidate: Candidate) -> "Version | None":
        """Return `None` if the candidate edits a part of an earlier edit."""
        new_edits = [c if isinstance(c, Edit) else build_edit(self.source, *c) for c in candidate.changes]
        version = self
        for edit in sorted(new_edits, key=lambda edit: edit.splice)[::-1]:  # earlier offsets then stay valid
            if (edits := version._merge_edit(edit)) is None:
                return None
            version = Version(self.original, edits)
        return version

    def remove_edit(self, index: int) -> "Version":
        return Version(self.original, self.edits[:index] + self.edits[index + 1 :])

    def _merge_edit(self, edit: Edit) -> tuple[Edit, ...] | None:
        shift = 0  # from offsets in the original to offsets in this version
        for index, earlier in enumerate(self.edits):
            start = earlier.splice.start + shift
            end = start + len(earlier.splice.text)
            if edit.splice.end <= start:
                return (*self.edits[:index], self._relocate(edit, shift), *self.edits[index:])
            if edit.splice.start < end:
                if not (earlier.kind == edit.kind == "replace" and edit.splice[:2] == (start, end)):
                    return None
                merged = replace(
                    earlier, expected=edit.expected, splice=earlier.splice._replace(text=edit.splice.text)
                )
                return (*self.edits[:index], merged, *self.edits[index + 1 :])
            shift = end - earlier.splice.end
        return (*self.edits, self._relocate(edit, shift))

    def _relocate(self, edit: Edit, shift: int) -> Edit:
        start, (splice_start, splice_end, text) = max(edit.start - shift, 0), edit.splice
        line, column = self.original.locate(start)
        splice = Splice(splice_start - shift, splice_end - shift, text)
        return replace(
            edit, line=line, column=column, start=start, end=start + len(edit.found), splice=splice
        )
