"""`CodeMLMTrainer` and the other parts, as a user's own script uses them."""

import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import (
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    pipeline,
    set_seed,
)

from hf_codenet import (
    CodeMLMTrainer,
    DataCollatorForCodeMLM,
    MaskedAccuracy,
    MuonAdamW,
    build_model,
    build_tokenizer,
    compute_metrics,
    encode_lexemes,
    fill,
    preprocess_logits_for_metrics,
)
from hf_codenet.training.batches import split_by_length
from tests.helpers import load_weights

SNIPPET = "for (i = 0; i < n; i++) [mask](s[i]);"


@pytest.fixture(scope="module")
def tokenizer(sample_sources):
    return build_tokenizer(sample_sources)


@pytest.fixture
def build_trainer(tokenizer, sample_sources, tmp_path):
    def build(
        trainer_class=CodeMLMTrainer, collator=None, dropout=0.0, name="run", use_muon=False, **arguments
    ):
        set_seed(0)
        model = build_model(tokenizer, hidden_size=16, num_attention_heads=2, hidden_dropout_prob=dropout)
        dataset = Dataset.from_dict({"code": sample_sources[:40]}).map(lambda row: tokenizer(row["code"]))
        defaults = {
            "learning_rate": 0.01,
            "max_steps": 8,
            "logging_steps": 1,
            "use_cpu": True,
            "disable_tqdm": True,
        }
        return trainer_class(
            model=model,
            args=TrainingArguments(tmp_path / name, **defaults | arguments),
            processing_class=tokenizer,
            train_dataset=dataset,
            eval_dataset=dataset.select(range(10)),
            data_collator=collator or DataCollatorForCodeMLM(tokenizer),
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            optimizers=(MuonAdamW(model) if use_muon else None, None),
        )

    return build


def get_losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    "options", [{}, {"per_device_train_batch_size": 40}, {"label_smoothing_factor": 0.1}, {"use_muon": True}]
)
def test_losses_equal_stock_trainer_with_stock_collator(options, build_trainer, tokenizer):
    losses = []
    for trainer_class in (Trainer, CodeMLMTrainer):
        trainer = build_trainer(trainer_class, DataCollatorForLanguageModeling(tokenizer), **options)
        trainer.train()
        losses.append(get_losses(trainer))
    assert losses[1] == pytest.approx(losses[0], abs=1e-3) and losses[0][-1] < losses[0][0]


@pytest.mark.parametrize("trainer_class", [Trainer, CodeMLMTrainer])
def test_evaluate_predict_save_and_pipeline_work(trainer_class, build_trainer, tokenizer, tmp_path):
    trainer = build_trainer(trainer_class, max_steps=-1, num_train_epochs=2, eval_strategy="epoch")
    assert trainer.train().global_step == 10 and trainer.state.epoch == 2
    metrics = trainer.evaluate()
    assert 0 < metrics["eval_top1"] < metrics["eval_top5"] <= 1
    output = trainer.predict(trainer.eval_dataset)
    assert output.predictions.shape == (*output.label_ids.shape, 5) and len(output.label_ids) == 10

    trainer.save_model(tmp_path / "saved")
    in_memory = pipeline("fill-mask", model=trainer.model, tokenizer=tokenizer)(SNIPPET)
    assert pipeline("fill-mask", model=str(tmp_path / "saved"))(SNIPPET) == in_memory
    for result in (*fill(SNIPPET, tmp_path / "saved"), *fill(SNIPPET, trainer.model, tokenizer=tokenizer)):
        assert result.blanks[0].answer.probability == pytest.approx(in_memory[0]["score"], abs=1e-5)


def test_saved_model_is_portable_to_transformers_4(build_trainer, tmp_path):
    trainer = build_trainer()
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    weights = load_weights(tmp_path / "saved")
    assert weights["cls.predictions.bias"].any()
    assert torch.equal(weights["cls.predictions.bias"], weights["cls.predictions.decoder.bias"])
    assert (
        json.loads((tmp_path / "saved/tokenizer_config.json").read_text())["tokenizer_class"]
        == "PreTrainedTokenizerFast"
    )


def test_trainer_replaces_no_attribute_and_no_global_state(build_trainer):
    def get_global_state():
        return dict(os.environ), torch.get_num_threads(), torch.backends.cuda.cudnn_sdp_enabled()

    reference = build_trainer(Trainer)
    reference.train()
    before = get_global_state()
    trainer = build_trainer()
    trainer.train()
    assert get_global_state() == before
    assert vars(trainer.model).keys() == vars(reference.model).keys()
    assert not any(callable(getattr(Trainer, name, None)) for name in vars(trainer))


@pytest.mark.parametrize("step", [3, 5])  # within an epoch, and at its end
def test_resume_is_exact_and_evaluation_has_no_effect(step, build_trainer, tmp_path):
    uninterrupted = build_trainer(dropout=0.1, save_steps=step, use_muon=True)
    uninterrupted.train()
    resumed = build_trainer(dropout=0.1, name="resumed", use_muon=True, eval_strategy="steps", eval_steps=1)
    resumed.train(str(tmp_path / f"run/checkpoint-{step}"))
    evaluated = build_trainer(
        dropout=0.1, name="evaluated", use_muon=True, eval_strategy="steps", eval_steps=2
    )
    evaluated.train()
    for trainer in (resumed, evaluated):
        torch.testing.assert_close(
            trainer.model.bert.state_dict(), uninterrupted.model.bert.state_dict(), rtol=0, atol=0
        )


def test_accumulation_and_workers_give_same_losses(build_trainer):
    single = build_trainer(per_device_train_batch_size=8)
    single.train()
    accumulated = build_trainer(
        per_device_train_batch_size=2, gradient_accumulation_steps=4, dataloader_num_workers=1
    )
    accumulated.train()
    assert get_losses(accumulated) == pytest.approx(get_losses(single), abs=1e-4)


def test_callback_can_stop_training(build_trainer):
    class StopAfterThreeSteps(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 3

    trainer = build_trainer()
    trainer.add_callback(StopAfterThreeSteps)
    assert trainer.train().global_step == 3


@pytest.mark.parametrize("trainer_class", [Trainer, CodeMLMTrainer])
def test_lexeme_parts_train_with_either_trainer(trainer_class, sample_sources, tmp_path):
    tokenizer = build_tokenizer(tokenization="lexeme")
    dataset = Dataset.from_dict({"input_ids": encode_lexemes(tokenizer, sample_sources[:16])})
    model = build_model(tokenizer, "lexeme", layers=2, hidden_size=16, heads=2)
    arguments = TrainingArguments(tmp_path, learning_rate=0.02, max_steps=10, logging_steps=1, use_cpu=True)
    trainer = trainer_class(model, arguments, DataCollatorForCodeMLM(tokenizer), dataset)
    trainer.train()
    assert get_losses(trainer)[-1] < get_losses(trainer)[0] - 1


def test_metric_gives_wilson_interval():
    predictions = [[7, 1, 2, 3, 4]] * 90 + [[1, 2, 3, 7, 4]] * 6 + [[1, 2, 3, 4, 5, 7]] * 4 + [[7]]
    scores = MaskedAccuracy().compute(predictions=predictions, references=[7] * 100 + [-100])
    assert (scores["top1"], scores["top5"]) == (0.9, 0.96)
    assert (scores["top1_low"], scores["top1_high"]) == pytest.approx((0.8256, 0.9448), abs=1e-4)
    assert MaskedAccuracy().compute(predictions=[7, 8], references=[7, 9])["top1"] == 0.5


def test_compute_metrics_accepts_logits_or_ids():
    logits, labels = torch.arange(8.0).expand(1, 4, 8), np.array([[7, 3, 2, -100]])
    for predictions in (logits, preprocess_logits_for_metrics(logits, None)):
        assert compute_metrics((predictions.numpy(), labels)) == pytest.approx({"top1": 1 / 3, "top5": 2 / 3})


def test_notebook_example_trains_stock_model(tmp_path, monkeypatch, capsys):
    script = Path(__file__).parents[1] / "examples/notebook.py"
    monkeypatch.setattr(sys, "argv", [str(script), "sample", str(tmp_path)])
    variables = runpy.run_path(str(script), run_name="__main__")
    assert type(variables["trainer"]) is Trainer and variables["metrics"]["eval_top5"] > 0.4
    assert len(pipeline("fill-mask", model=str(tmp_path))(SNIPPET)) == 5


def test_split_by_length_removes_only_padding(tokenizer):
    batch = DataCollatorForCodeMLM(tokenizer)([[5] * length for length in range(300, 0, -10)])
    groups = split_by_length(batch)
    assert [group["input_ids"].shape for group in groups] == [(10, 100), (10, 200), (10, 300)]
    for name, padding in (("attention_mask", 0), ("labels", -100)):
        assert sum((group[name] != padding).sum() for group in groups) == (batch[name] != padding).sum()
