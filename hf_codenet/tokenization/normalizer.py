"""The lexer as a chain of `tokenizers` normalizers, so that the stock pipeline reads raw C.

One pass appends a terminator to every lexeme, and later passes rewrite single lexemes. The result has one
token per line. Identifiers are not rewritten, because the WordLevel model maps unknown words to `id`: that
preserves their offsets, and lets `tokenizer.add_tokens` add one.
"""

from collections.abc import Collection

from tokenizers import Regex, normalizers

from hf_codenet.tokenization.lexer import classify_lexeme
from hf_codenet.tokenization.rules import (
    CLASS_NAMES,
    CLASS_TOKENS,
    DIGRAPHS,
    LINE_SPLICE,
    MASK_SPELLINGS,
    MASK_TOKEN,
    RULES,
    SPECIAL_TOKEN_PATTERN,
    SUBSCRIPTED_PATTERN,
    UNK_TOKEN,
    build_alternation,
)

TOKEN_SEPARATOR = "\n"

# Markers are control characters, which the first pass removes from the input.
_TERMINATOR = "\x01"
_VERBATIM_MARKER = "\x02"  # precedes the terminator in a text that is already class tokens
_FIRST_CHARACTER_MARKER = "\x03"

_START = f"(?<![^{_TERMINATOR}])"
_END = f"(?={_TERMINATOR})"
_START_IN_C = f"{_START}(?![^{_TERMINATOR}{_VERBATIM_MARKER}]*+{_VERBATIM_MARKER})"
_SPACE_CHARACTERS = r"\s\x1c-\x1f"  # as `str.split` defines them
_SKIPPED = f"(?:{RULES['space']}|{RULES['comment']})"
_MASK_ALIASES = build_alternation(set(MASK_SPELLINGS) - {MASK_TOKEN})

_Replacement = tuple[str, str]


def build_normalizer(tokens: Collection[str], extra_tokens: Collection[str]) -> normalizers.Normalizer:
    """Build the normalizer for a vocabulary of `tokens`. `extra_tokens` can occur in class-token text."""
    replacements = [
        (f"[{_TERMINATOR}-{_FIRST_CHARACTER_MARKER}]", "\x7f"),
        *_terminate_class_tokens(extra_tokens),
        *_terminate_lexemes(),
        (f"{_START}(?:{_MASK_ALIASES})(?={_VERBATIM_MARKER}?{_TERMINATOR})", MASK_TOKEN),
        *_replace_with_class_tokens(tokens),
        (_VERBATIM_MARKER, ""),
        _replace_unknown_class_tokens(CLASS_TOKENS.difference(tokens)),
        # An added token is normalized too. With a separator on both sides it matches only whole identifiers.
        (f"{_START}(?={RULES['id']})", TOKEN_SEPARATOR),
        # A special token must normalize to itself, or `convert_ids_to_tokens` would show the separator.
        (rf"\A(?:{SPECIAL_TOKEN_PATTERN})\K{_TERMINATOR}\z", ""),
        (_TERMINATOR, TOKEN_SEPARATOR),
    ]
    return normalizers.Sequence([normalizers.Replace(Regex(regex), text) for regex, text in replacements])


def _match_each(condition: str, unit: str) -> str:
    r"""Match the empty string after each consecutive `unit`, if `condition` holds at the start of the text.

    `\G` is the end of the previous match, and `\K` drops what was matched so far.
    """
    return rf"\G(?:(?!\A)|{condition})(?:{unit})\K"


def _terminate_class_tokens(extra_tokens: Collection[str]) -> list[_Replacement]:
    spaces, non_space = f"[{_SPACE_CHARACTERS}]*+", f"[^{_SPACE_CHARACTERS}]"
    token = (
        f"(?:{build_alternation(CLASS_TOKENS.union(extra_tokens))}|{SPECIAL_TOKEN_PATTERN})(?!{non_space})"
    )
    is_class_text = rf"(?=(?:{spaces}{token})*+{spaces}\z)"
    return [
        (_match_each(is_class_text, f"{spaces}{non_space}++"), _VERBATIM_MARKER + _TERMINATOR),
        (f"{_START}[{_SPACE_CHARACTERS}]++", ""),
    ]


def _terminate_lexemes() -> list[_Replacement]:
    is_unterminated = f"(?![^{_TERMINATOR}]*+{_TERMINATOR})"
    # A subscript's bracket is first kept with its operand, so that it cannot start a special token.
    lexeme = "|".join([rf"{SUBSCRIPTED_PATTERN}[\[<]", SPECIAL_TOKEN_PATTERN, *RULES.values()])
    return [
        (LINE_SPLICE, ""),
        (_match_each(is_unterminated, f"{_SKIPPED}*+(?:{lexeme})"), _TERMINATOR),
        (f"{_START_IN_C}{_SKIPPED}++", ""),
        (rf"{_START_IN_C}(?:{RULES['id']}|[\])])\K(?=[\[<]{_TERMINATOR})", _TERMINATOR),
    ]


def _replace_with_class_tokens(tokens: Collection[str]) -> list[_Replacement]:
    replacements = [
        (f"{_START_IN_C}{build_alternation([digraph])}{_END}", punctuator)
        for digraph, punctuator in DIGRAPHS.items()
    ]
    variables_named_as_classes = build_alternation(CLASS_NAMES - {"id", "operator"})
    replacements += _replace_lexeme(f"(?=(?:{variables_named_as_classes}){_END})", "id")
    for kind in ("string", "character", "number", "operator"):
        known = build_alternation(token for token in tokens if classify_lexeme(token) == kind)
        replacements += _replace_lexeme(f"(?={RULES[kind]})(?!(?:{known}){_END})", kind)
    return replacements


def _replace_lexeme(condition: str, token: str) -> list[_Replacement]:
    """Replace the first character separately: a replacement keeps only its last character's offset."""
    return [
        (f"{_START_IN_C}{condition}[^{_TERMINATOR}]", _FIRST_CHARACTER_MARKER),
        (f"(?<={_FIRST_CHARACTER_MARKER})[^{_TERMINATOR}]*+", token[1:]),
        (_FIRST_CHARACTER_MARKER, token[0]),
    ]


def _replace_unknown_class_tokens(unknown_tokens: Collection[str]) -> _Replacement:
    # A text of one token is exempt: as the content of an added token, it would capture every [UNK].
    is_only_token = rf"\A[^{_TERMINATOR}]*+{_TERMINATOR}\z"
    return f"{_START}(?!{is_only_token})(?:{build_alternation(unknown_tokens)}){_END}", UNK_TOKEN
