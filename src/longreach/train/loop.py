"""The steps of a run: their batches, and between them metrics, validation, saving and stopping."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from longreach.data.corpus import Corpus, Span
from longreach.data.packing import Part, mix, spaced_rows
from longreach.errors import LongreachError
from longreach.objectives import Batch, Objective, training_flops
from longreach.text import Tokenizer
from longreach.train import checkpoints
from longreach.train.checkpoints import Position
from longreach.train.learner import Learner
from longreach.train.run import Diverged, HeldOut, MetricsLog, Observer, TrainingRun
from longreach.train.world import peak_flops, peak_memory, reseed

# Enough tokens to hold the start of any character that a piece begins in the middle of.
_LEAD_TOKENS = 4

Batches = Callable[[range], Batch]
"""The batch that holds some of a run's rows, a pure function of their numbers.

Step s has the rows from s × `batch.rows` on, however many ranks and micro-batches share them.
"""


def corpus_batches(
    corpus: Corpus,
    row_spans: Callable[[int], list[Span]],
    tokenizer: Tokenizer,
    objective: Objective,
    seed: int,
) -> Batches:
    """Each piece of a document is a sequence of its own, after a lead that is never scored.

    The lead is the tokenizer's prefix where a document begins, if it has one, and otherwise the
    tokens before the piece that the objective needs.
    """
    overlap, prefix = objective.overlap, tokenizer.prefix_ids

    def led(start: int, end: int) -> Tensor:
        if prefix and corpus.begins_document(start):
            return torch.from_numpy(np.concatenate([prefix, corpus.read(start, end)]))
        return torch.from_numpy(corpus.read(start - overlap, end))

    def batch(rows: range) -> Batch:
        pieces = [(row, start, end) for row in rows for start, end in row_spans(row)]
        documents = [led(start, end) for _, start, end in pieces]
        seeds = [mix(seed, "noise", row, start) for row, start, _ in pieces]
        if len(prefix) <= overlap and not corpus.manifest.mask_edges:
            return Batch(documents, seeds)
        scored = [torch.zeros_like(ids, dtype=torch.bool) for ids in documents]
        for flags, (_, start, end) in zip(scored, pieces, strict=True):
            flags[start - end :] = torch.from_numpy(corpus.scored(start, end))
        return Batch(documents, seeds, scored)

    return batch


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold SIGTERM and Ctrl-C in a list until the run can save. A second Ctrl-C is not held."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in held:
            raise KeyboardInterrupt
        held.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
    # A handler that was not installed from Python could not be put back.
    previous = {n: signal.signal(n, hold) for n in numbers if signal.getsignal(n) is not None}
    try:
        yield held
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if held:  # It came during the last save, and the caller must not lose it.
        raise _ending(held[0])


def _ending(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class TrainingLoop:
    def __init__(
        self,
        run: TrainingRun,
        learner: Learner,
        batches: Batches,
        observer: Observer,
        signals: list[int],
    ) -> None:
        self._run, self._learner, self._world = run, learner, learner.world
        self._batches, self._observer, self._signals = batches, observer, signals
        config = run.config
        self._steps, self._rows, self._length = config.budget
        self._micro_rows = config.batch.micro_rows or self._rows
        dtype = torch.bfloat16 if config.system.precision == "bf16" else torch.float32
        peak = self._world.size * peak_flops(self._world.device, dtype)
        flops = training_flops(run.identity.spec, self._length, config.diffusion.form)
        self._peak_tokens_per_second = peak / flops
        self._log: MetricsLog | None = None

    def run(self, position: Position) -> None:
        """Take the steps that follow `position`."""
        run = self._run
        self._describe()
        self._observer.started(run.config, position.step)
        if position.step:  # The run may have been killed between a checkpoint and its model.
            checkpoints.export(run.folder, self._learner, run.tokenizer)
        if self._world.rank == 0:
            board = run.config.tensorboard
            self._log = MetricsLog(run.folder, position.step, position.metrics_bytes, board)
        try:
            self._take_steps(position.step, position.seconds)
        finally:
            if self._log:
                self._log.close()

    def _take_steps(self, done: int, seconds: float) -> None:
        config, world, learner = self._run.config, self._world, self._learner
        saved_at = time.monotonic()
        upcoming = self._micro_batches(done)
        for step in range(done + 1, self._steps + 1):
            began, last = time.perf_counter(), step == self._steps
            # Random state is a function of the step, for any layer that draws numbers.
            reseed(world.device, mix(config.seed, "layers", step, world.rank))
            factor = config.schedule.factor(step - 1, self._steps)
            figures = learner.step(upcoming, factor)
            # The host reads the next rows while a GPU is still at work on these.
            upcoming = [] if last else self._micro_batches(step)
            values = dict(zip(figures, torch.stack([*figures.values()]).tolist(), strict=True))
            took = time.perf_counter() - began
            seconds += took

            self._require_finite(step, values)
            metrics = {"step": step} | values | self._rates(step, factor, took, seconds)
            if last or step % cast(int, config.validation.every) == 0:
                metrics |= self._held_out(step, last)
            world.first(partial(self._record, metrics))

            late = time.monotonic() - saved_at > 60 * config.checkpoint.minutes
            stop, overdue = world.max([max(self._signals, default=0), late])
            if last or stop or overdue or step % (config.checkpoint.every or math.inf) == 0:
                self._save(step, seconds)
                saved_at = time.monotonic()
            if stop:
                name = signal.Signals(stop).name
                self._observer.note(f"{name}: saved step {step:,}; continue with --resume")
                raise _ending(stop)

    def _micro_batches(self, done: int) -> list[Batch | None]:
        rows = range(done * self._rows, (done + 1) * self._rows)
        shares = self._world.shares(rows, self._micro_rows)
        return [self._batches(share) if share else None for share in shares]

    def _rates(self, step: int, factor: float, took: float, seconds: float) -> dict[str, Any]:
        tokens = self._rows * self._length
        return {
            "learning_rate": factor * cast(float, self._run.config.optimizer.learning_rate),
            "tokens": step * tokens,
            "seconds": seconds,
            "tokens_per_second": round(tokens / took, 1),
            "mfu": round(tokens / took / self._peak_tokens_per_second, 5),
            "memory_bytes": peak_memory(self._world.device),
        }

    def _held_out(self, step: int, last: bool) -> dict[str, Any]:
        run = self._run
        if run.text is None or not run.text.held_out.tokens:
            return {}
        limits, part = run.config.validation, run.text.held_out
        tokens = cast(int, limits.final_tokens if last else limits.tokens)
        found = validate(self._learner, part, run.tokenizer, self._length, self._micro_rows, tokens)
        if found is None:
            self._observer.note("no held-out loss: the loss mask scores none of the rows taken")
            return {}
        self._require_finite(step, {"held-out loss": found.loss})
        return {"held_out": found.model_dump()}

    def _require_finite(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                raise Diverged(
                    f"the {name.replace('_', ' ')} is {value} at step {step}, so training stopped; "
                    f"try a lower optimizer.learning_rate; {checkpoints.kept(self._run.folder)}"
                )

    def _record(self, metrics: dict[str, Any]) -> None:
        folder = self._run.folder
        try:
            cast(MetricsLog, self._log).write(metrics)
        except OSError as error:
            raise LongreachError(
                f"cannot write {folder.metrics}: {error.strerror}; {checkpoints.kept(folder)}"
            ) from None
        self._observer.stepped(metrics)

    def _save(self, step: int, seconds: float) -> None:
        run = self._run
        size = self._world.first(lambda: cast(MetricsLog, self._log).sync())
        position = Position(step=step, seconds=seconds, metrics_bytes=size)
        checkpoints.save(run.folder, self._learner, position, run.config.checkpoint.keep)
        checkpoints.export(run.folder, self._learner, run.tokenizer)

    def _describe(self) -> None:
        run, world = self._run, self._world
        spec, system = run.identity.spec, run.config.system
        ranks = f", {system.parallel} with world size {world.size}" if world.distributed else ""
        manner = ", compiled" * bool(system.compile) + ", CUDA graphs" * bool(self._learner.graphs)
        self._observer.note(
            f"{spec.name}, {spec.parameter_count():,} parameters, on {world.device} in "
            f"{system.precision}{manner}{ranks}"
        )
        plan = f"{self._steps:,} steps of {self._rows:,} × {self._length:,} tokens"
        if run.text is not None:
            training, held_out, description = run.text
            epochs = run.config.budget.tokens / training.tokens
            source = training.corpus.manifest.source
            plan += f", {epochs:,.3g} epochs of {training.tokens:,} from {source}"
            if held_out.tokens:
                plan += f"; {held_out.tokens:,} held out ({description})"
        self._observer.note(plan)


def validate(
    learner: Learner, part: Part, tokenizer: Tokenizer, length: int, micro_rows: int, tokens: int
) -> HeldOut | None:
    """The loss on about `tokens` of `part`, if any is scored. Rows and noise never change."""
    objective, world, corpus = learner.objective.for_validation(), learner.world, part.corpus
    rows = spaced_rows(part, length, tokens)
    batches = corpus_batches(corpus, rows.__getitem__, tokenizer, objective, seed=0)

    def text_bytes(start: int, end: int) -> int:
        ids = corpus.read(start - _LEAD_TOKENS, end).tolist()
        lead = [] if ids[_LEAD_TOKENS - 1] == tokenizer.eos_id else ids[:_LEAD_TOKENS]
        return len(tokenizer.decode_bytes(ids[_LEAD_TOKENS:], lead))

    def sizes(start: int, end: int) -> tuple[int, int]:
        """The tokens and bytes of a piece's scored stretches."""
        changes = np.diff(corpus.scored(start, end), prepend=False, append=False)
        spans = (start + np.flatnonzero(changes)).reshape(-1, 2).tolist()
        return sum(b - a for a, b in spans), sum(text_bytes(a, b) for a, b in spans)

    # Sums over pieces of all products of (1, nats, tokens, bytes): ranks can add these up, and
    # they give the means with their errors.
    moments = torch.zeros(4, 4, dtype=torch.float64, device=world.device)
    for share in world.shares(range(len(rows)), micro_rows):
        nats = learner.losses(objective, batches(share) if share else None)
        counts = [(1, 0, *sizes(*span)) for row in share for span in rows[row]]
        pieces = moments.new_tensor(counts).view(-1, 4)
        pieces[:, 1] = nats
        moments += pieces.T @ pieces
    sums = world.sum(moments).tolist()
    count, total, scored, size = sums[0]
    if not scored:
        return None
    size = max(size, 1)

    def error(unit: int, units: float) -> float | None:
        """The standard error of the ratio of total nats to total `units`, over pieces."""
        ratio = total / units
        squares = sums[1][1] - 2 * ratio * sums[1][unit] + ratio**2 * sums[unit][unit]
        return math.sqrt(max(squares, 0) * count / (count - 1)) / units if count > 1 else None

    per_byte = error(3, size)
    return HeldOut.model_construct(  # Unchecked, since the caller reports a loss of NaN.
        loss=total / scored,
        loss_error=error(2, scored),
        perplexity=math.exp(min(total / scored, 700)),
        bits_per_byte=total / size / math.log(2),
        bits_per_byte_error=per_byte and per_byte / math.log(2),
        upper_bound=objective.upper_bound,
        tokens=int(scored),
        bytes=int(size),
        available_tokens=part.tokens,
    )
