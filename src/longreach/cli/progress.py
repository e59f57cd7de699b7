"""Shows a run's progress: a bar on a terminal, and a line now and then in a log."""

import time
from collections import deque
from datetime import timedelta
from statistics import median_high
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from longreach.cli.common import stderr
from longreach.train import Observer, TrainConfig

_LINE_SECONDS = 10
_RECENT_STEPS = 20


class TrainingProgress(Observer):
    def __init__(self) -> None:
        self._bar = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=stderr,
            disable=not stderr.is_terminal,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=None, visible=False)
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS)
        self._steps, self._shown_at = 0, time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if stderr.is_terminal:
            self._bar.stop()

    def note(self, text: str) -> None:
        stderr.print(text, soft_wrap=True)

    def preparing(self, tokens: int) -> None:
        self._bar.update(self._task, completed=tokens, description="tokens prepared", visible=True)
        self._log(f"{tokens:,} tokens prepared")

    def started(self, config: TrainConfig, step: int) -> None:
        self._steps = config.budget.steps
        first = "compiling" if config.system.compile else "first step"
        self._bar.reset(self._task, total=self._steps, completed=step, description=first)
        self._bar.update(self._task, visible=True)

    def stepped(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step, loss = metrics["step"], metrics["loss"]
        # The median, because the first step includes compilation.
        rate = median_high(line["tokens_per_second"] for line in self._recent)
        left = timedelta(seconds=round((self._steps - step) * metrics["tokens"] / step / rate))
        status = f"loss {loss:.3f}  {rate:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        self._log(f"step {step}/{self._steps}  {status}", step in (1, self._steps))
        if "held_out" in metrics and step < self._steps:
            held = metrics["held_out"]
            bound = "at most " * held["upper_bound"]
            self.note(f"step {step}: held out {bound}{held['bits_per_byte']:.3f} bits per byte")

    def _log(self, line: str, always: bool = False) -> None:
        if not stderr.is_terminal and (always or time.monotonic() > self._shown_at + _LINE_SECONDS):
            self.note(line)
            self._shown_at = time.monotonic()
