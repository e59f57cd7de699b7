"""Normalisation, with the residual sum, the gate or the difference that comes before it.

Statistics and the residual stream are at least fp32. Each function ends with its reference.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, fuses_by_hand, pick, upcast
from longreach.ops.compiled import loops_suit
from longreach.ops.gate import silu_gate


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    multiplier: float,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    rho: Tensor | None = None,
    writable: bool = False,
) -> tuple[Tensor, Tensor]:
    """r = residual + multiplier · update, for (T, width) tensors. Returns norm(r) and ρ ⊙ r.

    With a bias the norm is LayerNorm, and RMSNorm without. ρ is (width,), or None for 1. Unless
    norm(r) is `writable`, the gradient may need it unchanged.
    """
    if loops_suit(residual, update, weight, bias):
        from longreach.ops.norm.cpu import cpu_add_norm

        normed, residual = cpu_add_norm(residual, update, multiplier, weight, bias, eps)
        return normed, residual if rho is None else residual * rho
    if fuses_by_hand(residual):
        from longreach.ops.norm.kernel import triton_add_norm

        return triton_add_norm(residual, update, multiplier, weight, bias, eps, rho, writable)
    if update is not None:
        residual = torch.add(residual, update, alpha=multiplier)
    if bias is None:
        normed = F.rms_norm(residual, weight.shape, upcast(weight), eps)
    else:
        normed = F.layer_norm(residual, weight.shape, upcast(weight), upcast(bias), eps)
    return normed.to(compute_dtype(weight)), residual if rho is None else residual * rho


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None, groups: int = 1
) -> Tensor:
    """RMSNorm(x ⊙ SiLU(gate)) over each of `groups` equal runs of the last axis."""
    if loops_suit(x, weight, gate):
        from longreach.ops.norm.cpu import cpu_rms_norm

        return cpu_rms_norm(x, weight, eps, gate, groups)
    if fuses_by_hand(x):
        from longreach.ops.norm.kernel import triton_rms_norm

        return triton_rms_norm(x, weight, eps, gate, groups)
    wide = upcast(x) if gate is None else upcast(x) * F.silu(upcast(gate))
    grouped = wide.unflatten(-1, (groups, -1))
    return (F.rms_norm(grouped, grouped.shape[-1:], eps=eps).flatten(-2) * weight).to(x.dtype)


def norm_then_gate(x: Tensor, weight: Tensor, eps: float, gate: Tensor) -> Tensor:
    """RMSNorm(x) ⊙ SiLU(gate) in each head of (T, heads × width), all with one gain (width,)."""
    if fuses_by_hand(x):
        from longreach.ops.norm.kernel import triton_rms_norm

        return triton_rms_norm(x, weight, eps, gate, x.shape[1] // len(weight), late=True)
    return silu_gate(rms_norm(x.reshape(-1, len(weight)), weight, eps).view(x.shape), gate)


def l2_norm(x: Tensor, heads: int, eps: float, scale: float = 1.0) -> Tensor:
    """scale · x / √(Σx² + eps) in each head of (T, heads × width), as (T, heads, width)."""
    width = x.shape[1] // heads
    gain, eps = scale * width**-0.5, eps / width
    if fuses_by_hand(x):
        from longreach.ops.norm.kernel import triton_rms_norm

        normed = triton_rms_norm(x, None, eps, None, heads, gain=gain)
    else:
        gains = x.new_full(x.shape[1:], gain, dtype=torch.promote_types(x.dtype, torch.float32))
        normed = rms_norm(x, gains, eps, None, heads)
    return normed.unflatten(1, (heads, width))


def normed_difference(
    maps: Tensor, lambda_q: Tensor, lambda_k: Tensor, lambda_init: float, gain: Tensor, eps: float
) -> Tensor:
    """(1 − λ₀) RMSNorm(first − λ second), with λ as in `layers.attention.Differential`.

    `maps` is (R, G, 2, n, w), λq and λk are (2, w / 2), and the result is (R, G × n, w).
    """
    if pick(maps) == "triton" and not torch.is_grad_enabled():
        from longreach.ops.norm.kernel import triton_difference

        return triton_difference(maps.contiguous(), lambda_q, lambda_k, lambda_init, gain, eps)
    first, second = upcast(maps).unbind(2)
    terms = (upcast(lambda_q) * lambda_k).sum(-1).exp()
    difference = (first - (terms[0] - terms[1] + lambda_init) * second).flatten(1, 2)
    return ((1 - lambda_init) * rms_norm(difference, gain, eps)).to(maps.dtype)
