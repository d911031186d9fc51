import numpy as np
import pytest
from datasets import Dataset

from hf_codenet import UserError, evaluate, fill, load_model, tokenize
from hf_codenet.modeling.context_matching import apply_context_matching, find_context_matches
from hf_codenet.tokenization.schemes import LEXEME_TOKENIZATION
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.slots import NO_LEXEME

MASK_ID = 99
CALL = "if (queue_push(server->pending, {}, QUEUE_NO_WAIT) != 0) log_failure(server, ERROR_FULL);\n"
FILLER = "".join(f"int twice{index}(int n) {{ return 2 * n; }}\n" for index in range(40))


@pytest.fixture(scope="module")
def model():
    return load_model()


def find_matches(ids, position):
    return find_context_matches(TokenSequences.from_lists([ids]), np.array([position]), MASK_ID)


def test_longest_context_ranks_first():
    matches = find_matches([1, 2, 30, 3, 4, 9, 2, 31, 8, 1, 2, MASK_ID, 3, 4], 11)
    assert matches.lexeme_ids[0, :3].tolist() == [30, 31, NO_LEXEME]
    assert matches.distances[0, :2].tolist() == [9, 4]


def test_masks_are_neither_candidates_nor_evidence():
    matches = find_matches([5, MASK_ID, 6, MASK_ID, 7, 8, 5, MASK_ID, MASK_ID], 7)
    assert (matches.lexeme_ids == NO_LEXEME).all()


def test_matches_do_not_depend_on_target_lexeme():
    rng = np.random.default_rng(0)
    for _ in range(50):
        ids = rng.integers(4, size=rng.integers(1, 60))
        position = rng.integers(len(ids))
        expected = find_matches(ids, position)
        ids[position] = (ids[position] + 1) % 4
        np.testing.assert_array_equal(find_matches(ids, position), expected)


def test_fill_names_lexeme_that_is_outside_window(model):
    text = CALL.format("next_request") * 2 + FILLER + CALL.format("[mask]")
    candidates = fill(text, model, top_k=5_000)[0].blanks[0].candidates
    spellings = [candidate.spelling for candidate in candidates]
    assert (candidates[0].token, spellings[0]) == ("id", "next_request")
    assert len(set(spellings)) == len(spellings)
    assert sum(candidate.probability for candidate in candidates) == pytest.approx(1, abs=1e-3)
    assert "next_request" not in fill(text, model, match_context=False)[0].text.splitlines()[-1]


def test_short_file_keeps_model_distribution_beside_long_one(model):
    texts = [CALL.format("a") + CALL.format("b"), CALL.format("a") + FILLER]
    files = TokenSequences.from_lists(
        [model.vocabulary.encode_lexemes([token.spelling for token in tokenize(text)]) for text in texts]
    )
    positions = np.array([8, 60])
    (batch,) = model.predict_positions(
        *files.center_windows(positions, model.max_length), tokenization=LEXEME_TOKENIZATION
    )
    mixture = apply_context_matching(batch, files, positions, model)
    differences = np.exp(mixture.log_probabilities[:, : len(model.vocabulary)]) - np.exp(
        batch.log_probabilities
    )
    short_difference, long_difference = np.abs(differences).max(1)[np.argsort(batch.target_indices)]
    assert short_difference < 1e-6 < long_difference


def test_evaluate_with_matching_equals_fill(lexeme_model_directory):
    model = load_model(lexeme_model_directory)
    code = CALL.format("next_request") + FILLER[: len(FILLER) // 8] + CALL.format("next_request")
    tokens = tokenize(code)
    assert len(tokens) > model.max_length
    correct_count = sum(
        fill(code, model, at=[(token.line, token.column)])[0].blanks[0].answer.spelling == token.spelling
        for token in tokens
    )
    data = Dataset.from_dict({"code": [code]})
    result = evaluate(model, data, all_positions=True, match_context=True)
    assert round(sum(row["count"] * row["top1"] for row in result.by_kind.values())) == correct_count
    assert result.top1 > evaluate(model, data, all_positions=True).top1
    with pytest.raises(UserError, match="`match_context` needs `tokenization` lexeme"):
        evaluate(model, data, tokenization="class", match_context=True)
