"""Shows a run's progress: a bar on a terminal, and a line now and then in a log."""

import time
from typing import Self

from rich import progress

from longreach.cli.common import stderr
from longreach.train import TrainConfig
from longreach.train.progress import Progress

_LINE_SECONDS = 10


class TrainingProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=stderr,
            disable=not stderr.is_terminal,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=None, visible=False)
        self._shown_at = time.monotonic()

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
        super().started(config, step)
        first = "compiling" if config.system.compile else "first step"
        self._bar.reset(self._task, total=self.steps, completed=step, description=first)
        self._bar.update(self._task, visible=True)

    def show(self, step: int, status: str) -> None:
        self._bar.update(self._task, completed=step, description=status)
        self._log(f"step {step}/{self.steps}  {status}", step in (1, self.steps))

    def _log(self, line: str, always: bool = False) -> None:
        if not stderr.is_terminal and (always or time.monotonic() > self._shown_at + _LINE_SECONDS):
            self.note(line)
            self._shown_at = time.monotonic()
