"""Fine-tune the encoder to tell which problem a program solves: classify.py OUTPUT STEPS TABLE.jsonl"""

import sys

from datasets import load_dataset
from transformers import (
    AutoModelForSequenceClassification,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    set_seed,
)

from hf_codenet import LexemeTokenizer, MuonAdamW, pretrained_path

output_directory, step_count, table = sys.argv[1:]
set_seed(0)

tokenizer = LexemeTokenizer.from_pretrained(pretrained_path())
programs = load_dataset("json", data_files=table, split="train").select_columns(["code", "problem"])
programs = programs.class_encode_column("problem").rename_column("problem", "label")
programs = programs.map(lambda rows: tokenizer(rows["code"], truncation=True), batched=True)
splits = programs.train_test_split(test_size=min(len(programs) // 10, 1_000), seed=0)

problems = programs.features["label"].names
model = AutoModelForSequenceClassification.from_pretrained(
    pretrained_path(), id2label=dict(enumerate(problems))
)


def compute_accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


arguments = TrainingArguments(
    output_directory,
    max_steps=int(step_count),
    per_device_train_batch_size=16,
    warmup_steps=0.05,
    save_strategy="no",
)
trainer = Trainer(
    model,
    arguments,
    DataCollatorWithPadding(tokenizer),
    splits["train"],
    splits["test"],
    processing_class=tokenizer,
    compute_metrics=compute_accuracy,
    optimizers=(MuonAdamW(model, lr=1e-3, muon_lr=3e-3), None),
)
trainer.train()
metrics = trainer.evaluate()
trainer.save_model()
print(f"accuracy {metrics['eval_accuracy']:.1%} on {len(problems)} problems")
