"""Evaluate any Hub masked language model on the lexemes that are exactly one of its tokens."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm
from transformers import AutoModelForMaskedLM, AutoTokenizer

from hf_codenet.corpus.tables import DEFAULT_COLUMN
from hf_codenet.errors import UserError
from hf_codenet.evaluation.predictions import EncodedRows, Targets
from hf_codenet.modeling.torch_backend import get_default_device
from hf_codenet.tokenization.lexer import tokenize

_MAX_SUBWORD_COUNT = 2_048
_UNMASKED_RADIUS = 8  # in subwords


class SubwordModel:
    """Reads the same span of the file as the lexeme model, as source text with comments and white space."""

    def __init__(self, directory: Path, name: str) -> None:
        self.name = name
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
            model = AutoModelForMaskedLM.from_pretrained(
                directory, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"`compare_to` ({name}) is not a masked language model in safetensors ({error})"
            ) from error
        self._model = model.to(get_default_device()).eval()
        # The other model is told that a lexeme is masked, so this one cannot answer white space or [SEP].
        spellings = self._tokenizer.batch_decode(
            [[token_id] for token_id in range(len(self._tokenizer))],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        self._non_lexeme_ids = [token_id for token_id, text in enumerate(spellings) if not text.strip()]
        self._line_break_ids = {token_id for token_id in self._non_lexeme_ids if "\n" in spellings[token_id]}
        # RoBERTa's position ids start at 2.
        position_count = getattr(model.config, "max_position_embeddings", 514) - 2
        self._max_length = min(self._tokenizer.model_max_length, position_count, _MAX_SUBWORD_COUNT)

    def predict(
        self, table: pa.Table, encoded: EncodedRows, targets: Targets, max_length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each target is a single subword, and whether it is predicted."""
        is_single_token, is_correct = np.zeros((2, len(targets.positions)), bool)
        windows, positions = encoded.get_windows(targets, max_length)
        row_offsets = encoded.rows.start_offsets
        for index in tqdm(range(len(windows)), desc="Comparing", delay=2, leave=False, disable=None):
            start, length = windows.start_offsets[index], windows.lengths[index]
            first_row, last_row = np.searchsorted(row_offsets, [start, start + length - 1], side="right") - 1
            code = "".join(table[DEFAULT_COLUMN][first_row : last_row + 1].to_pylist())
            tokens = tokenize(code)[start - row_offsets[first_row] :][:length]
            if len(tokens) == length:  # otherwise a row of the file was dropped in the middle of a line
                target, text_start = tokens[positions[index]], tokens[0].start
                outcome = self._predict_span(
                    code[text_start : tokens[-1].end], target.start - text_start, target.spelling
                )
                is_single_token[index], is_correct[index] = outcome is not None, bool(outcome)
        return is_single_token, is_correct

    @torch.inference_mode()
    def _predict_span(self, text: str, start: int, spelling: str) -> bool | None:
        """Return whether the lexeme at `start` is predicted, or `None` if it is not exactly one token."""
        encoding = self._tokenizer(text, return_offsets_mapping=True, verbose=False)
        position = encoding.char_to_token(start)
        if position is None or text[slice(*encoding["offset_mapping"][position])].strip() != spelling:
            return None
        input_ids = encoding["input_ids"]
        label, input_ids[position] = input_ids[position], self._tokenizer.mask_token_id
        if label == self._tokenizer.unk_token_id:
            return None
        # Keep the framing tokens at both ends, and the text around the mask.
        body_length = self._max_length - 2
        first = int(np.clip(position - body_length // 2, 1, max(len(input_ids) - 1 - body_length, 1)))
        input_ids = [input_ids[0], *input_ids[first:-1][:body_length], input_ids[-1]]
        position -= first - 1
        input_ids = self._mask_distant_line_breaks(input_ids, position)
        logits = self._model(torch.tensor([input_ids], device=self._model.device)).logits[0, position]
        logits[self._non_lexeme_ids] = -torch.inf
        # ` x` and `x` are different subwords, but the same lexeme.
        predicted, expected = self._tokenizer.batch_decode(
            [[int(logits.argmax())], [label]], clean_up_tokenization_spaces=False
        )
        return bool(predicted.strip() == expected.strip())

    def _mask_distant_line_breaks(self, input_ids: list[int], position: int) -> list[int]:
        """ModernBERT often reads the only mask of a long text as [CLS] or [SEP]. Other masks prevent that."""
        return [
            self._tokenizer.mask_token_id
            if token_id in self._line_break_ids and abs(index - position) > _UNMASKED_RADIUS
            else token_id
            for index, token_id in enumerate(input_ids)
        ]
