from collections import Counter

import numpy as np
import pytest

from hf_codenet import DataCollatorForCodeMLM, build_tokenizer, encode_lexemes
from hf_codenet.configuration import PRESETS, TrainingConfig
from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.tokenization.lexer import lex_lexemes
from hf_codenet.tokenization.vocabulary import Vocabulary
from hf_codenet.training.token_edits import TokenEditor

LEXEMES = lex_lexemes('if (rare_name > 1) { scanf("%d", &n); } return 0')
ROW_COUNT = 40_000


@pytest.fixture(scope="module")
def edited_rows():
    """The (input, label) spellings of each row, with `?` for a new spelling."""
    vocabulary = Vocabulary.from_lexeme_table()
    ids = np.array([vocabulary.encode_lexemes(LEXEMES)] * ROW_COUNT)
    arrays = TokenEditor(vocabulary).apply(ids, ids, np.ones((ROW_COUNT, 1)), np.random.default_rng(0))
    spellings = dict(enumerate(vocabulary.tokens)) | dict(zip(ids[0].tolist(), LEXEMES))
    return [
        [(spellings.get(token, "?"), spellings[label]) for token, label in zip(*row) if label != IGNORE_INDEX]
        for row in zip(*(array.tolist() for array in arrays))
    ]


def test_labels_of_row_without_gap_restore_original(edited_rows):
    for row in edited_rows:
        labels = [label for _, label in row if label != "[PAD]"]
        if "[mask]" in labels:
            assert len(labels) < len(LEXEMES)
        elif "?" not in dict(row):  # a misspelt token before a gap keeps its own label
            assert labels == LEXEMES


def test_edits_have_documented_rates(edited_rows):
    rates = {
        pair: count / ROW_COUNT for pair, count in Counter(p for row in edited_rows for p in row).items()
    }
    assert rates["if", "[mask]"] == pytest.approx(0.006, rel=0.2)
    assert rates[",", "[mask]"] == pytest.approx(0.025, rel=0.2)
    assert rates[";", "[PAD]"] == pytest.approx(2 * 0.006 + len(LEXEMES) * 0.003 * 0.1, rel=0.2)
    misspelt = {label: rate for (token, label), rate in rates.items() if token == "?" and label != "[PAD]"}
    expected = dict.fromkeys(["if", "rare_name", "scanf", "n", "return"], 0.003)
    assert misspelt == pytest.approx(expected, rel=0.3)


def test_collator_edits_only_unmasked_tokens_of_lexeme_rows(sample_sources):
    collator = DataCollatorForCodeMLM(build_tokenizer(tokenization="lexeme"), seed=0)
    vocabulary, rows = collator.vocabulary, encode_lexemes(collator.tokenizer, sample_sources)
    batch = {name: tensor.numpy() for name, tensor in collator([row[:256] for row in rows] * 10).items()}
    inputs, labels = batch["input_ids"], batch["labels"]
    has_edit_label = np.isin(labels, [vocabulary.pad_token_id, vocabulary.mask_token_id])
    assert not has_edit_label[inputs == vocabulary.mask_token_id].any()
    assert not has_edit_label[(vocabulary.class_token_ids[inputs] == inputs).all(1)].any()
    assert 0.2 < has_edit_label.any(1).mean() < 0.45 and inputs.shape[1] <= 256
    assert (batch["attention_mask"] == (labels != IGNORE_INDEX)).all()


def test_edits_are_on_for_new_runs_and_off_for_stored_ones():
    stored = PRESETS["lexeme"].to_dict()
    assert stored.pop("edit_fraction") == 0.5 and TrainingConfig.from_dict(stored).edit_fraction == 0
