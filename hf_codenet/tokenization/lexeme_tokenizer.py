"""The stock fast tokenizer, plus the slots that its normalizers cannot number."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding
from transformers import BatchEncoding, PreTrainedTokenizerFast

from hf_codenet.constants import StrPath
from hf_codenet.tokenization.lexer import is_class_text
from hf_codenet.tokenization.schemes import LEXEME_TOKENIZATION
from hf_codenet.tokenization.slots import SLOT_CLASS_TOKENS, compute_extended_id
from hf_codenet.tokenization.tokenizer import extract_vocabulary, make_tokenizer_portable
from hf_codenet.tokenization.vocabulary import Vocabulary


class LexemeTokenizer(PreTrainedTokenizerFast):
    """A lexeme model's tokenizer that tells names apart, for fine-tuning with any Hugging Face model.

    The stock tokenizer gives every name outside the vocabulary the id of `id`. This one gives each such name,
    number or string a slot. Slots are deterministic, and are numbered anew in each row, after truncation; the
    two texts of a pair share them. A saved directory is stock, and loads without this class.

    Example:
        >>> tokenizer = LexemeTokenizer.from_pretrained(pretrained_path())
        >>> tokenizer.tokenize("left_sum - right_sum")
        ['<id0>', '-', '<id1>']
    """

    def tokenize(
        self, text: str, pair: str | None = None, add_special_tokens: bool = False, **kwargs: Any
    ) -> list[str]:
        input_ids = self._encode_plus(text, pair, add_special_tokens=add_special_tokens, **kwargs)[
            "input_ids"
        ]
        return list(self.convert_ids_to_tokens(input_ids))

    def save_pretrained(self, save_directory: StrPath, *args: Any, **kwargs: Any) -> Any:
        self.backend_tokenizer.no_truncation()  # each call sets these, and they would be saved
        self.backend_tokenizer.no_padding()
        paths = super().save_pretrained(save_directory, *args, **kwargs)
        make_tokenizer_portable(Path(save_directory))
        return paths

    def _encode_plus(self, text: Any, text_pair: Any = None, **kwargs: Any) -> BatchEncoding:
        return_tensors, has_words = kwargs.pop("return_tensors", None), kwargs.get("is_split_into_words")
        is_batched = not isinstance(text, str) and not (has_words and text and isinstance(text[0], str))
        texts, pairs = (text, text_pair) if is_batched else ([text], [text_pair] if text_pair else None)
        batch = super()._encode_plus(texts, pairs, **kwargs)

        examples = (
            list(zip(texts, pairs)) if pairs else [e if _is_pair(e, has_words) else (e,) for e in texts]
        )
        example_indices = batch.get("overflow_to_sample_mapping", range(len(examples)))
        batch["input_ids"] = [
            self._assign_slots(encoding, examples[index])
            for encoding, index in zip(batch.encodings, example_indices)
        ]
        if is_batched or return_tensors or kwargs.get("return_overflowing_tokens"):
            return batch.convert_to_tensors(return_tensors)
        row = {name: rows[0] if isinstance(rows[0], list) else rows for name, rows in batch.items()}
        return BatchEncoding(row, batch.encodings)

    def _assign_slots(self, encoding: Encoding, texts: Sequence[str | Sequence[str]]) -> list[int]:
        ids, vocabulary = np.array(encoding.ids, np.int64), self._vocabulary
        offsets = encoding.offsets
        sequence_ids, word_ids = (
            [index or 0 for index in ids] for ids in (encoding.sequence_ids, encoding.word_ids)
        )
        is_c = [not is_class_text(text if isinstance(text, str) else " ".join(text)) for text in texts]
        numbers: dict[str, int] = {}
        for position in np.flatnonzero(np.isin(ids, self._slotted_class_ids)).tolist():
            if is_c[sequence_ids[position]]:
                text = texts[sequence_ids[position]]
                spelling = (text if isinstance(text, str) else text[word_ids[position]])[
                    slice(*offsets[position])
                ]
                number = numbers.setdefault(spelling, len(numbers))
                ids[position] = compute_extended_id(spelling, vocabulary.tokens[ids[position]], number)
        return list(LEXEME_TOKENIZATION.convert_inputs(vocabulary, ids[None])[0][0].tolist())

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        vocabulary = extract_vocabulary(self)
        LEXEME_TOKENIZATION.validate_vocabulary(vocabulary)
        return vocabulary

    @cached_property
    def _slotted_class_ids(self) -> list[int]:
        return self._vocabulary.encode_tokens(sorted(set(SLOT_CLASS_TOKENS)))


def _is_pair(example: Any, has_words: bool | None) -> bool:
    """A batch can hold its pairs as tuples."""
    return not isinstance(example, str) and not (has_words and (not example or isinstance(example[0], str)))
