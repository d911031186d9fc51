"""Training settings and presets. Each field is also a keyword of `train` and a command-line flag."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args, get_origin

from hf_codenet.constants import TokenizationName
from hf_codenet.errors import UserError, validate_choice, validate_range

# The fields that `BertConfig` has too, and that saved weights fix.
BERT_CONFIG_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "hidden_act",
    "tie_word_embeddings",
)
BERT_DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
# The settings that only class tokens use.
CLASS_MASKING_KEYS = ("mask_share", "random_share")


def _define_setting(
    default: Any,
    help: str,
    minimum: float = 0,
    maximum: float = math.inf,
    *,
    key: str | None = None,
    alias: str | None = None,
    retired_choices: tuple[str, ...] = (),
) -> Any:
    """Define a setting.

    `key` is its name in flags, stored files and messages, if that differs from the field's.
    `retired_choices` are valid only in a stored run.
    """
    metadata = {
        "help": help,
        "range": (minimum, maximum),
        "key": key,
        "alias": alias,
        "retired_choices": retired_choices,
    }
    return field(default=default, metadata=metadata)


def get_setting_key(setting: Field[Any]) -> str:
    return setting.metadata["key"] or setting.name


def get_setting_names(setting: Field[Any]) -> list[str]:
    """Return every keyword that sets this field, starting with its key."""
    bert_config_name = setting.name if setting.name in BERT_CONFIG_KEYS + BERT_DROPOUT_KEYS else None
    names = (get_setting_key(setting), bert_config_name, setting.metadata["alias"])
    return list(dict.fromkeys(filter(None, names)))


def _validate_setting(setting: Field[Any], value: Any) -> None:
    if get_origin(setting.type) is Literal:
        validate_choice(get_setting_key(setting), value, get_args(setting.type))
    elif isinstance(value, int | float):
        validate_range(get_setting_key(setting), value, *setting.metadata["range"])


@dataclass(frozen=True)
class _ValidatedConfig:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value not in setting.metadata["retired_choices"]:
                _validate_setting(setting, value)

    @classmethod
    def select_options(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that belong to this class, by field name."""
        return {
            setting.name: options[name]
            for setting in fields(cls)
            for name in get_setting_names(setting)
            if name in options
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**cls.select_options(stored))

    @classmethod
    def to_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Rename `values` from field names to stored keys."""
        return {
            get_setting_key(setting): values[setting.name]
            for setting in fields(cls)
            if setting.name in values
        }

    def to_dict(self) -> dict[str, Any]:
        return self.to_keys(vars(self))


@dataclass(frozen=True)
class TrainingConfig(_ValidatedConfig):
    """The settings that determine a run's weights. The defaults are the `tuned` preset."""

    tokenization: TokenizationName = _define_setting(
        "class", "class tokens, or lexemes with identifier slots"
    )
    num_hidden_layers: int = _define_setting(1, "encoder layers", 1, key="layers")
    hidden_size: int = _define_setting(128, "hidden size", 4)
    num_attention_heads: int = _define_setting(8, "attention heads", 1, key="heads")
    intermediate_size: int = _define_setting(128, "feed-forward size", 1, key="feed_forward")
    max_position_embeddings: int = _define_setting(
        256, "positions; longer programs are split into windows", 2, key="max_length"
    )
    hidden_act: Literal["gelu", "relu"] = _define_setting("gelu", "activation function", key="activation")
    vocab_size: int = _define_setting(1024, "maximum size of a class-token vocabulary", 4)
    tie_word_embeddings: bool = _define_setting(False, "share the input and output embeddings")
    initialization: Literal["local", "notebook", "bert"] = _define_setting(
        "local", "initial weights and position embeddings", key="init", retired_choices=("matching",)
    )
    freeze_positions: bool = _define_setting(False, "do not train the position embeddings")
    hidden_dropout_prob: float = _define_setting(0.0, "dropout on hidden states", 0, 0.99, key="dropout")
    attention_probs_dropout_prob: float = _define_setting(
        0.0, "dropout on attention weights", 0, 0.99, key="attention_dropout"
    )

    objective: Literal["masked", "every-token"] = _define_setting("masked", "which tokens are targets")
    mlm_probability: float = _define_setting(
        0.15, "fraction of tokens selected for masking", 0, 1, key="mask_rate"
    )
    mask_replace_prob: float = _define_setting(
        0.8, "fraction of selected class tokens replaced by [mask]", 0, 1, key="mask_share"
    )
    random_replace_prob: float = _define_setting(
        0.1, "fraction of selected class tokens replaced at random", 0, 1, key="random_share"
    )
    mutation_probability: float = _define_setting(0.02, "mean fraction of lexemes mutated", 0, 0.1)
    edit_fraction: float = _define_setting(
        0.5, "fraction of lexeme rows with omitted, extra and misspelt tokens", 0, 1
    )
    fragment_fraction: float = _define_setting(
        0.0, "fraction of batches made of short fragments", 0, 1, key="fragment_share"
    )

    batch_size: int = _define_setting(32, "programs per step, over all processes and accumulation steps", 1)
    group_by_length: bool = _define_setting(True, "batch programs of similar length")
    max_steps: int | None = _define_setting(7_000, "steps; a preset ends at its step or epoch limit", 1)
    num_train_epochs: float | None = _define_setting(50.0, "passes over the data", 1e-9, alias="epochs")
    train_on_validation: bool = _define_setting(False, "train on the validation split too")
    seed: int = _define_setting(0, "seed for weights, batches and masks", 0, 2**32 - 1)

    optimizer: Literal["muon", "adamw"] = _define_setting(
        "muon", "Muon leaves embeddings and vectors to AdamW"
    )
    learning_rate: float = _define_setting(3e-3, "AdamW's peak learning rate")
    muon_learning_rate: float = _define_setting(0.01, "Muon's peak learning rate", key="muon_rate")
    weight_decay: float = _define_setting(0.05, "decoupled weight decay of the hidden matrices")
    adam_beta1: float = _define_setting(0.9, "AdamW's first beta", 0, 0.999999)
    adam_beta2: float = _define_setting(0.98, "AdamW's second beta", 0, 0.999999)
    adam_epsilon: float = _define_setting(1e-8, "AdamW's epsilon", 1e-30)
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = _define_setting(
        "linear", "schedule after warm-up"
    )
    warmup_steps: float = _define_setting(
        0.03, "warm-up steps, or below 1 their fraction", alias="warmup_ratio"
    )
    max_grad_norm: float = _define_setting(0.0, "clip gradients to this norm; 0 disables clipping")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _define_setting(
        "auto", "auto uses mixed precision where it is faster"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % self.num_attention_heads:
            raise UserError(
                f"`hidden_size` ({self.hidden_size}) must be divisible by "
                f"`heads` ({self.num_attention_heads})"
            )
        if self.mask_replace_prob + self.random_replace_prob > 1 + 1e-9:
            raise UserError(
                f"`mask_share` ({self.mask_replace_prob}) and `random_share` ({self.random_replace_prob}) "
                "must add up to at most 1"
            )
        if not (self.max_steps or self.num_train_epochs):
            raise UserError("`max_steps` and `num_train_epochs` are both unset; pass one")
        if self.objective == "masked" and self.mlm_probability == 0:
            raise UserError("`mask_rate` (0) must be above 0")
        if self.objective == "every-token" and (self.num_hidden_layers > 1 or self.tokenization != "class"):
            raise UserError(
                f"`objective` every-token needs one layer and class tokens, but `layers` is "
                f"{self.num_hidden_layers} and `tokenization` is {self.tokenization}"
            )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return super().from_dict({"edit_fraction": 0.0, **stored})  # a run that lacks the key had no edits

    def with_overrides(self, **options: Any) -> "TrainingConfig":
        """Return a copy with `options` applied. A step limit removes the epoch limit, and vice versa."""
        validate_option_names(options, TrainingConfig)
        overrides = self.select_options(options)
        for setting in fields(self):
            _validate_setting(setting, overrides.get(setting.name, setting.default))
        if overrides.keys() & {"max_steps", "num_train_epochs"}:
            overrides = {"max_steps": None, "num_train_epochs": None} | overrides
        return replace(self, **overrides)


@dataclass(frozen=True)
class RuntimeConfig(_ValidatedConfig):
    """The settings that can change when a run is resumed."""

    gradient_accumulation_steps: int = _define_setting(1, "micro-batches per step in each process", 1)
    logging_steps: float = _define_setting(
        50, "steps between logged losses, or below 1 a fraction of the run", 1e-9
    )
    eval_steps: float = _define_setting(
        0.1, "steps between validations, or below 1 a fraction of the run", 1e-9
    )
    save_steps: float = _define_setting(
        1000, "steps between checkpoints, or below 1 a fraction of the run", 1e-9
    )
    save_total_limit: int = _define_setting(2, "checkpoints to keep", 1)
    threads: int | None = _define_setting(None, "CPU threads per process (default: cores / processes)", 1)
    dataloader_num_workers: int | None = _define_setting(
        None, "worker processes that build batches (default: on CUDA, the spare cores, up to 8; else 0)"
    )
    use_cpu: bool = _define_setting(False, "train on the CPU even if there is a GPU")
    torch_compile: bool = _define_setting(False, "compile the forward pass with torch.compile")
    report_to: str = _define_setting("none", "comma-separated trackers, such as tensorboard or wandb")
    run_name: str | None = _define_setting(None, "the run's name in those trackers")
    disable_tqdm: bool = _define_setting(False, "hide the progress bar")


def validate_option_names(options: Mapping[str, Any], *config_classes: type[_ValidatedConfig]) -> None:
    settings = (setting for config_class in config_classes for setting in fields(config_class))
    known_names = {name for setting in settings for name in get_setting_names(setting)}
    if unknown_names := options.keys() - known_names:
        raise UserError(f"unknown settings: {', '.join(sorted(unknown_names))}")


PRESETS = {
    "tuned": TrainingConfig(),
    "notebook": TrainingConfig(
        hidden_act="relu",
        vocab_size=256,
        initialization="notebook",
        freeze_positions=True,
        hidden_dropout_prob=0.1,
        group_by_length=False,
        max_steps=None,
        num_train_epochs=5,
        train_on_validation=True,
        optimizer="adamw",
        weight_decay=0,
        learning_rate=1e-3,
        adam_beta2=0.999,
        adam_epsilon=1e-7,
        lr_scheduler_type="constant",
        warmup_steps=0,
    ),
    "every-token": TrainingConfig(
        objective="every-token", mlm_probability=0, batch_size=16, max_steps=18_000, muon_learning_rate=0.005
    ),
    "best": TrainingConfig(
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=384,
        mlm_probability=0.2,
        mask_replace_prob=0.95,
        random_replace_prob=0.05,
        fragment_fraction=0.15,
        max_steps=26_000,
        muon_learning_rate=0.006,
    ),
    "lexeme": TrainingConfig(
        tokenization="lexeme",
        num_hidden_layers=6,
        hidden_size=192,
        num_attention_heads=6,
        intermediate_size=384,
        tie_word_embeddings=True,
        mask_replace_prob=1.0,
        random_replace_prob=0.0,
        fragment_fraction=0.06,
        batch_size=16,
        max_steps=20_000,
        learning_rate=1.5e-3,
        muon_learning_rate=0.005,
        weight_decay=0.02,
        max_grad_norm=1.0,
    ),
    "continue": TrainingConfig(max_steps=2_000, num_train_epochs=10, muon_learning_rate=0.006),
}

# The `continue` preset for a lexeme model, which needs lower rates and costs more per token.
LEXEME_CONTINUE_PRESET = replace(
    PRESETS["lexeme"],
    batch_size=8,
    max_steps=2_000,
    num_train_epochs=5,
    learning_rate=2e-4,
    muon_learning_rate=0.003,
    weight_decay=0,
)


def get_preset(name: str) -> TrainingConfig:
    validate_choice("preset", name, PRESETS)
    return PRESETS[name]
