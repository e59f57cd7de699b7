"""Rotary position encoding and its context extensions, as data."""

from math import ceil, floor, log, tau
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from longreach.spec.schema import MisplacedError, Record


class Scaling(Record):
    """Stretches the context by `factor`, by slowing some of the channel pairs down."""

    factor: PositiveFloat

    def slowed(self, frequencies: list[float], base: float) -> list[float]:
        """For each pair, from 0 if it keeps its frequency to 1 if that is divided by `factor`."""
        raise NotImplementedError


class LinearScaling(Scaling):
    """Position interpolation: every pair slows down."""

    kind: Literal["linear"] = "linear"

    def slowed(self, frequencies: list[float], base: float) -> list[float]:
        return [1.0] * len(frequencies)


class BandScaling(Scaling):
    """Pairs that make fewer than `slow_turns` turns in the trained `context` slow down fully, and
    those that make more than `fast_turns` not at all."""

    context: PositiveInt
    slow_turns: PositiveFloat = 1.0
    fast_turns: PositiveFloat

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fast_turns < self.slow_turns:
            raise MisplacedError(["fast_turns"], f"is below slow_turns, {self.slow_turns}")
        return self


class Llama3Scaling(BandScaling):
    """Between the bands, the share is linear in the number of turns."""

    kind: Literal["llama3"] = "llama3"
    fast_turns: PositiveFloat = 4.0

    def slowed(self, frequencies: list[float], base: float) -> list[float]:
        turns = (frequency * self.context / tau for frequency in frequencies)
        return [1 - _ramp(count, self.slow_turns, self.fast_turns) for count in turns]


class YarnScaling(BandScaling):
    """Between the bands, the share is linear in the pair's index, from and to whole indices if
    `rounded`. The turning channels of queries and keys are also multiplied by `amplitude`."""

    kind: Literal["yarn"] = "yarn"
    fast_turns: PositiveFloat = 32.0
    rounded: bool = True
    amplitude: PositiveFloat = 1.0

    def slowed(self, frequencies: list[float], base: float) -> list[float]:
        pairs = len(frequencies)
        first, last = (
            pairs * log(self.context / (turns * tau), base)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.rounded:
            first, last = floor(first), ceil(last)
        return [_ramp(pair, max(first, 0), min(last, 2 * pairs - 1)) for pair in range(pairs)]


class DynamicScaling(Scaling):
    """Dynamic NTK: the token at position t turns as under an `ntk_factor` of
    max(1, factor · (t + 1) / context − factor + 1).

    Each token keeps its own angles, so that a longer text never changes an earlier logit.
    """

    kind: Literal["dynamic"] = "dynamic"
    context: PositiveInt

    def slowed(self, frequencies: list[float], base: float) -> list[float]:
        return [0.0] * len(frequencies)


AnyScaling = Annotated[
    LinearScaling | Llama3Scaling | YarnScaling | DynamicScaling, Field(discriminator="kind")
]


class Rope(Record):
    """Channel m of a head pairs with m + r/2 and turns by position · base^(−2m/r).

    The first r = `fraction` · head_dim channels turn. `ntk_factor` s stretches the context with no
    training, by raising the base to base · s^(r/(r−2)). `scaling` is a checkpoint's own extension.
    """

    base: float = Field(10_000.0, gt=1)
    fraction: float = Field(1.0, gt=0, le=1)
    ntk_factor: float = Field(1.0, ge=1)
    scaling: AnyScaling | None = None

    @property
    def amplitude(self) -> float:
        """Multiplies the cosines and sines."""
        return self.scaling.amplitude if isinstance(self.scaling, YarnScaling) else 1.0

    def channels(self, head_dim: int) -> int:
        """How many of a head's channels turn."""
        return int(head_dim * self.fraction)

    def check(self, head_dim: int) -> None:
        channels = self.channels(head_dim)
        if channels % 2 or channels < 4:
            raise MisplacedError(
                ["rope"], f"needs an even number of channels, at least 4, and has {channels}"
            )

    def stretched_base(self, head_dim: int) -> float:
        """The base once `ntk_factor` has raised it."""
        channels = self.channels(head_dim)
        return self.base * self.ntk_factor ** (channels / (channels - 2))

    def frequencies(self, head_dim: int) -> list[float]:
        """Radians per position, for each pair of channels."""
        channels, base = self.channels(head_dim), self.stretched_base(head_dim)
        plain = [base ** (-pair / channels) for pair in range(0, channels, 2)]
        if self.scaling is None:
            return plain
        shares = zip(plain, self.scaling.slowed(plain, base), strict=True)
        return [rate * (1 - share + share / self.scaling.factor) for rate, share in shares]


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, 1 from `end` on, and linear between."""
    return float(x > start) if start == end else min(max((x - start) / (end - start), 0.0), 1.0)
