"""Run the forward passes on torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers import BertForMaskedLM

from hf_codenet.errors import UserError
from hf_codenet.modeling.forward import compute_all_position_logits, compute_target_logits
from hf_codenet.tokenization.vocabulary import Vocabulary


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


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
