"""IBM's notebook, from hf_codenet's parts and the stock Trainer: notebook.py DATA OUTPUT_DIRECTORY."""

import sys

from transformers import Trainer, TrainingArguments, pipeline, set_seed

import hf_codenet

data, output_directory = sys.argv[1:]
set_seed(0)
corpus = hf_codenet.load_corpus(data)
tokenizer = hf_codenet.build_tokenizer(corpus["train"]["text"], vocab_size=256)
dataset = corpus.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)

trainer = Trainer(  # hf_codenet.CodeMLMTrainer takes the same arguments, and is faster
    model=hf_codenet.build_model(tokenizer, preset="notebook"),
    args=TrainingArguments(
        output_directory,
        num_train_epochs=5,
        per_device_train_batch_size=32,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="epoch",
        save_strategy="no",
    ),
    processing_class=tokenizer,
    train_dataset=dataset["train"],
    eval_dataset=dataset["validation"],
    data_collator=hf_codenet.DataCollatorForCodeMLM(tokenizer, mlm_probability=0.15),
    compute_metrics=hf_codenet.compute_metrics,
    preprocess_logits_for_metrics=hf_codenet.preprocess_logits_for_metrics,
)
trainer.train()
trainer.save_model()
metrics = trainer.evaluate()

result = hf_codenet.evaluate(trainer.model, corpus, tokenizer=tokenizer)  # the notebook's protocol
print(f"test: top-1 {result.top1:.2%}, top-5 {result.top5:.2%}")
fill = pipeline("fill-mask", model=output_directory)
print(fill("for (i = 0; i < [mask](s); i++) putchar(s[i]);")[0]["token_str"])
