"""Put lexemes into C text without merging them with their neighbours."""

from collections.abc import Iterable
from itertools import pairwise

from hf_codenet.tokenization.lexer import lex_lexemes


def replace_spans(source: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    """Apply ascending (start, end, text) replacements, adding a space where two tokens would merge."""
    segments, offset = [], 0
    for start, end, text in replacements:
        segments += [source[offset:start], text]
        offset = end
    segments = [segment for segment in (*segments, source[offset:]) if segment]
    joined = segments[:1]
    for left, right in pairwise(segments):
        joined.append(" " + right if would_merge(left[-1], right[0]) else right)
    return "".join(joined)


def would_merge(left: str, right: str) -> bool:
    """Return whether two adjacent characters of different lexemes would be lexed as one, or as a comment."""
    if not (left.strip() and right.strip()) or left in "\"'":
        return False
    return len(lex_lexemes(left + right)) < 2 and bool(lex_lexemes(left) and lex_lexemes(right))
