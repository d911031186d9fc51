"""The lines that `check` reports on: changed ones, without those that a comment suppresses."""

import re

import numpy as np

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.sources.changes import LineChanges
from hf_codenet.tokenization.lexer import iter_comments

_SUPPRESSION = re.compile(r"hf-codenet:\s*ignore(-next-line|-file)?(?![\w-])")


class LineSelection:
    def __init__(self, source: LexedSource, changes: LineChanges | None) -> None:
        self._source = source
        self._is_selected: np.ndarray | None = None  # by line number; `None` selects every line
        has_suppression = _SUPPRESSION.search(source.text)
        if changes is None and not has_suppression:
            return
        self._is_selected = np.full(len(source.line_index) + 2, changes is None)
        for lines in changes.added_lines if changes else ():
            self._is_selected[lines.start : lines.stop] = True
        for start, end in iter_comments(source.text) if has_suppression else ():
            if match := _SUPPRESSION.search(source.text, start, end):
                first_line, last_line = (source.line_index.locate(offset)[0] for offset in (start, end - 1))
                line = last_line + 1 if match[1] == "-next-line" else first_line
                self._is_selected[slice(None) if match[1] == "-file" else line] = False

    def __contains__(self, line: int) -> bool:
        return self._is_selected is None or bool(self._is_selected[line])

    def select_lexemes(self) -> np.ndarray:
        """Return a mask of the selected lexemes, and of those before them, which predict their gaps."""
        if self._is_selected is None:
            return np.ones(len(self._source), bool)
        is_selected = self._is_selected[self._source.lines]
        is_selected[:-1] |= is_selected[1:].copy()
        return is_selected
