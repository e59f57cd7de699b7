"""µP and µP++: how initial weights, multipliers and learning rates follow width w and depth d.

                        sp         mup          mup++
hidden matrices start   N(0, σ²)   U(±fan_in^−½)
all learning rates ×    1          1            √(d₀/d)
hidden matrices' also × 1          w₀/w         w₀/w
logits ×                1          w₀/w         w₀/w
each layer's update ×   1          1            1/√(2d)
query · key ×           1/√h       √128/h       √128/h
weight decay on         all        all          hidden matrices

(w₀, d₀) is the base shape and h the head size. `network.mup` applies the table to the weights.
"""

from math import sqrt
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from longreach.spec.schema import Record

Kind = Literal["sp", "mup", "mup++"]
Role = Literal["hidden", "other"]
"""`hidden` is a matrix whose input grows with the width. `other` is everything else: embeddings,
the head, gains, biases, convolutions, decay rates."""


class Parameterization(Record):
    """The standard parameterisation, µP, or µP++, relative to a base shape (w₀, d₀).

    `base_learning_rate` is a rate tuned at the base shape for batches of 2²¹ tokens.
    `untied_deviation` replaces σ for an embedding that is not the head as well. A kind's name alone
    stands for the whole record.
    """

    kind: Kind = "sp"
    base_width: PositiveInt = 256
    base_depth: PositiveInt = 8
    base_learning_rate: PositiveFloat | None = None
    deviation: PositiveFloat | None = None
    untied_deviation: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"kind": data} if isinstance(data, str) else data

    def initial_deviation(self, width: int) -> float:
        """σ, of embeddings and under `sp` of every matrix, unless `deviation` states it.

        The usual 0.02 dates from a width of 768. A narrower model learns much faster if its
        products keep the size that they have there. Under µP, σ must not follow the width.
        """
        tuned_width = width if self.kind == "sp" else self.base_width
        return self.deviation or 0.02 * sqrt(max(768 / tuned_width, 1))

    def width_multiplier(self, width: int) -> float:
        """Scales the logits, and the learning rate of hidden matrices."""
        return 1.0 if self.kind == "sp" else self.base_width / width

    def residual_multiplier(self, depth: int) -> float:
        """Scales what each layer adds to the residual stream."""
        return 1 / sqrt(2 * depth) if self.kind == "mup++" else 1.0

    def attention_scale(self, head_dim: int) -> float:
        """Scales query-key products."""
        return 1 / sqrt(head_dim) if self.kind == "sp" else sqrt(128) / head_dim

    def learning_rate_multiplier(self, role: Role, width: int, depth: int) -> float:
        """Turns the base learning rate into that of a parameter."""
        by_depth = sqrt(self.base_depth / depth) if self.kind == "mup++" else 1.0
        return by_depth * (self.width_multiplier(width) if role == "hidden" else 1.0)

    def decays(self, role: Role) -> bool:
        """Whether weight decay applies to a parameter."""
        return role == "hidden" or self.kind != "mup++"
