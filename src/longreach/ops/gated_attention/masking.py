"""Which keys a query sees under dynamic mask attention."""

from dataclasses import dataclass

from longreach.errors import LongreachError
from longreach.spec.dynamic_mask import Gating
from longreach.state.step import Step


@dataclass(frozen=True)
class Masking:
    """The fields of `spec.DynamicMaskAttention` that decide how a gate acts."""

    gate: Gating
    window: int | None = None
    keep_window: int | None = None
    keep_own: bool = False

    def own_block(self, step: Step) -> bool:
        """Whether a query sees its block outright, or the block competes for the keep-window."""
        outright = self.keep_window is None or self.keep_own
        if step.two_streams and not outright:
            raise LongreachError("a keep-window needs keep_own: true to train under diffusion")
        return outright
