"""Time each job beside its stock baseline, in one run, on any corpus and device."""

import argparse
import gzip
import tempfile
import time
from functools import cached_property, partial
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
from common import (
    format_duration,
    get_token_lists,
    mask_position,
    measure_median_seconds,
    print_header,
    print_row,
    read_json_lines,
    render_source,
    run_python,
)

import hf_codenet
from hf_codenet.configuration import PRESETS
from hf_codenet.constants import DATA_DIRECTORY
from hf_codenet.modeling.torch_backend import get_default_device

SNIPPET = "for (i = 0; i < [mask](s); i++) putchar(s[i]);"
WARMUP_STEPS = 5
JOBS = ["step", "epoch", "lexeme_step", "evaluate", "fill", "score", "load", "prepare", "shipped"]


def report(job, seconds, baseline="", baseline_seconds=None):
    comparison = ("", "")
    if baseline_seconds:
        comparison = format_duration(baseline_seconds), f"{baseline_seconds / seconds:.1f}x"
    print_row(job, format_duration(seconds), baseline, *comparison)


class StepTimer(transformers.TrainerCallback):
    """Measures the mean step, without the first few, which are slow."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step in (WARMUP_STEPS, state.max_steps) and torch.cuda.is_available():
            torch.cuda.synchronize()
        if state.global_step == WARMUP_STEPS:
            self.start_time = time.perf_counter()
        elif state.global_step == state.max_steps:
            self.step_seconds = (time.perf_counter() - self.start_time) / (state.max_steps - WARMUP_STEPS)


class Benchmark:
    def __init__(self, data, sources_path, temporary_directory, step_count):
        self.corpus = hf_codenet.load_corpus(data)
        self.sources_path, self.directory, self.step_count = sources_path, temporary_directory, step_count
        self.test_programs = [tokens[:256] for tokens in get_token_lists(self.corpus, "test", 5_000)]
        rng = np.random.default_rng(0)
        self.masked_programs = [
            mask_position(tokens, rng.integers(len(tokens))) for tokens in self.test_programs
        ]

    @cached_property
    def metrics(self):
        """Train a short default run that logs, validates and saves as often as a complete one."""
        options = {
            "max_steps": self.step_count,
            "eval_steps": PRESETS["tuned"].max_steps // 10,
            "test": False,
        }
        return hf_codenet.train(self.corpus, self.directory / "run", **options)

    @cached_property
    def model(self):
        return self.metrics and hf_codenet.load_model(self.directory / "run")

    @cached_property
    def pipeline(self):
        return transformers.pipeline(
            "fill-mask", model=str(self.model.directory), device=get_default_device()
        )

    @cached_property
    def sources(self):
        return [row["code"] for row in read_json_lines(self.sources_path)]

    def measure_step(self):
        job = f"A training step at batch 32 ({self.metrics['training']['hardware']})"
        step_seconds = self.metrics["training"]["seconds"] / self.step_count
        baselines = {
            "stock `Trainer` and collator": False,
            "the same, grouped by length, no attention dropout": True,
        }
        for baseline, is_grouped in baselines.items():
            config = transformers.BertConfig.from_pretrained(self.model.directory)
            config.hidden_dropout_prob, config.attention_probs_dropout_prob = 0.1, 0.0 if is_grouped else 0.1
            collator = transformers.DataCollatorForLanguageModeling(self.pipeline.tokenizer)
            step_count = self.step_count // (4 if is_grouped else 16)
            model, dataset = transformers.BertForMaskedLM(config), self._tokenize_training_rows(step_count)
            strategy = "group_by_length" if is_grouped else "random"
            seconds = self._time_trainer(
                transformers.Trainer, model, collator, dataset, train_sampling_strategy=strategy
            )
            report(job, step_seconds, baseline, seconds)

    def measure_epoch(self):
        tokenizer, dataset = self.pipeline.tokenizer, self._tokenize_training_rows(self.step_count // 8)
        collator = hf_codenet.DataCollatorForCodeMLM(tokenizer)
        seconds, baseline_seconds = (
            self._time_trainer(trainer_class, hf_codenet.build_model(tokenizer), collator, dataset)
            for trainer_class in (hf_codenet.CodeMLMTrainer, transformers.Trainer)
        )
        report(
            "A step of `CodeMLMTrainer` in a user's script",
            seconds,
            "the same script with `Trainer`",
            baseline_seconds,
        )

    def measure_lexeme_step(self):
        step_count, timer = max(self.step_count // 45, 10), StepTimer()
        corpus = hf_codenet.load_corpus(self.sources_path, tokenization="lexeme")
        options = {"max_steps": step_count, "eval_steps": step_count, "fragment_share": 0, "test": False}
        hf_codenet.train(corpus, self.directory / "lexeme", preset="lexeme", callbacks=[timer], **options)
        tokenizer = hf_codenet.build_tokenizer(tokenization="lexeme")
        rows = hf_codenet.encode_lexemes(tokenizer, self.sources[: 16 * step_count])
        model = hf_codenet.build_model(tokenizer, "lexeme")
        dataset = [{"input_ids": ids[: model.config.max_position_embeddings]} for ids in rows]
        collator = hf_codenet.DataCollatorForCodeMLM(tokenizer)
        seconds = self._time_trainer(
            transformers.Trainer, model, collator, dataset, per_device_train_batch_size=16
        )
        report(
            "A `lexeme` step at batch 16",
            timer.step_seconds,
            "stock `Trainer`, same model and collator",
            seconds,
        )

    def measure_evaluate(self):
        evaluate = partial(hf_codenet.evaluate, self.model, self.corpus)
        texts = sorted(map(" ".join, self.masked_programs), key=len)
        baseline_seconds = measure_median_seconds(lambda: self.pipeline(texts, batch_size=32))
        job = f"Evaluate {len(texts):,} programs"
        report(
            job,
            measure_median_seconds(evaluate, 3),
            "`pipeline`, in batches sorted by length",
            baseline_seconds,
        )
        report(
            "The same with `--all-positions`", measure_median_seconds(partial(evaluate, all_positions=True))
        )

    def measure_fill(self):
        self._compare_fill("", self.model, self.pipeline)

    def measure_score(self):
        texts = list(map(render_source, self.test_programs[:100]))
        model, tokenizer, expected = self.pipeline.model, self.pipeline.tokenizer, []

        @torch.inference_mode()
        def score_masked_copies():
            for text in texts:
                ids = tokenizer(text, return_tensors="pt").input_ids.to(model.device)
                positions = torch.arange(ids.shape[1], device=model.device)
                copies = torch.where(positions[:, None] == positions, tokenizer.mask_token_id, ids)
                logits = torch.cat(
                    [model(copies[rows]).logits[rows - rows[0], rows] for rows in positions.split(32)]
                )
                expected.append(logits.softmax(-1)[positions, ids[0]].cpu().numpy())

        baseline_seconds = measure_median_seconds(score_masked_copies)
        seconds = measure_median_seconds(lambda: list(hf_codenet.score(texts=texts, model=self.model)), 5)
        for file, probabilities in zip(hf_codenet.score(texts=texts, model=self.model), expected):
            assert np.nanmax(abs(np.exp(file.scores.log_probabilities) - probabilities)) < 1e-3
        report(
            f"`score` {len(texts)} programs, with equal results",
            seconds,
            "a masked copy per token",
            baseline_seconds,
        )

    def measure_load(self):
        texts = [text for rows in self.corpus.values() for text in rows[:37_000]["text"]][:37_000]
        directory = self._write_files("tokens", texts, ".toks")
        seconds = measure_median_seconds(lambda: hf_codenet.load_corpus(directory))
        paths = list(map(str, directory.rglob("*.toks")))
        load = partial(datasets.load_dataset, "text", data_files=paths, cache_dir=self.directory / "cache")
        report(
            f"Load {len(texts):,} token files",
            seconds,
            '`load_dataset("text")`',
            measure_median_seconds(load),
        )

    def measure_prepare(self):
        programs = get_token_lists(self.corpus, "train", 50_000)
        texts = (
            render_source(programs[i % len(programs)] + [";"] * (i // len(programs))) for i in range(50_000)
        )
        command = ("prepare", self._write_files("c", texts, ".c"), "--output", self.directory / "prepared")
        report("`prepare` 50,000 C files, whole command", measure_cold_start(*command, repeat_count=1))

    def measure_shipped(self):
        path, model = hf_codenet.pretrained_path(), hf_codenet.load_model()
        self._compare_fill(
            "Shipped model: ",
            model,
            transformers.pipeline("fill-mask", model=path, device=get_default_device()),
        )
        text = "\n".join("\n".join(self.sources).splitlines()[:1_000])
        seconds = measure_median_seconds(lambda: list(hf_codenet.score(texts=text, model=model)), 3)
        report("Shipped model: `score` 1,000 lines", seconds)
        report(
            "Shipped model: `check` 1,000 lines",
            measure_median_seconds(lambda: hf_codenet.check(texts=text, model=model), 3),
        )

        long_text, single_core_model = "\n".join(self.sources[:500]), hf_codenet.load_model(threads=1)
        tokens = hf_codenet.tokenize(long_text)
        locations = [(token.line, token.column) for token in tokens[:: max(len(tokens) // 1_000, 1)][:1_000]]
        report(
            f"Shipped model: `fill` {len(locations):,} masks among {len(tokens):,} tokens, on one core",
            measure_median_seconds(lambda: hf_codenet.fill(long_text, single_core_model, at=locations)),
        )

        program = self._write_files("program", [render_source(self.test_programs[0])], ".c")
        script = f"from transformers import pipeline; pipeline('fill-mask', model={path!r})({SNIPPET!r})"
        baseline_seconds = measure_median_seconds(lambda: run_python("-c", script), 3)
        report("Cold `fill`", measure_cold_start("fill", SNIPPET), "a cold `pipeline`", baseline_seconds)
        for command in ("check", "score"):
            report(
                f"Cold `{command}` of one program",
                measure_cold_start(command, program, "--no-cache"),
                "the same",
                baseline_seconds,
            )
        report("Cold `tokenize` of one program", measure_cold_start("tokenize", next(program.rglob("*.c"))))
        report("`--help`", measure_cold_start("--help"))

    def _compare_fill(self, prefix, model, pipeline):
        functions = partial(hf_codenet.fill, SNIPPET, model), partial(pipeline, SNIPPET)
        seconds, baseline_seconds = (measure_median_seconds(function, 200) for function in functions)
        report(f"{prefix}`fill` one text", seconds, "`pipeline`", baseline_seconds)
        texts = sorted(map(render_source, self.masked_programs[:1_000]), key=len)
        seconds = measure_median_seconds(lambda: hf_codenet.fill(texts, model))
        baseline_seconds = measure_median_seconds(lambda: pipeline(texts, batch_size=32))
        report(f"{prefix}`fill` {len(texts):,} programs", seconds, "`pipeline`, in batches", baseline_seconds)

    def _tokenize_training_rows(self, step_count):
        texts = self.corpus["train"][: 32 * (step_count + WARMUP_STEPS)]["text"]
        return datasets.Dataset.from_dict(
            {"input_ids": self.pipeline.tokenizer(texts, truncation=True)["input_ids"]}
        )

    def _time_trainer(self, trainer_class, model, collator, dataset, **options):
        """Return the mean step of one epoch. On a CPU, bfloat16 would slow the stock model."""
        defaults = {
            "per_device_train_batch_size": 32,
            "num_train_epochs": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        use_cpu, timer = not torch.cuda.is_available(), StepTimer()
        arguments = transformers.TrainingArguments(
            self.directory / "baseline", bf16=not use_cpu, use_cpu=use_cpu, **defaults | options
        )
        trainer = trainer_class(model, arguments, collator, dataset, callbacks=[timer])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return timer.step_seconds

    def _write_files(self, name, texts, suffix):
        for index, text in enumerate(texts):
            path = self.directory / name / f"p{index // 20:05}" / f"{index:06}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
        return self.directory / name


def measure_cold_start(*arguments, repeat_count=5):
    return measure_median_seconds(
        lambda: run_python("-m", "hf_codenet", *arguments, allowed_status=1), repeat_count
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="anything that `hf-codenet train --data` accepts")
    parser.add_argument(
        "--sources", help="a .jsonl.gz of raw C in `code`, for lexeme_step and shipped (default: the sample)"
    )
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--steps", type=int, default=1_400, help="of the default run; baselines take fewer")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        sources_path = arguments.sources or write_sample_sources(directory)
        benchmark = Benchmark(arguments.data, sources_path, directory, arguments.steps)
        print_header("Job", "hf_codenet", "Baseline", "Baseline's time", "Speed-up")
        for job in arguments.only:
            getattr(benchmark, f"measure_{job}")()


def write_sample_sources(directory):
    path = directory / "sample.jsonl.gz"
    path.write_bytes(gzip.compress((DATA_DIRECTORY / "sample.jsonl").read_bytes()))
    return path


if __name__ == "__main__":
    main()
