"""Encode the rows of a corpus as token ids."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_codenet.corpus.rows import LEXEME_SEPARATOR
from hf_codenet.corpus.tables import LEXEMES_COLUMN
from hf_codenet.tokenization.schemes import (
    Tokenization,
)
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.vocabulary import Vocabulary

_BATCH_SIZE = 2_000


def count_tokens(table: pa.Table) -> Counter[str]:
    counts: Counter[str] = Counter()
    for batch in table.to_batches(_BATCH_SIZE):
        value_counts = pc.split_pattern(batch["text"], " ").flatten().value_counts()
        counts.update(
            dict(zip(value_counts.field("values").to_pylist(), value_counts.field("counts").to_pylist()))
        )
    return counts


def encode_rows(table: pa.Table, vocabulary: Vocabulary, tokenization: Tokenization) -> TokenSequences:
    """Return one sequence for each row. A row without lexemes stays class tokens."""

    def iter_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in table.to_batches(_BATCH_SIZE):
            ids, lengths = _encode_column(batch["text"], " ", vocabulary.encode_tokens)
            if tokenization.has_spellings:
                lexemes = batch[LEXEMES_COLUMN]
                has_lexemes = np.repeat(lexemes.is_valid().to_numpy(zero_copy_only=False), lengths)
                ids[has_lexemes], _ = _encode_column(
                    lexemes.drop_null(), LEXEME_SEPARATOR, vocabulary.encode_lexemes
                )
            yield ids, lengths

    dtype = np.int32 if tokenization.has_spellings else np.min_scalar_type(len(vocabulary)).type
    return TokenSequences.from_batches(iter_batches(), dtype)


def _encode_column(
    column: pa.Array, separator: str, encode: Callable[[list[str]], list[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat ids and the row lengths. Each distinct token is encoded once."""
    token_lists = pc.split_pattern(column, separator)
    tokens = token_lists.flatten().dictionary_encode()
    distinct_ids = np.array(encode(tokens.dictionary.to_pylist()), np.int32)
    return distinct_ids[tokens.indices.to_numpy()], token_lists.value_lengths().to_numpy()
