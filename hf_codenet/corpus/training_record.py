"""What a run records about its data, and which programs a model was trained on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hf_codenet.configuration import RuntimeConfig, TrainingConfig
from hf_codenet.constants import RUN_MANIFEST_NAME, TRAINING_HASHES_NAME, Tokenization
from hf_codenet.corpus.dataset import Corpus, CorpusInfo
from hf_codenet.corpus.documents import ReaderOptions
from hf_codenet.corpus.duplicates import hash_column
from hf_codenet.corpus.loading import CorpusLoader
from hf_codenet.errors import UserError
from hf_codenet.files import read_json, validate_format, write_atomically, write_json

RUN_FORMAT = 2


@dataclass(frozen=True)
class DatasetMetadata:
    """What the model card says about the data."""

    name: str
    license: str
    is_codenet: bool

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "license": self.license, "is_codenet": self.is_codenet}


@dataclass(frozen=True)
class OutputOptions:
    """What happens after the last step. `train` documents each field."""

    test: bool = True
    license: str | None = None
    hub_model_id: str | None = None
    public: bool = False
    allow_extra_tokens: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {
            "test": self.test,
            "license": self.license,
            "hub_model_id": self.hub_model_id,
            "public": self.public,
            "allow_extra_tokens": self.allow_extra_tokens,
        }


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
    run_id: str | None  # marks this run's checkpoints; format 1 had none
    runtime_config: RuntimeConfig = field(default_factory=RuntimeConfig)
    output_options: OutputOptions = field(default_factory=OutputOptions)
    use_format1_splits: bool = False

    @classmethod
    def load(cls, directory: Path) -> "RunManifest | None":
        path = directory / RUN_MANIFEST_NAME
        if not path.is_file():
            return None
        stored = read_json(path)
        stored_format = validate_format(path, stored, RUN_FORMAT)
        try:
            return cls(
                preset=stored["preset"],
                config=TrainingConfig.from_dict(stored["settings"]),
                corpus_info=CorpusInfo.from_dict(stored["data"]),
                reader_options=ReaderOptions.from_dict(stored["reading"]),
                dataset_metadata=DatasetMetadata(**stored["about_data"]),
                base_model_directory=stored["from_model"],
                base_model_fingerprint=stored["from_model_fingerprint"],
                run_id=stored.get("run_id"),
                runtime_config=RuntimeConfig.from_dict(stored.get("runtime", {})),
                output_options=OutputOptions(**stored.get("output", {})),
                use_format1_splits=stored.get("format1_splits", stored_format == 1),
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r})") from error

    def save(self, directory: Path) -> None:
        document = {
            "format": RUN_FORMAT,
            "preset": self.preset,
            "settings": self.config.to_dict(),
            "data": self.corpus_info.to_dict(),
            "reading": self.reader_options.to_dict(),
            "about_data": self.dataset_metadata.to_dict(),
            "from_model": self.base_model_directory,
            "from_model_fingerprint": self.base_model_fingerprint,
            "run_id": self.run_id,
            "runtime": self.runtime_config.to_dict(),
            "output": self.output_options.to_dict(),
            "format1_splits": self.use_format1_splits,
        }
        write_json(directory / RUN_MANIFEST_NAME, document)

    def create_loader(
        self, reader_options: ReaderOptions, tokenization: Tokenization | None = None
    ) -> CorpusLoader:
        return CorpusLoader(
            tokenization or self.config.tokenization,
            reader_options.with_defaults(self.reader_options),
            use_format1_splits=self.use_format1_splits,
        )


def get_training_split_names(config: TrainingConfig) -> list[str]:
    return ["train", "validation"] if config.train_on_validation else ["train"]


def compute_training_hashes(corpus: Corpus, config: TrainingConfig) -> np.ndarray:
    return hash_column(corpus.get_table(*get_training_split_names(config))["text"])


def save_training_hashes(directory: Path, hashes: np.ndarray) -> None:
    with write_atomically(directory / TRAINING_HASHES_NAME) as temporary_path:
        np.save(temporary_path, np.unique(hashes))


def find_run_directory(model_directory: Path) -> Path:
    """A checkpoint shares the records of the run that contains it."""
    return model_directory.parent if model_directory.name.startswith("checkpoint-") else model_directory


def load_training_hashes(model_directory: Path) -> np.ndarray | None:
    """Return the hashes of the rows that a model was trained on, or `None` if they are unknown."""
    directory = find_run_directory(model_directory)
    if (path := directory / TRAINING_HASHES_NAME).is_file():
        try:
            return np.asarray(np.load(path))
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is damaged ({error})") from error
    # Format 1 stored no hashes, but its data can be read again if it is local and unchanged.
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
