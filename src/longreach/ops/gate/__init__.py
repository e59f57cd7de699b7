"""Gating by SiLU."""

from torch import Tensor
from torch.nn import functional as F


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x ⊙ SiLU(gate), for (T, C) tensors."""
    return x * F.silu(gate)


def swiglu(gate_and_x: Tensor) -> Tensor:
    """`silu_gate` of a (T, 2C) tensor whose first half is the gate."""
    gate, x = gate_and_x.chunk(2, dim=-1)
    return silu_gate(x, gate)
