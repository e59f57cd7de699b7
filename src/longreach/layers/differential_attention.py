"""Differential Attention: the difference of two attention maps.

    P_s = softmax(scale · q[2j+s] k[2g+s]ᵀ), s ∈ {0, 1}      q: (R, H, h); k, v: (T, G, h)
    V = concat(v[2g], v[2g+1])                               V: (T, 2h)
    λ = exp(λq1 · λk1) − exp(λq2 · λk2) + λ₀                 λq1, λk1, λq2, λk2: (h,)
    out_j = (1 − λ₀) RMSNorm((P₀ − λ P₁) V)                  out: (R, H/2, 2h)

Adjacent heads pair up, and query pair j reads key-value pair g = ⌊j / (H/G)⌋. In block i of the
stack, counted from 0, λ₀ = 0.8 − 0.6 exp(−0.3 i).

With the queries ordered by the key head that they read, both maps are one grouped attention call
on G key heads and G/2 value heads of twice the width.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from longreach.layers.norm import RMSNorm
from longreach.ops.attention import KeyValues
from longreach.ops.norm import normed_difference

_NORM_EPS = 1e-5  # The paper's, whatever the model's other norms use.


class Differential(nn.Module):
    def __init__(self, head_dim: int, index: int) -> None:
        super().__init__()
        self.lambda_init = 0.8 - 0.6 * math.exp(-0.3 * index)
        self.lambda_q = nn.Parameter(0.1 * torch.randn(2, head_dim))
        self.lambda_k = nn.Parameter(0.1 * torch.randn(2, head_dim))
        self.norm = RMSNorm(2 * head_dim, _NORM_EPS)

    def forward(
        self, q: Tensor, source: KeyValues, attend: Callable[[Tensor, KeyValues], Tensor]
    ) -> Tensor:
        """q is (R, H, h); returns (R, H/2, 2h)."""
        pairs = source.keys.shape[1] // 2
        by_key_head = q.unflatten(1, (pairs, -1, 2)).transpose(2, 3).flatten(1, 3)
        values = source.values.unflatten(1, (pairs, 2)).flatten(2)
        maps = attend(by_key_head, replace(source, values=values)).unflatten(1, (pairs, 2, -1))
        return normed_difference(
            maps, self.lambda_q, self.lambda_k, self.lambda_init, self.norm.weight, self.norm.eps
        )
