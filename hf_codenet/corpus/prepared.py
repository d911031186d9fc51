"""Save a corpus with checksums, and open it again."""

from dataclasses import replace
from pathlib import Path

from datasets import load_from_disk

from hf_codenet.corpus.dataset import Corpus, CorpusInfo
from hf_codenet.corpus.documents import SPLIT_NAMES
from hf_codenet.corpus.legacy import upgrade_corpus_manifest
from hf_codenet.errors import UserError
from hf_codenet.files import compute_sha256, read_json, validate_format, write_atomically, write_json

CORPUS_FORMAT = 2
CORPUS_MANIFEST_NAME = "corpus.json"


def save_corpus(corpus: Corpus, directory: Path) -> None:
    with write_atomically(directory, clean_up_after_kill=True) as temporary_directory:
        corpus.save_to_disk(str(temporary_directory))
        checksums = _compute_checksums(temporary_directory)
        manifest = {"format": CORPUS_FORMAT, **corpus.report.to_dict(), "checksums": checksums}
        write_json(temporary_directory / CORPUS_MANIFEST_NAME, manifest)


def open_corpus(directory: Path) -> Corpus:
    """Open a prepared corpus of any format. Raise `UserError` if its rows have changed."""
    manifest = read_json(directory / CORPUS_MANIFEST_NAME)
    validate_format(directory / CORPUS_MANIFEST_NAME, manifest, CORPUS_FORMAT)
    try:
        checksums = _compute_checksums(directory)
        if checksums != upgrade_corpus_manifest(manifest, directory, checksums)["checksums"]:
            raise ValueError("a checksum differs")
        corpus = Corpus(load_from_disk(str(directory)))
        corpus.report = replace(
            CorpusInfo.from_dict(manifest),
            source=str(directory),
            program_counts=corpus.count_programs(),
            has_given_splits=True,
        )
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"the prepared corpus {directory} is damaged ({error}); prepare it again") from error
    return corpus


def _compute_checksums(directory: Path) -> dict[str, str]:
    paths = sorted(path for name in SPLIT_NAMES for path in directory.glob(f"{name}/data-*.arrow"))
    return {path.relative_to(directory).as_posix(): compute_sha256(path) for path in paths}
