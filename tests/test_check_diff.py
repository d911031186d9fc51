"""`check --diff` and `--staged`."""

import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hf_codenet import Checker, UserError, check
from hf_codenet.sources.changes import ChangeFinder
from hf_codenet.sources.inputs import SourceSet
from tests.helpers import BUG_LINE, BUGGY_SOURCE, CORRECT_SOURCE, get_locations, run_git, write_files


@pytest.fixture(scope="module")
def checker():
    return Checker()


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def commit_files(files, directory="."):
    Path(directory).mkdir(exist_ok=True)
    write_files(Path(directory), files)
    for arguments in (["init", "-b", "main"], ["add", "-A"], ["commit", "--allow-empty", "-m", "change"]):
        run_git("-C", directory, *arguments)


def test_diff_checks_only_changed_lines_and_their_windows(checker, monkeypatch):
    long_source = BUGGY_SOURCE + CORRECT_SOURCE * 40
    commit_files({"src/é a.c": long_source + CORRECT_SOURCE, "old.c": BUGGY_SOURCE})
    assert checker.check(".", diff="HEAD").file_count == 0
    write_files(Path(), {"src/é a.c": long_source + BUGGY_SOURCE, "src/new.c": BUGGY_SOURCE})
    monkeypatch.chdir("src")
    model, changed_line = checker.model, long_source.count("\n") + 11
    complete = check("é a.c", model, threshold=0.3)

    window_counts, compute_logits = [], model.backend.compute_target_logits
    monkeypatch.setattr(
        model.backend,
        "compute_target_logits",
        lambda ids, *rest: window_counts.append(len(ids)) or compute_logits(ids, *rest),
    )
    result = check(".", model, diff="HEAD", threshold=0.3)
    assert get_locations(result) == [("new.c", 11), ("é a.c", changed_line)] and sum(window_counts) == 2
    actual, expected = (next(f for f in r.findings if f.line == changed_line) for r in (result, complete))
    assert actual.probability == pytest.approx(expected.probability, abs=1e-4)
    for revision in ("missing", "--output=x", "HEAD...--output=x", ""):
        with pytest.raises(UserError, match=f"`diff` \\({revision}\\)"):
            check(".", model, diff=revision)


@pytest.mark.parametrize("revision", ["main", "main...HEAD", "main...", "main..HEAD", "main...topic"])
def test_base_is_merge_base_and_lines_are_those_on_disk(revision, checker):
    commit_files({"old.c": BUGGY_SOURCE, "a.c": CORRECT_SOURCE})
    run_git("branch", "topic")
    commit_files({"old.c": CORRECT_SOURCE})
    run_git("checkout", "topic")
    commit_files({"a.c": BUGGY_SOURCE})
    write_files(Path(), {"a.c": "/* one */\n/* two */\n" + BUGGY_SOURCE})
    assert get_locations(checker.check(".", diff=revision)) == [("a.c", 13)]


def test_submodule_and_nested_repository_are_compared_with_their_own_history(checker):
    commit_files({"a.c": CORRECT_SOURCE, "old.c": BUGGY_SOURCE}, "library")
    commit_files({}, "project")
    run_git("-C", "project", "-c", "protocol.file.allow=always", "submodule", "add", "../library", "lib")
    commit_files({}, "project")
    run_git("-C", "project", "tag", "release")
    write_files(Path("project"), {"lib/a.c": BUGGY_SOURCE})
    assert get_locations(checker.check("project", diff="release")) == [("project/lib/a.c", 11)]
    commit_files({"a.c": CORRECT_SOURCE, "old.c": BUGGY_SOURCE}, "project/nested")
    write_files(Path("project"), {"nested/a.c": BUGGY_SOURCE})
    expected = [("project/lib/a.c", 11), ("project/nested/a.c", 11)]
    assert get_locations(checker.check("project", diff="HEAD")) == expected


@pytest.mark.parametrize("variable", ["GIT_LITERAL_PATHSPECS=1", "GIT_DIFF_OPTS=-u9", "GIT_DIR=/missing"])
def test_unusual_files_and_git_variables_give_same_findings(variable, checker, monkeypatch):
    def build_files(source):
        return {"a.inc": source, "cr.c": source.replace("\n", "\r"), "assumed.c": source, "[x] *.c": source}

    commit_files(
        build_files(CORRECT_SOURCE) | {"crlf.c": BUGGY_SOURCE, "before.c": "// moved\n" + BUGGY_SOURCE}
    )
    run_git("update-index", "--assume-unchanged", "assumed.c")
    run_git("mv", "before.c", "after.c")
    write_files(Path(), build_files(BUGGY_SOURCE) | {"crlf.c": BUGGY_SOURCE.replace("\n", "\r\n")})
    monkeypatch.setenv(*variable.split("="))
    expected = sorted((name, 11) for name in build_files(""))
    assert get_locations(checker.check(["a.inc", "."], diff="HEAD")) == expected


def test_staged_checks_text_in_index(checker, run_cli):
    run_git("init")
    write_files(Path(), {"a.c": BUGGY_SOURCE, "deleted.c": BUGGY_SOURCE, "fixed.c": CORRECT_SOURCE})
    run_git("add", ".")
    write_files(Path(), {"a.c": "\n" + CORRECT_SOURCE, "fixed.c": BUGGY_SOURCE, "untracked.c": BUGGY_SOURCE})
    Path("deleted.c").unlink()
    assert get_locations(checker.check(".", staged=True)) == [("a.c", 11), ("deleted.c", 11)]
    assert [run_cli("check", "--staged", *flags).status for flags in ([], ["--exit-zero"])] == [1, 0]
    assert run_cli("check", "missing.c", "--exit-zero").status == 2


def test_hook_in_worktree_sees_only_lines_of_commit():
    commit_files({"src/old.c": BUGGY_SOURCE, "src/a.c": CORRECT_SOURCE}, "main")
    run_git("-C", "main", "worktree", "add", "../worktree")
    hook = f"#!/bin/sh\n{shlex.quote(sys.executable)} -m hf_codenet check src --staged\n"
    write_files(Path(), {"main/.git/hooks/pre-commit": hook, "worktree/src/a.c": BUGGY_SOURCE})
    os.chmod("main/.git/hooks/pre-commit", 0o755)  # noqa: PTH101
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_git("-C", "worktree", "commit", "-am", "change")  # -a stages into a temporary index
    assert b"src/a.c:11:19" in failure.value.stderr and b"1 finding in 1 file" in failure.value.stderr


@pytest.mark.parametrize(("blocks", "expected_lines"), [("{0}{0}", 1), ("\t{0}", 0), ("{0}{0}{0}", 2)])
def test_baseline_entry_belongs_to_unchanged_line(blocks, expected_lines, checker):
    statement = BUGGY_SOURCE.splitlines(keepends=True)[10:12]
    assert statement[0].startswith(BUG_LINE)
    commit_files({"a.c": BUGGY_SOURCE})
    checker.check("a.c", write_baseline="known.json")
    write_files(Path(), {"a.c": BUGGY_SOURCE.replace("".join(statement), blocks.format("".join(statement)))})
    findings = check("a.c", checker.model, diff="HEAD", baseline="known.json", threshold=0.1).findings
    assert sum(finding.found == ">" for finding in findings) == expected_lines


@pytest.mark.parametrize("seed", range(4))
def test_added_lines_are_those_written_since_merge_base(seed):
    """Every line is unique, so the changed ones are known without any diff."""
    rng, numbers = random.Random(seed), iter(range(10**6))

    def edit(files):
        edited = {}
        for name, lines in files.items():
            edited[name] = [line for line in lines if rng.random() > 0.1]
            for _ in range(rng.choice([0, 1, 4])):
                edited[name].insert(rng.randint(0, len(edited[name])), f"int x{next(numbers)};")
        write_files(
            Path(), {name: rng.choice(["\n", "\r\n", "\r"]).join(lines) for name, lines in edited.items()}
        )
        return edited

    base = files = edit(
        {name: [f"int x{next(numbers)};" for _ in range(20)] for name in ("a.c", "d/b é.h", "c.c")}
    )
    commit_files({})
    run_git("branch", "topic")
    edit(files)
    commit_files({})
    run_git("checkout", "topic")
    for _ in range(rng.randint(1, 3)):
        head = files = edit(files | {f"new{next(numbers)}.c": []})
        commit_files({})
    index = edit(files)
    run_git("add", ".")
    disk = edit(index)

    cases = [
        ("main", False, base, disk),
        ("HEAD", False, head, disk),
        (None, True, head, index),
        ("main", True, base, index),
    ]
    for revision, staged, old, new in cases:
        sources = SourceSet.collect(".", (), None, change_finder=ChangeFinder(revision, staged)).iter_sources(
            None
        )
        actual = {
            (source.path, line)
            for source in sources
            for lines in source.changes.added_lines
            for line in lines
        }
        assert actual == {
            (name, number)
            for name, lines in new.items()
            for number, line in enumerate(lines, 1)
            if line not in old.get(name, [])
        }
