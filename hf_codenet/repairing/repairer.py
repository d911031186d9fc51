"""Repair one submission: first its compile errors, then its output."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from hf_codenet.repairing.cases import Case
from hf_codenet.repairing.compile_search import CompileSearch, find_errors
from hf_codenet.repairing.compiler import Compilation, Compiler, decode_text
from hf_codenet.repairing.frontier import AttemptCounter, Frontier
from hf_codenet.repairing.judge import MAX_COMPARED_LENGTH, Judge, Verdict
from hf_codenet.repairing.model_edits import ModelEdits
from hf_codenet.repairing.output_search import OutputSearch
from hf_codenet.repairing.processes import Deadline, DeadlineExceeded
from hf_codenet.repairing.results import FailedTest, RepairedFile
from hf_codenet.repairing.submissions import Submission
from hf_codenet.repairing.versions import Version
from hf_codenet.tokenization.lexer import LineIndex

_EXTRA_ATTEMPTS_FOR_TESTS = 10
_EXTRA_ATTEMPTS_FOR_WARNINGS = 3


@dataclass(frozen=True)
class Repairer:
    model_edits: ModelEdits
    compiler: Compiler
    cases: Sequence[Case]
    max_attempts: int
    timeout: float
    test_timeout: float
    cancelled: threading.Event

    def repair_submission(self, submission: Submission) -> RepairedFile:
        start_time = time.monotonic()
        deadline = Deadline(start_time + self.timeout, self.cancelled)
        judge = Judge(self.compiler, submission.headers, self.cases, self.test_timeout, deadline)
        search = _SubmissionSearch(submission, self.model_edits, judge, AttemptCounter(self.max_attempts))
        with suppress(DeadlineExceeded):
            search.run()
        return replace(search.summarize(), seconds=time.monotonic() - start_time)


class _SubmissionSearch:
    """Records what it learns as it goes, since the deadline can end it at any step."""

    def __init__(
        self, submission: Submission, model_edits: ModelEdits, judge: Judge, attempts: AttemptCounter
    ) -> None:
        self._judge, self._attempts = judge, attempts
        self._original = Version(LineIndex(submission.text))
        self._compile_search = CompileSearch(model_edits, judge, Frontier(attempts, judge.deadline))
        self._output_search = OutputSearch(model_edits, judge, Frontier(attempts, judge.deadline))
        self._repair: Version | None = None
        self._result = RepairedFile(
            submission.path,
            "failed",
            submission.text,
            test_count=len(judge.cases),
            has_byte_order_mark=submission.has_byte_order_mark,
        )

    def run(self) -> None:
        version, compilation = self._original, self._judge.compile_source(self._original.text)
        if errors := find_errors(version.source, compilation, bool(self._judge.cases)):
            self._result = replace(self._result, compile_error=f"line {errors[0].line}: {errors[0].message}")
            if not (compiled := self._repair_compile_errors(compilation)):
                return
            version, verdict = compiled
        else:
            verdict = self._judge.run_tests(compilation.program or b"")
            self._result = replace(self._result, passed_count=verdict.passed_count)
        if verdict.failed_indices:
            self._result = replace(self._result, failed_test=_describe_failure(verdict))
            self._repair = self._output_search.find_repair(version, verdict)
        else:
            self._repair = version
        self._remove_needless_edits()

    def summarize(self) -> RepairedFile:
        result = replace(self._result, attempt_count=self._attempts.count)
        if self._repair is self._original:
            return replace(result, status="passed")
        if self._repair:
            return replace(
                result, status="repaired", edits=self._repair.edits, repaired_code=self._repair.text
            )
        if closest := self._output_search.closest:
            return replace(
                result, closest_edits=closest[0].edits, closest_passed_count=closest[1].passed_count
            )
        return replace(result, closest_edits=(self._compile_search.closest or [self._original])[0].edits)

    def _repair_compile_errors(self, compilation: Compilation) -> tuple[Version, Verdict] | None:
        """Several edits can make a program compile, so a doubtful one competes with the next few."""
        best: tuple[tuple[int, int], Version, Verdict] | None = None
        limit = self._attempts.limit
        for version, repaired in self._compile_search.iter_repairs(self._original, compilation):
            verdict = self._judge.run_tests(repaired.program or b"")
            new_warnings = repaired.suspicious_warnings - compilation.suspicious_warnings
            doubts = len(verdict.failed_indices), int(bool(new_warnings))
            if best is None:
                extra_count = _EXTRA_ATTEMPTS_FOR_TESTS if self._judge.cases else _EXTRA_ATTEMPTS_FOR_WARNINGS
                self._attempts.limit = min(limit, self._attempts.count + extra_count)
            if best is None or doubts < best[0]:
                best = doubts, version, verdict
            if not any(doubts):
                break
        self._attempts.limit = limit
        return best and best[1:]

    def _remove_needless_edits(self) -> None:
        """A later edit can make an earlier one unnecessary."""
        for index in reversed(range(len(self._repair.edits) if self._repair else 0)):
            if self._repair and len(self._repair.edits) > 1:
                smaller = self._repair.remove_edit(index)
                compilation = self._judge.compile_source(smaller.text)
                has_errors = find_errors(smaller.source, compilation, bool(self._judge.cases))
                if not (has_errors or self._judge.run_tests(compilation.program or b"").failed_indices):
                    self._repair = smaller


def _describe_failure(verdict: Verdict) -> FailedTest:
    index = verdict.failed_indices[0]
    case = verdict.cases[index]
    texts = decode_text(case.stdin[:MAX_COMPARED_LENGTH]), case.expected_output, verdict.outputs[index] or ""
    stdin, expected_output, output = (text[:MAX_COMPARED_LENGTH] for text in texts)
    return FailedTest(case.name, stdin, expected_output, output, verdict.failures[index])
