"""The stock fill-mask pipeline's call and result shape, over `fill`."""

from collections.abc import Sequence
from typing import Any

from transformers import FillMaskPipeline

from hf_codenet.inference.fill_mask import Candidate, MaskPrediction, fill
from hf_codenet.modeling.loading import load_fastest_model
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.tokenization.spelling import replace_spans

_DEFAULT_TOP_K = 5


class CodeFillMaskPipeline(FillMaskPipeline):
    """Fills masks with real names, in a text of any length. `sequence` is the caller's own text.

    It takes `top_k` and `targets`, as the stock pipeline does. Several masks are filled jointly. `token` is
    the id of `token_str`, or of its class token if the vocabulary lacks that spelling.

    Example:
        >>> fill_mask = pipeline("fill-mask", model=pretrained_path(), pipeline_class=CodeFillMaskPipeline)
        >>> fill_mask("for (i = 0; i < strlen(user_name); i++) putchar([mask][i]);")[0]["token_str"]
        'user_name'
    """

    _cached: tuple[list[Any], MaskedLMPredictor] | None = None

    def __call__(
        self, inputs: Any, batch_size: int | None = None, num_workers: int | None = None, **kwargs: Any
    ) -> Any:
        """`fill` batches a list by itself. A data set or a generator is read lazily, one text at a time."""
        parameters = self._forward_params | self._sanitize_parameters(**kwargs)[1]
        if not isinstance(inputs, str | list | tuple):
            return (self._fill_texts([text], **parameters)[0] for text in inputs)
        outputs = self._fill_texts([inputs] if isinstance(inputs, str) else inputs, **parameters)
        return outputs[0] if len(outputs) == 1 else outputs

    def _sanitize_parameters(
        self,
        top_k: int | None = None,
        targets: str | Sequence[str] | None = None,
        tokenizer_kwargs: Any = None,
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """`tokenizer_kwargs` is for truncation, which no text needs here."""
        parameters = {"top_k": top_k, "targets": [targets] if isinstance(targets, str) else targets}
        return {}, {name: value for name, value in parameters.items() if value is not None}, {}

    def _fill_texts(
        self, texts: Sequence[str], top_k: int = _DEFAULT_TOP_K, targets: Sequence[str] | None = None
    ) -> list[Any]:
        model = self._get_predictor()
        results = fill(texts, model, top_k=len(model.vocabulary) if targets else top_k)
        outputs = []
        for text, result in zip(texts, results):
            rows = [
                [
                    self._format_candidate(model, text, mask, c)
                    for c in _select_candidates(mask, targets)[:top_k]
                ]
                for mask in result.blanks
            ]
            outputs.append(rows[0] if len(rows) == 1 else rows)
        return outputs

    def _format_candidate(
        self, model: MaskedLMPredictor, text: str, mask: MaskPrediction, candidate: Candidate
    ) -> dict[str, Any]:
        token_to_id, unk_token_id = model.vocabulary.token_to_id, model.vocabulary.unk_token_id
        return {
            "score": candidate.probability,
            "token": token_to_id.get(candidate.spelling, token_to_id.get(candidate.token, unk_token_id)),
            "token_str": candidate.spelling,
            "sequence": replace_spans(text, [(mask.start, mask.end, candidate.spelling)]),
        }

    def _get_predictor(self) -> MaskedLMPredictor:
        """Training or moving the model between calls changes its tensors' versions or addresses."""
        state: list[Any] = [
            (parameter._version, parameter.data_ptr()) for parameter in self.model.parameters()
        ]
        if hasattr(self.model, "get_model_status"):  # a `PeftModel` can switch or disable its adapters
            state.append(self.model.get_model_status())
        if self._cached is None or self._cached[0] != state:
            self._cached = state, load_fastest_model(self.model, self.tokenizer)
        return self._cached[1]


def _select_candidates(mask: MaskPrediction, targets: Sequence[str] | None) -> list[Candidate]:
    """A target that the model cannot spell here has no probability."""
    if not targets:
        return mask.candidates
    candidates = [candidate for candidate in mask.candidates if candidate.spelling in targets]
    missing = [target for target in targets if target not in {c.spelling for c in candidates}]
    return candidates + [Candidate("id", target, 0.0) for target in missing]
