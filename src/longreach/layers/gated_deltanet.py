"""Gated DeltaNet, whose state is a map from keys to values that each token corrects.

    (r, z, b, a) = W_in u;  (q, k, v) = SiLU(conv(r))         q, k: (T, G, K); v, z: (T, H, V)
    q ← q / (‖q‖ √K);  k ← k / ‖k‖
    β = β_max σ(b);  g = −exp(A_log) softplus(a + dt_bias)    β, g: (T, H)
    Sₜ = exp(gₜ) (I − βₜ kₜ kₜᵀ) Sₜ₋₁ + βₜ kₜ vₜᵀ             S: (H, K, V)
    mₜ = Sₜᵀ qₜ                                               m: (T, H × V)
    out = W_out (RMSNorm(m) ⊙ SiLU(z))                        in Qwen, a head at a time
    out = W_out RMSNorm(m ⊙ SiLU(z))                          in the SambaY paper

m is the memory that a gated memory unit can read.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longreach.layers.base import implements
from longreach.layers.context import Context
from longreach.layers.norm import RMSNorm
from longreach.layers.recurrent import RecurrentMixer, ShortConvolution, initial_dt_bias
from longreach.ops.backend import upcast
from longreach.ops.conv import convolve_in_place
from longreach.ops.norm import l2_norm, norm_then_gate
from longreach.ops.scans.delta import L2_EPS, DeltaRule, deltanet_in_place
from longreach.ops.split import split
from longreach.spec.gated_deltanet import GatedDeltaNet
from longreach.spec.layer import Site
from longreach.state.step import Step


class DeltaScan(nn.Module):
    def __init__(self, spec: GatedDeltaNet, eps: float) -> None:
        super().__init__()
        self.key_heads, self.key_dim, self.value_dim = spec.key_heads, spec.key_dim, spec.value_dim
        self.beta_max, self.gate_first = spec.beta_max, spec.gate_first
        self.projected_sizes = [spec.conv_width, spec.scan_width, spec.heads, spec.heads]
        self.conv_sizes = [*[spec.key_heads * spec.key_dim] * 2, spec.scan_width]
        self.conv = ShortConvolution(spec.conv_width, spec.conv, bias=False)
        self.dt_bias = nn.Parameter(initial_dt_bias(spec.heads))
        self.A_log = nn.Parameter(torch.empty(spec.heads).uniform_(0.01, 16).log())
        self.norm = RMSNorm(spec.norm_width, eps)

    def forward(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        r, z, b, a = split(projected, self.projected_sizes)
        q, k, v = split(self.conv(r, context), self.conv_sizes)
        q = l2_norm(q, self.key_heads, L2_EPS, self.key_dim**-0.5)
        k = l2_norm(k, self.key_heads, L2_EPS)
        g = -upcast(self.A_log).exp() * F.softplus(upcast(a) + self.dt_bias)
        beta = self.beta_max * upcast(b).sigmoid()
        v = v.unflatten(-1, (-1, self.value_dim))
        memory = context.recur(DeltaRule(), "state", q, k, v, g, beta).flatten(1)
        return self.gated(memory, z), memory

    def gated(self, memory: Tensor, z: Tensor) -> Tensor:
        if self.gate_first:
            return self.norm(memory, z)
        return norm_then_gate(memory, self.norm.weight, self.norm.eps, z)


@implements(GatedDeltaNet)
class GatedDeltaNetMixer(RecurrentMixer):
    def __init__(self, spec: GatedDeltaNet, site: Site) -> None:
        super().__init__(spec, site, lambda: DeltaScan(spec, site.norm_eps))

    def step_in_place(
        self, projected: Tensor, held: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensor, Tensor]:
        scan = self.scans[0]
        r, z, b, a = projected.split(scan.projected_sizes, dim=-1)
        qkv = convolve_in_place(r, [s.conv.recurrence() for s in self.scans], held["conv"], step)
        own = [(s.A_log, s.dt_bias, s.norm.weight) for s in self.scans]
        settings = scan.beta_max, None if scan.gate_first else scan.norm.eps
        y, memory = deltanet_in_place(qkv, z, b, a, own, *settings, held["state"], step)
        if y is None:
            gated = [s.gated(memory[:, d], z[:, d]) for d, s in enumerate(self.scans)]
            y = gated[0][:, None] if len(gated) == 1 else torch.stack(gated, 1)
        return y, memory
