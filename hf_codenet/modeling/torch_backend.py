"""Run the forward passes on torch."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import BertForMaskedLM, BertModel

from hf_codenet.errors import UserError
from hf_codenet.modeling.forward import (
    compute_all_position_logits,
    compute_hidden_states,
    compute_target_logits,
)
from hf_codenet.tokenization.vocabulary import Vocabulary


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def convert_to_masked_lm(model: Any, needs_head: bool) -> BertForMaskedLM:
    """Return `model`, or a stock model that computes the same. `model` is left as it is."""
    if hasattr(model, "merge_and_unload"):
        model = copy.deepcopy(model)
        model = model.merge_and_unload() if model.get_model_status().enabled else model.unload()
    elif hasattr(model, "peft_config") and not isinstance(model, BertForMaskedLM):
        raise UserError("`model` has an adapter that cannot be merged; use one such as LoRA")
    if isinstance(model, BertForMaskedLM):
        return model
    if needs_head or not isinstance(getattr(model, "base_model", None), BertModel):
        raise UserError(f"`model` must be a path, a Hub id or a BertForMaskedLM, not {type(model).__name__}")
    with torch.random.fork_rng(devices=[]):  # its head is never run
        masked_lm = BertForMaskedLM(copy.deepcopy(model.config))
    masked_lm.bert = model.base_model
    masked_lm.training = model.training
    return masked_lm


class TorchBackend:
    concurrent_batch_count = 1

    def __init__(
        self, model: BertForMaskedLM, vocabulary: Vocabulary, thread_count: int | None = None
    ) -> None:
        if len(vocabulary) > model.config.vocab_size:
            raise UserError(
                f"the tokenizer has {len(vocabulary)} tokens, but the model only {model.config.vocab_size}"
            )
        self._model = model
        self._device = model.device
        self._mask_token_id = vocabulary.mask_token_id
        self._thread_count = thread_count
        self.max_batch_tokens = 4096 if model.device.type == "cpu" else 1 << 16  # a CPU batch fits in cache

    def compute_target_logits(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, positions: np.ndarray, is_concurrent: bool
    ) -> np.ndarray:
        with self._enter_inference():
            mask = None if attention_mask.all() else self._to_tensor(attention_mask)
            logits = compute_target_logits(
                self._model, self._to_tensor(input_ids), mask, self._to_tensor(positions)
            )
        return logits.float().cpu().numpy()

    def compute_all_position_logits(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, is_concurrent: bool
    ) -> np.ndarray:
        with self._enter_inference():
            tensors = self._to_tensor(input_ids), self._to_tensor(attention_mask)
            logits = compute_all_position_logits(self._model, *tensors, self._mask_token_id)
        return logits.float().cpu().numpy()

    def compute_hidden_states(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, is_concurrent: bool
    ) -> np.ndarray:
        with self._enter_inference():
            mask = None if attention_mask.all() else self._to_tensor(attention_mask)
            hidden_states = compute_hidden_states(self._model, self._to_tensor(input_ids), mask)
        return hidden_states.float().cpu().numpy()

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    @contextmanager
    def _enter_inference(self) -> Iterator[None]:
        """The model can be the caller's, so its mode and torch's thread count are restored afterwards."""
        was_training, previous_thread_count = self._model.training, torch.get_num_threads()
        if was_training:
            self._model.eval()
        if self._thread_count:
            torch.set_num_threads(self._thread_count)
        try:
            with torch.inference_mode():
                yield
        finally:
            if self._thread_count:
                torch.set_num_threads(previous_thread_count)
            if was_training:
                self._model.train()
