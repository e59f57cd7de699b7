"""Normalisation, with the residual sum or the gate that comes before it."""

from torch import Tensor

from longreach.ops.backend import fuses_by_hand
from longreach.ops.compiled import loops_suit
from longreach.ops.norm.reference import reference_add_norm, reference_rms_norm


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    multiplier: float,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """r = residual + multiplier · update, for (T, width) tensors. Returns norm(r) and r.

    With a bias the norm is LayerNorm, and RMSNorm without.
    """
    if loops_suit(residual, update, weight, bias):
        from longreach.ops.norm.cpu import cpu_add_norm

        return cpu_add_norm(residual, update, multiplier, weight, bias, eps)
    if not fuses_by_hand(residual):
        return reference_add_norm(residual, update, multiplier, weight, bias, eps)
    from longreach.ops.norm.kernel import triton_add_norm

    return triton_add_norm(residual, update, multiplier, weight, bias, eps)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None, groups: int = 1
) -> Tensor:
    """RMSNorm(x ⊙ SiLU(gate)) over each of `groups` equal runs of the last axis."""
    if loops_suit(x, weight, gate):
        from longreach.ops.norm.cpu import cpu_rms_norm

        return cpu_rms_norm(x, weight, eps, gate, groups)
    if not fuses_by_hand(x):
        return reference_rms_norm(x, weight, eps, gate, groups)
    from longreach.ops.norm.kernel import triton_rms_norm

    return triton_rms_norm(x, weight, eps, gate, groups)
