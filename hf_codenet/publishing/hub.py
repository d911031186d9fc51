"""Push a model to the Hub, as one commit with an exact list of files."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from hf_codenet.constants import (
    CALIBRATION_NAME,
    CONFUSIONS_PLOT_NAME,
    METRICS_NAME,
    MODEL_CARD_NAME,
    TRAINING_PLOT_NAME,
    StrPath,
)
from hf_codenet.errors import UserError
from hf_codenet.files import read_json
from hf_codenet.modeling.directory import find_model_directory, list_model_files
from hf_codenet.modeling.onnx_backend import list_export_files
from hf_codenet.tokenization.schemes import (
    get_native_tokenization,
)
from hf_codenet.tokenization.tokenizer import load_vocabulary
from hf_codenet.tokenization.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_OPTIONAL_FILE_NAMES = (CALIBRATION_NAME, METRICS_NAME, TRAINING_PLOT_NAME, CONFUSIONS_PLOT_NAME)
# Top-level files that describe an earlier model. Loaders would combine them with the new one's.
_STALE_FILE_PATTERNS = (
    *_OPTIONAL_FILE_NAMES,
    "model*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model*",
    "tf_model.h5",
    "flax_model.msgpack",
    "model.onnx",
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
_MAX_LISTED_TOKENS = 50


@dataclass(frozen=True)
class PushResult:
    repo_id: str
    source_directory: str
    public: bool | None  # `None` if a dry run could not query the Hub
    files: list[str]
    deleted_files: list[str]
    url: str | None  # of the commit; `None` for a dry run

    def to_dict(self) -> dict[str, Any]:
        return {
            "repo_id": self.repo_id,
            "source": self.source_directory,
            "public": self.public,
            "files": self.files,
            "deleted": self.deleted_files,
            "url": self.url,
        }


@dataclass(frozen=True)
class RepositoryState:
    repo_id: str  # with its owner
    is_public: bool | None  # `None` if it does not exist
    file_names: list[str]

    def validate_visibility(self, public: bool) -> None:
        if self.is_public and not public:
            raise UserError(f"{self.repo_id} exists and is public; pass `public` to push to it")

    def find_stale_files(self, new_file_names: list[str]) -> list[str]:
        return [name for name in self.file_names if name not in new_file_names and _is_model_file(name)]


def push(
    repo_id: str,
    model: StrPath | None = None,
    *,
    public: bool = False,
    dry_run: bool = False,
    allow_extra_tokens: bool = False,
) -> PushResult:
    """Upload a model's files, export, card, metrics and plots, and delete the files of an earlier model.

    Args:
        repo_id: `NAME` or `OWNER/NAME`.
        model: The model directory. It is required; `pretrained_path()` is the shipped model.
        public: Create a public repository, or allow a push to an existing public one.
        dry_run: Only report what would change.
        allow_extra_tokens: Allow a vocabulary with words from the user's token files.

    Returns:
        The repository, its visibility, the files added and deleted, and the commit's URL.

    Raises:
        UserError: If the model is invalid, the push could publish something private, or the Hub refuses it.
    """
    _validate_repo_id(repo_id)
    if model is None:
        raise UserError(f"pass `model`: the directory to push, which replaces any model in {repo_id}")
    directory = find_model_directory(model)
    optional_names = [
        name for name in (MODEL_CARD_NAME, *_OPTIONAL_FILE_NAMES) if (directory / name).is_file()
    ]
    file_names = [*list_model_files(directory), *optional_names, *list_export_files(directory)]
    if not allow_extra_tokens:
        metrics = read_json(directory / METRICS_NAME) if METRICS_NAME in file_names else {}
        validate_vocabulary_is_public(
            load_vocabulary(directory), metrics.get("data", {}).get("is_codenet", False)
        )
    if dry_run:
        return _simulate_push(repo_id, directory, file_names, public)

    try:
        repository = inspect_repository(repo_id)
        repository.validate_visibility(public)
        stale_names = repository.find_stale_files(file_names)
        operations = [CommitOperationAdd(name, directory / name) for name in file_names]
        with _translate_hub_errors(repository.repo_id):
            api = HfApi()
            if MODEL_CARD_NAME in file_names:  # the commit's own check would leave an empty repository
                api._validate_yaml((directory / MODEL_CARD_NAME).read_text("utf-8"))
            api.create_repo(repository.repo_id, private=not public, exist_ok=True)
            is_public = not api.model_info(repository.repo_id).private  # an existing repository keeps its own
            deletions = [CommitOperationDelete(name) for name in stale_names]
            commit = api.create_commit(
                repository.repo_id, [*operations, *deletions], commit_message="Upload model"
            )
    except UserError as error:
        flags = {"--public": public, "--allow-extra-tokens": allow_extra_tokens}
        command = ["hf-codenet", "push", repo_id, "--model", str(directory), *filter(flags.get, flags)]
        raise UserError(
            f"{error}\nThe local model is unchanged. To retry:\n  {shlex.join(command)}"
        ) from error
    return PushResult(
        repository.repo_id, str(directory), is_public, file_names, stale_names, commit.commit_url
    )


def inspect_repository(repo_id: str) -> RepositoryState:
    """Query the Hub. Raise `UserError` if the login cannot write."""
    _validate_repo_id(repo_id)
    if not get_token():
        raise UserError("not logged in to the Hub: run `hf auth login`, or set HF_TOKEN")
    api = HfApi()
    with _translate_hub_errors(repo_id):
        user = api.whoami()
        repo_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"
        try:
            info = api.model_info(repo_id)
            state = RepositoryState(
                repo_id, not info.private, [file.rfilename for file in info.siblings or []]
            )
        except RepositoryNotFoundError:
            state = RepositoryState(repo_id, None, [])
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("the Hub token is read-only: log in with one that can write")
    return state


def validate_vocabulary_is_public(vocabulary: Vocabulary, is_codenet: bool) -> None:
    """Raise `UserError` if the vocabulary has words from data other than CodeNet."""
    public_tokens = get_native_tokenization(vocabulary).get_public_tokens()
    extra_tokens = sorted(token for token in vocabulary.token_to_id if token not in public_tokens)
    if extra_tokens and not is_codenet:
        listed = ", ".join(extra_tokens[:_MAX_LISTED_TOKENS]) + (
            ", ..." if extra_tokens[_MAX_LISTED_TOKENS:] else ""
        )
        raise UserError(
            f"the vocabulary contains {len(extra_tokens):,} words from the training data, which a push would "
            f"upload: {listed}. Pass `allow_extra_tokens` to upload them"
        )


def _simulate_push(repo_id: str, directory: Path, file_names: list[str], public: bool) -> PushResult:
    try:
        repository = inspect_repository(repo_id)
    except UserError as error:
        logger.warning("The repository's visibility and files are unknown: %s", error)
        return PushResult(repo_id, str(directory), None, file_names, [], None)
    try:
        repository.validate_visibility(public)
    except UserError as error:
        logger.warning("This push would be refused: %s", error)
    is_public = public if repository.is_public is None else repository.is_public
    return PushResult(
        repository.repo_id,
        str(directory),
        is_public,
        file_names,
        repository.find_stale_files(file_names),
        None,
    )


def _is_model_file(name: str) -> bool:
    if "/" in name:
        return name.startswith("onnx/")
    return any(fnmatchcase(name, pattern) for pattern in _STALE_FILE_PATTERNS)


def _validate_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UserError(str(error)) from error


@contextmanager
def _translate_hub_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's HTTP library, and so its errors, differ between versions
        status_code = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        reasons: dict[int | None, str] = {
            401: "the Hub rejected the token (401); run `hf auth login`",
            403: "the token has no write access there (403)",
            429: "the Hub is rate-limiting requests (429); wait a few minutes",
        }
        raise UserError(f"cannot push to {repo_id}: {reasons.get(status_code) or error}") from error
