"""What a run records about its settings and data, and which programs a model was trained on."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hf_codenet.configuration import RuntimeConfig, TrainingConfig
from hf_codenet.constants import RUN_MANIFEST_NAME, TRAINING_HASHES_NAME
from hf_codenet.corpus.dataset import Corpus, CorpusInfo
from hf_codenet.corpus.documents import ReaderOptions
from hf_codenet.corpus.legacy import upgrade_run_manifest, upgrade_training_rows
from hf_codenet.corpus.loading import CorpusLoader
from hf_codenet.corpus.training_hashes import TrainingHashes
from hf_codenet.errors import UserError
from hf_codenet.files import read_json, validate_format, write_json
from hf_codenet.tokenization.sequences import TokenSequences

logger = logging.getLogger(__name__)

RUN_FORMAT = 2


@dataclass(frozen=True)
class DatasetMetadata:
    """What the model card says about the data."""

    name: str
    license: str
    is_codenet: bool


@dataclass(frozen=True)
class OutputOptions:
    """What happens after the last step. `train` documents each field."""

    test: bool = True
    license: str | None = None
    hub_model_id: str | None = None
    public: bool = False
    allow_extra_tokens: bool = False


@dataclass(frozen=True)
class RunManifest:
    """The contents of `run.json`: everything that resuming needs. It contains local paths."""

    preset: str
    config: TrainingConfig
    corpus_info: CorpusInfo
    reader_options: ReaderOptions
    dataset_metadata: DatasetMetadata
    base_model_directory: str | None
    base_model_fingerprint: str | None
    run_id: str | None  # marks this run's checkpoints
    runtime_config: RuntimeConfig = field(default_factory=RuntimeConfig)
    output_options: OutputOptions = field(default_factory=OutputOptions)
    legacy_format: int | None = None  # set if an earlier version started the run; `legacy` interprets it

    @classmethod
    def load(cls, directory: Path) -> "RunManifest | None":
        path = directory / RUN_MANIFEST_NAME
        if not path.is_file():
            return None
        stored = upgrade_run_manifest(read_json(path))
        validate_format(path, stored, RUN_FORMAT)
        try:
            return cls(
                preset=stored["preset"],
                config=TrainingConfig.from_dict(stored["settings"]),
                corpus_info=CorpusInfo.from_dict(stored["data"]),
                reader_options=ReaderOptions(**stored["reading"]),
                dataset_metadata=DatasetMetadata(**stored["about_data"]),
                base_model_directory=stored["from_model"],
                base_model_fingerprint=stored["from_model_fingerprint"],
                run_id=stored["run_id"],
                runtime_config=RuntimeConfig.from_dict(stored["runtime"]),
                output_options=OutputOptions(**stored["output"]),
                legacy_format=stored["legacy_format"],
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r})") from error

    def save(self, directory: Path) -> None:
        document = {
            "format": RUN_FORMAT,
            "preset": self.preset,
            "settings": self.config.to_dict(),
            "data": self.corpus_info.to_dict(),
            "reading": asdict(self.reader_options),
            "about_data": asdict(self.dataset_metadata),
            "from_model": self.base_model_directory,
            "from_model_fingerprint": self.base_model_fingerprint,
            "run_id": self.run_id,
            "runtime": self.runtime_config.to_dict(),
            "output": asdict(self.output_options),
            "legacy_format": self.legacy_format,
        }
        write_json(directory / RUN_MANIFEST_NAME, document)

    def create_loader(self, reader_options: ReaderOptions) -> CorpusLoader:
        return CorpusLoader(
            self.config.tokenization,
            reader_options.with_defaults(self.reader_options),
            legacy_digest=self.corpus_info.digest if self.legacy_format else None,
        )

    def convert_training_rows(self, rows: TokenSequences) -> TokenSequences:
        """Return the rows from which this run's batches are sampled."""
        return upgrade_training_rows(rows, self.legacy_format, self.config.max_position_embeddings)


def get_training_split_names(config: TrainingConfig) -> list[str]:
    return ["train", "validation"] if config.train_on_validation else ["train"]


def compute_training_hashes(corpus: Corpus, config: TrainingConfig) -> TrainingHashes:
    return TrainingHashes.from_table(corpus.get_table(*get_training_split_names(config)))


def save_training_hashes(directory: Path, hashes: TrainingHashes) -> None:
    hashes.save(directory / TRAINING_HASHES_NAME)


def write_training_record(
    directory: Path,
    corpus: Corpus,
    split_names: Sequence[str] = ("train",),
    base_model_directory: Path | None = None,
) -> None:
    """Write the record of these splits into `directory`, merged with the record of `base_model_directory`."""
    hashes = TrainingHashes.from_table(corpus.get_table(*split_names))
    if base_model_directory and (base_hashes := load_training_hashes(base_model_directory)):
        hashes = TrainingHashes.concatenate([hashes, base_hashes])
    elif base_model_directory:
        logger.warning(
            "The training record of %s is missing, so test figures can include its training programs.",
            base_model_directory,
        )
    save_training_hashes(directory, hashes)


def find_run_directory(model_directory: Path) -> Path:
    """A checkpoint shares the records of the run that contains it."""
    directory = model_directory.resolve()
    is_in_run = directory.name.startswith("checkpoint-") and not any(
        (directory / name).is_file() for name in (RUN_MANIFEST_NAME, TRAINING_HASHES_NAME)
    )
    return directory.parent if is_in_run else model_directory


def load_training_hashes(model_directory: Path) -> TrainingHashes | None:
    """Return the record of the programs that a model was trained on, or `None` if they are unknown."""
    directory = find_run_directory(model_directory)
    if (path := directory / TRAINING_HASHES_NAME).is_file():
        return TrainingHashes.load(path)
    # Without that file, the run's data can be read again if it is local and unchanged.
    manifest = RunManifest.load(directory)
    if manifest is None or not (
        manifest.corpus_info.source == "sample" or Path(manifest.corpus_info.source).exists()
    ):
        return None
    try:
        corpus = manifest.create_loader(ReaderOptions()).reload(manifest.corpus_info)
    except UserError:
        return None
    is_unchanged = corpus.report.digest == manifest.corpus_info.digest
    return compute_training_hashes(corpus, manifest.config) if is_unchanged else None
