"""Rotary position encoding."""

from functools import cache

import torch
from torch import Tensor

from longreach.ops.backend import fuses_by_hand
from longreach.ops.compiled import loops_suit
from longreach.spec.rope import DynamicScaling, Rope
from longreach.state.step import Rows, Step


@cache
def _frequencies(rope: Rope, head_dim: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(rope.frequencies(head_dim), dtype=torch.float64, device=device)


class Rotary:
    """Turns heads of `head_dim` channels by their tokens' positions."""

    def __init__(self, rope: Rope, head_dim: int) -> None:
        self.rope, self.head_dim = rope, head_dim
        self._key = f"rotation {rope!r} {head_dim}"

    def table(self, step: Step, dtype: torch.dtype) -> Tensor:
        """Each token's cosines and sines, (T, 2, pairs), in at least fp32.

        Angles are float64: in fp32 they would be off by 0.02 radians at position 256k.
        """
        double = dtype == torch.float64

        def compute() -> Tensor:
            frequencies = _frequencies(self.rope, self.head_dim, step.positions.device)
            if isinstance(scaling := self.rope.scaling, DynamicScaling):
                beyond = (step.positions.double() + 1) / scaling.context - 1
                growth = 1 + scaling.factor * beyond.clamp(min=0)
                powers = torch.linspace(
                    0, -1, len(frequencies), dtype=torch.float64, device=growth.device
                )
                frequencies = frequencies * growth[:, None] ** powers
            angles = step.positions[:, None] * frequencies
            table = torch.stack([angles.cos(), angles.sin()], dim=1)
            if self.rope.amplitude != 1:
                table = table * self.rope.amplitude
            return table if double else table.float()

        return step.derive((self._key, double), compute)

    def __call__(self, x: Tensor, step: Step, rows: Rows | None = None) -> Tensor:
        """x is (T, heads, head_dim), or has only `rows` of the step's tokens."""
        table = self.table(step, x.dtype)
        table = table if rows is None else table[rows.index]
        if fuses_by_hand(x):
            from longreach.ops.rope.kernel import triton_turn

            return triton_turn(x, table)
        if not torch.is_grad_enabled() and loops_suit(x, table):
            from longreach.ops.rope.cpu import cpu_turn

            return cpu_turn(x, table)
        cos, sin = table[:, None].unbind(2)
        pairs = cos.shape[-1]
        first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        turned = [first * cos - second * sin, second * cos + first * sin]
        return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)
