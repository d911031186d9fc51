"""Decide whether a text compiles and passes the tests, and how far it is from that."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rapidfuzz.distance import Levenshtein

from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.batches import BatchCompiler
from hf_codenet.repairing.cases import Case, normalize_output
from hf_codenet.repairing.compiler import Compilation, Compiler, decode_text
from hf_codenet.repairing.processes import Deadline, Failure

MAX_COMPARED_LENGTH = 4_000  # of the outputs whose distance guides the search
OUTPUT_TOKEN = re.compile(r"(?s)-?\d+(?:\.\d+)?|\w+|.")
_MIN_SCREENING_SECONDS = 0.02
_SECONDS_AFTER_TIMEOUT = 0.1
_PROCESS_START_SECONDS = 0.015


@dataclass(frozen=True)
class Verdict:
    """For each test, the output, or `None` after a failure."""

    cases: Sequence[Case]
    outputs: Sequence[str | None]
    failures: Sequence[Failure | None] = ()  # only for a program that ran alone

    @cached_property
    def distances(self) -> list[float]:
        return list(map(compute_distance, self.outputs, self.cases))

    @property
    def passed_count(self) -> int:
        return self.distances.count(0)

    @property
    def failed_indices(self) -> list[int]:
        return [index for index, distance in enumerate(self.distances) if distance]

    @property
    def sort_key(self) -> tuple[int, float]:
        """Lower is closer to passing."""
        return len(self.failed_indices), sum(self.distances)


def compute_distance(output: str | None, case: Case, by_token: bool = True) -> float:
    """Return 0 if the test passes, and at most 1 for any other output."""
    if output is None:
        return 1.25
    if (actual := normalize_output(output)) == case.expected_output:
        return 0
    texts = actual[:MAX_COMPARED_LENGTH], case.expected_output[:MAX_COMPARED_LENGTH]
    distance = Levenshtein.normalized_distance(*texts)
    if by_token:  # a wrong number is no closer for sharing digits with the right one
        distance = 0.1 * distance + 0.9 * Levenshtein.normalized_distance(*map(OUTPUT_TOKEN.findall, texts))
    return max(distance, 1 / MAX_COMPARED_LENGTH)


class Judge:
    """Judges the versions of one program."""

    def __init__(
        self,
        compiler: Compiler,
        headers: Mapping[str, bytes],
        cases: Sequence[Case],
        test_timeout: float,
        deadline: Deadline,
    ) -> None:
        self.cases, self.deadline = cases, deadline
        self._compiler, self._headers, self._test_timeout = compiler, headers, test_timeout
        self._batch_compiler: BatchCompiler | None = None
        self._screening_seconds = _MIN_SCREENING_SECONDS

    def compile_source(self, text: str, extra_flags: Sequence[str] = ()) -> Compilation:
        return self._compiler.compile_source(text, self._headers, self.deadline, extra_flags)

    def run_tests(self, program: bytes, output_factor: int = 1) -> Verdict:
        """After one timeout the program has failed, so the other tests get little time."""
        outputs: list[str | None] = []
        failures: list[Failure | None] = []
        for case in self.cases:
            seconds = _SECONDS_AFTER_TIMEOUT if "timeout" in failures else self._test_timeout
            limits = seconds, output_factor * _get_output_limit(case), self.deadline
            result = self._compiler.run_program(program, [], case.stdin, *limits)
            outputs.append(None if result.failure else decode_text(result.stdout))
            failures.append(result.failure)
            if result.failure is None and output_factor == 1:
                self._screening_seconds = max(
                    self._screening_seconds, 2 * (result.seconds - _PROCESS_START_SECONDS)
                )
        return Verdict(self.cases, outputs, failures)

    def judge_text(self, text: str) -> Verdict | None:
        """Compile `text` alone and run every test. Return `None` if it does not compile."""
        program = self.compile_source(text).program
        return None if program is None else self.run_tests(program)

    def enable_batches(self, source: LexedSource) -> None:
        """Screen in batches from now on, if two copies of this program compile together."""
        batch_compiler = BatchCompiler(self._compiler, self._headers, source, self.deadline)
        if batch_compiler.compile_batch([source.text] * 2)[1] == [0, 1]:
            self._batch_compiler = batch_compiler

    @property
    def has_batches(self) -> bool:
        return self._batch_compiler is not None

    def screen_texts(self, texts: Sequence[str], parents: Sequence[Verdict]) -> dict[int, Verdict]:
        """Return the verdict of each text that comes closer on its parent's first failing test."""
        if self._batch_compiler is None:
            return {index: verdict for index, text in enumerate(texts) if (verdict := self.judge_text(text))}
        program, indices = self._batch_compiler.compile_batch(texts)
        if program is None:
            return {}
        outputs: dict[tuple[int, int], str | None] = {}
        first_failures = {index: parents[index].failed_indices[0] for index in indices}
        for case_index in set(first_failures.values()):
            outputs |= self._run_batch(
                program, [i for i in indices if first_failures[i] == case_index], case_index
            )
        indices = [
            index
            for index, case_index in first_failures.items()
            if compute_distance(outputs[index, case_index], self.cases[case_index])
            < min(parents[index].distances[case_index], math.nextafter(1, 2))
        ]
        for case_index in range(len(self.cases)):
            outputs |= self._run_batch(
                program, [i for i in indices if (i, case_index) not in outputs], case_index
            )
        return {
            i: Verdict(self.cases, [outputs[i, case] for case in range(len(self.cases))]) for i in indices
        }

    def _run_batch(
        self, program: bytes, indices: list[int], case_index: int
    ) -> dict[tuple[int, int], str | None]:
        if not (indices and self._batch_compiler):
            return {}
        case, seconds = self.cases[case_index], min(self._screening_seconds, self._test_timeout)
        outputs = self._batch_compiler.run_batch(
            program, indices, case.stdin, seconds, _get_output_limit(case)
        )
        return {(index, case_index): output for index, output in zip(indices, outputs)}


def _get_output_limit(case: Case) -> int:
    return 4 * len(case.expected_output) + 16_384
