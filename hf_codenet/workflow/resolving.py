"""Resolve a request to `train` into settings, before any slow import. Nothing here writes a file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hf_codenet.configuration import (
    BERT_CONFIG_KEYS,
    CLASS_MASKING_KEYS,
    LEXEME_CONTINUE_PRESET,
    RuntimeConfig,
    TrainingConfig,
    get_preset,
    validate_option_names,
)
from hf_codenet.constants import CONFIG_NAME, METRICS_NAME, StrPath, TokenizationName
from hf_codenet.corpus.documents import ReaderOptions
from hf_codenet.corpus.loading import DataSource
from hf_codenet.corpus.training_record import OutputOptions, RunManifest
from hf_codenet.errors import UserError
from hf_codenet.files import TEMPORARY_PREFIX, expand_path, read_json
from hf_codenet.modeling.directory import find_model_directory
from hf_codenet.publishing.licenses import normalize_license
from hf_codenet.tokenization.tokenizer import load_vocabulary
from hf_codenet.training.checkpoints import CheckpointStore

LOCK_NAME = ".lock"
_GROWABLE_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `train`. `None` means that an argument was not given."""

    data: DataSource | None
    output_dir: StrPath | None
    preset: str | None
    from_model: StrPath | None
    resume: bool
    data_name: str | None
    data_license: str | None
    reader_options: ReaderOptions
    output_overrides: Mapping[str, Any]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class RunPlan:
    request: RunRequest
    output_directory: Path
    saved_manifest: RunManifest | None
    preset: str
    config: TrainingConfig
    runtime_config: RuntimeConfig
    output_options: OutputOptions
    base_model_directory: Path | None

    def validate_masking_options(self) -> None:
        """Call this once the data has decided a continued model's tokenization."""
        if not self.saved_manifest:
            _validate_masking_options(self.config.tokenization, self.request.options)

    def for_class_token_data(self) -> "RunPlan":
        """A lexeme model that continues on data without lexemes becomes a class-token model."""
        if (
            self.preset != "continue"
            or self.request.options.get("tokenization") == "lexeme"
            or self.saved_manifest
        ):
            raise UserError(
                "`tokenization` is lexeme, but the data has only class tokens; "
                "pass C source, or a corpus prepared with that `tokenization`"
            )
        return replace(self, config=replace(self.config, tokenization="class"))


def resolve_run(request: RunRequest) -> RunPlan:
    is_lexeme = request.options.get("tokenization") == "lexeme"
    preset = request.preset or ("continue" if request.from_model else "lexeme" if is_lexeme else "tuned")
    output_directory = expand_path(request.output_dir or Path("runs", preset))
    saved = load_resumable_manifest(output_directory, request.resume)
    if request.resume and saved is None and request.data is None:
        hint = " (every process needs `output_dir` on a shared disk)" if get_process_count() > 1 else ""
        raise UserError(f"{output_directory} contains no run to resume{hint}; to start one, pass `data`")

    saved_runtime_config = saved.runtime_config if saved else RuntimeConfig()
    options = _translate_trainer_options(request.options, saved_runtime_config)
    validate_option_names(options, TrainingConfig, RuntimeConfig)
    overrides = TrainingConfig.select_options(options)
    base_model = request.from_model
    # With a checkpoint, a run no longer needs its base model, which an upgrade can have replaced.
    if saved and not CheckpointStore(output_directory, saved.run_id).find_latest_valid_checkpoint():
        base_model = base_model or saved.base_model_directory
    base_model_directory = find_model_directory(base_model).resolve() if base_model else None
    if saved:
        _validate_resume_config(saved, request.preset, overrides)
    else:
        _validate_masking_options(options.get("tokenization", get_preset(preset).tokenization), options)
    return RunPlan(
        request=request,
        output_directory=output_directory,
        saved_manifest=saved,
        preset=saved.preset if saved else preset,
        config=saved.config if saved else _resolve_config(preset, base_model_directory, overrides),
        runtime_config=replace(saved_runtime_config, **RuntimeConfig.select_options(options)),
        output_options=_resolve_output_options(
            saved.output_options if saved else OutputOptions(), request.output_overrides
        ),
        base_model_directory=base_model_directory,
    )


def load_resumable_manifest(directory: Path, resume: bool) -> RunManifest | None:
    """Return the run to resume, or `None` for an unused directory. Raise `UserError` for any other."""
    nearest_path = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest_path.is_dir():
        raise UserError(f"{nearest_path} is a file; choose another `output_dir`")
    manifest = RunManifest.load(directory)
    if manifest is None:
        if any(
            not path.name.startswith((LOCK_NAME, TEMPORARY_PREFIX, ".DS_Store"))
            for path in directory.glob("*")
        ):
            raise UserError(
                f"{directory} is not empty and contains no run to resume; choose another `output_dir`"
            )
    elif not resume and is_finished(directory):
        raise UserError(f"{directory} contains a finished run; choose another `output_dir`")
    elif not resume:
        raise UserError(
            f"{directory} contains an unfinished run; pass `resume` or choose another `output_dir`"
        )
    return manifest


def is_finished(directory: Path) -> bool:
    return (directory / METRICS_NAME).is_file()  # written last


def get_process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _translate_trainer_options(options: Mapping[str, Any], saved: RuntimeConfig) -> dict[str, Any]:
    """Accept the spellings and special values of `TrainingArguments`."""
    translated = dict(options)
    if (max_steps := translated.get("max_steps")) is not None and max_steps < 0:
        del translated["max_steps"]
    if "bf16" in translated or "fp16" in translated:
        enabled = [precision for precision in ("bf16", "fp16") if translated.pop(precision, False)]
        if len(enabled) > 1:
            raise UserError("`bf16` and `fp16` cannot both be set")
        translated.setdefault("precision", enabled[0] if enabled else "fp32")
    if (per_device_size := translated.pop("per_device_train_batch_size", None)) is not None:
        accumulation_steps = translated.get("gradient_accumulation_steps", saved.gradient_accumulation_steps)
        translated["batch_size"] = per_device_size * accumulation_steps * get_process_count()
    if isinstance(translated.get("report_to"), list):
        translated["report_to"] = ",".join(translated["report_to"]) or "none"
    return translated


def _validate_masking_options(tokenization: TokenizationName, options: Mapping[str, Any]) -> None:
    for key in CLASS_MASKING_KEYS:
        if tokenization == "lexeme" and key in options:
            raise UserError(
                f"`{key}` ({options[key]}) applies only to class tokens, but `tokenization` is lexeme; "
                "a lexeme model has `mask_rate`, `mutation_probability` and `edit_fraction`"
            )


def _resolve_output_options(saved: OutputOptions, overrides: Mapping[str, Any]) -> OutputOptions:
    options = replace(saved, **overrides)
    if options.license and options.license != saved.license:  # a stored run can have any text
        return replace(options, license=normalize_license(options.license))
    return options


def _validate_resume_config(saved: RunManifest, preset: str | None, overrides: Mapping[str, Any]) -> None:
    saved_settings = {"preset": saved.preset, **saved.config.to_dict()}
    requested_settings = {"preset": preset or saved.preset, **TrainingConfig.to_keys(overrides)}
    differences = [
        f"`{key}` was {saved_settings[key]}, not {value}"
        for key, value in requested_settings.items()
        if saved_settings[key] != value
    ]
    if differences:
        raise UserError("cannot resume a different run: " + "; ".join(differences))


def _resolve_config(
    preset: str, base_model_directory: Path | None, overrides: dict[str, Any]
) -> TrainingConfig:
    config = get_preset(preset)
    if base_model_directory is None:
        if preset == "continue":
            raise UserError("`preset` continue needs `from_model`")
        return config.with_overrides(**TrainingConfig.to_keys(overrides))

    inherited = _resolve_architecture(base_model_directory, overrides)
    if preset == "continue":
        if load_vocabulary(base_model_directory).has_slots:
            config = LEXEME_CONTINUE_PRESET
        elif inherited["num_hidden_layers"] == 1 and overrides.get("tokenization") != "lexeme":
            inherited["objective"] = "every-token"  # it learns far more from a small corpus
    return config.with_overrides(**TrainingConfig.to_keys(inherited | overrides))


def _resolve_architecture(base_model_directory: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the base model's architecture, with any larger sizes in `overrides`."""
    base_config = {"tie_word_embeddings": True, **read_json(base_model_directory / CONFIG_NAME)}
    architecture = {name: overrides.get(name, base_config[name]) for name in BERT_CONFIG_KEYS}
    for name, value in architecture.items():
        (key,) = TrainingConfig.to_keys({name: value})
        if name not in _GROWABLE_KEYS and value != base_config[name]:
            raise UserError(f"`{key}` ({value}) is fixed at {base_config[name]} by `from_model`")
        if value < base_config[name]:
            raise UserError(f"`{key}` ({value}) must be at least the {base_config[name]} of `from_model`")

    head_size = base_config["hidden_size"] // base_config["num_attention_heads"]
    hidden_size, head_count = architecture["hidden_size"], architecture["num_attention_heads"]
    if hidden_size != head_size * head_count:
        raise UserError(
            f"`hidden_size` ({hidden_size}) must be {head_size} times `heads` ({head_count}), "
            "as in `from_model`"
        )
    return architecture
