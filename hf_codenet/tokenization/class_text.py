"""Recognize text that is already class tokens. Lexing it again would turn `number` into `id`."""

import re
from collections.abc import Iterator

from hf_codenet.errors import UserError
from hf_codenet.tokenization.lexer import LineIndex, Token
from hf_codenet.tokenization.rules import CLASS_NAMES, CLASS_TOKENS

TOKEN_FILE_SUFFIX = ".toks"
_WORD = re.compile(r"\S+")
# A number, or a word such as `x;`, shows that a nearby `id` or `number` is a variable.
_MIXED_WORD = re.compile(r"\w[^\w\s]|[^\w\s]\w|\b\d")


def parse_token_line(line: str, location: str) -> list[str]:
    """Split one line of a token file. Raise `UserError` if it is raw C."""
    tokens, extra_tokens = _split_tokens(line)
    if not _has_enough_class_names(tokens, extra_tokens):
        raise UserError(
            f"{location} looks like raw C, not class tokens (it contains {extra_tokens[0][:40]!r}); "
            "give C files the suffix .c"
        )
    return tokens


def parse_token_file(name: str, text: str) -> Iterator[list[Token]]:
    """Yield the tokens of each non-empty line of a token file, with their locations."""
    line_index = LineIndex(text.replace("\x1a", " "))
    for line in range(1, len(line_index) + 1):
        words = _WORD.finditer(line_index.text, *line_index.get_span(line))
        if tokens := parse_token_line(line_index.get_text(line), f"{name}:{line}"):
            yield [
                Token(token, word[0], *word.span(), *line_index.locate(word.start()))
                for token, word in zip(tokens, words)
            ]


def detect_class_tokens(text: str) -> list[str] | None:
    """Return the tokens of `text` if it is class tokens, or `None` if it is C."""
    if _MIXED_WORD.search(text):
        return None
    tokens, extra_tokens = _split_tokens(text)
    return tokens if _has_enough_class_names(tokens, extra_tokens) else None


def _split_tokens(text: str) -> tuple[list[str], list[str]]:
    """Return all tokens, and those that the class table lacks."""
    tokens = text.split()
    if CLASS_TOKENS.issuperset(tokens):
        return tokens, []
    if "identifier" in tokens:  # the spelling of `id` in IBM's model-experiments
        tokens = ["id" if token == "identifier" else token for token in tokens]
    return tokens, [token for token in tokens if token not in CLASS_TOKENS]


def _has_enough_class_names(tokens: list[str], extra_tokens: list[str]) -> bool:
    """Token files can have a few tokens that the table lacks. Raw C has many, and few class names."""
    return not extra_tokens or len(extra_tokens) <= sum(token in CLASS_NAMES for token in tokens)
