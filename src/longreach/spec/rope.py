"""Rotary position encoding, as data."""

from pydantic import Field, PositiveFloat

from longreach.spec.schema import MisplacedError, Record


class Rope(Record):
    """Channel m of a head pairs with m + r/2 and turns by position · base^(−2m/r).

    The first r = `fraction` · head_dim channels turn. `ntk_factor` s stretches the context with no
    training, by raising the base to base · s^(r/(r−2)).
    """

    base: PositiveFloat = 10_000.0
    fraction: float = Field(1.0, gt=0, le=1)
    ntk_factor: float = Field(1.0, ge=1)

    def channels(self, head_dim: int) -> int:
        """How many of a head's channels turn."""
        return int(head_dim * self.fraction)

    def check(self, head_dim: int) -> None:
        channels = self.channels(head_dim)
        if channels % 2 or channels < 4:
            raise MisplacedError(
                ["rope"], f"needs an even number of channels, at least 4, and has {channels}"
            )

    def frequencies(self, head_dim: int) -> list[float]:
        """Radians per position, for each pair of channels."""
        channels = self.channels(head_dim)
        base = self.base * self.ntk_factor ** (channels / (channels - 2))
        return [base ** (-pair / channels) for pair in range(0, channels, 2)]
