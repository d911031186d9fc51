"""A run's checkpoints. Incomplete ones are detected by checksum, and other runs' are never touched."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from hf_codenet.errors import UserError
from hf_codenet.files import compute_sha256, fsync_files, read_json, write_atomically, write_json

logger = logging.getLogger(__name__)

_CHECKSUMS_NAME = "checksums.json"
_RUN_ID_NAME = "run-id.txt"
_CHECKPOINT_PREFIX = "checkpoint-"


def parse_checkpoint_step(checkpoint_directory: Path) -> int:
    return int(checkpoint_directory.name.removeprefix(_CHECKPOINT_PREFIX))


@dataclass(frozen=True)
class CheckpointStore:
    output_directory: Path
    run_id: str | None

    def get_directory(self, step: int) -> Path:
        return self.output_directory / f"{_CHECKPOINT_PREFIX}{step}"

    def create(self, step: int) -> None:
        """Create an empty checkpoint that is marked as this run's from the moment that it exists."""
        with write_atomically(self.get_directory(step)) as temporary_directory:
            temporary_directory.mkdir()
            (temporary_directory / _RUN_ID_NAME).write_text(self.run_id or "")

    def write_checksums(self, step: int) -> None:
        directory = self.get_directory(step)
        fsync_files(directory)
        checksums = {path.name: compute_sha256(path) for path in directory.iterdir() if path.is_file()}
        write_json(directory / _CHECKSUMS_NAME, checksums)

    def rotate_checkpoints(self, limit: int, kept_step: int | None = None) -> None:
        """Keep the `limit` newest checkpoints, and the one at `kept_step`."""
        for directory in self._list_own_checkpoints()[limit:]:
            if parse_checkpoint_step(directory) != kept_step:
                shutil.rmtree(directory)

    def find_valid_checkpoint(self, step: int) -> Path | None:
        directory = self.get_directory(step)
        return directory if self._is_own(directory) and _is_complete(directory) else None

    def find_latest_valid_checkpoint(self) -> Path | None:
        return next(filter(_is_complete, self._list_own_checkpoints()), None)

    def validate_free_steps(self, steps: range) -> None:
        """Raise `UserError` if a checkpoint that this run did not write is at one of `steps`."""
        for directory in self._list_checkpoints():
            if parse_checkpoint_step(directory) in steps and not self._is_own(directory):
                raise UserError(f"{directory} was not written by this run and could be overwritten; move it")

    def remove_incomplete_checkpoints(self, after_step: int) -> None:
        for directory in self._list_own_checkpoints():
            if parse_checkpoint_step(directory) > after_step:
                logger.warning("Removing the incomplete checkpoint %s.", directory)
                shutil.rmtree(directory)

    def _list_checkpoints(self) -> list[Path]:
        """Newest first."""
        paths = self.output_directory.glob(f"{_CHECKPOINT_PREFIX}*")
        directories = [path for path in paths if path.name.removeprefix(_CHECKPOINT_PREFIX).isdecimal()]
        return sorted(directories, key=parse_checkpoint_step, reverse=True)

    def _list_own_checkpoints(self) -> list[Path]:
        return list(filter(self._is_own, self._list_checkpoints()))

    def _is_own(self, directory: Path) -> bool:
        if directory.is_symlink():
            return False
        if (directory / _RUN_ID_NAME).is_file():
            return (directory / _RUN_ID_NAME).read_text() == (self.run_id or "")
        # A run without an id marks nothing, but unlike the stock `Trainer` it writes no training_args.bin.
        return self.run_id is None and not (directory / "training_args.bin").exists()


def _is_complete(directory: Path) -> bool:
    try:
        checksums = read_json(directory / _CHECKSUMS_NAME)
        return all(compute_sha256(directory / name) == checksum for name, checksum in checksums.items())
    except (FileNotFoundError, UserError):
        return False
