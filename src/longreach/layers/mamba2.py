"""Mamba-2, whose scan is the state-space dual (SSD).

    (z, r, δ) = W_in u;  (x, B, C) = SiLU(conv(r))    x: (T, H, P); B, C: (T, G, N)
    Δ = softplus(δ + b);  A = −exp(A_log)             Δ: (T, H); A: (H,)
    Sₜ = exp(Δₜ A) Sₜ₋₁ + Δₜ xₜ Bₜᵀ                   S: (H, P, N)
    mₜ = Sₜ Cₜ + D xₜ                                 m: (T, H × P)
    out = W_out RMSNorm(m ⊙ SiLU(z))

m is the memory that a gated memory unit can read: it has the skip term, but no gate or norm.
Falcon-H1 may have RMSNorm(m) ⊙ SiLU(z) instead, or no norm.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from longreach.layers.base import implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear
from longreach.layers.norm import RMSNorm
from longreach.layers.recurrent import RecurrentMixer, ShortConvolution, initial_dt_bias
from longreach.ops.backend import upcast
from longreach.ops.gate import silu_gate
from longreach.ops.scans.ssd import SSD, mamba2_in_place
from longreach.ops.split import split
from longreach.spec.layer import Site
from longreach.spec.mamba import Mamba2
from longreach.state.step import Step


class Mamba2Scan(nn.Module):
    def __init__(self, spec: Mamba2, eps: float) -> None:
        super().__init__()
        self.heads, self.groups = spec.heads, spec.groups
        self.limits = (spec.dt_min, spec.dt_max or math.inf)
        self.projected_sizes = [spec.scan_width, spec.conv_width, spec.heads]
        self.conv_sizes = [spec.scan_width, spec.groups * spec.state, spec.groups * spec.state]
        self.conv = ShortConvolution(spec.conv_width, spec.conv, bias=spec.conv_bias)
        self.dt_bias = nn.Parameter(initial_dt_bias(spec.heads))
        self.A_log = nn.Parameter(torch.empty(spec.heads).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(spec.heads))
        self.gates_first = spec.norm == "after_gate"
        groups = spec.groups if spec.norm_per_group else 1
        self.norm = RMSNorm(spec.scan_width, eps, groups) if spec.norm else nn.Identity()

    def forward(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        z, r, delta = split(projected, self.projected_sizes)
        x, B, C = split(self.conv(r, context), self.conv_sizes)
        x = x.unflatten(-1, (self.heads, -1))
        B, C = (t.unflatten(-1, (self.groups, -1)) for t in (B, C))
        A = -upcast(self.A_log).exp()
        scan = SSD(A, self.D, softplus=True, dt_bias=self.dt_bias)
        if self.limits != (0, math.inf):
            scan, delta = SSD(A, self.D), scan.steps(upcast(delta)).clamp(*self.limits)
        memory = context.recur(scan, "ssm", x, delta, B, C).flatten(1)
        return self.gate(memory, z), memory

    def gate(self, memory: Tensor, z: Tensor) -> Tensor:
        return self.norm(memory, z) if self.gates_first else silu_gate(self.norm(memory), z)


@implements(Mamba2)
class Mamba2Mixer(RecurrentMixer):
    def __init__(self, spec: Mamba2, site: Site) -> None:
        super().__init__(spec, site, lambda: Mamba2Scan(spec, site.norm_eps), spec.bias)
        if spec.has_out_bias != spec.bias:
            self.out_proj = Linear(self.out_proj.in_features, site.width, spec.has_out_bias)

    def step_in_place(
        self, projected: Tensor, held: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensor, Tensor]:
        first, width = self.scans[0], self.scans[0].projected_sizes[0]
        convolutions = [s.conv.recurrence() for s in self.scans]
        if first.gates_first:
            gains, norm = [s.norm.weight for s in self.scans], (first.norm.groups, first.norm.eps)
        else:  # Only the memory is of use.
            gains, norm = [projected.new_ones(width)] * len(self.scans), (1, 1.0)
        own = [(s.dt_bias, s.A_log, s.D, g) for s, g in zip(self.scans, gains, strict=True)]
        y, memory = mamba2_in_place(
            projected, convolutions, own, first.limits, *norm, held["conv"], held["ssm"], step
        )
        if not first.gates_first:
            z = projected[..., :width]
            y = torch.stack([s.gate(memory[:, d], z[:, d]) for d, s in enumerate(self.scans)], 1)
        return y, memory
