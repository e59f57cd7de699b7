"""The steps of a run, and between them metrics, validation, saving and stopping."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, cast

import torch

from longreach.data.packing import mix
from longreach.errors import LongreachError
from longreach.objectives import Batch, training_flops
from longreach.train import checkpoints
from longreach.train.checkpoints import Position
from longreach.train.learner import Learner
from longreach.train.run import Diverged, MetricsLog, Observer, TrainingRun
from longreach.train.sources import Batches
from longreach.train.trackers import Tracker, open_trackers
from longreach.train.validation import validate
from longreach.train.world import peak_flops, peak_memory, reseed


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
        # A frozen matrix needs two of the three products.
        self._peak_tokens_per_second = peak / flops / (2 / 3 if config.lora.rank else 1)
        self._log: MetricsLog | None = None
        self._trackers: list[Tracker] = []

    def run(self, position: Position) -> None:
        """Take the steps that follow `position`."""
        run = self._run
        self._describe()
        self._observer.started(run.config, position.step)
        if position.step:  # The run may have been killed between a checkpoint and its model.
            checkpoints.export(run, self._learner)
        with ExitStack() as stack:

            def open_logs() -> None:
                log = MetricsLog(run.folder, position.metrics_bytes)
                self._log = stack.enter_context(closing(log))
                self._trackers = open_trackers(run, position.step, stack)

            self._world.first(open_logs)
            if position.step == self._steps:
                self._world.first(run.reopen)
            self._take_steps(position.step, position.seconds)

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
            if step == done + 1:  # Only now, so that a resume that cannot go on changes nothing.
                world.first(self._run.reopen)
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
        if run.text is None or not run.text.held_out_tokens:
            return {}
        limits = run.config.validation
        tokens = cast(int, limits.final_tokens if last else limits.tokens)
        found = validate(
            self._learner, run.text, run.tokenizer, self._length, self._micro_rows, tokens
        )
        if not found:
            self._observer.note("no held-out loss: the loss mask scores none of the rows taken")
            return {}
        self._require_finite(step, {"held-out loss": found["held_out"]["loss"]})
        return found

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
        for track in self._trackers:
            track(metrics)
        self._observer.stepped(metrics)

    def _save(self, step: int, seconds: float) -> None:
        run = self._run
        size = self._world.first(lambda: cast(MetricsLog, self._log).sync())
        position = Position(step=step, seconds=seconds, metrics_bytes=size)
        checkpoints.save(run.folder, self._learner, position, run.config.checkpoint.keep)
        checkpoints.export(run, self._learner)

    def _describe(self) -> None:
        run, world = self._run, self._world
        spec, system = run.identity.spec, run.config.system
        ranks = f", {system.parallel} with world size {world.size}" if world.distributed else ""
        manner = ", compiled" * bool(system.compile) + ", CUDA graphs" * bool(self._learner.graphs)
        learning = sum(w.numel() for w in self._learner.network.parameters() if w.requires_grad)
        size = f"{spec.parameter_count():,} parameters"
        if run.config.lora.rank:
            size += f", LoRA of rank {run.config.lora.rank}"
        if learning != spec.parameter_count():
            size += f", {learning:,} to train"
        self._observer.note(
            f"{spec.name}, {size}, on {world.device} in {system.precision}{manner}{ranks}"
        )
        plan = f"{self._steps:,} steps of {self._rows:,} × {self._length:,} tokens"
        sources = run.text.describe(run.config.budget.tokens, self._length) if run.text else []
        plan += "".join(f"\n  {line}" if len(sources) > 1 else f", {line}" for line in sources)
        self._observer.note(plan)
