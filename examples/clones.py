"""Train clone retrieval with sentence-transformers, for `embed`: clones.py OUTPUT STEPS TABLE.jsonl..."""

import sys

import numpy as np
import torch
from datasets import Dataset, load_dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from torch.nn import functional as F
from torch.utils.data import BatchSampler, SequentialSampler

from hf_codenet import MuonAdamW, load_sentence_transformer

PAIR_COUNT = 16


class PairLoss(torch.nn.Module):
    """Rows 2i and 2i + 1 solve the same problem, and each must find the other among all rows of the batch."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, columns, labels):
        lengths, order = columns[0]["attention_mask"].sum(1).sort()
        outputs = []
        for rows, row_lengths in zip(order.split(8), lengths.split(8)):  # similar lengths need little padding
            features = {
                key: columns[0][key][rows, : row_lengths[-1]] for key in ("input_ids", "attention_mask")
            }
            outputs.append(self.model(features)["sentence_embedding"])
        vectors = F.normalize(torch.cat(outputs))[order.argsort()]
        logits = (20 * vectors @ vectors.T).fill_diagonal_(-torch.inf)
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device) ^ 1)


def iter_batches(table, rng):
    """Yield two programs for each of `PAIR_COUNT` problems. A problem weighs the square root of its size."""
    rows = load_dataset("json", data_files=table, split="train").to_pandas()
    problems = [programs.to_numpy() for _, programs in rows.groupby("problem")["code"] if len(programs) > 1]
    weights = np.sqrt([len(programs) for programs in problems])
    while True:
        indices = rng.choice(len(problems), PAIR_COUNT, replace=False, p=weights / weights.sum())
        yield [text for index in indices for text in rng.choice(problems[index], 2, replace=False)]


# Batches alternate between tables, since a program from another table is too easy a negative.
output_directory, step_count, *tables = sys.argv[1:]
sources = [iter_batches(table, np.random.default_rng(0)) for table in tables]
texts = [text for step in range(int(step_count)) for text in next(sources[step % len(sources)])]

model = load_sentence_transformer()
arguments = SentenceTransformerTrainingArguments(
    output_directory,
    num_train_epochs=1,
    batch_sampler=lambda rows, **_: BatchSampler(SequentialSampler(rows), 2 * PAIR_COUNT, drop_last=False),
    warmup_steps=0.05,
    save_strategy="no",
)
optimizers = MuonAdamW(model, lr=1e-3, muon_lr=3e-3), None
dataset = Dataset.from_dict({"text": texts})
SentenceTransformerTrainer(model, arguments, dataset, loss=PairLoss(model), optimizers=optimizers).train()

# Moving a quarter of the way back to the pre-trained weights generalizes better to new problems.
for parameter, pretrained in zip(model.parameters(), load_sentence_transformer().parameters()):
    parameter.data.lerp_(pretrained.data, 0.25)
model.save(output_directory, create_model_card=False)
