"""Fine-tune the encoder to find programs for the same problem: clones.py TABLE.jsonl OUTPUT [STEPS]

It needs `pip install sentence-transformers`. `hf_codenet.embed(texts, OUTPUT)` reads the result.
"""

import random
import sys
from collections import defaultdict

from datasets import Dataset, load_dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch.utils.data import BatchSampler, SequentialSampler

from hf_codenet import MuonAdamW, load_sentence_transformer

table, output_directory, *rest = sys.argv[1:]
step_count = int(rest[0]) if rest else 500

programs_by_problem = defaultdict(list)
for row in load_dataset("json", data_files=table, split="train"):
    programs_by_problem[row["problem"]].append(row["code"])
problems = [programs for programs in programs_by_problem.values() if len(programs) > 1]

# A batch has two programs of each of several problems, and every other program in it is a negative.
rng, batch_size = random.Random(0), min(len(problems), 16)
pairs = [rng.sample(programs, 2) for _ in range(step_count) for programs in rng.sample(problems, batch_size)]
dataset = Dataset.from_list([{"anchor": anchor, "positive": positive} for anchor, positive in pairs])

model = load_sentence_transformer()
arguments = SentenceTransformerTrainingArguments(
    output_directory,
    num_train_epochs=1,
    per_device_train_batch_size=batch_size,
    batch_sampler=lambda rows, **_: BatchSampler(SequentialSampler(rows), batch_size, drop_last=False),
    warmup_steps=0.05,
    save_strategy="no",
)
trainer = SentenceTransformerTrainer(
    model,
    arguments,
    dataset,
    loss=MultipleNegativesRankingLoss(model),
    optimizers=(MuonAdamW(model, lr=1e-3, muon_lr=3e-3), None),
)
trainer.train()
model.save(output_directory, create_model_card=False)
