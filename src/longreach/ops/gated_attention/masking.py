"""Which keys a query sees under dynamic mask attention."""

from dataclasses import dataclass

from longreach.errors import LongreachError
from longreach.ops.attention.visibility import Visibility, visibility
from longreach.spec.dynamic_mask import Gating
from longreach.state.step import Rows, Step


@dataclass(frozen=True)
class Masking:
    """The fields of `spec.DynamicMaskAttention` that decide how a gate acts."""

    gate: Gating
    window: int | None = None
    keep_window: int | None = None
    keep_own: bool = False

    def visibility(self, step: Step, rows: Rows | None) -> Visibility:
        """The keys `first:last` compete for the keep-window, and `start:end` are seen outright."""
        seen = visibility(step, rows, self.window)
        if self.keep_window is None or self.keep_own:
            return seen
        if step.two_streams:
            raise LongreachError("a keep-window needs keep_own: true to train under diffusion")
        return Visibility(seen.first, seen.end, seen.end, seen.end)
