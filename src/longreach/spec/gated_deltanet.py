"""Spec of Gated DeltaNet."""

from typing import Literal

from pydantic import Field, PositiveInt

from longreach.spec.layer import ScanSpec, Site, Slot, Storage
from longreach.spec.schema import MisplacedError


class GatedDeltaNet(ScanSpec):
    """Consecutive `heads` of values share each of the `key_heads` of queries and keys.

    The write strength β is at most `beta_max`; above 1, a write can flip what its key recalled.
    Each head is normalised and then gated, as in Qwen. With `gate_first`, as in the SambaY paper,
    the gate comes first and the norm spans all heads.
    """

    kind: Literal["gated-deltanet"] = "gated-deltanet"
    heads: PositiveInt
    key_heads: PositiveInt
    key_dim: int = Field(128, ge=1, le=256)
    value_dim: PositiveInt = 128
    conv: int = Field(4, ge=2, le=16)
    beta_max: float = Field(1.0, gt=0, le=2)
    gate_first: bool = False

    @property
    def scan_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def conv_width(self) -> int:
        """Channels of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.scan_width

    @property
    def projected_width(self) -> int:
        return self.conv_width + self.scan_width + 2 * self.heads

    @property
    def norm_width(self) -> int:
        return self.scan_width if self.gate_first else self.value_dim

    def check(self, site: Site) -> None:
        super().check(site)
        if self.heads % self.key_heads:
            raise MisplacedError(
                ["heads"], f"{self.heads} value heads do not split over {self.key_heads} key heads"
            )

    def parameter_count(self, site: Site) -> int:
        scan = self.conv * self.conv_width + 2 * self.heads + self.norm_width
        return self.projection_count(site) + self.directions * scan

    def flops_per_token(self, site: Site, context: int) -> int:
        scan = 2 * self.conv * self.conv_width + 6 * self.scan_width * self.key_dim
        return 2 * self.projection_count(site) + self.directions * scan

    def storage(self, site: Site) -> dict[str, Storage]:
        return {
            "conv": Slot((self.conv - 1, self.conv_width)),
            "state": Slot((self.heads, self.key_dim, self.value_dim), "precise"),
        }

    def describe(self) -> str:
        heads = f"{self.heads}/{self.key_heads} heads of {self.key_dim} × {self.value_dim}"
        return f"gated deltanet ({heads}{', bidirectional' * self.bidirectional})"
