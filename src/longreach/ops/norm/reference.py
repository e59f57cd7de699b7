"""The norms in plain torch. Statistics and the residual stream are at least fp32."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, upcast


def reference_add_norm(
    residual: Tensor,
    update: Tensor | None,
    multiplier: float,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    if update is not None:
        residual = torch.add(residual, update, alpha=multiplier)
    if bias is None:
        normed = F.rms_norm(residual, weight.shape, upcast(weight), eps)
    else:
        normed = F.layer_norm(residual, weight.shape, upcast(weight), upcast(bias), eps)
    return normed.to(compute_dtype(weight)), residual


def reference_rms_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None, groups: int = 1
) -> Tensor:
    wide = upcast(x) if gate is None else upcast(x) * F.silu(upcast(gate))
    grouped = wide.unflatten(-1, (groups, -1))
    return (F.rms_norm(grouped, grouped.shape[-1:], eps=eps).flatten(-2) * weight).to(x.dtype)
