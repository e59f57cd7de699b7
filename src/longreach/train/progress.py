"""A run's progress in words, and its display in a notebook."""

import time
from collections import deque
from datetime import timedelta
from statistics import median_high
from typing import Any

from rich.console import Console

from longreach.train.config import TrainConfig
from longreach.train.run import Observer

_RECENT_STEPS = 20
_REDRAW_SECONDS = 0.5


class Progress(Observer):
    """Tells a subclass what to `show` after each step, and notes the held-out scores."""

    def __init__(self) -> None:
        self.steps = 0
        self._rates: deque[float] = deque(maxlen=_RECENT_STEPS)

    def show(self, step: int, status: str) -> None:
        raise NotImplementedError

    def started(self, config: TrainConfig, step: int) -> None:
        self.steps = config.budget.steps

    def stepped(self, metrics: dict[str, Any]) -> None:
        self._rates.append(metrics["tokens_per_second"])
        # The median, because the first step includes compilation.
        step, rate = metrics["step"], median_high(self._rates)
        left = timedelta(seconds=round((self.steps - step) * metrics["tokens"] / step / rate))
        self.show(step, f"loss {metrics['loss']:.3f}  {rate:,.0f} tokens/s  {left} left")
        if "held_out" in metrics and step < self.steps:
            held = metrics["held_out"]
            bound = "at most " * held["upper_bound"]
            self.note(f"step {step}: held out {bound}{held['bits_per_byte']:.3f} bits per byte")


class NotebookProgress(Progress):
    """One line of a cell's output that is redrawn, with no need for widgets."""

    def __init__(self) -> None:
        from IPython.display import display  # type: ignore[import-not-found,unused-ignore]

        super().__init__()
        self._line = display({"text/plain": "starting"}, raw=True, display_id=True)
        self._drawn_at = 0.0

    def note(self, text: str) -> None:
        print(text, flush=True)

    def preparing(self, tokens: int) -> None:
        self._draw("", f"{tokens:,} tokens prepared")

    def show(self, step: int, status: str) -> None:
        attributes = f'value="{step}" max="{self.steps}"'
        self._draw(attributes, f"{step}/{self.steps}  {status}", step == self.steps)

    def _draw(self, attributes: str, text: str, always: bool = False) -> None:
        if always or time.monotonic() > self._drawn_at + _REDRAW_SECONDS:
            html = f"<progress {attributes}></progress> <code>{text}</code>"
            self._line.update({"text/plain": text, "text/html": html}, raw=True)
            self._drawn_at = time.monotonic()


def default_observer() -> Observer:
    return NotebookProgress() if Console().is_jupyter else Observer()
