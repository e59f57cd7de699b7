"""Spec of the gated memory unit."""

from typing import Literal

from pydantic import PositiveInt

from longreach.spec.layer import MixerSpec, Site
from longreach.spec.schema import MisplacedError


class GatedMemory(MixerSpec):
    """Gates the vectors exported as `memory`; `normalized` adds an RMS norm after the gate.

    The unit is as wide as its memory. A `width`, if stated, is checked against that.
    """

    kind: Literal["gmu"] = "gmu"
    memory: str
    normalized: bool = False
    width: PositiveInt | None = None

    def check(self, site: Site) -> None:
        exported = site.memory(self.memory).width
        if self.width not in (None, exported):
            raise MisplacedError(
                ["width"], f"is {self.width}, but {self.memory!r} is {exported} wide"
            )

    def parameter_count(self, site: Site) -> int:
        return site.memory(self.memory).width * (2 * site.width + self.normalized)

    def flops_per_token(self, site: Site, context: int) -> int:
        return 4 * site.width * site.memory(self.memory).width

    def describe(self) -> str:
        return f"gated memory on {self.memory!r}" + " (normalised)" * self.normalized
