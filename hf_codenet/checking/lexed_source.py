"""A text's lexemes with their layout, which the model does not see."""

import re
from bisect import bisect_left
from collections import Counter
from functools import cached_property

import numpy as np

from hf_codenet.tokenization.lexer import LineIndex, Span, lex_lexemes, lex_spans
from hf_codenet.tokenization.rules import LINE_SPLICE

BRACKET_PAIRS = {"(": ")", "[": "]", "{": "}"}
_LOGICAL_LINE = re.compile(rf"(?:{LINE_SPLICE}|[^\r\n])*+")
_INDENTATION = re.compile(r"[ \t]*")
_TAB_SIZE = 4


class LexedSource:
    """Everything but the lexemes is computed on first use, since most files have no finding."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lexemes = lex_lexemes(text)

    def __len__(self) -> int:
        return len(self.lexemes)

    def get_lexeme(self, index: int) -> str:
        """Return the empty string beyond either end."""
        return self.lexemes[index] if 0 <= index < len(self.lexemes) else ""

    def get_span(self, index: int) -> Span:
        start, end = self._spans[index].tolist()
        return start, end

    def is_line_start(self, index: int) -> bool:
        """The index after the last lexeme starts a line too."""
        return not 0 < index < len(self) or bool(self.lines[index] != self.lines[index - 1])

    def get_indentation(self, index: int) -> str:
        """Return the white space that starts the line of a lexeme."""
        match = _INDENTATION.match(self.text, self.line_index.start_offsets[self.lines[index] - 1])
        return match[0] if match else ""

    def get_indentation_width(self, index: int) -> int:
        return len(self.get_indentation(index).expandtabs(_TAB_SIZE))

    def get_line_indices(self, line: int) -> range:
        return range(*np.searchsorted(self.lines, [line, line + 1]).tolist())

    def find_opening_bracket(self, index: int, opening: str) -> int | None:
        """Return the innermost `opening` bracket that is still open before `index`."""
        depth = 0
        for candidate in range(index - 1, -1, -1):
            depth += (self.lexemes[candidate] == BRACKET_PAIRS[opening]) - (
                self.lexemes[candidate] == opening
            )
            if depth < 0:
                return candidate
        return None

    def get_directive(self, index: int) -> str:
        """Return the name of the preprocessor directive that contains a lexeme, or the empty string."""
        position = bisect_left(self.directives, index + 1, key=lambda indices: indices.start) - 1
        if position < 0 or index not in self.directives[position]:
            return ""
        return self.get_directive_name(self.directives[position])

    def get_directive_name(self, indices: range) -> str:
        return self.lexemes[indices[1]] if len(indices) > 1 else "#"

    @cached_property
    def directives(self) -> list[range]:
        """The lexeme indices of each preprocessor directive."""
        directives: list[range] = []
        for index in (index for index, lexeme in enumerate(self.lexemes) if lexeme == "#"):
            is_continuation = directives and index in directives[-1]
            if not is_continuation and self.is_line_start(index):
                line = _LOGICAL_LINE.match(self.text, self.get_span(index)[0])
                assert line
                directives.append(range(index, bisect_left(self._spans[:, 0], line.end(), index)))
        return directives

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.lexemes)

    @property
    def has_main(self) -> bool:
        """A file without `main`, such as a header, is a part of a long program however short it is."""
        return "main" in self.counts

    @cached_property
    def first_indices(self) -> dict[str, int]:
        return dict(zip(reversed(self.lexemes), range(len(self) - 1, -1, -1)))

    @cached_property
    def last_indices(self) -> dict[str, int]:
        return dict(zip(self.lexemes, range(len(self))))

    @cached_property
    def line_index(self) -> LineIndex:
        return LineIndex(self.text)

    @cached_property
    def lines(self) -> np.ndarray:
        """The line of each lexeme."""
        return np.searchsorted(self.line_index.start_offsets, self._spans[:, 0], side="right")

    @property
    def end_offsets(self) -> np.ndarray:
        return self._spans[:, 1]

    @cached_property
    def _spans(self) -> np.ndarray:
        return np.fromiter(lex_spans(self.text), np.dtype((np.int64, 2)))
