"""Specs of the state-space mixers: Mamba-1, Mamba-2 and Cheems's rotary SSD."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from longreach.spec.layer import ScanSpec, Site, Slot, Storage
from longreach.spec.rope import Rope
from longreach.spec.schema import MisplacedError


class MambaBase(ScanSpec):
    """What both Mambas have: a short causal convolution, and optional biases."""

    conv: int = Field(4, ge=2, le=16)
    conv_bias: bool = True
    bias: bool = False


class Mamba(MambaBase):
    """Mamba-1. `inner_norms` normalises Δ, B and C, as Jamba does. Falcon-Mamba's norms have no
    `inner_gains`, and an `inner_eps` in place of the model's ε."""

    kind: Literal["mamba"] = "mamba"
    inner: PositiveInt
    rank: PositiveInt
    state: PositiveInt = 16
    inner_norms: bool = False
    inner_gains: bool = True
    inner_eps: PositiveFloat | None = None

    @property
    def projected_width(self) -> int:
        return 2 * self.inner

    @property
    def scan_width(self) -> int:
        return self.inner

    def parameter_count(self, site: Site) -> int:
        selection = self.rank + 2 * self.state
        per_channel = self.conv + self.conv_bias + selection + self.rank + self.state + 2
        scan = self.inner * per_channel + self.inner_norms * self.inner_gains * selection
        return self.projection_count(site, self.bias) + self.directions * scan

    def flops_per_token(self, site: Site, context: int) -> int:
        products = 3 * site.width + self.conv + 2 * self.rank + 2 * self.state
        return self.directions * self.inner * (2 * products + 4 * self.state)

    def storage(self, site: Site) -> dict[str, Storage]:
        return {
            "conv": Slot((self.conv - 1, self.inner)),
            "ssm": Slot((self.inner, self.state), "precise"),
        }

    def describe(self) -> str:
        both = ", bidirectional" * self.bidirectional
        return f"mamba ({self.inner} channels, state {self.state}{both})"


class Mamba2(MambaBase):
    """Mamba-2. The heads of each of `groups` share B and C. Δ is clamped to [dt_min, dt_max].

    The gated norm spans each group's channels, or all of them if `norm_per_group` is off. `norm`
    puts it after the gate, before it, or nowhere. `bias` is for both projections, unless `out_bias`
    is stated.
    """

    kind: Literal["mamba2"] = "mamba2"
    heads: PositiveInt
    head_dim: PositiveInt = 64
    state: PositiveInt = 128
    groups: PositiveInt = 1
    norm_per_group: bool = True
    dt_min: NonNegativeFloat = 0.0
    dt_max: PositiveFloat | None = None
    norm: Literal["after_gate", "before_gate"] | None = "after_gate"
    out_bias: bool | None = None

    @property
    def has_out_bias(self) -> bool:
        return self.bias if self.out_bias is None else self.out_bias

    @property
    def scan_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_width(self) -> int:
        return self.scan_width + 2 * self.groups * self.state

    @property
    def projected_width(self) -> int:
        return self.scan_width + self.conv_width + self.heads

    def check(self, site: Site) -> None:
        super().check(site)
        if self.heads % self.groups:
            raise MisplacedError(
                ["groups"], f"{self.heads} heads do not split into {self.groups} groups"
            )
        if self.dt_max is not None and self.dt_max < self.dt_min:
            raise MisplacedError(["dt_max"], f"is below dt_min, {self.dt_min}")

    def parameter_count(self, site: Site) -> int:
        scan = self.conv_width * (self.conv + self.conv_bias) + 3 * self.heads
        scan += self.bias * self.projected_width + bool(self.norm) * self.scan_width
        return self.projection_count(site) + self.directions * scan + self.has_out_bias * site.width

    def flops_per_token(self, site: Site, context: int) -> int:
        scan = 2 * self.conv * self.conv_width + 2 * self.scan_width * self.state
        return 2 * self.projection_count(site) + self.directions * scan

    def storage(self, site: Site) -> dict[str, Storage]:
        return {
            "conv": Slot((self.conv - 1, self.conv_width)),
            "ssm": Slot((self.heads, self.head_dim, self.state), "precise"),
        }

    def describe(self) -> str:
        both = ", bidirectional" * self.bidirectional
        return f"mamba2 ({self.heads} heads of {self.head_dim}, state {self.state}{both})"


class RotarySSD(ScanSpec):
    """SSD with a B and a C for each head.

    Position comes from `rope` on B and C, from a convolution over `conv` tokens, or, with neither,
    from the decay alone. `skip` adds D ⊙ x to the output. Cheems has none of the rest, which lets
    the layer start from attention's weights: a convolution without its SiLU, an RMSNorm on each
    head of B and C, and a gate on the output.
    """

    kind: Literal["rotary-ssd"] = "rotary-ssd"
    heads: PositiveInt
    head_dim: PositiveInt
    state: PositiveInt
    rope: Rope | None = Rope()
    conv: int | None = Field(None, ge=2, le=16)
    skip: bool = False
    conv_activation: Literal["silu"] | None = "silu"
    qk_norm: bool = False
    output_gate: bool = False

    @property
    def scan_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_width(self) -> int:
        """Channels of x, B and C together."""
        return self.heads * (self.head_dim + 2 * self.state)

    @property
    def projected_width(self) -> int:
        return self.conv_width + self.output_gate * self.scan_width + self.heads

    def check(self, site: Site) -> None:
        super().check(site)
        if self.rope:
            self.rope.check(self.state)

    def parameter_count(self, site: Site) -> int:
        conv = self.conv_width * (self.conv + 1) if self.conv else 0
        vectors = self.heads * (2 * self.qk_norm * self.state + self.output_gate * self.head_dim)
        scan = conv + vectors + (2 + self.skip) * self.heads
        return self.projection_count(site) + self.directions * scan

    def flops_per_token(self, site: Site, context: int) -> int:
        scan = 2 * (self.conv or 0) * self.conv_width + 4 * self.scan_width * self.state
        return 2 * self.projection_count(site) + self.directions * scan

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
            *["QK norm"] * self.qk_norm,
            *["output gate"] * self.output_gate,
            *["bidirectional"] * self.bidirectional,
        ]
        return f"ssd ({', '.join(notes)})"
