"""Spec of LFM2's mixer."""

from typing import Literal

from pydantic import Field, PositiveInt

from longreach.spec.layer import ScanSpec, Site, Slot, Storage


class GatedConvolution(ScanSpec):
    """A convolution over `conv` tokens between two linear gates. It and both projections have a
    `bias`, or none has."""

    kind: Literal["gated-conv"] = "gated-conv"
    inner: PositiveInt
    conv: int = Field(3, ge=2, le=16)
    bias: bool = False

    @property
    def projected_width(self) -> int:
        return 3 * self.inner

    @property
    def scan_width(self) -> int:
        return self.inner

    def parameter_count(self, site: Site) -> int:
        taps = self.directions * self.inner * (self.conv + self.bias)
        return self.projection_count(site, self.bias) + taps

    def storage(self, site: Site) -> dict[str, Storage]:
        return {"conv": Slot((self.conv - 1, self.inner))}

    def describe(self) -> str:
        both = ", bidirectional" * self.bidirectional
        return f"gated convolution ({self.inner} channels, {self.conv} taps{both})"
