"""Convert between a `Vocabulary` and a stock fast tokenizer, in memory or on disk."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from hf_codenet.constants import TOKENIZER_CONFIG_NAME, TOKENIZER_NAME, TokenizationName
from hf_codenet.errors import UserError, validate_range
from hf_codenet.files import read_json, write_json, write_text
from hf_codenet.tokenization.class_text import detect_class_tokens
from hf_codenet.tokenization.lexer import lex_class_tokens, lex_lexemes
from hf_codenet.tokenization.normalizer import TOKEN_SEPARATOR, build_normalizer
from hf_codenet.tokenization.rules import MASK_TOKEN, PAD_TOKEN, UNK_TOKEN
from hf_codenet.tokenization.schemes import (
    get_tokenization,
)
from hf_codenet.tokenization.slots import SLOT_CLASS_TOKENS
from hf_codenet.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

_SPECIAL_TOKENS = {"pad_token": PAD_TOKEN, "unk_token": UNK_TOKEN, "mask_token": MASK_TOKEN}
PORTABLE_TOKENIZER_CLASS = "PreTrainedTokenizerFast"  # the name that transformers 4 and 5 both load


def build_tokenizer(
    texts: Iterable[str] = (),
    *,
    vocab_size: int = 1024,
    model_max_length: int = 256,
    tokenization: TokenizationName = "class",
) -> "PreTrainedTokenizerFast":
    """Build a WordLevel tokenizer that reads both raw C and class tokens.

    Args:
        texts: Programs, each as C or as class tokens. A lexeme tokenizer ignores them.
        vocab_size: The maximum size of a class-token vocabulary, special tokens included.
        model_max_length: The length for `truncation=True`.
        tokenization: `"class"`, or `"lexeme"` for the fixed lexeme table.

    Returns:
        A stock tokenizer. Ids are `[PAD]`, `[UNK]`, tokens by descending frequency, then `[mask]`.

    Raises:
        UserError: If an argument is invalid, or `texts` contains no token.

    Example:
        >>> build_tokenizer(["int x = 1;"]).tokenize("int total = 42;")
        ['int', 'id', '=', 'number', ';']
    """
    validate_range("vocab_size", vocab_size, 4)

    def count_tokens() -> Counter[str]:
        counts: Counter[str] = Counter()
        for text in [texts] if isinstance(texts, str) else texts:
            counts.update(detect_class_tokens(text) or lex_class_tokens(text))
        if not counts:
            raise UserError("`texts` contains no token")
        return counts

    vocabulary = get_tokenization(tokenization).build_vocabulary(count_tokens, vocab_size)
    return convert_to_tokenizer(vocabulary, model_max_length)


def encode_lexemes(tokenizer: "PreTrainedTokenizerBase", texts: Iterable[str]) -> list[list[int]]:
    """Encode C for training a lexeme model with identifier slots.

    Args:
        tokenizer: A lexeme tokenizer.
        texts: C source texts, or one.

    Returns:
        The `input_ids` of each text. Unlike `tokenizer(text)`, they give each name or literal outside the
        vocabulary its own id of 2**30 or more, which `DataCollatorForCodeMLM` replaces with a slot.
    """
    vocabulary = extract_vocabulary(tokenizer)
    return [
        vocabulary.encode_lexemes(lex_lexemes(text))
        for text in ([texts] if isinstance(texts, str) else texts)
    ]


def convert_to_tokenizer(vocabulary: Vocabulary, model_max_length: int) -> "PreTrainedTokenizerFast":
    from transformers import PreTrainedTokenizerFast

    backend = _build_backend_tokenizer(vocabulary)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **_build_tokenizer_config(model_max_length))


def save_tokenizer(vocabulary: Vocabulary, directory: Path, model_max_length: int) -> None:
    write_text(directory / TOKENIZER_NAME, _build_backend_tokenizer(vocabulary).to_str(pretty=True))
    config = {"tokenizer_class": PORTABLE_TOKENIZER_CLASS, **_build_tokenizer_config(model_max_length)}
    write_json(directory / TOKENIZER_CONFIG_NAME, config)


def make_tokenizer_portable(directory: Path) -> None:
    """Name a class that transformers 4 and 5 both have, in place of the one that `save_pretrained` wrote."""
    path = directory / TOKENIZER_CONFIG_NAME
    config = read_json(path) if path.is_file() else {}
    if config.get("tokenizer_class") in ("TokenizersBackend", "LexemeTokenizer"):
        write_json(path, config | {"tokenizer_class": PORTABLE_TOKENIZER_CLASS})


def extract_vocabulary(tokenizer: "PreTrainedTokenizerBase") -> Vocabulary:
    """Return the vocabulary of a fast tokenizer in memory."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"`tokenizer` must be a fast tokenizer, not {type(tokenizer).__name__}")
    return _read_vocabulary(tokenizer.backend_tokenizer, tokenizer.special_tokens_map, "`tokenizer`")


def load_vocabulary(directory: Path) -> Vocabulary:
    path = directory / TOKENIZER_NAME
    config = read_json(directory / TOKENIZER_CONFIG_NAME)
    try:
        backend = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises no narrower type
        raise UserError(f"{path} is damaged: {error}") from error
    return _read_vocabulary(backend, config, f"the tokenizer in {directory}")


def _read_vocabulary(backend: Tokenizer, config: Mapping[str, Any], description: str) -> Vocabulary:
    token_to_id = backend.get_vocab()
    role_ids = []
    for role in _SPECIAL_TOKENS:
        token = config.get(role)
        token = token["content"] if isinstance(token, dict) else token
        if token not in token_to_id:
            raise UserError(f"{description} has no {role}")
        role_ids.append(token_to_id[token])
    pad_token_id, unk_token_id, mask_token_id = role_ids

    id_to_token = {token_id: token for token, token_id in token_to_id.items()}
    tokens = tuple(id_to_token.get(token_id, UNK_TOKEN) for token_id in range(max(id_to_token) + 1))
    added_special_ids = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
    encoding = backend.encode(tokens[mask_token_id])
    framed_ids = [token_id for token_id, is_real in zip(encoding.ids, encoding.attention_mask) if is_real]
    mask_index = framed_ids.index(mask_token_id) if mask_token_id in framed_ids else 0
    return Vocabulary(
        tokens,
        pad_token_id,
        unk_token_id,
        mask_token_id,
        special_token_ids=frozenset(added_special_ids.union(role_ids)),
        prefix_ids=tuple(framed_ids[:mask_index]),
        suffix_ids=tuple(framed_ids[mask_index + 1 :]),
    )


def _build_backend_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    token_to_id = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    backend = Tokenizer(models.WordLevel(token_to_id, "id" if "id" in token_to_id else UNK_TOKEN))
    backend.normalizer = build_normalizer(vocabulary.token_to_id, vocabulary.extra_tokens)
    backend.pre_tokenizer = pre_tokenizers.Split(TOKEN_SEPARATOR, behavior="removed")
    # Matched after normalization; otherwise `dp[mask]` and `buf[PAD]` would lose their subscripts.
    backend.add_special_tokens(
        [AddedToken(token, normalized=True, special=True) for token in _SPECIAL_TOKENS.values()]
    )
    slots_to_classes = [
        decoders.Replace(Regex(rf"\A<{class_token}\d+>\z"), class_token)
        for class_token in dict.fromkeys(SLOT_CLASS_TOKENS)
    ]
    join_with_spaces = decoders.WordPiece(prefix=TOKEN_SEPARATOR, cleanup=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace(TOKEN_SEPARATOR, ""), *slots_to_classes, join_with_spaces]
    )
    return backend


def _build_tokenizer_config(model_max_length: int) -> dict[str, Any]:
    return {
        **_SPECIAL_TOKENS,
        "model_max_length": model_max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
