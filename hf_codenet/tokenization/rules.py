"""The one table of lexical rules. Each pattern means the same in Python's `re` and in Oniguruma.

Every repetition is possessive and every lexeme may be unterminated, so matching takes linear time.
"""

import json
import re
from collections.abc import Iterable

from hf_codenet.constants import DATA_DIRECTORY

PAD_TOKEN = "[PAD]"
UNK_TOKEN = "[UNK]"
MASK_TOKEN = "[mask]"
MASK_SPELLINGS = (MASK_TOKEN, "[MASK]", "<mask>")

_TOKEN_GROUPS = json.loads((DATA_DIRECTORY / "token-classes.json").read_bytes())
_WORDS = _TOKEN_GROUPS["keywords"] + _TOKEN_GROUPS["functions"] + _TOKEN_GROUPS["names"]
_PUNCTUATORS = _TOKEN_GROUPS["punctuators"] + _TOKEN_GROUPS["preprocessor"]
KEYWORDS = frozenset(_TOKEN_GROUPS["keywords"])
C_KEYWORDS = frozenset(
    re.findall(
        r"\w+",
        "auto break case char const continue default do double else enum extern float for goto if inline int "
        "long register restrict return short signed sizeof static struct switch typedef union unsigned void "
        "volatile while",
    )
)  # in C, the other keywords of C++ are names
CLASS_NAMES = frozenset(_TOKEN_GROUPS["classes"])
VERBATIM_TOKENS = frozenset(_WORDS + _PUNCTUATORS)  # lexemes that are their own class token
CLASS_TOKENS = VERBATIM_TOKENS | CLASS_NAMES
DIGRAPHS = {"<:": "[", ":>": "]", "<%": "{", "%>": "}", "%:": "#", "%:%:": "##"}


def build_alternation(words: Iterable[str]) -> str:
    """Return a pattern that matches the longest of `words`."""
    return "|".join(map(re.escape, sorted(words, key=lambda word: (-len(word), word)))) or "(?!)"


# White space, byte-order marks, and characters with no meaning in C, such as Ctrl-Z.
_IGNORED_CHARACTERS = r"\x00-\x20@`\x7f" + "\x85\xa0\u1680\u2000-\u200f\u2028\u2029\u202f\u205f\u3000\ufeff"
# Everything except those and punctuation, since UTF-8 identifiers are legal.
_LETTER = rf"[^{_IGNORED_CHARACTERS}!-#%-/:-?\[\\\]^{{-~]"
_UNIVERSAL_CHARACTER_NAME = r"\\(?:u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})"
_IDENTIFIER = rf"(?![0-9])(?:{_LETTER}++|{_UNIVERSAL_CHARACTER_NAME})++"
_ENCODING_PREFIX = "(?:u8|[uUL])?"
LINE_SPLICE = r"\\[ \t]*+(?:\r\n|\r|\n)"  # as in gcc, trailing spaces do not break a splice


def _build_quoted_pattern(quote: str) -> str:
    return rf"{_ENCODING_PREFIX}{quote}(?:[^{quote}\\\r\n]++|\\[^\r\n]?)*+{quote}?"


def _build_raw_string_pattern(delimiter: str) -> str:
    # The two regex dialects share no named backreference, so any delimiter closes a delimited string.
    return rf'{_ENCODING_PREFIX}R"{delimiter}\((?:[^)]++|\)(?!{delimiter}"))*+(?:\){delimiter}")?'


_REST_OF_HEADER_NAME = r"(?<=[0-9A-Za-z_]//)[0-9A-Za-z_/-]{1,64}\.h>"  # `<a//b.h>` contains no comment
# At any offset in a text without line splices, the first rule that matches gives the next lexeme.
RULES = {
    "space": rf"(?:[{_IGNORED_CHARACTERS}]++|(?!{_UNIVERSAL_CHARACTER_NAME})\\)++",
    "comment": rf"//(?!{_REST_OF_HEADER_NAME})[^\r\n]*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/)?",
    "string": "|".join(
        [
            _build_quoted_pattern('"'),
            _build_raw_string_pattern(""),
            _build_raw_string_pattern("[0-9A-Za-z_*=+~|-]{1,16}"),
        ]
    ),
    "character": _build_quoted_pattern("'"),
    "id": _IDENTIFIER,
    "number": (
        r"0[xX](?:[pP][+-]|[0-9A-Za-z_]|\.(?!\.\.)|'(?=[0-9A-Fa-f]))*+"
        r"|\.?[0-9](?:[eE][+-]|[0-9A-Za-z_]|\.(?!\.\.)|'(?=[0-9]))*+"
    ),
    "digraph": build_alternation(DIGRAPHS),
    "operator": r"<<=?|>>=?|->|\+\+|--|&&|\|\||[<>=]=|[-+*/%&|^!]=?|~",
    "punctuator": build_alternation(_PUNCTUATORS),
}

# Special tokens count only in text for `fill` or the stock tokenizer, never in a plain C file.
MASK_PATTERN = build_alternation(MASK_SPELLINGS)
SPECIAL_TOKEN_PATTERN = build_alternation([*MASK_SPELLINGS, UNK_TOKEN, PAD_TOKEN])
# `dp[mask]` is a subscript: a special token cannot directly follow these lexemes.
SUBSCRIPTED_PATTERN = rf"(?:{_IDENTIFIER}|[\])])(?={SPECIAL_TOKEN_PATTERN})"
