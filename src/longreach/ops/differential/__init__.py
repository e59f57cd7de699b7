"""What differential attention does with the outputs of its two softmax maps.

out = (1 − λ₀) RMSNorm(first − λ second),    λ = exp(λq₁ · λk₁) − exp(λq₂ · λk₂) + λ₀
"""

import torch
from torch import Tensor

from longreach.ops.backend import pick, upcast
from longreach.ops.norm import rms_norm


def normed_difference(
    maps: Tensor, lambda_q: Tensor, lambda_k: Tensor, lambda_init: float, gain: Tensor, eps: float
) -> Tensor:
    """`maps` is (R, G, 2, n, w), λq and λk are (2, w / 2), and the result is (R, G × n, w)."""
    if pick(maps) == "triton" and not torch.is_grad_enabled():
        from longreach.ops.differential.kernel import triton_difference

        return triton_difference(maps.contiguous(), lambda_q, lambda_k, lambda_init, gain, eps)
    first, second = upcast(maps).unbind(2)
    terms = (upcast(lambda_q) * lambda_k).sum(-1).exp()
    difference = (first - (terms[0] - terms[1] + lambda_init) * second).flatten(1, 2)
    return ((1 - lambda_init) * rms_norm(difference, gain, eps)).to(maps.dtype)
