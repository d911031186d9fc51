"""The features with which a logistic regression calibrates the model's log-odds on real mistakes.

The model learns from synthetic edits, which are spread evenly, and it sees neither layout nor spellings.
`scripts/fit_check_weights.py` fits the weights.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hf_codenet.checking.brackets import BracketAnalysis
from hf_codenet.checking.choices import is_near_spelling
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.proposals import Proposal
from hf_codenet.modeling.context_matching import find_context_matches
from hf_codenet.tokenization.lexer import classify_lexeme
from hf_codenet.tokenization.rules import CLASS_NAMES, KEYWORDS
from hf_codenet.tokenization.sequences import TokenSequences
from hf_codenet.tokenization.vocabulary import EncodedText, load_lexeme_table

Features = dict[str, float]

REPEAT_FEATURE_NAMES = ("found_similarity", "replacement_similarity")
MAX_REPEAT_FEATURE = 3.0  # if all context lexemes match, and each is as rare as a search can find it

# One mistake is spread over a program's tokens, but a file longer than this is taken as several programs.
_MAX_PROGRAM_LENGTH = 256
_MIN_PROGRAM_LENGTH = 32  # the weights are not fitted on shorter programs
_MAX_LOG_ODDS = 10.0
_MIN_LITERAL_FREQUENCY = 2e-4
_DECLARATOR_PREFIXES = frozenset({",", "*", "define", ".", "->"}) | (KEYWORDS - {"return", "else", "case"})


class FeatureExtractor:
    """Describes the proposals for one file."""

    def __init__(self, source: LexedSource, encoded: EncodedText, brackets: BracketAnalysis) -> None:
        self._source, self._encoded, self._brackets = source, encoded, brackets

    def extract_features(
        self, proposals: Sequence[Proposal], is_promising: Callable[[Proposal, Features], bool] | None = None
    ) -> list[tuple[Proposal, Features]]:
        """A feature that starts with `kind:` has one weight for each kind of edit.

        The search for repeats is slow, so a proposal that `is_promising` rejects before it is dropped.
        """
        rows = []
        for proposal, indentation in zip(proposals, self._describe_indentation(proposals)):
            by_kind = self._describe_odds(proposal) | self._describe_tokens(proposal)
            shared = self._describe_layout(proposal) | self._describe_names(proposal) | indentation
            features = _combine_features(
                proposal, by_kind, shared | self._describe_beginner_mistakes(proposal)
            )
            if not is_promising or is_promising(proposal, features):
                rows.append((proposal, features))
        repeats = self._describe_repeats([proposal for proposal, _ in rows]) if rows else []
        return [
            (proposal, _combine_features(proposal, by_kind, features))
            for (proposal, features), by_kind in zip(rows, repeats)
        ]

    def _describe_odds(self, proposal: Proposal) -> Features:
        log_odds = min(max(proposal.log_odds, -_MAX_LOG_ODDS), _MAX_LOG_ODDS)
        has_main = self._source.has_main
        length = min(max(len(self._source), _MIN_PROGRAM_LENGTH), _MAX_PROGRAM_LENGTH)
        return {
            "bias": 1,
            "log_odds": log_odds,
            "positive_log_odds": max(log_odds, 0),
            "choice_probability": proposal.choices[0].probability,
            "log_length": has_main * math.log(length / _MAX_PROGRAM_LENGTH),
            "has_no_main": not has_main,
        }

    def _describe_tokens(self, proposal: Proposal) -> Features:
        source, index = self._source, proposal.lexeme_index
        subject = proposal.lexeme if proposal.kind == "insert" else source.lexemes[index]
        class_token = classify_lexeme(subject)
        group = class_token if class_token in CLASS_NAMES else "word" if subject.isidentifier() else subject
        neighbors = {
            "previous": source.get_lexeme(index - 1),
            "token": subject,
            "next": source.get_lexeme(index + proposal.removed_count),
        }
        features: Features = {
            f"{group}:{name}={_generalize(lexeme)}": 1 for name, lexeme in neighbors.items()
        }
        if proposal.kind == "replace":
            features[f"{_generalize(subject)}:to={_generalize(proposal.lexeme)}"] = 1
        else:
            features[f"{group}:ends_line"] = source.is_line_start(index + proposal.removed_count)
        return features | {group: 1}

    def _describe_layout(self, proposal: Proposal) -> Features:
        source, index = self._source, proposal.lexeme_index
        file_gain = self._brackets.compute_file_gain(proposal)
        line_gain = self._brackets.compute_line_gain(proposal)
        is_brace = bool(self._brackets.get_changed_brackets(proposal).keys() & {"{", "}"})
        next_index = index + proposal.removed_count
        features: Features = {
            "balances_file": file_gain > 0,
            "completes_balance": 0
            < file_gain
            == sum(abs(self._brackets.get_surplus(opening)) for opening in "([{"),
            "balances_line": not is_brace and line_gain > 0,
            "unbalances_line": not is_brace and line_gain < 0,
            "ignores_imbalance": self._brackets.has_imbalance and file_gain <= 0,
        }
        if 0 < index <= next_index < len(source) and source.is_line_start(next_index):
            is_indented = source.get_indentation_width(next_index) > source.get_indentation_width(index - 1)
            lexeme = proposal.lexeme if proposal.kind == "insert" else source.lexemes[index]
            features[f"{proposal.kind}:{_generalize(lexeme)}:precedes_indented_line"] = is_indented
        return features

    def _describe_beginner_mistakes(self, proposal: Proposal) -> Features:
        """`scanf("%d", n)` and `for (...);` before a body, which both compile."""
        source, index = self._source, proposal.lexeme_index
        previous = source.get_lexeme(index - 1)
        if proposal.kind == "insert" and (previous, proposal.lexeme) == (",", "&"):
            opening = source.find_opening_bracket(index, "(") or 0
            return {"is_scanf_address": source.get_lexeme(opening - 1).endswith("scanf")}
        if proposal.kind == "delete" and (previous, source.lexemes[index]) == (")", ";"):
            keyword_index = (source.find_opening_bracket(index - 1, "(") or 0) - 1
            if source.get_lexeme(keyword_index) in ("for", "while", "if") and index + 1 < len(source):
                widths = source.get_indentation_width(keyword_index), source.get_indentation_width(index + 1)
                return {"detaches_body": source.lexemes[index + 1] == "{" or widths[0] < widths[1]}
        return {}

    def _describe_names(self, proposal: Proposal) -> Features:
        if proposal.kind == "insert":
            return {}
        source, index, expected = self._source, proposal.lexeme_index, proposal.lexeme
        found = source.lexemes[index]
        class_token, is_near = classify_lexeme(found), is_near_spelling(found, expected)
        is_name, first_index = class_token == "id", source.first_indices[found]
        is_undeclared = is_name and source.get_lexeme(first_index - 1) not in _DECLARATOR_PREFIXES
        return {
            "is_first_use": is_name and first_index == index,
            "is_last_use": is_name and source.last_indices[found] == index,
            "is_only_use": is_name and source.counts[found] == 1,
            "is_undeclared": is_undeclared and source.has_main,
            "is_near_spelling": is_near,
            "is_only_use_of_near_spelling": is_near and source.counts[found] == 1,
            "is_replacement_undeclared": classify_lexeme(expected) == "id"
            and source.first_indices.get(expected, len(source)) > index,
            "is_in_directive": bool(source.get_directive(index)),
        }

    def _describe_repeats(self, proposals: Sequence[Proposal]) -> list[Features]:
        """Return how closely the file repeats each context, with the found token and with the replacement."""
        source, file = self._source, TokenSequences.from_lists([self._encoded.ids])
        indices = np.minimum([proposal.lexeme_index for proposal in proposals], len(source) - 1)
        matches = find_context_matches(
            file[np.zeros(len(indices), int)], indices, self._encoded.vocabulary.mask_token_id
        )
        similarities = matches.similarities + matches.contiguous_similarities
        expected_ids = [self._encoded.get_id(proposal.lexeme) for proposal in proposals]
        found, expected = (
            np.log1p((similarities * (matches.lexeme_ids == np.array(ids)[:, None])).max(1) / 10).tolist()
            for ids in (file.ids[indices], expected_ids)
        )
        return [dict(zip(REPEAT_FEATURE_NAMES, values)) for values in zip(found, expected)]

    def _describe_indentation(self, proposals: Sequence[Proposal]) -> list[Features]:
        """Compare the edits of braces by the misindented lines that each leaves."""
        counts = {
            rank: self._brackets.count_misindented_lines(proposal)
            for rank, proposal in enumerate(proposals)
            if self._brackets.get_changed_brackets(proposal).keys() & {"{", "}"}
        }
        excess = {rank: count - min(counts.values()) for rank, count in counts.items()}
        return [{"misindented_lines": math.log1p(excess.get(rank, 0))} for rank in range(len(proposals))]


def _combine_features(proposal: Proposal, by_kind: Features, shared: Features) -> Features:
    features = {f"{proposal.kind}:{name}": value for name, value in by_kind.items()} | shared
    return {name: float(value) for name, value in features.items() if value}


def _generalize(lexeme: str) -> str:
    """Operators and frequent numbers count as themselves, and any other lexeme as its class token."""
    class_token = classify_lexeme(lexeme)
    is_frequent = (
        class_token == "number" and load_lexeme_table()["lexemes"].get(lexeme, 0) > _MIN_LITERAL_FREQUENCY
    )
    return lexeme if class_token == "operator" or is_frequent else class_token
