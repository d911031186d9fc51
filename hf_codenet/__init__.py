"""A small, fast masked language model for C."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_codenet.constants import VERSION, pretrained_path
from hf_codenet.errors import UserError, require_full_install

if TYPE_CHECKING:
    from hf_codenet.checking.checker import Checker
    from hf_codenet.corpus.loading import load_corpus, prepare
    from hf_codenet.evaluation.evaluator import evaluate
    from hf_codenet.evaluation.metric import MaskedAccuracy, compute_metrics, preprocess_logits_for_metrics
    from hf_codenet.inference.embedding import embed, load_sentence_transformer
    from hf_codenet.inference.fill_mask import fill
    from hf_codenet.inference.pipeline import CodeFillMaskPipeline
    from hf_codenet.modeling.building import build_model
    from hf_codenet.modeling.loading import load_model
    from hf_codenet.publishing.hub import push
    from hf_codenet.publishing.onnx_export import export
    from hf_codenet.reporting.analysis import check, score
    from hf_codenet.reporting.repair_command import repair
    from hf_codenet.tokenization.lexeme_tokenizer import LexemeTokenizer
    from hf_codenet.tokenization.lexer import tokenize
    from hf_codenet.tokenization.tokenizer import build_tokenizer, encode_lexemes
    from hf_codenet.training.collator import DataCollatorForCodeMLM
    from hf_codenet.training.optimizer import MuonAdamW
    from hf_codenet.training.trainer import CodeMLMTrainer
    from hf_codenet.workflow.run import train

# onnxruntime reads this on import, and otherwise sends telemetry with a stored device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = VERSION
__all__ = [
    "Checker",
    "CodeFillMaskPipeline",
    "CodeMLMTrainer",
    "DataCollatorForCodeMLM",
    "LexemeTokenizer",
    "MaskedAccuracy",
    "MuonAdamW",
    "UserError",
    "build_model",
    "build_tokenizer",
    "check",
    "compute_metrics",
    "embed",
    "encode_lexemes",
    "evaluate",
    "export",
    "fill",
    "load_corpus",
    "load_model",
    "load_sentence_transformer",
    "prepare",
    "preprocess_logits_for_metrics",
    "pretrained_path",
    "push",
    "repair",
    "score",
    "tokenize",
    "train",
]

# Exports are imported on first use, so that each command pays only for its own dependencies.
_EXPORT_MODULES = {
    "Checker": "checking.checker",
    "CodeFillMaskPipeline": "inference.pipeline",
    "CodeMLMTrainer": "training.trainer",
    "DataCollatorForCodeMLM": "training.collator",
    "LexemeTokenizer": "tokenization.lexeme_tokenizer",
    "MaskedAccuracy": "evaluation.metric",
    "MuonAdamW": "training.optimizer",
    "build_model": "modeling.building",
    "build_tokenizer": "tokenization.tokenizer",
    "check": "reporting.analysis",
    "compute_metrics": "evaluation.metric",
    "embed": "inference.embedding",
    "encode_lexemes": "tokenization.tokenizer",
    "evaluate": "evaluation.evaluator",
    "export": "publishing.onnx_export",
    "fill": "inference.fill_mask",
    "load_corpus": "corpus.loading",
    "load_model": "modeling.loading",
    "load_sentence_transformer": "inference.embedding",
    "prepare": "corpus.loading",
    "preprocess_logits_for_metrics": "evaluation.metric",
    "push": "publishing.hub",
    "repair": "reporting.repair_command",
    "score": "reporting.analysis",
    "tokenize": "tokenization.lexer",
    "train": "workflow.run",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with require_full_install(name):
        return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
