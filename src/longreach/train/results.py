"""What a run tells its caller, while it goes and when it ends."""

from typing import Any

from longreach.errors import LongreachError
from longreach.spec.schema import Record
from longreach.train.config import TrainConfig


class Diverged(LongreachError):
    """Training stopped at a loss or gradient that is not finite."""


class HeldOut(Record):
    """The loss on `tokens` of the `available_tokens` held out, with standard errors."""

    loss: float
    loss_error: float | None
    perplexity: float
    bits_per_byte: float
    bits_per_byte_error: float | None
    upper_bound: bool
    tokens: int
    bytes: int
    available_tokens: int


class Result(Record):
    """A finished run.

    `seconds` counts its steps, with any compilation but without validation and saving.
    `tokens_per_second` is that of the median step.
    """

    steps: int
    parameters: int
    tokens: int
    seconds: float
    tokens_per_second: float
    loss: float
    held_out: HeldOut | None
    data_fingerprint: str | None


class Observer:
    """Receives a run's progress, on the first rank. Override the methods that you need."""

    def note(self, text: str) -> None:
        """A line for a person who watches the run."""

    def preparing(self, tokens: int) -> None:
        """`tokens` tokens of raw data have been prepared so far."""

    def started(self, config: TrainConfig, step: int) -> None:
        """Training goes on after `step` finished steps, with the resolved `config`."""

    def stepped(self, metrics: dict[str, Any]) -> None:
        """A step has ended with this line of metrics.jsonl."""
