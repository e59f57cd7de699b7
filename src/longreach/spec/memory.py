"""Spec of the gated memory unit."""

from typing import Literal

from longreach.spec.layer import MixerSpec, Site


class GatedMemory(MixerSpec):
    """Gates the vectors exported as `memory`; `normalized` adds an RMS norm after the gate."""

    kind: Literal["gmu"] = "gmu"
    memory: str
    normalized: bool = False

    def check(self, site: Site) -> None:
        site.memory(self.memory)

    def parameter_count(self, site: Site) -> int:
        return site.memory(self.memory).width * (2 * site.width + self.normalized)

    def flops_per_token(self, site: Site, context: int) -> int:
        return 4 * site.width * site.memory(self.memory).width

    def describe(self) -> str:
        return f"gated memory on {self.memory!r}" + " (normalised)" * self.normalized
