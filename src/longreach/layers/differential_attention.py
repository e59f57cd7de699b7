"""Differential Attention.

Adjacent heads pair up. Query pair j reads key-value pair g = ⌊j / (H/G)⌋:

    P_s = softmax(q[2j+s] · k[2g+s]ᵀ · scale), s ∈ {0, 1};  V = concat(v[2g], v[2g+1])
    λ = exp(λq1 · λk1) − exp(λq2 · λk2) + λ₀
    out_j = (1 − λ₀) RMSNorm((P₀ − λ P₁) V)

With the queries ordered by the key head that they read, both maps are one grouped attention call
on G key heads and G/2 value heads of twice the width.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from longreach.layers.norm import RMSNorm
from longreach.ops.attention import KeyValues
from longreach.ops.differential import normed_difference

_NORM_EPS = 1e-5  # The paper's, whatever the model's other norms use.


class Differential(nn.Module):
    def __init__(self, head_dim: int, lambda_init: float) -> None:
        super().__init__()
        self.lambda_init = lambda_init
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
