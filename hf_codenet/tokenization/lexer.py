"""Split C source into lexemes and class tokens, with or without their source locations."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, islice
from typing import NamedTuple

from hf_codenet.tokenization.rules import (
    CLASS_TOKENS,
    DIGRAPHS,
    LINE_SPLICE,
    MASK_PATTERN,
    MASK_SPELLINGS,
    MASK_TOKEN,
    RULES,
    SUBSCRIPTED_PATTERN,
    VERBATIM_TOKENS,
)

_SKIPPED = f"(?:{RULES['space']}|{RULES['comment']})*+"
_LEXEME_RULES = {kind: rule for kind, rule in RULES.items() if kind not in ("space", "comment")}
_ANY_LEXEME = "|".join(_LEXEME_RULES.values())
# The first alternative is a fast path for the most frequent lexemes, which start no other lexeme.
_LEXEME = re.compile(rf"{_SKIPPED}([(),;\[\]{{}}]|{_ANY_LEXEME}|\Z)")
_LEXEME_KIND = re.compile("|".join(f"(?P<{kind}>{rule})" for kind, rule in _LEXEME_RULES.items()))
_MASK = re.compile(MASK_PATTERN)
_TEXT_BEFORE_MASK = re.compile(
    rf"{_SKIPPED}(?:(?!{MASK_PATTERN})(?:{SUBSCRIPTED_PATTERN}[\[<]|{_ANY_LEXEME}){_SKIPPED})*+"
)
_LINE_SPLICE = re.compile(LINE_SPLICE)
_LINE_ENDING = re.compile(r"\r\n|\r|\n")
_MAX_EXCERPT_LENGTH = 100

Span = tuple[int, int]


class Token(NamedTuple):
    """A class token, its spelling, its character offsets, and its line and column (counted from 1)."""

    token: str
    spelling: str
    start: int
    end: int
    line: int
    column: int

    def to_dict(self) -> dict[str, str | int]:
        return self._asdict()


class MaskedText(NamedTuple):
    tokens: list[str]  # lexemes, or class tokens if `is_class_text`; each mask is `MASK_TOKEN`
    mask_spans: list[Span]
    is_class_text: bool


class LineIndex:
    """Maps character offsets to lines, for any of the three line endings."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.start_offsets = [0, *(match.end() for match in _LINE_ENDING.finditer(text))]

    def __len__(self) -> int:
        return len(self.start_offsets)

    def locate(self, offset: int) -> tuple[int, int]:
        """Return the line and column of `offset`."""
        line = bisect_right(self.start_offsets, offset)
        return line, offset - self.start_offsets[line - 1] + 1

    def get_span(self, line: int) -> Span:
        """Return the start and end offsets of `line`, including its line ending."""
        end = self.start_offsets[line] if line < len(self) else len(self.text)
        return self.start_offsets[line - 1], end

    def get_text(self, line: int) -> str:
        start, end = self.get_span(line)
        return self.text[start:end].rstrip("\r\n")

    def get_lines(self) -> list[str]:
        return _LINE_ENDING.split(self.text)

    def split_line(self, offset: int) -> tuple[str, str]:
        """Return the text of a line before and from `offset`, each shortened if the line is very long."""
        start, end = self.get_span(self.locate(offset)[0])
        text_before = self.text[max(start, offset - _MAX_EXCERPT_LENGTH) : offset]
        return text_before, self.text[offset : min(end, offset + _MAX_EXCERPT_LENGTH)].rstrip()


def tokenize(code: str) -> list[Token]:
    """Lex C source.

    Args:
        code: The source text. It need not compile.

    Returns:
        One `Token` for each lexeme, in source order. Comments and white space give none.
    """
    return list(iter_tokens(code))


def iter_tokens(code: str, token_indices: Iterable[int] | None = None) -> Iterator[Token]:
    """Yield every token, or only those at the ascending `token_indices`."""
    text, to_source_span = _remove_line_splices(code)
    line_index = LineIndex(code)
    matches = _LEXEME.finditer(text)
    for match in matches if token_indices is None else _select_matches(matches, token_indices):
        if lexeme := match[1]:
            start, end = to_source_span(*match.span(1))
            yield Token(classify_lexeme(lexeme), code[start:end], start, end, *line_index.locate(start))


def lex_spans(code: str) -> list[Span]:
    """Return the offsets of each lexeme in `code`."""
    text, to_source_span = _remove_line_splices(code)
    spans = [match.span(1) for match in _LEXEME.finditer(text) if match[1]]
    return spans if len(text) == len(code) else [to_source_span(*span) for span in spans]


def lex_lexemes(code: str) -> list[str]:
    """Return the spelling of each lexeme, without line splices."""
    return _split_lexemes(_LINE_SPLICE.sub("", code))


def lex_class_tokens(code: str) -> list[str]:
    return list(map(classify_lexeme, lex_lexemes(code)))


@lru_cache(maxsize=1 << 14)
def classify_lexeme(lexeme: str) -> str:
    """Return the class token of one lexeme."""
    if lexeme in VERBATIM_TOKENS:
        return lexeme
    match = _LEXEME_KIND.match(lexeme)
    kind = match.lastgroup if match else None
    return DIGRAPHS[lexeme] if kind == "digraph" else kind or lexeme


def iter_comments(code: str) -> Iterator[Span]:
    """Yield the span of each comment."""
    text, to_source_span = _remove_line_splices(code)
    comment = re.compile(RULES["comment"])
    for match in _LEXEME.finditer(text):
        for comment_match in comment.finditer(text, match.start(), match.start(1)):
            yield to_source_span(*comment_match.span())


def is_class_text(code: str, extra_tokens: Collection[str] = ()) -> bool:
    """Return whether `code` has only class tokens, masks and `extra_tokens`, between white space."""
    return all(word in extra_tokens or word in MASK_SPELLINGS for word in set(code.split()) - CLASS_TOKENS)


def scan_masked_text(
    code: str, extra_tokens: Collection[str] = (), allow_class_text: bool = True
) -> MaskedText:
    """Lex a text that can contain masks. A text of only class tokens and `extra_tokens` is not lexed."""
    if allow_class_text and is_class_text(code, extra_tokens):
        words = code.split()
        mask_spans = [match.span() for match in _MASK.finditer(code) if _is_whole_word(match)]
        return MaskedText(
            [MASK_TOKEN if word in MASK_SPELLINGS else word for word in words], mask_spans, True
        )

    text, to_source_span = _remove_line_splices(code)
    lexemes: list[str] = []
    mask_spans = []
    offset = 0
    while _MASK.search(text, offset) and (prefix := _TEXT_BEFORE_MASK.match(text, offset)):
        if not (mask := _MASK.match(text, prefix.end())):
            break
        lexemes += [*_split_lexemes(prefix[0]), MASK_TOKEN]
        mask_spans.append(to_source_span(*mask.span()))
        offset = mask.end()
    return MaskedText(lexemes + _split_lexemes(text[offset:]), mask_spans, False)


def _is_whole_word(match: re.Match[str]) -> bool:
    with_neighbors = match.string[max(match.start() - 1, 0) : match.end() + 1]
    return with_neighbors.strip() == match[0]


def _split_lexemes(text: str) -> list[str]:
    return list(filter(None, _LEXEME.findall(text)))


def _select_matches(matches: Iterator[re.Match[str]], indices: Iterable[int]) -> Iterator[re.Match[str]]:
    next_index = 0
    for index in indices:
        yield next(islice(matches, index - next_index, None))
        next_index = index + 1


def _remove_line_splices(code: str) -> tuple[str, Callable[[int, int], Span]]:
    """Return the text without line splices, and a function that maps its spans to spans of `code`."""
    splices = list(_LINE_SPLICE.finditer(code))
    removed_lengths = [0, *accumulate(len(splice[0]) for splice in splices)]
    splice_offsets = [splice.start() - removed for splice, removed in zip(splices, removed_lengths)]

    def to_source_span(start: int, end: int) -> Span:
        return (
            start + removed_lengths[bisect_right(splice_offsets, start)],
            end + removed_lengths[bisect_right(splice_offsets, end - 1)],
        )

    return _LINE_SPLICE.sub("", code), to_source_span
