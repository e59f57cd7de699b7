"""How initial weights, multipliers and learning rates follow a model's width and depth."""

from math import sqrt
from typing import Literal

from pydantic import PositiveInt

from longreach.spec.schema import Record


class Parameterization(Record):
    """The standard parameterisation, µP, or µP++, relative to a base shape."""

    kind: Literal["sp", "mup", "mup++"] = "sp"
    base_width: PositiveInt = 2048
    base_depth: PositiveInt = 16

    def width_multiplier(self, width: int) -> float:
        """Scales the logits, and the learning rate of hidden matrices."""
        return 1.0 if self.kind == "sp" else self.base_width / width

    def residual_multiplier(self, depth: int) -> float:
        """Scales what each layer adds to the residual stream."""
        return 1 / sqrt(2 * depth) if self.kind == "mup++" else 1.0

    def attention_scale(self, head_dim: int) -> float:
        """Scales query-key products."""
        return 1 / sqrt(head_dim) if self.kind == "sp" else sqrt(128) / head_dim
