"""Assemble the library's parts into the trainer of a run."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from transformers import BertForMaskedLM, PreTrainedTokenizerFast, TrainerCallback, set_seed

from hf_codenet.configuration import TrainingConfig
from hf_codenet.constants import IGNORE_INDEX
from hf_codenet.corpus.dataset import Corpus, get_file_indices
from hf_codenet.corpus.encoding import count_tokens, encode_rows
from hf_codenet.corpus.training_record import RunManifest, get_training_split_names
from hf_codenet.errors import UserError
from hf_codenet.evaluation.file_rows import FileRows
from hf_codenet.evaluation.metric import compute_metrics, preprocess_logits_for_metrics
from hf_codenet.evaluation.predictions import EncodedRows
from hf_codenet.modeling.building import build_model_from_config, resize_vocabulary
from hf_codenet.modeling.growth import grow_model
from hf_codenet.modeling.persistence import load_weights
from hf_codenet.tokenization.schemes import (
    get_native_tokenization,
    get_tokenization,
)
from hf_codenet.tokenization.tokenizer import convert_to_tokenizer, load_vocabulary
from hf_codenet.tokenization.vocabulary import Vocabulary
from hf_codenet.training.checkpoints import CheckpointStore
from hf_codenet.training.collator import DataCollatorForCodeMLM
from hf_codenet.training.optimizer import MuonAdamW
from hf_codenet.training.sampler import StepBatchSampler
from hf_codenet.workflow.arguments import RunArguments
from hf_codenet.workflow.run_trainer import RunTrainer

_EDIT_LOOKAHEAD = 24
_MAX_VALIDATION_MASKS = 4_000
_MAX_VALIDATION_MASKS_PER_FILE = 32


def build_trainer(
    corpus: Corpus,
    manifest: RunManifest,
    arguments: RunArguments,
    callbacks: Sequence[TrainerCallback] = (),
    launcher_process_id: int | None = None,
) -> RunTrainer:
    config, runtime = manifest.config, manifest.runtime_config
    table = corpus.get_table(*get_training_split_names(config))
    set_seed(config.seed)  # `Trainer` seeds too, but only after the weights are drawn
    checkpoints = CheckpointStore(Path(str(arguments.output_dir)), manifest.run_id)
    base_model_directory = manifest.base_model_directory and (
        checkpoints.find_latest_valid_checkpoint() or Path(manifest.base_model_directory)
    )
    model, tokenizer = _build_model_and_tokenizer(table, config, base_model_directory or None)
    collator = _build_collator(tokenizer, config)
    sampler = _build_sampler(table, collator.vocabulary, manifest)

    epoch_limit = config.num_train_epochs and math.ceil(config.num_train_epochs * sampler.steps_per_epoch)
    step_count = min(int(limit) for limit in (config.max_steps, epoch_limit) if limit)
    arguments.max_steps = step_count
    arguments.logging_steps = min(_to_steps(runtime.logging_steps, step_count), _to_steps(0.1, step_count))
    arguments.eval_steps = _to_steps(runtime.eval_steps, step_count)
    arguments.save_steps = _to_steps(runtime.save_steps, step_count)
    arguments.settings = {"preset": manifest.preset, **config.to_dict(), **runtime.to_dict()}
    return RunTrainer(
        model=model,
        args=arguments,
        processing_class=tokenizer,
        data_collator=collator,
        eval_dataset=_build_validation_examples(corpus, collator.vocabulary, config, step_count),
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        optimizers=(_build_optimizer(model.to(arguments.device), config, arguments.bf16), None),
        callbacks=list(callbacks),
        sampler=sampler,
        objective=config.objective,
        checkpoints=checkpoints,
        save_total_limit=runtime.save_total_limit,
        launcher_process_id=launcher_process_id,
    )


def _to_steps(interval: float, step_count: int) -> int:
    return math.ceil(round(interval * step_count, 6)) if interval < 1 else int(interval)


def _build_model_and_tokenizer(
    table: pa.Table, config: TrainingConfig, base_model_directory: Path | None
) -> tuple[BertForMaskedLM, PreTrainedTokenizerFast]:
    base_vocabulary = load_vocabulary(base_model_directory) if base_model_directory else None
    vocabulary = _build_vocabulary(table, config, base_vocabulary)
    tokenizer = convert_to_tokenizer(vocabulary, config.max_position_embeddings)
    if base_model_directory and base_vocabulary:
        model = resize_vocabulary(load_weights(base_model_directory), base_vocabulary, vocabulary, config)
        model = grow_model(model, config)
        model.bert.embeddings.position_embeddings.requires_grad_(not config.freeze_positions)
    else:
        model = build_model_from_config(vocabulary, config)
    # The loss depends on neither of these. Checkpoints list only the other parameters' optimizer state.
    model.cls.predictions.bias.requires_grad_(config.tie_word_embeddings)
    for layer in model.bert.encoder.layer:
        layer.attention.self.key.bias.requires_grad_(False)
    return model, tokenizer


def _build_collator(tokenizer: PreTrainedTokenizerFast, config: TrainingConfig) -> DataCollatorForCodeMLM:
    if get_tokenization(config.tokenization).has_spellings:
        return DataCollatorForCodeMLM(
            tokenizer,
            config.mlm_probability,
            mutation_probability=config.mutation_probability,
            edit_fraction=config.edit_fraction,
        )
    return DataCollatorForCodeMLM(
        tokenizer, config.mlm_probability, config.mask_replace_prob, config.random_replace_prob
    )


def _build_vocabulary(table: pa.Table, config: TrainingConfig, base: Vocabulary | None) -> Vocabulary:
    if base and (base.prefix_ids or base.suffix_ids):
        raise UserError("`from_model` needs a tokenizer that adds no [CLS] or [SEP]")
    tokenization = get_tokenization(config.tokenization)
    vocabulary = tokenization.build_vocabulary(lambda: count_tokens(table), config.vocab_size, base)
    if not vocabulary.token_to_id:
        raise UserError("the training programs contain only special tokens")
    return vocabulary


def _build_sampler(table: pa.Table, vocabulary: Vocabulary, manifest: RunManifest) -> StepBatchSampler:
    config = manifest.config
    tokenization = get_native_tokenization(vocabulary)
    rows = manifest.convert_training_rows(encode_rows(table, vocabulary, tokenization))
    return StepBatchSampler(
        tokenization.get_contexts(rows, get_file_indices(table))[0],
        max_length=config.max_position_embeddings,
        batch_size=config.batch_size,
        seed=config.seed,
        group_by_length=config.group_by_length,
        fragment_fraction=config.fragment_fraction,
        has_documents=tokenization.has_spellings,
        lookahead=_EDIT_LOOKAHEAD if tokenization.has_spellings and config.edit_fraction else 0,
    )


def _build_optimizer(model: BertForMaskedLM, config: TrainingConfig, use_bfloat16: bool) -> MuonAdamW:
    return MuonAdamW(
        model,
        lr=config.learning_rate,
        muon_lr=config.muon_learning_rate if config.optimizer == "muon" else None,
        betas=(config.adam_beta1, config.adam_beta2),
        eps=config.adam_epsilon,
        weight_decay=config.weight_decay,
        orthogonalization_dtype=torch.bfloat16 if use_bfloat16 else torch.float32,
    )


def _build_validation_examples(
    corpus: Corpus, vocabulary: Vocabulary, config: TrainingConfig, step_count: int
) -> list[dict[str, np.ndarray]]:
    """Return examples with one mask each, as in the test protocol, sorted by length."""
    max_length = config.max_position_embeddings
    table = corpus.get_table("validation")
    encoded = EncodedRows.from_table(table, vocabulary, get_native_tokenization(vocabulary), max_length)
    files = FileRows.from_table(table, encoded.rows.lengths)
    mask_count = _MAX_VALIDATION_MASKS
    if config.num_hidden_layers > 1:  # each mask costs a pass, which would dominate a short run
        mask_count = min(mask_count, max(step_count * config.batch_size // 20, 1))
    file_count = min(len(files), mask_count)
    file_indices = np.arange(file_count) * len(files) // file_count
    positions = files.draw_positions(mask_count // file_count, seed=0)[:, :_MAX_VALIDATION_MASKS_PER_FILE]
    windows, mask_positions = encoded.get_windows(files.select_targets(file_indices, positions), max_length)

    examples = []
    for start, length, position in zip(windows.start_offsets, windows.lengths, mask_positions):
        input_ids = windows.ids[start : start + length].astype(np.int32)
        labels = np.full_like(input_ids, IGNORE_INDEX)
        labels[position], input_ids[position] = input_ids[position], vocabulary.mask_token_id
        examples.append({"input_ids": input_ids, "labels": labels})
    return sorted(examples, key=lambda example: len(example["input_ids"]))
