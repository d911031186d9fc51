import json
import random

import pytest
from transformers import pipeline

from hf_codenet import UserError, fill, load_model, tokenize
from hf_codenet.tokenization.slots import compute_extended_id
from hf_codenet.tokenization.spelling import replace_spans
from tests.helpers import write_files

HEADER = "#include <stdio.h>\nint main() {\n"


@pytest.fixture(scope="module")
def model(one_layer_model_directory):
    return load_model(one_layer_model_directory)


def test_fill_equals_stock_pipeline_on_c_and_class_tokens(model):
    code, fill_mask = (
        "for (i = 0; i < [MASK](s); i++) {} // <mask>",
        pipeline("fill-mask", model=str(model.directory)),
    )
    class_tokens = "for ( id = number ; id < [mask] ( id ) ; id operator ) { }"
    expected = fill_mask(code)
    assert expected == fill_mask(class_tokens)
    for result in fill([code, class_tokens], model):
        (mask,) = result.blanks
        assert [candidate.token for candidate in mask.candidates] == [
            answer["token_str"] for answer in expected
        ]
        assert mask.answer.probability == pytest.approx(expected[0]["score"], abs=1e-4)


def test_fill_keeps_source_and_marks_placeholders(model):
    source = "/* é */ #include <stdio.h>\r\nint <mask>() { int  [mask], dp[mask]; }"
    (result,) = fill(source, model)
    assert result.text == source.replace("<mask>", "main").replace(" [mask]", " <id>")
    assert [source[mask.start : mask.end] for mask in result.blanks] == ["<mask>", "[mask]"]
    assert (result.blanks[0].line, result.blanks[0].column) == (2, 5)


@pytest.mark.parametrize(
    ("source", "answer", "expected"),
    [
        ("?x", "int", "int x"),
        ("a+?", "+", "a+ +"),
        ("a/?p", "*", "a/ *p"),
        ("f(?)", '"%d"', 'f("%d")'),
        ("a?b", "<=", "a<=b"),
    ],
)
def test_answer_does_not_merge_with_neighbors(source, answer, expected):
    assert replace_spans(source, [(source.index("?"), source.index("?") + 1, answer)]) == expected


def test_special_tokens_are_never_candidates(model):
    (result,) = fill("[mask]", model, top_k=10_000)
    assert {
        candidate.token for candidate in result.blanks[0].candidates
    } == model.vocabulary.token_to_id.keys()


def test_lexeme_candidates_are_spelled_and_never_slots(lexeme_model_directory):
    (result,) = fill(
        'rare_name = RARE_LIMIT + 987654; puts("rare"); [mask] = 1;', lexeme_model_directory, top_k=10_000
    )
    tokens = {candidate.spelling: candidate.token for candidate in result.blanks[0].candidates}
    expected = {
        "rare_name": "id",
        "RARE_LIMIT": "id",
        "987654": "number",
        '"rare"': "string",
        "<=": "operator",
        "<id>": "id",
    }
    assert tokens.items() >= expected.items() and len(tokens) == len(result.blanks[0].candidates)
    assert {spelling for spelling in tokens if spelling[0] == "<" and spelling[-1] == ">"} == {
        "<id>",
        "<number>",
        "<string>",
        "<character>",
    }


def test_lexeme_model_answers_class_tokens_with_class_tokens(lexeme_model_directory):
    candidates = fill("id = [mask] ;", lexeme_model_directory, top_k=10_000)[0].blanks[0].candidates
    assert all(candidate.spelling in (candidate.token, f"<{candidate.token}>") for candidate in candidates)
    assert sum(candidate.probability for candidate in candidates) == pytest.approx(1, abs=0.01)


def test_tokenization_overrides_detection_of_class_tokens(run_cli):
    guessed, chosen = (
        run_cli("fill", "int number = [mask] ;", *flags) for flags in ([], ["--tokenization", "lexeme"])
    )
    assert guessed.stdout.startswith("int number = <number> ;") and "--tokenization lexeme" in guessed.stderr
    assert chosen.stdout.startswith("int number = 0 ;") and not chosen.stderr
    assert fill("int total = [mask];", tokenization="class")[0].text == "int total = <number>;"


def test_names_with_equal_hashes_are_distinct():
    names_by_hash = {}
    for name in (f"name_{random.Random(i).getrandbits(32):x}" for i in range(10**6)):
        if (other := names_by_hash.setdefault(compute_extended_id(name, "id"), name)) != name:
            break
    template = "for (i = 0; i < strlen({0}); i++) putchar([mask][i]);"
    texts = [template.format(name), template.format(other), f"{template.format(name)} int {other};"]
    assert [result.blanks[0].answer.spelling for result in fill(texts)] == [name, other, name]


def test_mask_in_long_text_is_predicted_from_its_window(model, sample_sources):
    prefix, suffix = "".join(sample_sources[:20]), HEADER + "return 0 [mask] }"
    (result,) = fill(prefix + suffix, model)
    assert result.text == prefix + suffix.replace("[mask]", ";")
    window = (prefix + suffix)[tokenize(prefix + suffix.replace("[mask]", ";"))[-model.max_length].start :]
    assert result.blanks[0].answer.probability == pytest.approx(
        fill(window, model)[0].blanks[0].answer.probability
    )


def test_batch_equals_each_text_alone(model):
    texts = [
        HEADER + "[mask] [mask] ; }",
        "int [mask];",
        HEADER + "[mask] x [mask] [mask] 1 ; [mask]",
        "x = [mask] [mask] " * 20,
    ]
    assert [result.text for result in fill(texts, model)] == [fill(text, model)[0].text for text in texts]
    assert fill([], model) == []


def test_later_answer_is_conditioned_on_most_confident_one(model):
    template = "int main ( ) {{ int id ; {} {} id ) ; }}"
    first_round = pipeline("fill-mask", model=str(model.directory))(template.format("[mask]", "[mask]"))
    confident_index = max((0, 1), key=lambda index: first_round[index][0]["score"])
    words = ["[mask]", "[mask]"]
    words[confident_index] = first_round[confident_index][0]["token_str"]
    (expected,) = fill(template.format(*words), model)[0].blanks
    masks = fill(template.format("[mask]", "[mask]"), model)[0].blanks
    assert masks[confident_index].answer.token == words[confident_index]
    assert masks[1 - confident_index].candidates == expected.candidates


def test_many_masks_in_long_text_are_filled(model, sample_sources):
    source = "".join(sample_sources[:30])
    semicolons = [token for token in tokenize(source) if token.token == ";"]
    (result,) = fill(source, model, at=[(token.line, token.column) for token in semicolons])
    assert len(result.blanks) == len(semicolons) > 200
    assert sum(mask.answer.token == ";" for mask in result.blanks) > 0.6 * len(semicolons)


def test_at_masks_only_that_token_and_prints_its_context(one_layer_model_directory, run_cli, tmp_path):
    source = "\ufeff// 1\r\n// 2\r\n" + HEADER.replace("\n", "\r\n") + "// 5\r\n// 6\r\nx = y [mask]; }"
    arguments = [
        "fill",
        write_files(tmp_path, {"é a.c": source}) / "é a.c",
        "--at",
        "4:7",
        "--model",
        one_layer_model_directory,
    ]
    masks = json.loads(run_cli(*arguments, "--json").stdout)["blanks"]
    assert [(mask["line"], mask["column"], mask["answer"]["token"]) for mask in masks] == [(4, 5, "main")]
    lines = run_cli(*arguments).stdout.splitlines()
    assert [line.split("|")[0].strip() for line in lines[:6]] == ["2", "3", "4", "5", "6", ""]
    assert lines[2] == "     4 | int main() {" and lines[6].startswith("4:5  main ")


@pytest.mark.parametrize(
    ("text", "expected_message"), [("dp[mask]", "no mask"), ("[mask] " * 1001, "limit of 1,000")]
)
def test_invalid_mask_count_is_rejected(text, expected_message, model):
    with pytest.raises(UserError, match=expected_message):
        fill(text, model)
