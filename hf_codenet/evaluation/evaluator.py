"""Evaluate a model on a corpus."""

import time
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from hf_codenet.constants import TokenizationName
from hf_codenet.corpus.dataset import Corpus, get_file_indices
from hf_codenet.corpus.documents import SPLIT_NAMES, ReaderOptions
from hf_codenet.corpus.encoding import encode_rows
from hf_codenet.corpus.loading import DataSource
from hf_codenet.errors import UserError, validate_choice, validate_range
from hf_codenet.evaluation.comparison import PairedComparison, load_other_model
from hf_codenet.evaluation.file_rows import FileRows
from hf_codenet.evaluation.predictions import EncodedRows, predict_masked_tokens
from hf_codenet.evaluation.results import EvaluationResult, ResultAccumulator
from hf_codenet.evaluation.selection import load_evaluation_corpus, load_run_manifest, select_rows
from hf_codenet.modeling.loading import ModelSource, load_model
from hf_codenet.modeling.predictor import MaskedLMPredictor
from hf_codenet.tokenization.schemes import (
    CLASS_TOKENIZATION,
    LEXEME_TOKENIZATION,
    Tokenization,
    get_tokenization,
)
from hf_codenet.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_CHUNK_ROW_COUNT = 2_500
_BASELINE_SAMPLE_SIZE = 2_000


def evaluate(
    model: ModelSource = None,
    data: DataSource | None = None,
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    split: str | None = None,
    tokenization: TokenizationName | None = None,
    seed: int = 0,
    draws: int = 1,
    all_positions: bool = False,
    match_context: bool = False,
    compare_to: ModelSource = None,
    threads: int | None = None,
    column: str | None = None,
    group_column: str | None = None,
    encoding: str | None = None,
    glob: str | None = None,
    config: str | None = None,
    revision: str | None = None,
) -> EvaluationResult:
    """Mask one token at a time, and measure how often the model predicts it.

    Args:
        model: Any `model` of `load_model`, or its result.
        data: Any `data` of `load_corpus`. Default: the data that the model's run recorded, or else CodeNet.
        tokenizer: The tokenizer of a `BertForMaskedLM`.
        split: `"train"`, `"validation"`, `"test"` or `"all"`. Default: `"test"`, or all of a source without
            splits that the model was not trained on. The default and `"test"` exclude training programs,
            also after a small edit.
        tokenization: `"class"`, or `"lexeme"` for exact spelling. Default: the run's, or else `"class"`.
        seed: The seed for the drawn positions.
        draws: The number of positions drawn in each program.
        all_positions: Mask every token in turn, and also report accuracy by token and confusions.
        match_context: Add context matching to lexeme models, as `fill` does. Default: the weights alone.
        compare_to: A second model to evaluate on the same positions. It can be any masked language model.
        threads: The number of CPU threads.
        column: See `load_corpus`.
        group_column: See `load_corpus`.
        encoding: See `load_corpus`.
        glob: See `load_corpus`.
        config: See `load_corpus`.
        revision: See `load_corpus`.

    Returns:
        The accuracies, in which programs weigh equally. A program is a complete file or table row.

    Raises:
        UserError: If an argument, the model or the data is invalid, or the split is empty.
    """
    if split is not None:
        validate_choice("split", split, (*SPLIT_NAMES, "all"))
    validate_range("seed", seed, 0)
    validate_range("draws", draws, 1)
    predictor = load_model(model, tokenizer, threads=threads)
    other = None if compare_to is None else load_other_model(compare_to, threads)
    manifest = load_run_manifest(predictor)
    predictors = [predictor, other] if isinstance(other, MaskedLMPredictor) else [predictor]
    has_subword_model = other is not None and len(predictors) == 1
    required = _find_required_tokenization(tokenization, match_context, has_subword_model)
    is_lexeme_run = manifest is not None and all(candidate.vocabulary.has_slots for candidate in predictors)
    preferred = required or (LEXEME_TOKENIZATION if is_lexeme_run else CLASS_TOKENIZATION)
    for candidate in predictors:
        preferred.validate_vocabulary(candidate.vocabulary)
    reader_options = ReaderOptions(column, group_column, encoding, glob, config, revision)
    corpus = load_evaluation_corpus(data, manifest, preferred.name, reader_options)
    chosen = preferred if required or corpus.report.tokenization == preferred.name else CLASS_TOKENIZATION

    selection = select_rows(corpus, split, predictors, chosen)
    max_length = min(candidate.max_length for candidate in predictors)
    encoded = EncodedRows.from_table(selection.table, predictor.vocabulary, chosen, max_length)
    # Positions are drawn in excluded files too, so that excluding one does not move those in the others.
    is_drawn = selection.is_selected | ~np.isin(selection.row_files, selection.file_indices)
    files = FileRows.from_table(selection.table, encoded.rows.lengths * is_drawn)
    positions = None if all_positions else files.draw_positions(draws, seed)
    accumulator = ResultAccumulator(
        predictor.vocabulary, _find_most_frequent_token(corpus, predictor.vocabulary, chosen)
    )
    comparison = None
    if other is not None:
        comparison = PairedComparison(other, selection.table, encoded, max_length, match_context)
    chunks = files.split_into_chunks(selection.file_indices, _CHUNK_ROW_COUNT)
    for file_indices in tqdm(chunks, desc="Evaluating", delay=2, leave=False, disable=None):
        targets = files.select_targets(file_indices, positions)
        start_time = time.perf_counter()
        predictions = predict_masked_tokens(predictor, encoded, targets, match_context)
        if comparison:
            comparison.add(targets, predictions.ranks == 0, time.perf_counter() - start_time)
        accumulator.add(predictions, targets.counts)
    return EvaluationResult(
        data=corpus.report.source,
        split=selection.split,
        tokenization=chosen.name,
        match_context=match_context,
        max_length=max_length,
        truncated_count=len(np.unique(selection.row_files[encoded.truncated & selection.is_selected])),
        excluded_count=len(files) - len(selection.file_indices),
        has_training_record=selection.has_training_record,
        comparison=comparison.summarize() if comparison else None,
        **accumulator.summarize(chosen.has_spellings, by_token=all_positions),
    )


def _find_required_tokenization(
    name: TokenizationName | None, match_context: bool, has_subword_model: bool
) -> Tokenization | None:
    requested = None if name is None else get_tokenization(name)
    if not (match_context or has_subword_model):
        return requested
    if requested is CLASS_TOKENIZATION:
        reason = "`match_context`" if match_context else "a subword model as `compare_to`"
        raise UserError(f"{reason} needs `tokenization` lexeme, not class")
    return LEXEME_TOKENIZATION


def _find_most_frequent_token(corpus: Corpus, vocabulary: Vocabulary, tokenization: Tokenization) -> int:
    """Return the most frequent known token in a sample of the first non-empty split. Files weigh equally."""
    table = corpus.get_table(corpus.get_nonempty_split_names()[0])[:_BASELINE_SAMPLE_SIZE]
    rows = encode_rows(table, vocabulary, tokenization)
    row_files = get_file_indices(table)
    weights = np.repeat(1 / np.bincount(row_files, rows.lengths)[row_files], rows.lengths)
    is_known = rows.ids < len(vocabulary)
    counts = np.bincount(rows.ids[is_known], weights[is_known], len(vocabulary))
    counts[tokenization.get_unspellable_ids(vocabulary)] = 0
    return max(vocabulary.token_to_id.values(), key=lambda token_id: counts[token_id])
