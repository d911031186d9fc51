"""Fill the masks in C source."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from hf_codenet.constants import MAX_FILE_BYTES, MAX_MASK_COUNT, TokenizationName
from hf_codenet.errors import UserError, validate_range
from hf_codenet.inference.decoding import decode_masks
from hf_codenet.modeling.loading import ModelSource, load_model
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.sources.decoding import TOO_LARGE_REASON
from hf_codenet.tokenization.lexer import LineIndex, MaskedText, iter_tokens, lex_lexemes, scan_masked_text
from hf_codenet.tokenization.rules import CLASS_NAMES, MASK_TOKEN
from hf_codenet.tokenization.schemes import (
    CLASS_TOKENIZATION,
    LEXEME_TOKENIZATION,
    Tokenization,
    get_native_tokenization,
    get_tokenization,
)
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.spelling import replace_spans
from hf_codenet.tokenization.vocabulary import EncodedText

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Candidate:
    token: str  # the class token
    spelling: str  # the source text, or a placeholder such as `<id>` if the model cannot know it
    probability: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class MaskPrediction:
    """Offsets count characters of the original text. Lines and columns count from 1."""

    start: int
    end: int
    line: int
    column: int
    candidates: list[Candidate]  # most probable first, given the answers that were fixed earlier

    @property
    def answer(self) -> Candidate:
        return self.candidates[0]

    def to_dict(self) -> dict[str, Any]:
        return {
            "start": self.start,
            "end": self.end,
            "line": self.line,
            "column": self.column,
            "answer": self.answer.to_dict(),
            "candidates": [candidate.to_dict() for candidate in self.candidates],
        }


@dataclass(frozen=True, slots=True)
class FillMaskResult:
    text: str  # the source, with each mask replaced by its answer
    blanks: list[MaskPrediction]

    def to_dict(self) -> dict[str, Any]:
        return {"text": self.text, "blanks": [mask.to_dict() for mask in self.blanks]}


def fill(
    texts: str | Iterable[str],
    model: ModelSource = None,
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    top_k: int = 5,
    at: Sequence[tuple[int, int]] | None = None,
    match_context: bool = True,
    tokenization: TokenizationName | None = None,
    threads: int | None = None,
) -> list[FillMaskResult]:
    """Fill the masks in each text jointly.

    Args:
        texts: C source or class tokens of any length, with `[mask]`, `[MASK]` or `<mask>`.
        model: Any `model` of `load_model`, or its result.
        tokenizer: The tokenizer of a `BertForMaskedLM`.
        top_k: The number of candidates for each mask.
        at: (line, column) pairs. The tokens there are masked, and nothing else is a mask.
        match_context: In a text longer than a lexeme model's window, also use similar passages elsewhere.
        tokenization: `"lexeme"` reads every text as C, and `"class"` answers with class tokens. By default, a
            text of only class tokens and spaces, such as `int id = [mask] ;`, is taken for class tokens.
        threads: The number of CPU threads.

    Returns:
        One result for each text, as a list even for a single text.

    Raises:
        UserError: If a text has no mask or more than 1,000, a location has no token, or the model is invalid.
    """
    validate_range("top_k", top_k, 1)
    sources = [texts] if isinstance(texts, str) else list(texts)
    if any(len(source) > MAX_FILE_BYTES for source in sources):
        raise UserError(f"the text is {TOO_LARGE_REASON}")
    predictor = load_model(model, tokenizer, threads=threads)
    extra_tokens = predictor.vocabulary.extra_tokens
    requested = None if tokenization is None else get_tokenization(tokenization)
    if requested:
        requested.validate_vocabulary(predictor.vocabulary)
    native = get_native_tokenization(predictor.vocabulary)
    masked_texts = [
        _mask_locations(source, at)
        if at
        else scan_masked_text(source, extra_tokens, requested is not LEXEME_TOKENIZATION)
        for source in sources
    ]
    for number, masked_text in enumerate(masked_texts, 1):
        _validate_mask_count(
            len(masked_text.mask_spans), f"text {number}" if len(sources) > 1 else "the text"
        )

    results = {}
    tokenizations = [
        requested or (CLASS_TOKENIZATION if _has_class_names(text) else native) for text in masked_texts
    ]
    if not requested and set(tokenizations) - {native}:
        logger.info("The text was read as class tokens. To read it as C, pass `tokenization` lexeme.")
    for chosen in set(tokenizations):
        indices = [index for index, candidate in enumerate(tokenizations) if candidate is chosen]
        selected_texts = [masked_texts[index] for index in indices]
        candidates = iter(_predict_candidates(predictor, selected_texts, chosen, top_k, match_context))
        for index in indices:
            results[index] = _build_result(sources[index], masked_texts[index], candidates)
    return [results[index] for index in range(len(sources))]


def _validate_mask_count(mask_count: int, description: str) -> None:
    if not mask_count:
        raise UserError(
            f"{description} has no mask: write [mask], with a space before it after a name, ] or )"
        )
    if mask_count > MAX_MASK_COUNT:
        raise UserError(f"{description} has {mask_count:,} masks, above the limit of {MAX_MASK_COUNT:,}")


def _has_class_names(masked_text: MaskedText) -> bool:
    return masked_text.is_class_text and not CLASS_NAMES.isdisjoint(masked_text.tokens)


def _predict_candidates(
    model: MaskedLMPredictor,
    masked_texts: list[MaskedText],
    tokenization: Tokenization,
    top_k: int,
    match_context: bool,
) -> list[list[Candidate]]:
    """Return the candidates of each mask, through all texts."""
    vocabulary = model.vocabulary
    texts = [vocabulary.encode_text(masked_text.tokens) for masked_text in masked_texts]
    sequences = TokenSequences.from_lists(
        [
            vocabulary.encode_tokens(tokens, allow_mask=True) if is_class_text else text.ids
            for text, (tokens, _, is_class_text) in zip(texts, masked_texts)
        ]
    )
    ids_by_mask, probabilities = decode_masks(
        model, sequences, tokenization, top_k, match_context=match_context and tokenization.has_spellings
    )
    class_ids = vocabulary.to_class_token_ids(ids_by_mask)
    text_by_mask = (text for text, masked_text in zip(texts, masked_texts) for _ in masked_text.mask_spans)

    def build_candidates(text: EncodedText, *columns: list[Any]) -> Iterator[Candidate]:
        for lexeme_id, class_id, probability in zip(*columns):
            if lexeme_id >= 0 and (probability > 0 or not vocabulary.has_slots):  # not an empty slot
                class_token = vocabulary.tokens[class_id]
                yield Candidate(class_token, text.get_spelling(lexeme_id) or f"<{class_token}>", probability)

    rows = zip(text_by_mask, ids_by_mask.tolist(), class_ids.tolist(), probabilities.tolist())
    return [list(build_candidates(*row)) for row in rows]


def _build_result(
    source: str, masked_text: MaskedText, candidates: Iterable[list[Candidate]]
) -> FillMaskResult:
    line_index = LineIndex(source)
    masks = [
        MaskPrediction(start, end, *line_index.locate(start), mask_candidates)
        for (start, end), mask_candidates in zip(masked_text.mask_spans, candidates)
    ]
    return FillMaskResult(replace_spans(source, ((m.start, m.end, m.answer.spelling) for m in masks)), masks)


def _mask_locations(source: str, locations: Sequence[tuple[int, int]]) -> MaskedText:
    line_index, location_by_offset = LineIndex(source), {}
    for line, column in locations:
        start, end = line_index.get_span(line) if 1 <= line <= len(line_index) else (0, 0)
        if not 1 <= column <= end - start:
            raise UserError(
                f"`at` ({line}:{column}) is outside the text: it has no line {line}, column {column}"
            )
        location_by_offset[start + column - 1] = f"{line}:{column}"

    lexemes, mask_spans = lex_lexemes(source), []
    pending_offsets = sorted(location_by_offset, reverse=True)
    for index, token in enumerate(iter_tokens(source)):
        if not pending_offsets or pending_offsets[-1] < token.start:
            break
        if pending_offsets[-1] < token.end:
            lexemes[index] = MASK_TOKEN
            mask_spans.append((token.start, token.end))
            while pending_offsets and pending_offsets[-1] < token.end:
                pending_offsets.pop()
    if pending_offsets:
        raise UserError(
            f"there is no token at {location_by_offset[pending_offsets[-1]]}, only white space or a comment"
        )
    return MaskedText(lexemes, mask_spans, is_class_text=False)
