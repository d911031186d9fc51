"""The encoder as a backbone: `LexemeTokenizer`, `CodeFillMaskPipeline`, `embed`, PEFT and the examples."""

import json
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import cosine_distances
from transformers import AutoModel, AutoTokenizer, BertForMaskedLM, pipeline

from hf_codenet import (
    CodeFillMaskPipeline,
    LexemeTokenizer,
    UserError,
    check,
    embed,
    fill,
    load_model,
    load_sentence_transformer,
    pretrained_path,
)
from hf_codenet.modeling.loading import load_encoder, load_fastest_model
from hf_codenet.modeling.onnx_backend import OnnxBackend
from hf_codenet.tokenization.lexer import lex_lexemes
from hf_codenet.tokenization.schemes import LEXEME_TOKENIZATION
from tests.helpers import BUGGY_SOURCE, format_json_lines, write_files

SNIPPET = "for (i = 0; i < strlen(user_name); i++) /* each */ putchar([mask][i]);"


@pytest.fixture(scope="module")
def tokenizer():
    return LexemeTokenizer.from_pretrained(pretrained_path())


@pytest.fixture(scope="module")
def model():
    return load_model()


def test_slots_are_those_of_inference(tokenizer, model, sample_sources):
    for text, input_ids in zip(sample_sources[:40], tokenizer(sample_sources[:40])["input_ids"]):
        ids = np.array([model.vocabulary.encode_text(lex_lexemes(text)).ids])
        assert input_ids == LEXEME_TOKENIZATION.convert_inputs(model.vocabulary, ids)[0][0].tolist()
    assert tokenizer.tokenize("id = number ;") == ["id", "=", "number", ";"]


def test_pairs_padding_overflow_and_offsets_work(tokenizer):
    def get_tokens(batch):
        return [" ".join(tokenizer.convert_ids_to_tokens(row)) for row in batch["input_ids"]]

    pairs = tokenizer(["ab_c - de_f", "ab_c"], ["de_f - ab_c", "MAX_Q"], padding=True, return_tensors="pt")
    assert get_tokens(pairs) == ["<id0> - <id1> <id1> - <id0>", "<id0> <id72>" + " [PAD]" * 4]
    options = {
        "truncation": True,
        "max_length": 3,
        "return_overflowing_tokens": True,
        "return_offsets_mapping": True,
    }
    windows = tokenizer(["q_a + q_b + q_c;", "q_d"], **options)
    assert get_tokens(windows) == ["<id0> + <id1>", "+ <id0> ;", "<id0>"]
    assert windows["offset_mapping"][1][1] == (12, 15) and windows["overflow_to_sample_mapping"] == [0, 0, 1]
    assert tokenizer(["q_a", "+", "q_b"], is_split_into_words=True)["input_ids"] == tokenizer.encode(
        "q_a + q_b"
    )
    assert pickle.loads(pickle.dumps(tokenizer))("q_a + q_b") == tokenizer("q_a + q_b")


def test_saved_tokenizer_is_stock(tokenizer, tmp_path):
    tokenizer("x", truncation=True, max_length=5)
    tokenizer.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "tokenizer.json").read_text())["truncation"] is None
    assert (
        json.loads((tmp_path / "tokenizer_config.json").read_text())["tokenizer_class"]
        == "PreTrainedTokenizerFast"
    )
    assert AutoTokenizer.from_pretrained(tmp_path).tokenize("q_a + q_b") == ["id", "+", "id"]


def test_pipeline_has_stock_shapes_and_real_names(tokenizer):
    fill_mask = pipeline(
        "fill-mask", model=pretrained_path(), tokenizer=tokenizer, pipeline_class=CodeFillMaskPipeline
    )
    stock = pipeline("fill-mask", model=pretrained_path())
    for inputs in (SNIPPET, [SNIPPET], [SNIPPET, SNIPPET], "[mask] x = [mask];"):
        assert np.shape(fill_mask(inputs, top_k=2)) == np.shape(stock(inputs, top_k=2))
    long_text = "int unused;\n" * 200 + SNIPPET
    best = fill_mask(long_text)[0]
    assert best.keys() == stock(SNIPPET)[0].keys() and best["sequence"] == long_text.replace(
        "[mask]", "user_name"
    )
    assert [c["token_str"] for c in fill_mask(SNIPPET, targets=["unseen_name", "s"])] == ["s", "unseen_name"]
    assert fill_mask(SNIPPET, batch_size=2, num_workers=2) == fill_mask(SNIPPET)
    with torch.no_grad():
        fill_mask.model.cls.predictions.decoder.bias[tokenizer.convert_tokens_to_ids("goto")] = 99
    assert next(fill_mask(iter([SNIPPET])))[0]["token_str"] == "goto"


def test_pipeline_runs_export_only_for_unchanged_model(tokenizer):
    def uses_export(model):
        return isinstance(load_fastest_model(model, tokenizer).backend, OnnxBackend)

    model = BertForMaskedLM.from_pretrained(pretrained_path())
    assert uses_export(model)
    del model.bert.encoder.layer[-1]
    assert not uses_export(model)
    assert not uses_export(BertForMaskedLM.from_pretrained(pretrained_path(), hidden_act="relu"))


def test_embed_is_mean_of_stock_model_over_all_windows(tokenizer, model, sample_sources):
    encoder, texts = (
        AutoModel.from_pretrained(pretrained_path()),
        [BUGGY_SOURCE, "q_a - q_b; q_a++;", "q_a - q_b; q_b++;"],
    )
    expected = [
        encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).tolist()
        for text in texts
    ]
    for vectors in (embed(texts, model), embed(iter(texts), encoder, tokenizer=tokenizer)):
        assert vectors.dtype == np.float32 and not np.allclose(vectors[1], vectors[2], atol=1e-2)
        np.testing.assert_allclose(vectors, expected, atol=1e-4)
    halves = ["x = 1 ; " * 40, "f ( ) ; " * 40]
    np.testing.assert_allclose(embed("".join(halves), model)[0], embed(halves, model).mean(0), atol=1e-4)
    assert not embed("// nothing", model).any() and embed([], model).shape == (0, 192)
    with pytest.raises(UserError, match=r"`texts\[1\]` must be a string, not NoneType"):
        embed(["int x;", None], model)


def test_peft_model_is_used_with_its_adapter_and_left_unchanged(tokenizer):
    from peft import LoraConfig, PromptTuningConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    adapted = get_peft_model(BertForMaskedLM.from_pretrained(pretrained_path()), config).eval()
    text = "if (p [mask] NULL) return -1;"
    answer = fill(text, adapted, tokenizer=tokenizer)[0].blanks[0].answer
    expected = adapted(**tokenizer(text, return_tensors="pt")).logits[0, 3].softmax(-1).max().item()
    assert (
        answer.probability == pytest.approx(expected, abs=1e-3) != fill(text)[0].blanks[0].answer.probability
    )
    assert len(check(texts=BUGGY_SOURCE, model=adapted, tokenizer=tokenizer, top_per_file=1).findings) == 1
    fill_mask = pipeline("fill-mask", model=adapted, tokenizer=tokenizer, pipeline_class=CodeFillMaskPipeline)
    assert fill_mask(text)[0]["score"] == pytest.approx(answer.probability)
    with adapted.disable_adapter():
        assert fill_mask(text)[0]["score"] == pytest.approx(
            fill(text)[0].blanks[0].answer.probability, abs=1e-4
        )
    prompt_config = PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    with pytest.raises(UserError, match="cannot be merged"):
        fill(
            text,
            get_peft_model(BertForMaskedLM.from_pretrained(pretrained_path()), prompt_config),
            tokenizer=tokenizer,
        )


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    def run(name, statements):
        rows = [{"code": code.format(n), "problem": code} for code in statements for n in range(20)]
        write_files(tmp_path, {"programs.jsonl": format_json_lines(rows)})
        script = Path(__file__).parents[1] / "examples" / name
        monkeypatch.setattr(
            sys, "argv", [str(script), str(tmp_path / "out"), "5", str(tmp_path / "programs.jsonl")]
        )
        return runpy.run_path(str(script), run_name="__main__")

    return run


def test_classification_example_learns(run_example):
    statements = ["for (i = 0; i < {}; i++) total += i;", 'printf("%d", {});']
    assert run_example("classify.py", statements)["metrics"]["eval_accuracy"] == 1


def test_clone_example_saves_model_that_embed_reads(run_example, model, tmp_path):
    operators = ["+", "-", "*", "/", "%", "<", ">", "<=", ">=", "==", "!=", "&&", "||", "&", "|", "^"]
    statements = [f"y = x {operator} {{}};" for operator in operators]
    trained, texts = run_example("clones.py", statements)["model"], ["q_a - q_b; q_a++;", BUGGY_SOURCE]
    vectors = embed(texts, tmp_path / "out")
    for sentence_transformer in (trained, load_sentence_transformer(tmp_path / "out")):
        np.testing.assert_allclose(vectors, sentence_transformer.encode(texts), atol=1e-4)
    assert not np.allclose(vectors, embed(texts, model), atol=1e-3)
    assert isinstance(load_encoder(tmp_path / "out", None, None).backend, OnnxBackend)  # the light install
    pair = ["y = x + 7;", "y = x - 7;"]
    trained_distance, frozen_distance = (
        cosine_distances(embed(pair, m))[0, 1] for m in (tmp_path / "out", model)
    )
    assert trained_distance > frozen_distance


@pytest.mark.parametrize(
    "overrides", [{"hidden_act": "relu"}, {"num_hidden_layers": 2}, {"dtype": torch.bfloat16}]
)
def test_embed_reads_encoder_that_shipped_graph_cannot_run(overrides, tokenizer, tmp_path):
    encoder = AutoModel.from_pretrained(pretrained_path(), **overrides)
    encoder.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = encoder.float()(**tokenizer(BUGGY_SOURCE, return_tensors="pt")).last_hidden_state.mean(1)
    np.testing.assert_allclose(embed(BUGGY_SOURCE, tmp_path), expected.detach(), atol=1e-4)
    with pytest.raises(UserError, match="encoder without the head"):
        fill("return [mask];", tmp_path)
