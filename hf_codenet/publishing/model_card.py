"""The model card, rendered from one template and a run's own metrics."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from hf_codenet.configuration import CLASS_MASKING_KEYS
from hf_codenet.corpus.codenet import MIRROR_REPO_ID
from hf_codenet.corpus.dataset import CorpusInfo
from hf_codenet.corpus.training_record import DatasetMetadata
from hf_codenet.errors import replace_control_characters
from hf_codenet.publishing.licenses import find_license_id

_MARKUP_CHARACTER = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=//)")


def build_dataset_metadata(info: CorpusInfo) -> DatasetMetadata:
    """Describe the built-in sources. Any other path or URL is private, so only the user can name it."""
    if info.source == "codenet":
        is_mirror = info.origin == MIRROR_REPO_ID
        name = (
            f"Project CodeNet, selected from the Hub mirror {MIRROR_REPO_ID}"
            if is_mirror
            else "Project CodeNet MLM"
        )
        return DatasetMetadata(name, "CDLA-Permissive-2.0", is_codenet=True)
    if info.source == "sample":
        return DatasetMetadata(
            "the hf_codenet sample of model-written programs", "Apache-2.0", is_codenet=False
        )
    return DatasetMetadata("a private corpus of C", "not stated", is_codenet=False)


def render_model_card(metrics: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": _escape_markdown, "percent": "{:.2%}".format, "count": "{:,}".format}
    license_name = metrics.get("license")
    return environment.get_template("model_card.md.jinja").render(
        metrics,
        license=license_name,
        license_id=license_name and (find_license_id(license_name) or "other"),
        effective_settings=_select_effective_settings(metrics),
    )


def _select_effective_settings(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that affected the run, with the vocabulary's size in place of its limit."""
    settings, training = metrics["settings"], metrics["training"]
    is_lexeme = settings.get("tokenization") == "lexeme"
    reached_max_steps = training["steps"] == settings["max_steps"]
    reached_epochs = training["epochs"] >= round(settings["num_train_epochs"] or math.inf, 2)
    is_unused = {
        **dict.fromkeys(CLASS_MASKING_KEYS, is_lexeme or not settings["mask_rate"]),
        "mask_rate": not settings["mask_rate"],
        "mutation_probability": not is_lexeme,
        "edit_fraction": not is_lexeme,
        "init": metrics["continued"],
        "muon_rate": settings["optimizer"] != "muon",
        "max_steps": reached_epochs and not reached_max_steps,
        "num_train_epochs": reached_max_steps,
    }
    effective = {key: value for key, value in settings.items() if not (value is None or is_unused.get(key))}
    return effective | {"vocab_size": training["vocabulary"]}


def _escape_markdown(value: object) -> str:
    """Replace each character that Markdown or HTML would interpret with a character reference."""
    text = replace_control_characters(" ".join(str(value).split()))
    return _MARKUP_CHARACTER.sub(lambda match: f"&#{ord(match[0])};", text)
