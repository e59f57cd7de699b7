"""Spec of Cheems's state-space mixer."""

from typing import Literal

from pydantic import Field, PositiveInt

from longreach.spec.layer import RecurrentSpec, Site, Slot, Storage
from longreach.spec.rope import Rope


class RotarySSD(RecurrentSpec):
    """SSD with a B and a C for each head, and no gate or inner norm.

    Position comes from `rope` on B and C, from a convolution over `conv` tokens, or, with neither,
    from the decay alone. `skip` adds D ⊙ x to the output.
    """

    kind: Literal["rotary-ssd"] = "rotary-ssd"
    heads: PositiveInt
    head_dim: PositiveInt
    state: PositiveInt
    rope: Rope | None = Rope()
    conv: int | None = Field(None, ge=2, le=16)
    skip: bool = False

    @property
    def scan_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_width(self) -> int:
        """Channels of x, B and C together."""
        return self.heads * (self.head_dim + 2 * self.state)

    @property
    def projected_width(self) -> int:
        return self.conv_width + self.heads

    def check(self, site: Site) -> None:
        super().check(site)
        if self.rope:
            self.rope.check(self.state)

    def parameter_count(self, site: Site) -> int:
        projections = site.width * (self.projected_width + self.scan_width)
        conv = self.conv_width * (self.conv + 1) if self.conv else 0
        return self.directions * (projections + conv + (2 + self.skip) * self.heads)

    def flops_per_token(self, site: Site, context: int) -> int:
        products = site.width * (self.projected_width + self.scan_width)
        scan = 2 * (self.conv or 0) * self.conv_width + 4 * self.scan_width * self.state
        return self.directions * (2 * products + scan)

    def storage(self, site: Site) -> dict[str, Storage]:
        held: dict[str, Storage] = {"ssm": Slot((self.heads, self.head_dim, self.state), "precise")}
        if self.conv:
            held["conv"] = Slot((self.conv - 1, self.conv_width))
        return held

    def describe(self) -> str:
        notes = [
            f"{self.heads} heads of {self.head_dim}, state {self.state}",
            *["RoPE"] * bool(self.rope),
            *["convolution"] * bool(self.conv),
            *["bidirectional"] * self.bidirectional,
        ]
        return f"ssd ({', '.join(notes)})"
