"""`Checker`: a model and settings that are loaded once, for any number of checks."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from hf_codenet.checking.baseline import Baseline
from hf_codenet.checking.findings import (
    CheckedFile,
    CheckResult,
    Finding,
    deserialize_findings,
    serialize_findings,
)
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.checking.project_settings import load_project_settings
from hf_codenet.checking.ranking import EditRanker
from hf_codenet.checking.selection import LineSelection
from hf_codenet.constants import StrPath
from hf_codenet.errors import InvalidFileError, UserError, validate_range
from hf_codenet.files import expand_path
from hf_codenet.modeling.loading import ModelSource, load_model
from hf_codenet.sources.cache import ResultCache
from hf_codenet.sources.changes import ChangeFinder
from hf_codenet.sources.exclusion import ExcludePatterns
from hf_codenet.sources.inputs import Paths, SourceSet, SourceText, Texts, to_list
from hf_codenet.sources.project import make_absolute

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Checker:
    """Reports tokens that are probably wrong, missing or extra, each with a concrete edit.

    Args:
        model: A lexeme model: any `model` of `load_model`, or its result.
        tokenizer: The tokenizer of a `BertForMaskedLM`.
        threshold: Report findings that are at least this probable. Default: the model's own.
        top_per_file: Instead, report this many of each file's most probable findings.
        baseline: A file of known findings to hide.
        exclude: Patterns of files to leave out, as in a gitignore file at the project's root.
        gitignore: Whether to leave out the files under a named directory that git ignores.
        encoding: The encoding of the files. Default: UTF-8, tolerating invalid bytes.
        threads: The number of CPU threads.
        cache: Whether to reuse and store the findings of files. Texts are never stored.

    Raises:
        UserError: If an argument or the model is invalid.

    Example:
        >>> checker = Checker(threshold=0.3)
        >>> [finding.message for finding in checker.check("docs/sum.c").findings]
        ['found `>`, expected `<`']
    """

    def __init__(
        self,
        model: ModelSource = None,
        *,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        threshold: float | None = None,
        top_per_file: int | None = None,
        baseline: StrPath | None = None,
        exclude: str | Iterable[str] = (),
        gitignore: bool = True,
        encoding: str | None = None,
        threads: int | None = None,
        cache: bool = True,
    ) -> None:
        if threshold is not None:
            validate_range("threshold", threshold, 0, 1)
        if top_per_file is not None:
            validate_range("top_per_file", top_per_file, 1)
        self.model = load_model(model, tokenizer, threads=threads)
        self.threshold = self.model.calibration.threshold if threshold is None else threshold
        self._top_per_file = top_per_file
        self._baseline_path = expand_path(baseline) if baseline else None
        self._exclusions = [ExcludePatterns(to_list(exclude))]
        self._gitignore, self._encoding = gitignore, encoding
        self._ranker = EditRanker(self.model)
        self._cache: ResultCache[list[Finding]] = ResultCache(
            self.model.get_cache_key() if cache else None,
            ["check", self.threshold, top_per_file],
            serialize_findings,
            deserialize_findings,
        )

    @classmethod
    def from_project(cls, directory: StrPath = ".", **options: Any) -> "Checker":
        """Build a checker from the settings file nearest to `directory`, as the command does.

        `options` are keywords of `Checker`. They override the settings, except that `exclude` adds to them.
        """
        options, patterns = load_project_settings(make_absolute(expand_path(directory)), options)
        checker = cls(**options)
        checker._exclusions.append(patterns)
        return checker

    def check(
        self,
        paths: Paths = (),
        *,
        texts: Texts = (),
        diff: str | None = None,
        staged: bool = False,
        write_baseline: StrPath | None = None,
        on_file: Callable[[CheckedFile], None] | None = None,
    ) -> CheckResult:
        """Check files or texts. The function `check` documents the parameters, the result and the errors."""
        change_finder = ChangeFinder(diff, staged) if diff is not None or staged else None
        new_baseline = (
            self._open_new_baseline(write_baseline, bool(change_finder)) if write_baseline else None
        )
        baseline = Baseline(self._baseline_path) if self._baseline_path and not new_baseline else None
        sources = SourceSet.collect(
            paths, texts, self._encoding, self._exclusions, self._gitignore, change_finder
        )

        findings_by_path: dict[str, list[Finding]] = {}
        skipped: list[InvalidFileError] = []
        baselined_count = 0
        for source, findings in self._cache.iter_results(sources, self._check_sources, skipped.append):
            new_findings = baseline.select_new_findings(source, findings) if baseline else findings
            baselined_count += len(findings) - len(new_findings)
            findings_by_path[source.path] = new_findings
            if on_file:
                on_file(CheckedFile(source.path, source.text, new_findings))
        if new_baseline:
            new_baseline.save(findings_by_path)
        all_findings = [finding for findings in findings_by_path.values() for finding in findings]
        all_findings.sort(key=lambda finding: -finding.probability)
        return CheckResult(all_findings, skipped, len(findings_by_path), baselined_count)

    def _open_new_baseline(self, path: StrPath, has_diff: bool) -> Baseline:
        if has_diff or self._top_per_file:
            parameters = "`diff` or `staged`" if has_diff else "`top_per_file`"
            raise UserError(
                f"`write_baseline` needs every finding, so it cannot be combined with {parameters}"
            )
        return Baseline(expand_path(path), must_exist=False)

    def _check_sources(self, chunk: list[SourceText]) -> list[list[Finding]]:
        """Return the findings of each file, in source order."""
        sources = [LexedSource(source.text) for source in chunk]
        selections = [LineSelection(lexed, source.changes) for lexed, source in zip(sources, chunk)]
        lexeme_masks = [selection.select_lexemes() for selection in selections]
        rankings = self._ranker.rank_edits(sources, self.threshold, self._top_per_file, lexeme_masks)
        results = []
        for (path, *_), source, selection, ranking in zip(chunk, sources, selections, rankings):
            findings = (Finding.from_ranked_proposal(path, source, entry) for entry in ranking)
            selected = [finding for finding in findings if finding.line in selection][: self._top_per_file]
            results.append(sorted(selected, key=lambda finding: finding.start))
        return results
