"""Cheems's SSD, which takes its positions from RoPE where Mamba-2 has a convolution.

    (x, B, C, δ) = W_in u                       x: (T, H, P); B, C: (T, H, N)
    Δ = softplus(δ + b);  A = −exp(A_log)       Δ: (T, H); A: (H,)
    Sₜ = exp(Δₜ A) Sₜ₋₁ + Δₜ xₜ (Rₜ Bₜ)ᵀ         Rₜ: the rotation of position t
    out = W_out Sₜ (Rₜ Cₜ)

Token j reaches token i through Cᵢᵀ Rⱼ₋ᵢ Bⱼ, so only distances matter. A is negative by
construction: with the positive A of the authors' model, the state overflows within 128 tokens.

Options: B and C are normalised before they turn, and the output is gated by SiLU(z + b), with z
from W_in too. The memory for a gated memory unit is the output before its gate.
"""

import torch
from torch import Tensor, nn

from longreach.layers.base import implements
from longreach.layers.context import Context
from longreach.layers.norm import RMSNorm
from longreach.layers.recurrent import RecurrentMixer, ShortConvolution, initial_dt_bias
from longreach.ops.backend import upcast
from longreach.ops.gate import silu_gate
from longreach.ops.rope import Rotary
from longreach.ops.scans.ssd import SSD
from longreach.ops.split import halves, split
from longreach.spec.layer import Site
from longreach.spec.mamba import RotarySSD
from longreach.state.step import Rows, Step

_OPEN = 1.2785  # SiLU(_OPEN) = 1


class RotaryScan(nn.Module):
    def __init__(self, spec: RotarySSD, rotary: Rotary | None, eps: float) -> None:
        super().__init__()
        self.heads, self.scan_width, self.rotary = spec.heads, spec.scan_width, rotary
        self.sizes = [spec.conv_width, spec.output_gate * spec.scan_width, spec.heads]
        self.conv = None
        if spec.conv:
            self.conv = ShortConvolution(
                spec.conv_width, spec.conv, activation=spec.conv_activation
            )
        self.dt_bias = nn.Parameter(initial_dt_bias(spec.heads))
        self.A_log = nn.Parameter(torch.arange(1.0, spec.heads + 1).log())
        self.D = nn.Parameter(torch.ones(spec.heads)) if spec.skip else None
        self.norm = (
            RMSNorm(2 * spec.heads * spec.state, eps, 2 * spec.heads) if spec.qk_norm else None
        )
        gate_bias = torch.full((spec.scan_width,), _OPEN)
        self.gate_bias = nn.Parameter(gate_bias) if spec.output_gate else None

    def forward(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        heads = self.heads
        r, z, delta = split(projected, self.sizes)
        if self.conv:
            r = self.conv(r, context)
        x, BC = split(r, [self.scan_width, r.shape[1] - self.scan_width])
        if self.norm:
            BC = self.norm(BC)
        if self.rotary:
            BC = self.rotary(BC.unflatten(-1, (2 * heads, -1)), context.step).flatten(1)
        x, B, C = (t.unflatten(-1, (heads, -1)) for t in (x, *halves(BC)))
        scan = SSD(-upcast(self.A_log).exp(), self.D, softplus=True, dt_bias=self.dt_bias)
        y = context.recur(scan, "ssm", x, delta, B, C).flatten(1)
        if self.gate_bias is None:
            return y, y
        return silu_gate(y, z + self.gate_bias.to(z.dtype)), y


@implements(RotarySSD)
class RotarySSDMixer(RecurrentMixer):
    def __init__(self, spec: RotarySSD, site: Site) -> None:
        rotary = Rotary(spec.rope, spec.state) if spec.rope else None
        super().__init__(spec, site, lambda: RotaryScan(spec, rotary, site.norm_eps))
        self.rotary = rotary

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        super().prepare(like, step, rows)
        if self.rotary:
            self.rotary.table(step, like.dtype)
            if len(self.scans) == 2:
                self.rotary.table(step.reversed_blocks()[0], like.dtype)
