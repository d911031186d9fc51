"""`train`: from a data source to a finished model directory."""

import hashlib
import json
import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from hf_codenet.constants import METRICS_NAME, TRAINING_HASHES_NAME, StrPath
from hf_codenet.corpus.dataset import IN_MEMORY_SOURCE, Corpus
from hf_codenet.corpus.documents import ReaderOptions
from hf_codenet.corpus.loading import DEFAULT_SOURCE, CorpusLoader, DataSource
from hf_codenet.corpus.training_record import RunManifest, get_training_split_names, write_training_record
from hf_codenet.errors import TrainingInterrupted, UserError
from hf_codenet.files import read_json
from hf_codenet.hardware import is_under_launcher
from hf_codenet.modeling.calibration import Calibration
from hf_codenet.modeling.directory import compute_model_fingerprint
from hf_codenet.publishing.hub import inspect_repository, push, validate_vocabulary_is_public
from hf_codenet.publishing.model_card import build_dataset_metadata
from hf_codenet.training.checkpoints import parse_checkpoint_step
from hf_codenet.workflow.resolving import (
    LOCK_NAME,
    RunPlan,
    RunRequest,
    is_finished,
    load_resumable_manifest,
    resolve_run,
)

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from hf_codenet.workflow.arguments import RunArguments

logger = logging.getLogger(__name__)


def train(
    data: DataSource | None = None,
    output_dir: StrPath | None = None,
    *,
    preset: str | None = None,
    from_model: StrPath | None = None,
    resume: bool = False,
    callbacks: "Sequence[TrainerCallback]" = (),
    test: bool | None = None,
    license: str | None = None,
    data_name: str | None = None,
    data_license: str | None = None,
    column: str | None = None,
    group_column: str | None = None,
    encoding: str | None = None,
    glob: str | None = None,
    config: str | None = None,
    revision: str | None = None,
    hub_model_id: str | None = None,
    public: bool | None = None,
    allow_extra_tokens: bool | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a model, evaluate it, and save it with its card, metrics and plot.

    Args:
        data: Any `data` of `load_corpus`. Default: CodeNet.
        output_dir: A new directory, or a run to resume. Default: `runs/PRESET`.
        preset: The base settings. Default: `"tuned"`; `"continue"` with `from_model`; `"lexeme"` for that
            `tokenization`.
        from_model: The directory or Hub id of a model to continue training.
        resume: Continue from the latest valid checkpoint. Each argument that is not given keeps its value.
        callbacks: `TrainerCallback`s. If one stops training, the model at that step is the result.
        test: Whether to evaluate on the test split. Default: true.
        license: The licence of the weights, for the card. Default: none.
        data_name: The card's name for the data. A path or URL is never published.
        data_license: The licence of the data, for the card.
        column: See `load_corpus`.
        group_column: See `load_corpus`.
        encoding: See `load_corpus`.
        glob: See `load_corpus`.
        config: See `load_corpus`.
        revision: See `load_corpus`.
        hub_model_id: The Hub repository to push the finished model to.
        public: See `push`.
        allow_extra_tokens: See `push`.
        **options: Settings that replace the preset's; `hf-codenet train --help` lists them.

    Returns:
        The contents of `metrics.json`, or an empty dictionary in any process but the first.

    Raises:
        UserError: If an argument or the data is invalid, `output_dir` has another run, or the loss diverges.
        KeyboardInterrupt: After SIGINT or SIGTERM, once a checkpoint is saved.
    """
    launcher_process_id = os.getppid() if is_under_launcher() else None
    output_arguments = {
        "test": test,
        "license": license,
        "hub_model_id": hub_model_id,
        "public": public,
        "allow_extra_tokens": allow_extra_tokens,
    }
    request = RunRequest(
        data=data,
        output_dir=output_dir,
        preset=preset,
        from_model=from_model,
        resume=resume,
        data_name=data_name,
        data_license=data_license,
        reader_options=ReaderOptions(column, group_column, encoding, glob, config, revision),
        output_overrides={name: value for name, value in output_arguments.items() if value is not None},
        options=options,
    )
    plan = resolve_run(request)
    # A finished run has been pushed already, unless the caller asks again.
    repo_id = hub_model_id if is_finished(plan.output_directory) else plan.output_options.hub_model_id
    if repo_id:
        inspect_repository(repo_id).validate_visibility(plan.output_options.public)

    # torch is imported only now, so that the errors above are reported at once.
    from hf_codenet.workflow.arguments import build_training_arguments

    arguments = build_training_arguments(plan.output_directory, plan.config, plan.runtime_config)
    with arguments.main_process_first(desc="downloading"):
        corpus = _load_corpus(plan)
    if plan.config.tokenization == "lexeme" and corpus.report.tokenization == "class":
        plan = plan.for_class_token_data()
    plan.validate_masking_options()
    manifest = _build_manifest(plan, corpus)
    if arguments.should_save:
        logger.info("%s", corpus.report)

    with _lock_output_directory(plan, arguments):
        if is_finished(plan.output_directory):
            _update_finished_run(plan, manifest, arguments)
        else:
            _train_and_finish(plan, manifest, corpus, arguments, callbacks, launcher_process_id)
    if not arguments.should_save:
        return {}
    if repo_id:
        output_options = plan.output_options
        push(
            repo_id,
            plan.output_directory,
            public=output_options.public,
            allow_extra_tokens=output_options.allow_extra_tokens,
        )
    return read_json(plan.output_directory / METRICS_NAME)


def _load_corpus(plan: RunPlan) -> Corpus:
    request, saved = plan.request, plan.saved_manifest
    if saved is None:
        loader = CorpusLoader(plan.config.tokenization, request.reader_options)
        corpus = loader.load(DEFAULT_SOURCE if request.data is None else request.data)
    else:
        loader = saved.create_loader(request.reader_options)
        if request.data is None or (
            isinstance(request.data, str) and request.data == saved.corpus_info.source
        ):
            corpus = loader.reload(saved.corpus_info)
        else:
            corpus = loader.load(request.data)
        if corpus.report.digest != saved.corpus_info.digest:
            raise UserError(
                f"cannot resume a different run: `data` is not what {saved.corpus_info.source} contained"
            )
    corpus.get_table("train", "validation")
    if plan.output_options.test:
        corpus.get_table("test")
    return corpus


def _build_manifest(plan: RunPlan, corpus: Corpus) -> RunManifest:
    request, saved = plan.request, plan.saved_manifest
    base_directory = plan.base_model_directory
    fingerprint = compute_model_fingerprint(base_directory) if base_directory else None
    if saved and base_directory and fingerprint != saved.base_model_fingerprint:
        raise UserError("cannot resume a different run: `from_model` differs")
    identity = json.dumps([plan.config.to_dict(), corpus.report.digest, fingerprint])
    manifest = saved or RunManifest(
        preset=plan.preset,
        config=plan.config,
        corpus_info=corpus.report,
        reader_options=request.reader_options,
        dataset_metadata=build_dataset_metadata(corpus.report),
        base_model_directory=str(base_directory) if base_directory else None,
        base_model_fingerprint=fingerprint,
        run_id=hashlib.sha256(identity.encode()).hexdigest(),
    )
    metadata = manifest.dataset_metadata
    return replace(
        manifest,
        corpus_info=replace(manifest.corpus_info, program_counts=corpus.report.program_counts),
        dataset_metadata=replace(
            metadata,
            name=request.data_name or metadata.name,
            license=request.data_license or metadata.license,
        ),
        runtime_config=plan.runtime_config,
        output_options=plan.output_options,
    )


@contextmanager
def _lock_output_directory(plan: RunPlan, arguments: "RunArguments") -> Iterator[None]:
    """Exclude other runs. The operating system releases the lock when its holder exits."""
    from accelerate.utils import gather_object

    directory = plan.output_directory
    arguments.distributed_state.wait_for_everyone()  # every rank has inspected the directory
    with ExitStack() as stack:
        if arguments.should_save:
            directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(directory / LOCK_NAME).acquire(blocking=False))
            except Timeout as error:
                raise UserError(f"{directory} is in use by another run") from error
            if load_resumable_manifest(directory, plan.request.resume) != plan.saved_manifest:
                raise UserError(f"another run has just used {directory}")
        arguments.distributed_state.wait_for_everyone()
        if arguments.world_size > 1 and not all(gather_object([(directory / LOCK_NAME).exists()])):
            raise UserError(f"`output_dir` ({directory}) must be on a disk that every process shares")
        yield


def _update_finished_run(plan: RunPlan, manifest: RunManifest, arguments: "RunArguments") -> None:
    from hf_codenet.workflow.finishing import update_provenance

    request = plan.request
    logger.info("%s is already finished.", plan.output_directory)
    if arguments.should_save and (
        request.data_name or request.data_license or "license" in request.output_overrides
    ):
        manifest.save(plan.output_directory)
        update_provenance(plan.output_directory, manifest)


def _train_and_finish(
    plan: RunPlan,
    manifest: RunManifest,
    corpus: Corpus,
    arguments: "RunArguments",
    callbacks: "Sequence[TrainerCallback]",
    launcher_process_id: int | None,
) -> None:
    from hf_codenet.workflow.arguments import describe_hardware
    from hf_codenet.workflow.finishing import TrainingSummary, write_run_artifacts
    from hf_codenet.workflow.training import build_trainer

    directory = plan.output_directory
    trainer = build_trainer(corpus, manifest, arguments, callbacks, launcher_process_id)
    vocabulary = trainer.data_collator.vocabulary
    if plan.output_options.hub_model_id and not plan.output_options.allow_extra_tokens:
        validate_vocabulary_is_public(vocabulary, manifest.dataset_metadata.is_codenet)
    with trainer.signal_callback.install_handlers():
        if arguments.should_save:
            manifest.save(directory)
            _record_training_programs(plan, corpus)
            if vocabulary.has_slots and plan.base_model_directory:
                # Stored now, since the base model can be gone when the run ends and adjusts it.
                Calibration.load(plan.base_model_directory).save(directory)
        checkpoint = trainer.run_training()
    step_count = parse_checkpoint_step(checkpoint)
    if trainer.signal_callback.signal_number and step_count < arguments.max_steps:
        command = f"hf-codenet train --output-dir {shlex.quote(str(directory))} --resume"
        if corpus.report.source == IN_MEMORY_SOURCE:
            command = f"train(data, {str(directory)!r}, resume=True)"
        raise TrainingInterrupted(
            f"Stopped, and saved {checkpoint}. To continue:\n  {command}",
            trainer.signal_callback.signal_number,
        )
    if arguments.should_save:
        unused_bias_size = 0 if manifest.config.tie_word_embeddings else len(vocabulary)
        summary = TrainingSummary(
            step_count=step_count,
            epoch_count=step_count / trainer.sampler.steps_per_epoch,
            parameter_count=trainer.model.num_parameters() - unused_bias_size,
            vocabulary_size=len(vocabulary),
            hardware=describe_hardware(arguments),
        )
        write_run_artifacts(directory, checkpoint, manifest, summary, corpus)


def _record_training_programs(plan: RunPlan, corpus: Corpus) -> None:
    if not (plan.output_directory / TRAINING_HASHES_NAME).is_file():
        split_names = get_training_split_names(plan.config)
        write_training_record(plan.output_directory, corpus, split_names, plan.base_model_directory)
