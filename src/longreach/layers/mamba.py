"""Mamba-1, the selective state-space mixer.

    (u, z) = W_in x;  u ← SiLU(conv(u))           u, z: (T, inner)
    (δ, B, C) = W_x u;  Δ = softplus(W_Δ δ + b)   δ: (T, rank); B, C: (T, state)
    Sₜ = exp(Δₜ A) ⊙ Sₜ₋₁ + (Δₜ ⊙ uₜ) Bₜᵀ         A = −exp(A_log): (inner, state)
    mₜ = Sₜ Cₜ + D ⊙ uₜ                           m: (T, inner)
    out = W_out (m ⊙ SiLU(z))

m is the memory that a gated memory unit can read: it has the skip term, but not the gate.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longreach.layers.base import implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear, beside
from longreach.layers.norm import RMSNorm
from longreach.layers.recurrent import RecurrentMixer, ShortConvolution, initial_dt_bias
from longreach.ops.backend import upcast
from longreach.ops.conv import convolve_in_place
from longreach.ops.gate import silu_gate
from longreach.ops.scans.selective import SelectiveScan, mamba_in_place
from longreach.ops.split import halves
from longreach.spec.layer import Site
from longreach.spec.mamba import Mamba
from longreach.state.step import Step


class GainlessNorm(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.eps).to(x.dtype)


class MambaScan(nn.Module):
    def __init__(self, spec: Mamba, eps: float) -> None:
        super().__init__()
        self.sizes, self.exports = [spec.rank, spec.state, spec.state], bool(spec.export_memory)
        self.conv = ShortConvolution(spec.inner, spec.conv, bias=spec.conv_bias)
        self.x_proj = Linear(spec.inner, sum(self.sizes), bias=False)
        norms = (RMSNorm(n, eps) if spec.inner_gains else GainlessNorm(eps) for n in self.sizes)
        self.norms = nn.ModuleList(norms) if spec.inner_norms else None
        self.dt_proj = Linear(spec.rank, spec.inner, bias=False)
        self.dt_bias = nn.Parameter(initial_dt_bias(spec.inner))
        self.A_log = nn.Parameter(torch.arange(1.0, spec.state + 1).log().repeat(spec.inner, 1))
        self.D = nn.Parameter(torch.ones(spec.inner))

    def forward(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        u, z = halves(projected)
        selected, u = beside(self.x_proj, self.conv(u, context))
        scan = SelectiveScan(-upcast(self.A_log).exp(), self.D, softplus=True, dt_bias=self.dt_bias)
        if not self.exports:
            return context.recur(scan, "ssm", u, *self.select(selected), z), None
        memory = context.recur(scan, "ssm", u, *self.select(selected))
        return silu_gate(memory, z), memory

    def select(self, selected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """W_Δ δ, B and C, from W_x u."""
        delta, B, C = selected.contiguous().split(self.sizes, dim=-1)
        if self.norms is not None:
            delta, B, C = (norm(t) for norm, t in zip(self.norms, (delta, B, C), strict=True))
        return self.dt_proj(delta).contiguous(), B, C


@implements(Mamba)
class MambaMixer(RecurrentMixer):
    def __init__(self, spec: Mamba, site: Site) -> None:
        eps = spec.inner_eps or site.norm_eps
        super().__init__(spec, site, lambda: MambaScan(spec, eps), spec.bias)

    def step_in_place(
        self, projected: Tensor, held: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensor, Tensor]:
        u, z = projected.chunk(2, dim=-1)
        u = convolve_in_place(u, [s.conv.recurrence() for s in self.scans], held["conv"], step)
        own = [
            (*s.select(s.x_proj(u[:, d])), s.dt_bias, s.A_log, s.D)
            for d, s in enumerate(self.scans)
        ]
        return mamba_in_place(u, z, own, held["ssm"], step)
