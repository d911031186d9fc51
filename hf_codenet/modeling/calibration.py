"""What was fitted to one model, and is stored beside its weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hf_codenet.constants import CALIBRATION_NAME
from hf_codenet.errors import UserError, validate_range
from hf_codenet.files import read_json, validate_format, write_json

CALIBRATION_FORMAT = 1

# For a model that nothing was fitted to: its own log-odds, tempered, and only the clearest features.
_DEFAULT_CHECK_WEIGHTS = {
    **{f"{kind}:log_odds": 0.6 for kind in ("replace", "insert", "delete")},
    **{f"{kind}:bias": -1.0 for kind in ("replace", "insert", "delete")},
    **{f"{kind}:found_similarity": -1.0 for kind in ("replace", "insert", "delete")},
    **{f"{kind}:has_no_main": -1.0 for kind in ("insert", "delete")},
    "replace:has_no_main": -3.0,
    "is_only_use_of_near_spelling": 2.0,
    "balances_file": 2.0,
    "misindented_lines": -1.0,
}


@dataclass(frozen=True)
class MatchingWeights:
    """The weights of context matching. `scripts/fit_matching_weights.py` fits them."""

    # A match's score is linear in these five.
    similarity: float = 0.1
    contiguous_similarity: float = 0.2
    log_distance: float = 0.4  # positive, because the model has already seen the near matches
    log_probability: float = 0.4
    out_of_view: float = -1.3
    # The matches' total weight is exp(score_scale * logsumexp(scores) + score_bias).
    score_scale: float = 0.5
    score_bias: float = -5.0
    inverse_temperature: float = 1.0  # of the model


@dataclass(frozen=True)
class Calibration:
    threshold: float = 0.5  # the default of `check`
    matching_weights: MatchingWeights = field(default_factory=MatchingWeights)
    check_weights: Mapping[str, float] = field(default_factory=_DEFAULT_CHECK_WEIGHTS.copy)

    @classmethod
    def load(cls, directory: Path | None) -> "Calibration":
        """Return the defaults if `directory` has no calibration."""
        if directory is None or not (path := directory / CALIBRATION_NAME).is_file():
            return cls()
        stored = read_json(path)
        validate_format(path, stored, CALIBRATION_FORMAT)
        try:
            matching_weights, check_weights = (
                {name: float(weight) for name, weight in stored[key].items()}
                for key in ("matching_weights", "check_weights")
            )
            validate_range("threshold", stored["threshold"], 0, 1)
            return cls(stored["threshold"], MatchingWeights(**matching_weights), check_weights)
        except (AttributeError, KeyError, TypeError, ValueError, UserError) as error:
            raise UserError(f"{path} is damaged ({error!r})") from error

    def save(self, directory: Path) -> None:
        write_json(directory / CALIBRATION_NAME, {"format": CALIBRATION_FORMAT, **asdict(self)})
