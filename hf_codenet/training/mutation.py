"""Replace lexemes with the errors that programmers make. The rates are the prior of `check`."""

from collections import defaultdict
from itertools import permutations

import numpy as np

from hf_codenet.tokenization.lexer import classify_lexeme
from hf_codenet.tokenization.vocabulary import Vocabulary, load_lexeme_table

# Any member of a family can be written for another. All rates in this module are relative.
_FAMILY_RATES = {
    "< <= > >= == !=": 1.5,
    "&& ||": 2.0,
    "+ - * / %": 0.8,
    "++ --": 0.5,
    "= += -= *= /= |= &=": 0.3,
    "& | ^": 0.4,
    "<< >>": 0.6,
    "! ~": 0.2,
    "break continue": 1.5,
    "if while": 0.15,
    "int long short char float double": 0.4,
    "true false": 1.5,
    "abs fabs labs": 1.5,
    "min max": 1.0,
    "floor ceil": 1.5,
    "sin cos tan": 1.0,
    "tolower toupper": 1.0,
    "strcpy strcat strcmp": 0.5,
    "printf scanf puts": 0.05,
    "stdin stdout stderr": 0.3,
}
_PAIR_RATES = {
    ("==", "="): 1.0,
    ("=", "=="): 0.1,
    ("&&", "&"): 0.3,
    ("||", "|"): 0.3,
    ("->", "."): 0.05,
    (".", "->"): 0.05,
    (";", ","): 0.02,
    (",", ";"): 0.02,
    (",", "."): 0.02,
}
_CONVERSIONS = ("%d", "%ld", "%lld", "%u", "%f", "%lf", "%c", "%s")
_FORMAT_RATE = 1.0
_OFF_BY_ONE_RATE = 1.2
_MAGNITUDE_RATE = 2.0  # a dropped digit, as in an array size
_CHARACTER_RATE = 0.6
_PRIOR_TOKEN_COUNT = 300  # the weight of the rates above, against the occurrences in real bugs
_MAX_RELATIVE_RATE = 10.0
# A mutant may not be much more frequent than its correct uses, or those would be reported.
_MAX_MUTANT_RATIO = 10.0

_NAME_RATE = 1.1
_NUMBER_RATE = 0.8
_NAME_NUMBER_SWAP_FRACTION = 0.2
_MAX_NEIGHBOR_DISTANCE = 8  # counted in lexemes with the same role
_RANDOM_RATE = 0.05
_MEAN_RELATIVE_RATE = 0.7  # measured on the training data


class LexemeMutator:
    """Mutates a token by a table of confusions, by a nearby name or number in the same role, or at random."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._is_token = ~np.isin(np.arange(len(vocabulary)), list(vocabulary.special_token_ids))
        token_to_id = vocabulary.token_to_id
        confusions = sorted(
            (token_to_id[expected], token_to_id[found], rate)
            for (expected, found), rate in _build_confusion_rates().items()
            if expected in token_to_id and found in token_to_id
        )
        expected_ids, self._found_ids, rates = map(np.array, zip(*confusions))
        self._cumulative_rates = rates.cumsum()
        self._total_rates = np.bincount(expected_ids, rates, len(vocabulary))
        self._rate_offsets = self._total_rates.cumsum() - self._total_rates

    def mutate(
        self, input_ids: np.ndarray, probabilities: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a mutated copy of `input_ids` (batch, length). `probabilities` has shape (batch, 1)."""
        vocabulary = self._vocabulary
        token_ids = vocabulary.to_token_ids(input_ids)
        class_ids = vocabulary.class_token_ids[token_ids]
        is_name, is_number = (class_ids == vocabulary.token_to_id[name] for name in ("id", "number"))
        is_token = self._is_token[token_ids]

        # One draw per token selects among the three kinds, which occupy consecutive intervals.
        draws = rng.random(input_ids.shape) / np.maximum(probabilities / _MEAN_RELATIVE_RATE, 1e-12)
        table_limits = self._total_rates[token_ids]
        neighbor_limits = table_limits + _NAME_RATE * is_name + _NUMBER_RATE * is_number
        use_table = draws < table_limits
        use_neighbor = ~use_table & (draws < neighbor_limits)
        use_random = is_token & (draws >= neighbor_limits) & (draws < neighbor_limits + _RANDOM_RATE)

        mutated = input_ids.copy()
        table_draws = self._rate_offsets[token_ids[use_table]] + draws[use_table]
        confusion_indices = np.searchsorted(self._cumulative_rates, table_draws, side="right")
        mutated[use_table] = self._found_ids[np.minimum(confusion_indices, len(self._found_ids) - 1)]
        self._copy_neighbors(input_ids, is_name, is_number, use_neighbor, mutated, rng)
        rows = np.flatnonzero(use_random) // input_ids.shape[1]
        sources = input_ids[rows, rng.integers(is_token.sum(1)[rows])]
        mutated[use_random] = np.where(
            np.isin(sources, list(vocabulary.special_token_ids)), mutated[use_random], sources
        )
        return mutated

    def _copy_neighbors(
        self,
        input_ids: np.ndarray,
        is_name: np.ndarray,
        is_number: np.ndarray,
        is_selected: np.ndarray,
        mutated: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        """Overwrite each selected lexeme in `mutated` with a different nearby one that has the same role."""
        flat_indices = np.flatnonzero(is_name | is_number)
        roles = self._compute_roles(input_ids, is_name, flat_indices)
        buckets = flat_indices // input_ids.shape[1] * 8 + roles
        order = np.argsort(buckets, kind="stable")
        flat_indices, buckets = flat_indices[order], buckets[order]
        ids, are_names = input_ids.ravel()[flat_indices], is_name.ravel()[flat_indices]

        targets = np.flatnonzero(is_selected.ravel()[flat_indices])[:, None]
        distances = np.arange(-_MAX_NEIGHBOR_DISTANCE, _MAX_NEIGHBOR_DISTANCE + 1)
        candidates = np.clip(targets + distances, 0, max(len(ids) - 1, 0))  # (target_count, distance_count)
        swaps_kind = rng.random(targets.shape) < _NAME_NUMBER_SWAP_FRACTION
        is_valid = (buckets[candidates] == buckets[targets]) & (ids[candidates] != ids[targets])
        is_valid &= (are_names[candidates] != are_names[targets]) == swaps_kind
        choices = np.argmax(is_valid * rng.random(candidates.shape), axis=1)
        has_choice = is_valid.any(1)
        replacements = ids[candidates[np.arange(len(targets)), choices]]
        mutated.ravel()[flat_indices[targets[has_choice, 0]]] = replacements[has_choice]

    def _compute_roles(
        self, input_ids: np.ndarray, is_name: np.ndarray, flat_indices: np.ndarray
    ) -> np.ndarray:
        """Return 0 for a value, 1 if called, 2 if subscripted, 3 for a member and 4 for a type."""
        token_to_id = self._vocabulary.token_to_id
        previous_ids, next_ids = (np.roll(input_ids, shift, axis=1).take(flat_indices) for shift in (1, -1))
        precedes_name = np.roll(is_name, -1, axis=1).take(flat_indices)
        follows_tag = np.isin(
            previous_ids, [token_to_id[tag] for tag in ("struct", "enum", "union")], kind="sort"
        )
        conditions = [
            next_ids == token_to_id["("],
            next_ids == token_to_id["["],
            (previous_ids == token_to_id["."]) | (previous_ids == token_to_id["->"]),
            precedes_name | follows_tag,
        ]
        return np.select(conditions, [1, 2, 3, 4], 0)


def _build_confusion_rates() -> dict[tuple[str, str], float]:
    """Return the relative rate of each (correct, wrong) pair: the prior, updated with real training bugs."""
    table = load_lexeme_table()
    frequencies = table["lexemes"]
    rates = _build_prior_rates(frequencies)

    mean_bug_rate = table["bug_count"] / table["bug_token_count"]
    for expected, entry in table["bugs"].items():
        for found in {*entry["errors"], *(found for source, found in rates if source == expected)}:
            prior_count = rates[expected, found] * _PRIOR_TOKEN_COUNT
            observed_count = entry["errors"].get(found, 0) / mean_bug_rate
            fitted_rate = (prior_count + observed_count) / (_PRIOR_TOKEN_COUNT + entry["count"])
            rates[expected, found] = max(fitted_rate, rates[expected, found] / 2)

    total_rates: dict[str, float] = defaultdict(float)
    for (expected, found), rate in rates.items():
        frequency_ratio = frequencies.get(found, 0) / max(frequencies.get(expected, 0), 1e-9)
        rates[expected, found] = min(rate, _MAX_MUTANT_RATIO * frequency_ratio)
        total_rates[expected] += rates[expected, found]
    return {
        pair: rate * min(1, _MAX_RELATIVE_RATE / total_rates[pair[0]]) for pair, rate in rates.items() if rate
    }


def _build_prior_rates(frequencies: dict[str, float]) -> defaultdict[tuple[str, str], float]:
    rates = defaultdict(float, _PAIR_RATES)

    def add_errors(expected: str, errors: list[str], total_rate: float) -> None:
        known_errors = [error for error in errors if error in frequencies and error != expected]
        for error in known_errors:
            rates[expected, error] += total_rate / len(known_errors)

    for family, rate in _FAMILY_RATES.items():
        for expected in family.split():
            add_errors(expected, family.split(), rate)
    for lexeme in frequencies:
        if lexeme.isdecimal():
            add_errors(lexeme, [str(int(lexeme) - 1), str(int(lexeme) + 1)], _OFF_BY_ONE_RATE)
            if len(lexeme) > 2:
                add_errors(lexeme, [lexeme.replace("0", "", count) for count in (1, 2)], _MAGNITUDE_RATE)
        elif classify_lexeme(lexeme) == "character" and len(lexeme) == 3:
            code = ord(lexeme[1])
            errors = [
                f"'{chr(code - 1)}'",
                f"'{chr(code + 1)}'",
                lexeme.swapcase(),
                f'"{lexeme[1]}"',
                lexeme[1],
            ]
            add_errors(lexeme, [error for error in errors if not error.isidentifier()], _CHARACTER_RATE)
        elif classify_lexeme(lexeme) == "string":
            # Only conversions: an output message cannot be judged without the problem's statement.
            errors = [lexeme.replace(old, new) for old, new in permutations(_CONVERSIONS, 2)]
            add_errors(lexeme, errors, _FORMAT_RATE)
    return rates
