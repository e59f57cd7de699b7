"""The two state-space scans, one token at a time."""

import torch
from torch import Tensor

from longreach.state.step import Sequences


def reference_ssd(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """Sₜ = exp(Δₜ A) Sₜ₋₁ + Δₜ xₜ Bₜᵀ and yₜ = Sₜ Cₜ, for each head."""
    B, C = (t.repeat_interleave(x.shape[1] // t.shape[1], dim=1) for t in (B, C))
    tokens = list(zip(x, dt, B, C, strict=True))
    outputs, finals = [x[:0]], []
    for S, (start, end) in zip(state, sequences.spans(), strict=True):
        for x_t, dt_t, B_t, C_t in tokens[start:end]:
            decay = torch.exp(dt_t * A)[:, None, None]
            S = decay * S + (dt_t[:, None] * x_t)[:, :, None] * B_t[:, None, :]
            outputs.append((S * C_t[:, None, :]).sum(-1)[None])
        finals.append(S)
    return torch.cat(outputs), torch.stack(finals)


def reference_selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """Sₜ = exp(Δₜ A) ⊙ Sₜ₋₁ + (Δₜ ⊙ uₜ) Bₜᵀ and yₜ = Sₜ Cₜ."""
    tokens = list(zip(u, dt, B, C, strict=True))
    outputs, finals = [u[:0]], []
    for S, (start, end) in zip(state, sequences.spans(), strict=True):
        for u_t, dt_t, B_t, C_t in tokens[start:end]:
            S = torch.exp(dt_t[:, None] * A) * S + torch.outer(dt_t * u_t, B_t)
            outputs.append((S @ C_t)[None])
        finals.append(S)
    return torch.cat(outputs), torch.stack(finals)
