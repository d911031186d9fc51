import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hf_codenet import UserError, build_tokenizer, encode_lexemes
from hf_codenet.corpus.encoding import count_tokens, encode_rows
from hf_codenet.tokenization.lexer import lex_class_tokens, scan_masked_text
from hf_codenet.tokenization.rules import CLASS_TOKENS
from hf_codenet.tokenization.schemes import CLASS_TOKENIZATION
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.slots import SLOT_GROUPS, assign_slots
from hf_codenet.tokenization.tokenizer import extract_vocabulary, load_vocabulary, save_tokenizer
from hf_codenet.tokenization.vocabulary import Vocabulary
from tests.test_lexer import RANDOM_SOURCE_STRATEGY, scan_class_tokens


@pytest.fixture(scope="module")
def class_tokenizer():
    return build_tokenizer(" ".join(CLASS_TOKENS))


@pytest.fixture(scope="module")
def lexeme_tokenizer():
    return build_tokenizer(tokenization="lexeme")


@pytest.fixture(scope="module")
def lexeme_vocabulary(lexeme_tokenizer):
    return extract_vocabulary(lexeme_tokenizer)


def test_vocabulary_ids_are_dense_and_by_descending_frequency():
    table = pa.table({"text": ["b a [mask] c", "c [PAD] c b a odd"]})
    vocabulary = Vocabulary.from_counts(count_tokens(table), 1024)
    assert vocabulary.tokens == ("[PAD]", "[UNK]", "c", "a", "b", "odd", "[mask]")
    rows = encode_rows(table, vocabulary, CLASS_TOKENIZATION)
    assert rows.pad_to_array(0).tolist() == [[4, 3, 1, 2, 0, 0], [2, 1, 2, 4, 3, 5]]
    assert Vocabulary.from_counts(count_tokens(table), 5).tokens == ("[PAD]", "[UNK]", "c", "a", "[mask]")


def test_build_tokenizer_reads_c_and_class_tokens():
    from_c, from_tokens = build_tokenizer(["int x = 1;"]), build_tokenizer(["int id = number ;"])
    assert from_c.get_vocab() == from_tokens.get_vocab()
    assert from_c.tokenize("int total = 42; puts [MASK]") == [
        "int",
        "id",
        "=",
        "number",
        ";",
        "[UNK]",
        "[mask]",
    ]
    with pytest.raises(UserError, match="no token"):
        build_tokenizer(["// only a comment"])


@given(text=RANDOM_SOURCE_STRATEGY)
def test_class_tokenizer_equals_lexer(class_tokenizer, text):
    assert class_tokenizer.tokenize(text) == scan_class_tokens(text)


@given(text=RANDOM_SOURCE_STRATEGY)
def test_lexeme_tokenizer_equals_lexer_without_slots(lexeme_tokenizer, lexeme_vocabulary, text):
    tokens, _, is_class_text = scan_masked_text(text)
    vocabulary = lexeme_vocabulary
    ids = (
        vocabulary.encode_tokens(tokens, allow_mask=True)
        if is_class_text
        else vocabulary.encode_lexemes(tokens)
    )
    assert lexeme_tokenizer(text)["input_ids"] == vocabulary.to_token_ids(np.array(ids, int)).tolist()


def test_tokenizer_reads_complete_programs(class_tokenizer, sample_sources):
    for code in sample_sources:
        expected = lex_class_tokens(code)
        assert class_tokenizer.tokenize(code) == class_tokenizer.tokenize(" ".join(expected)) == expected


def test_lexeme_tokenizer_keeps_operators_and_frequent_lexemes(lexeme_tokenizer):
    tokens = lexeme_tokenizer.tokenize('if (i <= my_size->len) printf("%d %d", 98765, "Hi there");')
    assert tokens == [
        "if",
        "(",
        "i",
        "<=",
        "id",
        "->",
        "len",
        ")",
        "printf",
        "(",
        '"%d %d"',
        ",",
        "number",
        ",",
        "string",
        ")",
        ";",
    ]


def test_slots_decode_as_class_tokens(lexeme_tokenizer, lexeme_vocabulary):
    assert set(lexeme_tokenizer.decode(lexeme_vocabulary.slot_token_ids.tolist()).split()) == {
        "id",
        "number",
        "string",
    }


def test_subscripts_are_not_special_tokens(class_tokenizer):
    assert class_tokenizer.tokenize('buf[PAD] a[UNK] dp[mask] "[PAD]"') == ["id", "[", "id", "]"] * 3 + [
        "string"
    ]


def test_variables_named_like_classes_are_identifiers(class_tokenizer):
    assert class_tokenizer.tokenize("x = number + string ;") == ["id", "=", "id", "operator", "id", ";"]


def test_offsets_cover_complete_lexemes(class_tokenizer):
    code = "int total = 1234 <<= \"a b\" + 'c' [mask];"
    offsets = class_tokenizer(code, return_offsets_mapping=True)["offset_mapping"]
    assert [code[start:end] for start, end in offsets] == [
        "int",
        "total",
        "=",
        "1234",
        "<<=",
        '"a b"',
        "+",
        "'c'",
        "[mask]",
        ";",
    ]


@pytest.mark.parametrize("added_token", ["uint32_t", "t", "setvbuf"])
def test_add_tokens_keeps_ids_of_other_text(added_token):
    code = "void f(my_uint32_t x) { fwide(x); int y = 1; }"
    tokenizer = build_tokenizer([code.replace("fwide", "g")])
    expected = tokenizer(code)["input_ids"]
    tokenizer.add_tokens([added_token])
    assert tokenizer(code)["input_ids"] == expected
    assert tokenizer(added_token)["input_ids"] == [len(tokenizer) - 1]


def test_saved_tokenizer_keeps_every_token(tmp_path):
    tokens = [*CLASS_TOKENS, "_Bool", "->", "::", "@", '"', "//", "1.5", "a-b", "\\"]
    vocabulary = Vocabulary.from_counts(Counter(tokens), 1024)
    save_tokenizer(vocabulary, tmp_path, 256)
    assert AutoTokenizer.from_pretrained(tmp_path)(" ".join(vocabulary.tokens))["input_ids"] == list(
        range(len(vocabulary))
    )
    assert load_vocabulary(tmp_path) == vocabulary


def test_saved_tokenizer_is_stateless_and_portable(one_layer_model_directory):
    state = json.loads((one_layer_model_directory / "tokenizer.json").read_text())
    config = json.loads((one_layer_model_directory / "tokenizer_config.json").read_text())
    assert (state["model"]["type"], state["truncation"], state["padding"]) == ("WordLevel", None, None)
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_slots_are_grouped_by_spelling_and_overflow_to_class_token(lexeme_vocabulary):
    rare_names = [f"name_{i}" for i in range(SLOT_GROUPS[0].size)]
    lexemes = [*rare_names, "frequent", "frequent", "UPPER_1", "MixedCase1", "rare1_t", "98765", '"rare"']
    ids = np.array([lexeme_vocabulary.encode_lexemes(lexemes)])
    tokens = [lexeme_vocabulary.tokens[i] for i in lexeme_vocabulary.to_token_ids(ids, assign_slots(ids))[0]]
    assert tokens[-8:] == [
        "id",
        "<id0>",
        "<id0>",
        "<id72>",
        "<id120>",
        "<id144>",
        "<number160>",
        "<string176>",
    ]


@given(
    lengths=st.lists(st.integers(0, 200), min_size=1, max_size=4),
    size=st.integers(8, 40),
    margin=st.integers(0, 3),
)
def test_windows_own_each_token_once_within_margins(lengths, size, margin):
    sequences = TokenSequences.from_lengths(np.arange(sum(lengths)), np.array(lengths))
    windows = sequences.split_into_windows(size, margin)
    window_indices, positions, flat_indices = windows.locate_owned_tokens(np.ones(sum(lengths), bool))
    assert flat_indices.tolist() == list(range(sum(lengths)))
    owners = sequences[windows.sequence_indices[window_indices]]
    offsets = flat_indices - owners.start_offsets
    assert (positions >= np.minimum(margin, offsets)).all()
    assert (
        windows.sequences.lengths[window_indices] - positions
        > np.minimum(margin, owners.lengths - offsets - 1)
    ).all()


def test_length_batches_contain_each_sequence_once():
    sequences = TokenSequences.from_lists([[1] * length for length in (3, 9, 1, 3, 20)])
    assert [indices.tolist() for indices in sequences.iter_length_batches(10)] == [[4], [1], [0, 3, 2]]


def test_encode_lexemes_takes_one_text():
    tokenizer = build_tokenizer(tokenization="lexeme")
    assert encode_lexemes(tokenizer, "int x;") == encode_lexemes(tokenizer, ["int x;"])
