"""Build a new model, or adapt a saved one to another vocabulary."""

import copy
from typing import Any

import torch
from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerBase

from hf_codenet.configuration import BERT_CONFIG_KEYS, BERT_DROPOUT_KEYS, TrainingConfig, get_preset
from hf_codenet.modeling.initialization import initialize_weights
from hf_codenet.tokenization.rules import CLASS_TOKENS
from hf_codenet.tokenization.tokenizer import extract_vocabulary
from hf_codenet.tokenization.vocabulary import Vocabulary

_VOCABULARY_WEIGHT_PREFIXES = ("cls.predictions.decoder", "cls.predictions.bias", "bert.embeddings.word")
_NEW_LEXEME_NOISE = 0.5  # relative to the standard deviation of the embeddings


def build_model(
    tokenizer: PreTrainedTokenizerBase, preset: str = "tuned", **overrides: Any
) -> BertForMaskedLM:
    """Build an untrained model. Its weights come from torch's random generator, so call `set_seed` first.

    Args:
        tokenizer: A fast tokenizer, such as one from `build_tokenizer`.
        preset: `"tuned"`, `"notebook"`, `"every-token"`, `"best"` or `"lexeme"`.
        **overrides: Settings that replace the preset's, by their `BertConfig` names (`num_hidden_layers`)
            or by those of `train` (`layers`).

    Returns:
        A stock `BertForMaskedLM`.

    Raises:
        UserError: If the preset or a setting is unknown or invalid.
    """
    return build_model_from_config(
        extract_vocabulary(tokenizer), get_preset(preset).with_overrides(**overrides)
    )


def build_model_from_config(vocabulary: Vocabulary, config: TrainingConfig) -> BertForMaskedLM:
    bert_config = BertConfig(
        architectures=["BertForMaskedLM"],
        vocab_size=len(vocabulary),
        pad_token_id=vocabulary.pad_token_id,
        layer_norm_eps=1e-6,
        **{key: getattr(config, key) for key in (*BERT_CONFIG_KEYS, *BERT_DROPOUT_KEYS)},
    )
    model = BertForMaskedLM(bert_config)
    initialize_weights(model, config.initialization)
    model.bert.embeddings.position_embeddings.requires_grad_(not config.freeze_positions)
    if not config.tie_word_embeddings:
        # transformers 5 trains the decoder's own bias, and DDP would wait for a gradient of this copy.
        model.cls.predictions.bias.requires_grad_(False)
    return model


def resize_vocabulary(
    base_model: BertForMaskedLM, base_vocabulary: Vocabulary, vocabulary: Vocabulary, config: TrainingConfig
) -> BertForMaskedLM:
    """Return a copy of `base_model` for `vocabulary`, in which each known token keeps its weights."""
    bert_config = copy.deepcopy(base_model.config)
    bert_config.update({"vocab_size": len(vocabulary), "pad_token_id": vocabulary.pad_token_id})
    bert_config.update({key: getattr(config, key) for key in BERT_DROPOUT_KEYS})

    # A new token starts as the base model read it: a lexeme as its class token, and any other as [UNK].
    source_ids = [base_vocabulary.pad_token_id, base_vocabulary.unk_token_id]
    for token, token_id in vocabulary.token_to_id.items():
        class_token = vocabulary.tokens[vocabulary.class_token_ids[token_id]]
        source_ids += base_vocabulary.encode_tokens(
            [token if token in base_vocabulary.token_to_id else class_token]
        )
    source_ids.append(base_vocabulary.mask_token_id)
    weights = {
        name: tensor[source_ids] if name.startswith(_VOCABULARY_WEIGHT_PREFIXES) else tensor
        for name, tensor in base_model.state_dict().items()
    }
    model = BertForMaskedLM(bert_config)
    model.load_state_dict(weights)

    if vocabulary.has_slots and not base_vocabulary.has_slots:
        lexeme_ids = [
            token_id for token, token_id in vocabulary.token_to_id.items() if token not in CLASS_TOKENS
        ]
        embeddings = model.bert.embeddings.word_embeddings.weight.data
        embeddings[lexeme_ids] += (
            _NEW_LEXEME_NOISE * embeddings.std() * torch.randn_like(embeddings[lexeme_ids])
        )
    return model
