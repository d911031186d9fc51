"""Save and load a stock `BertForMaskedLM`, through safetensors only."""

from pathlib import Path

import safetensors.torch
import torch
from transformers import BertForMaskedLM

from hf_codenet.constants import CONFIG_NAME, WEIGHTS_NAME
from hf_codenet.errors import UserError
from hf_codenet.files import write_atomically, write_text

_LEGACY_BIAS_NAME = "cls.predictions.bias"
_DECODER_BIAS_NAME = "cls.predictions.decoder.bias"


@torch.no_grad()
def synchronize_output_bias(model: BertForMaskedLM) -> None:
    """With untied embeddings, transformers 5 trains the decoder's bias, but version 4 loads the other."""
    model.cls.predictions.bias.copy_(model.cls.predictions.decoder.bias)


def save_weights(model: BertForMaskedLM, directory: Path) -> None:
    synchronize_output_bias(model)
    weights = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del weights["cls.predictions.decoder.weight"], weights[_DECODER_BIAS_NAME]
    with write_atomically(directory / WEIGHTS_NAME) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    write_text(directory / CONFIG_NAME, model.config.to_json_string())


def load_weights(directory: Path, needs_head: bool = True) -> BertForMaskedLM:
    try:
        model, loading_info = BertForMaskedLM.from_pretrained(
            directory, use_safetensors=True, dtype=torch.float32, output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{directory / WEIGHTS_NAME} is damaged or does not match {CONFIG_NAME} ({error})"
        ) from error
    missing_names = {
        name for name in loading_info["missing_keys"] if needs_head or not name.startswith("cls.")
    }
    predictions = model.cls.predictions
    transform_names = predictions.transform.state_dict(prefix="cls.predictions.transform.").keys()
    if missing_names >= transform_names:
        raise UserError(
            f"{directory} is an encoder without the head that predicts tokens; `embed` can read it"
        )
    # `resize_token_embeddings` makes the two output biases one tensor, which is then saved once.
    if missing_names == {_DECODER_BIAS_NAME}:
        predictions.decoder.bias.data.copy_(predictions.bias.data)
    elif missing_names - {_LEGACY_BIAS_NAME} or (missing_names and model.config.tie_word_embeddings):
        # transformers has filled these with random values.
        raise UserError(f"{directory / WEIGHTS_NAME} lacks {', '.join(sorted(missing_names))}")
    return model


def has_saved_weights(model: BertForMaskedLM, directory: Path) -> bool:
    """Return whether the parameters of `model` are still those in `directory`."""
    if not (directory / WEIGHTS_NAME).is_file():
        return False
    saved = safetensors.torch.load_file(directory / WEIGHTS_NAME)
    return saved.keys() <= model.state_dict().keys() and all(
        name in saved and saved[name].to(value).equal(value) for name, value in model.named_parameters()
    )
