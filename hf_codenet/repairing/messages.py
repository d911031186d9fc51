"""Edit a program's messages from the expected output. No computed value is written into the program.

A traced run marks the text that each string literal prints. With those traces, the output of any other
wording is known without running it, so the wording that fits every test best is found by simulation.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.cases import Case
from hf_codenet.repairing.compiler import decode_text
from hf_codenet.repairing.judge import MAX_COMPARED_LENGTH, OUTPUT_TOKEN, Judge, compute_distance
from hf_codenet.repairing.syntax import CONVERSION, iter_output_statements
from hf_codenet.repairing.versions import Candidate, Change
from hf_codenet.tokenization.spelling import replace_spans

_MARKED_TEXT = re.compile(r"\x01(\d+)\x02([^\x01\x03]*)\x03")
_WORD = re.compile(r"[^\W\d]+|\d+")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "\r": "\\r"})
_TRACE_OUTPUT_FACTOR = 16
_MAX_MESSAGE_LENGTH = 160
_MAX_TRACED_CASES = 10
_WORDINGS_PER_SEGMENT = 6
_MAX_STEP_COUNT = 12


class _Segment(NamedTuple):
    """The text of a literal before, between or after its conversions. It can be empty."""

    lexeme_index: int
    start: int  # in the lexeme
    end: int
    is_format: bool


class _Piece(NamedTuple):
    segment_index: int | None  # `None` for computed output
    text: str


_Trace = tuple[Case, list[_Piece]]


def iter_message_candidates(source: LexedSource, judge: Judge) -> Iterator[Candidate]:
    segments = list(_iter_segments(source))
    traces = _trace_program(source, segments, judge) if segments else []
    wordings: dict[int, str] = {}
    distance = initial_distance = _compute_total_distance(traces, wordings)
    for step in range(_MAX_STEP_COUNT):
        options = [
            (_compute_total_distance(traces, wordings | {index: text}), difference, index, text)
            for index, text, difference in _iter_wordings(traces, wordings)
        ]
        options = sorted(option for option in options if option[0] < distance)
        if not options:
            break
        if not step:  # a wrong computation can be hiding which message is wrong
            for _, _, index, text in options[:3]:
                yield Candidate(3.0, list(_iter_changes(source, segments, {index: text})), is_message=True)
        distance, _, index, wordings[index] = options[0]
    if distance and len(wordings) < _MAX_STEP_COUNT:  # a figure can need a space in all its parts at once
        printed = {index: text for _, pieces in traces for index, text in pieces if index is not None}
        spaced = {
            index: text + " "
            for index, text in printed.items()
            if _is_last_segment(segments, index) and "\n" not in text
        }
        if _compute_total_distance(traces, spaced) < distance:
            yield Candidate(1.0, list(_iter_changes(source, segments, spaced)), is_message=True)
    if wordings:
        cost = 0.2 if not distance else 1 + distance / initial_distance
        yield Candidate(cost, list(_iter_changes(source, segments, wordings)), is_message=True)


def _is_last_segment(segments: Sequence[_Segment], index: int) -> bool:
    return index + 1 == len(segments) or segments[index + 1].lexeme_index != segments[index].lexeme_index


def _iter_segments(source: LexedSource) -> Iterator[_Segment]:
    for index, lexeme in enumerate(source.lexemes):
        if not (len(lexeme) > 1 and lexeme[0] == lexeme[-1] == '"'):
            continue
        caller = source.get_lexeme((source.find_opening_bracket(index, "(") or 0) - 1)
        if caller in ("printf", "puts", "fprintf", "fputs"):
            is_format = caller.endswith("printf") and source.lexemes[
                index - (2 if caller == "fprintf" else 1)
            ] in ("(", "stdout")
            conversions = [m.span() for m in CONVERSION.finditer(lexeme) if m["type"] and is_format]
            boundaries = [1, *(offset for span in conversions for offset in span), len(lexeme) - 1]
            yield from (_Segment(index, *span, is_format) for span in zip(boundaries[::2], boundaries[1::2]))


def _trace_program(source: LexedSource, segments: Sequence[_Segment], judge: Judge) -> list[_Trace]:
    marked_texts = {
        index: f"\\001{index}\\002{source.lexemes[segment.lexeme_index][segment.start : segment.end]}\\003"
        for index, segment in enumerate(segments)
    }
    literals = _rewrite_literals(source, segments, marked_texts)
    text = replace_spans(
        source.text, ((*source.get_span(index), literal) for index, literal in literals.items())
    )
    if (program := judge.compile_source(text, ["-w"]).program) is None:
        return []
    traces = []
    for case, output in zip(judge.cases, judge.run_tests(program, _TRACE_OUTPUT_FACTOR).outputs):
        if output is not None:
            parts = _MARKED_TEXT.split(output)  # computed text, then each segment's index, text and successor
            pieces, length = [_Piece(None, parts[0])], len(parts[0])
            for index, text, computed in zip(parts[1::3], parts[2::3], parts[3::3]):
                if length < MAX_COMPARED_LENGTH and int(index) < len(segments):
                    pieces += [_Piece(int(index), text), _Piece(None, computed)]
                    length += len(text) + len(computed)
            traces.append((case, pieces))
    traces.sort(key=lambda trace: not compute_distance(_simulate_output(trace[1], {}), trace[0]))
    return traces[:_MAX_TRACED_CASES]


def _simulate_output(pieces: Sequence[_Piece], wordings: Mapping[int, str]) -> str:
    return "".join([text if index is None else wordings.get(index, text) for index, text in pieces])


def _compute_total_distance(traces: Sequence[_Trace], wordings: Mapping[int, str]) -> float:
    return sum(compute_distance(_simulate_output(pieces, wordings), case, False) for case, pieces in traces)


def _iter_wordings(traces: Sequence[_Trace], wordings: Mapping[int, str]) -> Iterator[tuple[int, str, int]]:
    """Yield a segment's index, a text that is aligned with it, and that text's distance from the original."""
    votes: defaultdict[int, Counter[tuple[str, int]]] = defaultdict(Counter)
    for case, pieces in traces:
        expected, output = case.expected_output[:MAX_COMPARED_LENGTH], _simulate_output(pieces, wordings)
        if not compute_distance(output, case):
            continue
        expected += "\n" * output.endswith("\n")
        aligned_offsets, input_words, end = (
            _align_offsets(output, expected),
            set(_WORD.findall(decode_text(case.stdin[:MAX_COMPARED_LENGTH]))),
            0,
        )
        for index, original in pieces:
            text = original if index is None else wordings.get(index, original)
            start, end = end, end + len(text)
            if index is not None:
                spans = [
                    (a, b)
                    for a in aligned_offsets.get(start, ())
                    for b in aligned_offsets.get(end, ())
                    if a <= b
                ]
                for wording in sorted({"", text + " ", *(expected[a:b] for a, b in spans)} - {text}):
                    if _is_message(wording, original, input_words):
                        votes[index][wording, Levenshtein.distance(wording, original)] += 1
    for index, counts in votes.items():
        yield from ((index, *option) for option, _ in counts.most_common(_WORDINGS_PER_SEGMENT))


def _is_message(wording: str, original: str, input_words: set[str]) -> bool:
    """A new number, a new word of the input, or several new lines would be a result, not a message."""
    new_words = Counter(_WORD.findall(wording)) - Counter(_WORD.findall(original))
    has_result = any(word.isdigit() or word in input_words for word in new_words)
    new_line_count = wording.strip("\n").count("\n") - original.count("\n")
    is_printable = wording.translate(_ESCAPES).isprintable()
    return is_printable and not has_result and new_line_count <= 0 and len(wording) <= _MAX_MESSAGE_LENGTH


def _align_offsets(output: str, expected: str) -> dict[int, list[int]]:
    """Map offsets of `output` to those of `expected`. Where text is inserted, there are several."""
    tokens = [list(OUTPUT_TOKEN.finditer(text[:MAX_COMPARED_LENGTH])) for text in (output, expected)]
    offsets, expected_offsets = ([0, *(match.end() for match in matches)] for matches in tokens)
    aligned: defaultdict[int, list[int]] = defaultdict(list)
    for opcode in Levenshtein.opcodes(*([match[0] for match in matches] for matches in tokens)):
        spans = offsets[opcode.src_start : opcode.src_end + 1]
        other_spans = expected_offsets[opcode.dest_start : opcode.dest_end + 1]
        for offset in range(spans[0], spans[-1] + 1):
            is_equal = opcode.tag == "equal"
            aligned[offset] += (
                [offset - spans[0] + other_spans[0]] if is_equal else [other_spans[0], other_spans[-1]]
            )
        if opcode.tag == "replace":
            for offset, other_offset in zip(spans, other_spans):
                aligned[offset].append(other_offset)
    return aligned


def _iter_changes(
    source: LexedSource, segments: Sequence[_Segment], wordings: Mapping[int, str]
) -> Iterator[Change]:
    escaped = {
        index: text.translate(_ESCAPES).replace("%", "%%" if segments[index].is_format else "%")
        for index, text in wordings.items()
    }
    statements = {
        indices.start + 2: indices for indices in iter_output_statements(source) if len(indices) == 5
    }
    for index, literal in _rewrite_literals(source, segments, escaped).items():
        if literal == '""' and index in statements and source.lexemes[index - 2] == "printf":
            yield Change(statements[index].start, len(statements[index]), "")
        elif literal != source.lexemes[index]:
            yield Change(index, 1, literal)


def _rewrite_literals(
    source: LexedSource, segments: Sequence[_Segment], texts: Mapping[int, str]
) -> dict[int, str]:
    """Return each literal in which a segment gets one of `texts`, by ascending lexeme index."""
    literals: dict[int, str] = {}
    for segment_index in sorted(texts, reverse=True):
        index, start, end, _ = segments[segment_index]
        literal = literals.get(index, source.lexemes[index])
        literals[index] = literal[:start] + texts[segment_index] + literal[end:]
    return dict(sorted(literals.items()))
