import json
import shutil

import pytest
import safetensors.torch
import torch
from torch.nn import functional as F
from transformers import AutoConfig, AutoTokenizer, BertConfig, BertForMaskedLM

from hf_codenet import UserError, build_model, build_tokenizer, fill, load_model
from hf_codenet.configuration import PRESETS
from hf_codenet.constants import PRETRAINED_DIRECTORY
from hf_codenet.modeling.forward import compute_all_position_logits, compute_target_logits
from hf_codenet.modeling.growth import deepen_model, widen_model
from tests.helpers import load_weights

MASK_TOKEN_ID = 19
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")),
]
SNIPPET = "int [mask]() { return 0; }"
LOOP_SNIPPET = "for (int i = 0; i < n; i++) { sum += a[i]; } return sum;"


def build_random_model_and_inputs(layer_count, device):
    torch.manual_seed(0)
    shape = {
        "hidden_size": 24,
        "num_attention_heads": 3,
        "intermediate_size": 20,
        "num_hidden_layers": layer_count,
    }
    model = BertForMaskedLM(BertConfig(vocab_size=20, tie_word_embeddings=False, **shape)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)  # no bias may be 0, and no gain 1
    attention_mask = torch.arange(11) < torch.tensor([[11], [6], [1]])
    input_ids = torch.randint(2, MASK_TOKEN_ID, (3, 11)) * attention_mask
    return model.to(device), input_ids.to(device), attention_mask.to(device)


def assert_same_loss_and_gradients(model, actual, expected):
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        for loss in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer_count", [1, 3])
@pytest.mark.parametrize("target_count", [3, 9])  # few and many targets take different code paths
def test_target_logits_equal_stock_model(layer_count, target_count, device):
    model, input_ids, attention_mask = build_random_model_and_inputs(layer_count, device)
    positions = torch.rand(input_ids.shape).argsort()[:, :target_count].to(device)
    targets = torch.randint_like(positions, 2, MASK_TOKEN_ID).where(attention_mask.gather(1, positions), -100)
    actual = F.cross_entropy(compute_target_logits(model, input_ids, attention_mask, positions).mT, targets)
    labels = torch.full_like(input_ids, -100).scatter(1, positions, targets)
    assert_same_loss_and_gradients(model, actual, model(input_ids, attention_mask, labels=labels).loss)


@pytest.mark.parametrize("layer_count", [1, 3])
def test_logits_without_mask_or_positions_equal_stock_model(layer_count):
    model, input_ids, _ = build_random_model_and_inputs(layer_count, "cpu")
    torch.testing.assert_close(compute_target_logits(model, input_ids, None, None), model(input_ids).logits)


@pytest.mark.parametrize("device", DEVICES)
def test_all_position_logits_equal_masked_copies(device):
    model, input_ids, attention_mask = build_random_model_and_inputs(1, device)
    logits = compute_all_position_logits(model, input_ids, attention_mask, MASK_TOKEN_ID)
    actual = F.cross_entropy(logits[attention_mask], input_ids[attention_mask])
    rows, columns = attention_mask.nonzero().T
    is_masked, copies = F.one_hot(columns, input_ids.shape[1]).bool(), input_ids[rows]
    expected = model(
        copies.masked_fill(is_masked, MASK_TOKEN_ID),
        attention_mask[rows],
        labels=copies.masked_fill(~is_masked, -100),
    )
    assert_same_loss_and_gradients(model, actual, expected.loss)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use_autocast", [False, True])
def test_all_position_logits_ignore_own_token(use_autocast, device):
    model, input_ids, attention_mask = build_random_model_and_inputs(1, device)
    with torch.autocast(device, torch.bfloat16, enabled=use_autocast):
        before = compute_all_position_logits(model, input_ids, attention_mask, MASK_TOKEN_ID)
        for position in range(input_ids.shape[1]):
            changed_ids = input_ids.clone()
            changed_ids[0, position] = 1
            after = compute_all_position_logits(model, changed_ids, attention_mask, MASK_TOKEN_ID)
            assert torch.equal(after[0, position], before[0, position]) and not torch.equal(
                after[0], before[0]
            )


@pytest.mark.parametrize("layer_count", [1, 2])
def test_mixed_precision_is_close_to_float32(layer_count):
    model, input_ids, attention_mask = build_random_model_and_inputs(layer_count, "cpu")
    function = compute_all_position_logits if layer_count == 1 else compute_target_logits
    arguments = (
        model,
        input_ids,
        attention_mask,
        MASK_TOKEN_ID if layer_count == 1 else torch.zeros(3, 1, dtype=torch.long),
    )
    with torch.autocast("cpu", torch.bfloat16):
        mixed = function(*arguments)
    torch.testing.assert_close(mixed.float(), function(*arguments), atol=0.15, rtol=0)


def compute_initial_attention(preset, sample_sources, **overrides):
    """Return the input ids, and the first layer's attention weights with shape (head, query, key)."""
    torch.manual_seed(0)
    tokenizer = build_tokenizer(sample_sources)
    model = build_model(tokenizer, preset, **overrides).eval()
    model.set_attn_implementation("eager")
    input_ids = tokenizer(sample_sources[0], return_tensors="pt")["input_ids"]
    return input_ids[0], model(input_ids, output_attentions=True).attentions[0][0]


def test_local_initialization_points_heads_at_neighbors(sample_sources):
    _, weights = compute_initial_attention("tuned", sample_sources)
    queries = torch.arange(5, weights.shape[1] - 5)
    offsets = weights[:6, queries].argmax(-1) - queries
    assert offsets.mode(1).values.tolist() == [-1, 1, -2, 2, -3, 3]
    assert weights[6:].max() < 2 / weights.shape[1]  # the other heads start uniform


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"init": "matching"}, "must be one of local, notebook, bert"),
        ({"initialization": "bert"}, "unknown settings: initialization"),
        ({"muon_learning_rate": 0.1}, "unknown settings: muon_learning_rate"),
    ],
)
def test_retired_and_undocumented_settings_are_rejected(overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_model(build_tokenizer("int x;"), **overrides)


def test_build_model_applies_preset_and_overrides():
    tokenizer = build_tokenizer("int x;")
    model = build_model(tokenizer, "best", num_hidden_layers=2, feed_forward=7)
    config = model.config
    assert type(model) is BertForMaskedLM
    assert (
        config.num_hidden_layers,
        config.num_attention_heads,
        config.intermediate_size,
        config.vocab_size,
    ) == (2, 4, 7, 6)
    with pytest.raises(UserError, match=r"^`hidden_size` \(128\) must be divisible by `heads` \(7\)$"):
        build_model(tokenizer, heads=7)


def test_output_bias_is_saved_under_both_names(one_layer_model_directory):
    weights = load_weights(one_layer_model_directory)
    assert weights["cls.predictions.bias"].any()
    assert torch.equal(weights["cls.predictions.bias"], weights["cls.predictions.decoder.bias"])


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
)
def test_missing_or_truncated_file_is_named(one_layer_model_directory, tmp_path, name):
    directory = shutil.copytree(one_layer_model_directory, tmp_path / "copy")
    (directory / name).write_bytes((directory / name).read_bytes()[:50])
    with pytest.raises(UserError, match=name):
        load_model(directory)
    (directory / name).write_text("[]")
    with pytest.raises(UserError, match=name):
        load_model(directory)
    (directory / name).unlink()
    with pytest.raises(UserError, match=f"missing required files: {name}"):
        load_model(directory)


def test_mistyped_directory_is_not_taken_for_hub_id(one_layer_model_directory, monkeypatch):
    monkeypatch.chdir(one_layer_model_directory.parents[1])
    with pytest.raises(UserError, match=r"typo: no such model directory$"):
        load_model(f"{one_layer_model_directory.parent.name}/typo")


def test_missing_weights_are_not_initialized_at_random(one_layer_model_directory, tmp_path):
    directory = shutil.copytree(one_layer_model_directory, tmp_path / "copy")
    weights = load_weights(directory)
    del weights["cls.predictions.transform.dense.weight"]
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks cls\.predictions\.transform"):
        load_model(directory)


@pytest.mark.parametrize("fixture_name", ["one_layer_model_directory", "lexeme_model_directory"])
@pytest.mark.parametrize("max_shard_size", ["1GB", "50KB"])
def test_resized_and_sharded_models_give_same_answer(fixture_name, max_shard_size, request, tmp_path):
    directory = request.getfixturevalue(fixture_name)
    model, tokenizer = BertForMaskedLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(["my_type_t"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
    tokenizer.save_pretrained(tmp_path)
    (saved,), (in_memory,) = fill(SNIPPET, tmp_path), fill(SNIPPET, model, tokenizer=tokenizer)
    assert saved.text == fill(SNIPPET, directory)[0].text
    assert saved.blanks[0].answer.probability == pytest.approx(
        in_memory.blanks[0].answer.probability, abs=1e-5
    )


def test_loading_ignores_remote_code(one_layer_model_directory, tmp_path):
    directory = shutil.copytree(one_layer_model_directory, tmp_path / "copy")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Config: pass")
    config = json.loads((directory / "config.json").read_text()) | {
        "auto_map": {"AutoConfig": "custom.Config"}
    }
    (directory / "config.json").write_text(json.dumps(config))
    assert (
        fill(SNIPPET, directory) == fill(SNIPPET, one_layer_model_directory)
        and not (tmp_path / "ran").exists()
    )

    with pytest.raises(AttributeError):  # the control: trusting this directory does run its code
        AutoConfig.from_pretrained(directory, trust_remote_code=True)
    assert (tmp_path / "ran").exists()


def test_loading_rejects_pickled_weights(one_layer_model_directory, tmp_path):
    directory = shutil.copytree(one_layer_model_directory, tmp_path / "copy")
    torch.save(load_weights(directory), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"missing required files: model\.safetensors"):
        load_model(directory)


@pytest.mark.parametrize(("base_count", "layer_count"), [(1, 3), (2, 2), (4, 6)])
def test_added_layers_keep_output(base_count, layer_count):
    model, input_ids, *_ = build_random_model_and_inputs(base_count, "cpu")
    expected = model(input_ids).logits
    deepen_model(model, layer_count)
    assert len(model.bert.encoder.layer) == model.config.num_hidden_layers == layer_count
    torch.testing.assert_close(model(input_ids).logits, expected, atol=1e-4, rtol=1e-4)


def compute_attention_weights(model):
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED_DIRECTORY)
    inputs = tokenizer(LOOP_SNIPPET, return_tensors="pt")
    model.set_attn_implementation("eager")
    return model.eval()(**inputs, output_attentions=True).attentions


def test_added_layer_attends_like_its_source():
    model = BertForMaskedLM.from_pretrained(PRETRAINED_DIRECTORY)
    index = model.config.num_hidden_layers // 2
    deepen_model(model, model.config.num_hidden_layers + 1)
    weights = compute_attention_weights(model)
    torch.testing.assert_close(weights[index], weights[index + 1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("added_count", [1, 2])
def test_added_heads_attend_like_last_trained_heads(added_count):
    base_model = BertForMaskedLM.from_pretrained(PRETRAINED_DIRECTORY)
    config = base_model.config
    model = widen_model(base_model, config.num_attention_heads + added_count, config.intermediate_size)
    for actual, expected in zip(compute_attention_weights(model), compute_attention_weights(base_model)):
        assert (actual[:, -added_count:] - expected[:, -added_count:]).abs().sum(-1).mean() < 0.1


def test_widened_model_keeps_most_predictions():
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED_DIRECTORY)
    base_model = BertForMaskedLM.from_pretrained(PRETRAINED_DIRECTORY)
    config = base_model.config
    model = widen_model(base_model, config.num_attention_heads + 2, config.intermediate_size + 64).eval()

    input_ids = tokenizer(LOOP_SNIPPET, return_tensors="pt").input_ids
    masked_ids = input_ids.repeat(input_ids.shape[1], 1).fill_diagonal_(tokenizer.mask_token_id)
    expected, actual = (m(masked_ids, output_hidden_states=True) for m in (base_model, model))
    hidden_error = actual.hidden_states[-1][..., : config.hidden_size] - expected.hidden_states[-1]
    assert hidden_error.std() < 0.05 * expected.hidden_states[-1].std()
    is_same = actual.logits.argmax(-1).diagonal() == expected.logits.argmax(-1).diagonal()
    assert is_same.float().mean() > 0.85


@pytest.mark.parametrize("preset", PRESETS)
def test_default_truncation_fits_each_preset(preset):
    tokenizer = build_tokenizer(["int x;"], tokenization=PRESETS[preset].tokenization)
    assert tokenizer.model_max_length == build_model(tokenizer, preset).config.max_position_embeddings
