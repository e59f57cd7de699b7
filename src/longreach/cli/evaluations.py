"""The kinds of evaluation behind `longreach eval`: their options, and how they print."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from longreach.api import Model, load
from longreach.cli.common import stderr, stdout
from longreach.cli.values import items, numbers, parse_settings, token_count, token_counts
from longreach.data import Reading, read_documents
from longreach.engine import Sampling
from longreach.errors import LongreachError, unknown
from longreach.evals.divergence import measure_divergence
from longreach.evals.figures import plot_accuracy, plot_by_position, plot_task_scores
from longreach.evals.perplexity import WindowReader, judge_samples, measure_perplexity
from longreach.evals.solver import (
    STANDARD_DEPTHS,
    ModelSolver,
    accuracy_json,
    measure_accuracy,
    pooled,
)
from longreach.evals.statistics import Estimate
from longreach.evals.suites import SUITES, Suite, load_tasks, run_tasks
from longreach.evals.tasks import TASKS, Haystack, Materials, task_named
from longreach.train.run import RunFolder, open_run

_DEFAULT_LENGTH = 1024


@dataclass(frozen=True)
class EvalOptions:
    """The command's options. Those that were not given are None."""

    model: str
    task: str
    data: str | None
    field: str | None
    encoding: str | None
    context: str | None
    max_tokens: str | None
    lengths: str | None
    depths: str | None
    samples: int | None
    judge: str | None
    teacher: str | None
    tasks: str | None
    shots: int | None
    truncation: str | None
    chat: bool
    set: list[str] | None
    plot: Path | None
    ntk_factor: float | None
    batch_size: int
    seed: int
    device: str
    dtype: str
    quantize: str | None

    def allow(self, *names: str) -> None:
        """Refuse any option that would have no effect on this task."""
        shared = ("model", "task", "plot", "ntk_factor", "batch_size", "seed", "device", "dtype")
        for name, value in vars(self).items():
            given = value is not False and value not in (None, [])
            if given and name not in (*shared, "quantize", *names):
                raise LongreachError(f"--{name.replace('_', '-')} does not apply to {self.task}")

    def count(self, option: str) -> int | None:
        text = getattr(self, option)
        return None if text is None else token_count(text, f"--{option.replace('_', '-')}")

    def reading(self) -> Reading:
        return Reading.parse({"field": self.field, "encoding": self.encoding})

    def documents(self) -> Iterator[str]:
        """The documents of --data, or those that a run held out."""
        if self.data is not None:
            documents = read_documents(self.data, self.reading())
            # Reading the first now reports a bad path before the model is loaded.
            return chain([next(documents)], documents)
        folder = RunFolder(self.model)
        text = open_run(folder).text if folder.holds_run else None
        if text is None or not text.held_out_tokens:
            raise LongreachError(
                f"{self.task} needs --data, since {self.model} is not a run with held-out text"
            )
        documents = text.held_out_texts()
        parts = "; ".join(split.description for split in text.splits.values())
        stderr.print(f"scoring the run's held-out text: {parts}", soft_wrap=True)
        return documents

    def load(self) -> Model:
        """A teacher or a judge is the measure, so `quantize` leaves those as they are."""
        return load(
            self.model, self.device, self.dtype, quantize=self.quantize, ntk_factor=self.ntk_factor
        )

    def trained_length(self) -> int | None:
        """Known only of a run folder."""
        folder = RunFolder(self.model)
        return folder.read_config().batch.length if folder.holds_run else None


@dataclass(frozen=True)
class Outcome:
    """The figures for --json, and the same for people."""

    figures: dict[str, Any]
    headline: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()

    def show(self) -> None:
        if self.rows:
            table = Table(box=None, pad_edge=False)
            for index, name in enumerate(self.columns):
                table.add_column(name, justify="right" if index else "left", overflow="fold")
            for row in self.rows:
                table.add_row(*row)
            stdout.print(table, "")
        stdout.print(self.headline, soft_wrap=True)


def evaluate(options: EvalOptions) -> Outcome:
    kinds = {
        "ppl": _perplexity,
        "gen-ppl": _judged,
        "kl": _divergence,
        **dict.fromkeys(TASKS, _generated),
        **dict.fromkeys(["harness", *SUITES], _harness),
    }
    if options.task not in kinds:
        raise unknown("task", options.task, kinds)
    if (options.field or options.encoding) and options.data is None:
        raise LongreachError("--field and --encoding say how to read --data, which is not given")
    if (plot := options.plot) is not None:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise LongreachError(f"--plot must end in .png, .svg or .pdf, got {plot.name!r}")
        if not plot.parent.is_dir():
            raise LongreachError(f"--plot: there is no folder {plot.parent}")
    try:
        return kinds[options.task](options)
    except torch.OutOfMemoryError:
        raise LongreachError(
            f"out of GPU memory; choose a --batch-size below {options.batch_size}, or fewer tokens"
        ) from None


def _perplexity(options: EvalOptions) -> Outcome:
    options.allow("data", "field", "encoding", "context", "max_tokens")
    context, limit = options.count("context"), options.count("max_tokens")
    documents, model, trained = options.documents(), options.load(), options.trained_length()
    usual = trained or _DEFAULT_LENGTH
    with _progress("tokens", limit) as advance:
        result = measure_perplexity(
            model,
            documents,
            context or usual + -usual % model.spec.block_size,
            max_tokens=limit,
            batch_size=options.batch_size,
            seed=options.seed,
            progress=advance,
        )
    if options.plot:
        plot_by_position(result, trained, options.plot)
    bits = result.in_bits_per_byte
    return Outcome(
        result.as_json(),
        f"{'at most ' * result.upper_bound}{_shown(bits(result.loss))} bits per byte, "
        f"perplexity {_shown(result.perplexity)} (± standard error; {result.tokens:,} tokens "
        f"in windows of {result.context:,})",
        ["positions", "tokens", "bits per byte"],
        [
            [f"{part.first:,}–{part.last:,}", f"{part.tokens:,}", _shown(bits(part.loss))]
            for part in result.by_position
        ],
    )


def _divergence(options: EvalOptions) -> Outcome:
    options.allow("teacher", "data", "field", "encoding", "context", "max_tokens")
    if options.teacher is None:
        raise LongreachError("kl needs --teacher, the model to measure the divergence from")
    if options.plot:
        raise LongreachError("--plot does not apply to kl")
    context = options.count("context") or options.trained_length() or _DEFAULT_LENGTH
    documents, model, limit = options.documents(), options.load(), options.count("max_tokens")
    teacher = load(options.teacher, options.device, options.dtype)
    pairs = WindowReader(model, context, limit).windows(documents)
    with _progress("tokens", limit) as advance:
        result = measure_divergence(
            model,
            teacher,
            ([*given, *ids] for given, ids in pairs),
            batch_size=options.batch_size,
            seed=options.seed,
            progress=advance,
        )
    return Outcome(
        result.as_json() | {"teacher": options.teacher, "context": context},
        f"KL {_shown(result.kl)} nats a token from {options.teacher}; the likeliest tokens agree "
        f"at {_percent(result.agreement)}% (± standard error; {result.tokens:,} tokens in windows "
        f"of {context:,})",
        ["", "loss, nats a token"],
        [
            [name, "at most " * (own.spec.objective == "diffusion") + _shown(loss)]
            for name, own, loss in [
                ("teacher", teacher, result.teacher_loss),
                ("model", model, result.loss),
            ]
        ],
    )


def _judged(options: EvalOptions) -> Outcome:
    options.allow("judge", "samples", "context", "set")
    if options.judge is None:
        raise LongreachError("gen-ppl needs --judge, a model that scores the samples")
    sampling = Sampling.parse({"max_tokens": 256} | parse_settings(options.set))
    if sampling.seed is not None:
        raise LongreachError("each sample gets a seed of its own, from --seed; use that option")
    result = judge_samples(
        options.load(),
        load(options.judge, options.device, options.dtype),
        sampling,
        samples=options.samples or 32,
        context=options.count("context") or _DEFAULT_LENGTH,
        batch_size=options.batch_size,
        seed=options.seed,
    )
    if options.plot:
        plot_by_position(result.judged, None, options.plot)
    return Outcome(
        result.as_json() | {"judge": options.judge},
        f"generative perplexity {_shown(result.judged.perplexity)} under {options.judge}, token "
        f"entropy {_shown(result.entropy)} nats (± standard error; {len(result.texts)} samples)",
    )


def _generated(options: EvalOptions) -> Outcome:
    task = task_named(options.task, parse_settings(options.set))
    hay = ("data", "field", "encoding") if task.has_haystack else ()
    options.allow("lengths", "depths", "samples", "set", *hay)
    lengths = [options.trained_length() or _DEFAULT_LENGTH]
    if options.lengths is not None:
        lengths = token_counts(options.lengths, "--lengths")
    depths: Sequence[float] = STANDARD_DEPTHS if task.maps_depths else ()
    if options.depths is not None:
        depths = numbers(options.depths, "--depths")
    haystack = Haystack.of_source(options.data, options.reading())
    model, samples = options.load(), options.samples or (20 if depths else 100)
    with _progress("examples", samples * len(set(lengths)) * (len(set(depths)) or 1)) as advance:
        cells = measure_accuracy(
            ModelSolver(model, options.batch_size),
            task,
            Materials(model.tokenizer, haystack),
            lengths,
            depths,
            samples=samples,
            seed=options.seed,
            progress=advance,
        )
    if options.plot:
        plot_accuracy(cells, task.name, options.plot)
    by_length = {length: list(row) for length, row in groupby(cells, lambda cell: cell.length)}
    figures = accuracy_json(cells) | {
        "settings": task.model_dump(exclude={"name"}),
        "by_length": [{"length": n} | accuracy_json(row) for n, row in by_length.items()],
        "cells": [cell.as_json() for cell in cells],
    }
    return Outcome(
        figures,
        f"{task.name}: {_percent(pooled(cells))}% right (± standard error; {samples} a cell)",
        ["length", "accuracy, %", *(f"depth {depth:g}" for depth in sorted(set(depths)))],
        [
            [f"{n:,}", _percent(pooled(row)), *(_percent(c.accuracy) for c in row if depths)]
            for n, row in by_length.items()
        ],
    )


def _harness(options: EvalOptions) -> Outcome:
    named = options.task in SUITES
    own = () if named else ("tasks", "lengths")
    options.allow("samples", "shots", "context", "truncation", "chat", *own)
    if not named and options.tasks is None:
        raise LongreachError("harness needs --tasks: names of lm-eval's tasks, or task files")
    suite = SUITES.get(options.task) or Suite(items(options.tasks or "", "--tasks"))
    max_length = options.count("context") or suite.max_length
    if options.truncation and not max_length:
        raise LongreachError("--truncation needs --context, the length to cut prompts to")
    lengths = [] if options.lengths is None else token_counts(options.lengths, "--lengths")
    loaded = cache(options.load)
    tasks = load_tasks(suite.tasks, lambda: loaded().tokenizer, lengths, options.seed)
    from longreach.evals.harness import HarnessModel

    model = HarnessModel(
        loaded(),
        source=options.model,
        batch_size=options.batch_size,
        max_length=max_length,
        truncation=options.truncation or suite.truncation,
        seed=options.seed,
    )
    figures = run_tasks(model, tasks, limit=options.samples, shots=options.shots, chat=options.chat)
    if options.plot:
        plot_task_scores(figures["tasks"], options.plot)
    rows = [
        [name, metric, "none" if score["mean"] is None else _shown(Estimate(**score))]
        for name, metrics in figures["tasks"].items()
        for metric, score in metrics.items()
    ]
    average = f"average {_shown(Estimate(**figures['average']))}; " if figures["average"] else ""
    headline = f"{average}{figures['truncated']} prompts were cut (± standard error)"
    return Outcome(figures, headline, ["task", "metric", "value"], rows)


def _shown(estimate: Estimate, places: int = 3) -> str:
    error = "" if estimate.stderr is None else f" ± {estimate.stderr:,.{places}f}"
    return f"{estimate.mean:,.{places}f}{error}"


def _percent(estimate: Estimate) -> str:
    return _shown(estimate.scaled(100), 1)


@contextmanager
def _progress(unit: str, total: int | None) -> Iterator[Callable[[int], None]]:
    columns = BarColumn(), MofNCompleteColumn(), TextColumn(unit), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        job = bar.add_task(unit, total=total)
        yield lambda amount: bar.advance(job, amount)
