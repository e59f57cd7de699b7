"""Gating by SiLU, or by a sigmoid."""

from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import fuses_by_hand
from longreach.ops.compiled import loops_suit


def silu_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x ⊙ SiLU(gate), for (T, C) tensors."""
    if loops_suit(x, gate):
        from longreach.ops.gate.cpu import cpu_gate

        return cpu_gate(x, gate)
    if not fuses_by_hand(x):
        return x * F.silu(gate)
    from longreach.ops.gate.kernel import triton_gate

    return triton_gate(x, gate, silu=True)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x ⊙ σ(gate), for (T, C) tensors."""
    if not fuses_by_hand(x):
        return x * gate.sigmoid()
    from longreach.ops.gate.kernel import triton_gate

    return triton_gate(x, gate, silu=False)


def swiglu(gate_and_x: Tensor) -> Tensor:
    """`silu_gate` of a (T, 2C) tensor whose first half is the gate."""
    if loops_suit(gate_and_x):
        from longreach.ops.gate.cpu import cpu_swiglu

        return cpu_swiglu(gate_and_x)
    if not fuses_by_hand(gate_and_x):
        gate, x = gate_and_x.chunk(2, dim=-1)
        return silu_gate(x, gate)
    from longreach.ops.gate.kernel import triton_swiglu

    return triton_swiglu(gate_and_x)


def swiglu_mlp(x: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor | None:
    """`swiglu(x W_inᵀ) W_outᵀ` with its gradients, or None unless one kernel for a product and the
    gate is the faster way."""
    if not fuses_by_hand(x):
        return None
    from longreach.ops.gate.kernel_mlp import GatedMLP, suits

    return GatedMLP.apply(x, w_in, w_out) if suits(x, w_in, w_out) else None
