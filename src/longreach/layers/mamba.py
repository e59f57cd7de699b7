"""Mamba-1.

(u, z) = W_in x;  u ← SiLU(conv(u))          u, z: (T, inner)
(δ, B, C) = W_x u;  Δ = softplus(W_Δ δ + b)  δ: (T, rank); B, C: (T, state)
Sₜ = exp(Δₜ A) ⊙ Sₜ₋₁ + (Δₜ ⊙ uₜ) Bₜᵀ        A = −exp(A_log): (inner, state)
mₜ = Sₜ Cₜ + D ⊙ uₜ                          the memory
out = W_out (m ⊙ SiLU(z))
"""

import torch
from torch import Tensor, nn

from longreach.layers.base import implements
from longreach.layers.context import Context
from longreach.layers.norm import RMSNorm
from longreach.layers.recurrence import SelectiveScan
from longreach.layers.recurrent import RecurrentMixer, ShortConvolution, initial_dt_bias
from longreach.ops.backend import precise
from longreach.ops.gate import silu_gate
from longreach.spec.layer import Site
from longreach.spec.mamba import Mamba


class MambaScan(nn.Module):
    def __init__(self, spec: Mamba, eps: float) -> None:
        super().__init__()
        self.sizes = [spec.rank, spec.state, spec.state]
        self.conv = ShortConvolution(spec.inner, spec.conv, spec.conv_bias)
        self.x_proj = nn.Linear(spec.inner, sum(self.sizes), bias=False)
        self.norms = (
            nn.ModuleList(RMSNorm(n, eps) for n in self.sizes) if spec.inner_norms else None
        )
        self.dt_proj = nn.Linear(spec.rank, spec.inner, bias=False)
        self.dt_bias = nn.Parameter(initial_dt_bias(spec.inner))
        self.A_log = nn.Parameter(torch.arange(1.0, spec.state + 1).log().repeat(spec.inner, 1))
        self.D = nn.Parameter(torch.ones(spec.inner))

    def forward(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        u, z = projected.chunk(2, dim=-1)
        u = self.conv(u, context)
        delta, B, C = self.x_proj(u).split(self.sizes, dim=-1)
        if self.norms is not None:
            delta, B, C = (norm(t) for norm, t in zip(self.norms, (delta, B, C), strict=True))
        scan = SelectiveScan(-precise(self.A_log).exp(), self.D, self.dt_bias)
        memory = context.recur(scan, "ssm", u, self.dt_proj(delta), B, C)
        return silu_gate(memory, z), memory


@implements(Mamba)
class MambaMixer(RecurrentMixer):
    def __init__(self, spec: Mamba, site: Site) -> None:
        super().__init__(
            spec, site, spec.projected_width, lambda: MambaScan(spec, site.norm_eps), spec.bias
        )
