"""Whatever the stock `Trainer` would run, `CodeMLMTrainer` runs."""

import functools
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from datasets import Dataset
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_full_backward_hook
from torch.utils.data import SequentialSampler
from transformers import BertForMaskedLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.models.bert.modeling_bert import BertSelfAttention

from hf_codenet import (
    CodeMLMTrainer,
    DataCollatorForCodeMLM,
    MuonAdamW,
    UserError,
    build_model,
    build_tokenizer,
    compute_metrics,
    encode_lexemes,
    preprocess_logits_for_metrics,
)
from hf_codenet.training.loader import StepDataLoader
from hf_codenet.training.model_snapshot import ModelSnapshot

SHAPE = {"layers": 1, "hidden_size": 8, "heads": 2, "feed_forward": 12, "max_length": 32}
METRICS = {"compute_metrics": compute_metrics, "preprocess_logits_for_metrics": preprocess_logits_for_metrics}


@pytest.fixture(scope="module")
def tokenizer(sample_sources):
    return build_tokenizer(sample_sources[:16])


@pytest.fixture(scope="module")
def rows(tokenizer, sample_sources):
    return [{"input_ids": ids[: 16 + i]} for i, ids in enumerate(tokenizer(sample_sources[:16])["input_ids"])]


@pytest.fixture
def build_trainer(tokenizer, rows, tmp_path):
    def build(trainer_class=CodeMLMTrainer, arguments=None, **parts):
        set_seed(0)
        defaults = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.05, "save_strategy": "no"}
        defaults |= {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False}
        default_parts = {
            "model": build_model(tokenizer, **SHAPE),
            "data_collator": DataCollatorForCodeMLM(tokenizer),
            "train_dataset": rows,
        }
        training_arguments = TrainingArguments(tmp_path, **defaults | (arguments or {}))
        return trainer_class(args=training_arguments, **default_parts | parts)

    return build


def compute_losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def get_layer(model):
    return model.bert.encoder.layer[0]


def do_nothing(*arguments):
    return None


def patch_attention_class(model):
    forward = BertSelfAttention.forward
    wrapper = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    return mock.patch.object(BertSelfAttention, "forward", wrapper)


MODEL_CHANGES = {
    "forward_hook": lambda model: get_layer(model).register_forward_hook(do_nothing),
    "root_pre_hook": lambda model: model.register_forward_pre_hook(do_nothing),
    "backward_hook": lambda model: model.bert.embeddings.register_full_backward_hook(do_nothing),
    "global_hook": lambda model: register_module_forward_hook(do_nothing),
    "global_backward_hook": lambda model: register_module_full_backward_hook(do_nothing),
    "gradient_hook": lambda model: get_layer(model).output.dense.weight.register_hook(do_nothing),
    "patched_class": patch_attention_class,
    "patched_forward": lambda model: setattr(get_layer(model), "forward", do_nothing),
    "patched_method": lambda model: setattr(get_layer(model), "feed_forward_chunk", do_nothing),
    "wrapped_module": lambda model: setattr(model.bert, "encoder", nn.Sequential(model.bert.encoder)),
    "replaced_module": lambda model: setattr(model.bert.embeddings, "LayerNorm", nn.Identity()),
    "parametrization": lambda model: nn.utils.parametrizations.weight_norm(
        get_layer(model).attention.self.key
    ),
    "removed_bias": lambda model: setattr(get_layer(model).attention.self.value, "bias", None),
    "scaling": lambda model: setattr(get_layer(model).attention.self, "scaling", 1.0),
    "max_norm": lambda model: setattr(model.bert.embeddings.word_embeddings, "max_norm", 1.0),
    "position_ids": lambda model: setattr(model.bert.embeddings, "position_ids", torch.zeros(1, 32).long()),
    "bfloat16": lambda model: model.bfloat16(),
}


def test_snapshot_detects_each_change_to_model(tokenizer, monkeypatch):
    monkeypatch.setattr("torch.nn.modules.module._global_is_full_backward_hook", None)
    for name, change_model in MODEL_CHANGES.items():
        model = build_model(tokenizer, **SHAPE)
        snapshot = ModelSnapshot(model)
        assert snapshot.is_stock and snapshot.is_current(model), name
        with ExitStack() as stack:
            if hasattr(handle := change_model(model), "__enter__"):
                stack.enter_context(handle)
            assert not snapshot.is_current(model) and not ModelSnapshot(model).is_stock, name


@pytest.mark.parametrize("arguments", [{}, {"bf16": True}])
def test_loaded_model_keeps_fast_paths(arguments, build_trainer, tokenizer, rows, tmp_path, monkeypatch):
    class LoggingTrainer(CodeMLMTrainer):
        def log(self, *args, **kwargs):
            super().log(*args, **kwargs)

    build_model(tokenizer, **SHAPE).save_pretrained(tmp_path / "model")
    model = BertForMaskedLM.from_pretrained(tmp_path / "model")
    model(torch.tensor([[2, 3]]), output_hidden_states=True)  # which installs transformers' own hooks
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    trainer = build_trainer(
        LoggingTrainer,
        arguments | {"eval_strategy": "steps", "eval_steps": 1},
        model=model,
        eval_dataset=rows[:2],
    )
    with (
        mock.patch.object(CodeMLMTrainer, "compute_logits", wraps=trainer.compute_logits) as fast_pass,
        mock.patch("hf_codenet.training.trainer.ModelSnapshot", wraps=ModelSnapshot) as snapshot,
    ):
        trainer.train()
    assert (fast_pass.call_count, snapshot.call_count) == (2, 1) and trainer.state.total_flos > 0
    assert isinstance(trainer.callback_handler.train_dataloader, StepDataLoader)


def test_hook_runs_with_same_batches_and_loss_scale(build_trainer):
    class AddHook(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 1:
                get_layer(model).register_forward_hook(lambda module, inputs, output: calls.append(output))

    calls, arguments = [], {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    expected = compute_losses(build_trainer(arguments=arguments))
    assert compute_losses(build_trainer(arguments=arguments, callbacks=[AddHook])) == pytest.approx(expected)
    assert len(calls) == 2
    ablated = build_trainer(arguments=arguments)
    get_layer(ablated.model).register_forward_hook(lambda module, inputs, output: output * 0)
    assert compute_losses(ablated) != pytest.approx(expected, abs=1e-3)


class FirstTokenCollator(DataCollatorForCodeMLM):
    def __call__(self, examples):
        batch = super().__call__(examples)
        batch["labels"][:, 0] = 5
        return batch


def build_trainer_subclass(base, name):
    methods = {
        "_get_train_sampler": lambda self, dataset=None: SequentialSampler(range(8)),
        "get_train_dataloader": lambda self: [
            batch | {"labels": batch["input_ids"]} for batch in base.get_train_dataloader(self)
        ],
    }
    return type("Subclass", (base,), {name: methods[name]} if name else {})


@pytest.mark.parametrize(
    "case", ["collator", "_get_train_sampler", "get_train_dataloader", "attention_mask", "token_type_ids"]
)
def test_custom_batches_give_stock_trainer_losses(case, build_trainer, tokenizer, rows):
    parts, method_name = {}, case if "train" in case else None
    if case == "collator":
        parts["data_collator"] = FirstTokenCollator(tokenizer)
    elif not method_name:
        columns = [{case: [i % 2 for i in range(len(row["input_ids"]))]} for row in rows]
        parts["train_dataset"] = Dataset.from_list([row | column for row, column in zip(rows, columns)])
    actual, expected = (
        compute_losses(build_trainer(build_trainer_subclass(base, method_name), **parts))
        for base in (CodeMLMTrainer, Trainer)
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_overridden_loss_gets_stock_inputs(build_trainer):
    class RelabellingTrainer(CodeMLMTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            assert inputs.keys() == {"input_ids", "attention_mask", "labels"}
            return super().compute_loss(model, inputs | {"labels": inputs["labels"].clamp(max=5)}, **kwargs)

    relabelled, baseline = (
        compute_losses(build_trainer(cls)) for cls in (RelabellingTrainer, CodeMLMTrainer)
    )
    assert relabelled[1] < baseline[1] - 0.1


@pytest.mark.parametrize(
    "arguments",
    [{"train_sampling_strategy": "batch_rebalance"}, {"accelerator_config": {"split_batches": True}}],
)
def test_batch_arguments_select_stock_loader(arguments, build_trainer):
    assert not isinstance(build_trainer(arguments=arguments).get_train_dataloader(), StepDataLoader)


@pytest.mark.parametrize("arguments", [{"gradient_checkpointing": True}, {"neftune_noise_alpha": 5}])
def test_step_arguments_select_stock_pass(arguments, build_trainer):
    with mock.patch.object(CodeMLMTrainer, "compute_logits", side_effect=AssertionError):
        assert len(compute_losses(build_trainer(arguments=arguments))) == 2


def test_auto_find_batch_size_reduces_batches(build_trainer):
    def limit_memory(module, inputs):
        batch_sizes.append(len(inputs[0]))
        if len(inputs[0]) > 7:
            raise RuntimeError("CUDA out of memory.")

    trainer, batch_sizes = build_trainer(arguments={"auto_find_batch_size": True}), []
    get_layer(trainer.model).register_forward_pre_hook(limit_memory)
    assert len(compute_losses(trainer)) == 2 and batch_sizes[0] == 8 > batch_sizes[-1]


def test_step_batches_follow_epoch_and_collator_seed(build_trainer, tokenizer):
    def get_labels(epoch, seed=None):
        dataloader = build_trainer(
            data_collator=DataCollatorForCodeMLM(tokenizer, seed=seed)
        ).get_train_dataloader()
        dataloader.set_epoch(epoch)  # after a callback ends an epoch early, the step does not give the epoch
        return next(iter(dataloader))["labels"].tolist()

    assert get_labels(0) == get_labels(0) != get_labels(1) and get_labels(0, seed=1) != get_labels(0, seed=2)


def test_long_rows_are_evaluated_in_windows(build_trainer, tokenizer):
    long_rows = [{"input_ids": [2 + i % 20 for i in range(length)]} for length in (400, 33, 10)]
    trainer = build_trainer(
        eval_dataset={"arrow": Dataset.from_list(long_rows), "list": long_rows}, **METRICS
    )
    metrics = trainer.evaluate()
    assert metrics["eval_arrow_loss"] == metrics["eval_list_loss"] > 0
    labelled_rows = [row | {"labels": row["input_ids"]} for row in long_rows]
    labels = [batch["labels"] for batch in trainer.get_eval_dataloader(labelled_rows)]
    assert [label for batch in labels for label in batch[batch != -100].tolist()] == [
        label for row in long_rows for label in row["input_ids"]
    ]
    with pytest.raises(UserError, match="more than 32 tokens"):
        trainer.predict(long_rows)
    subclassed = build_trainer(data_collator=FirstTokenCollator(tokenizer), train_dataset=long_rows)
    assert len(compute_losses(subclassed)) == 2


class CopyingModel(BertForMaskedLM):
    """Predicts each input token, and `;` for a mask."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        predicted_ids = input_ids.where(input_ids != self.config.vocab_size - 1, self.semicolon_id)
        logits = nn.functional.one_hot(predicted_ids, self.config.vocab_size).float()
        return {"loss": logits.mean(), "logits": logits}


@pytest.fixture(scope="module")
def lexeme_parts(sample_sources):
    tokenizer = build_tokenizer(tokenization="lexeme")
    model = CopyingModel(build_model(tokenizer, "lexeme", **SHAPE | {"max_length": 256}).config)
    model.semicolon_id = tokenizer.convert_tokens_to_ids(";")
    rows = [
        {"input_ids": ids[30 : 50 + i]}
        for i, ids in enumerate(encode_lexemes(tokenizer, sample_sources[:24]))
    ]
    return tokenizer, model, rows


@pytest.mark.parametrize("trainer_class", [Trainer, CodeMLMTrainer])
def test_lexeme_metrics_count_only_masked_positions(trainer_class, build_trainer, lexeme_parts):
    tokenizer, model, rows = lexeme_parts

    def evaluate(arguments, **parts):
        collator = DataCollatorForCodeMLM(tokenizer, seed=0)
        trainer = build_trainer(
            trainer_class, arguments, model=model, data_collator=collator, **METRICS | parts
        )
        return trainer.evaluate(rows)["eval_top1"]

    def compute_expected(prediction):
        masked_labels = prediction.label_ids[prediction.inputs == tokenizer.mask_token_id]
        return {"top1": (masked_labels == model.semicolon_id).mean()}

    with_inputs, without_preprocessing = (
        {"include_for_metrics": ["inputs"]},
        {"preprocess_logits_for_metrics": None},
    )
    expected = evaluate(with_inputs, compute_metrics=compute_expected)
    assert 0 < expected < 0.3
    for arguments in ({}, {"eval_do_concat_batches": False}, {"batch_eval_metrics": True}):
        assert evaluate(arguments) == pytest.approx(expected), arguments
    for arguments in (with_inputs, {"batch_eval_metrics": True}):
        assert evaluate(arguments, **without_preprocessing) == pytest.approx(expected), arguments
    if trainer_class is Trainer:
        with pytest.raises(UserError, match="pass preprocess_logits_for_metrics"):
            evaluate({}, **without_preprocessing)
    else:
        assert evaluate({}, **without_preprocessing) == pytest.approx(expected)


def test_interrupted_batch_evaluation_does_not_affect_next(build_trainer, rows):
    class Interrupt(TrainerCallback):
        def on_prediction_step(self, args, state, control, **kwargs):
            if next(call_counter) == 2:
                raise KeyboardInterrupt

    call_counter, arguments = iter(range(99)), {"per_device_eval_batch_size": 4}
    expected = build_trainer(arguments=arguments, **METRICS).evaluate(rows)["eval_top5"]
    trainer = build_trainer(
        arguments=arguments | {"batch_eval_metrics": True}, callbacks=[Interrupt], **METRICS
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.evaluate(rows)
    assert trainer.evaluate(rows)["eval_top5"] == expected > 0


@pytest.mark.parametrize("trainer_class", [Trainer, CodeMLMTrainer])
def test_optimizer_class_gives_same_losses_as_instance(trainer_class, build_trainer, tokenizer):
    set_seed(0)
    model, options = build_model(tokenizer, **SHAPE), {"lr": 0.02, "muon_lr": 0.1}
    by_instance = build_trainer(trainer_class, model=model, optimizers=(MuonAdamW(model, **options), None))
    expected = compute_losses(by_instance)
    by_class = build_trainer(trainer_class, optimizer_cls_and_kwargs=(MuonAdamW, options))
    assert compute_losses(by_class) == pytest.approx(expected)
