"""Norms with learned gains."""

import torch
from torch import Tensor, nn

from longreach.ops.norm import add_norm, rms_norm


class RMSNorm(nn.Module):
    """RMSNorm(x), or RMSNorm(x ⊙ SiLU(gate)), over each of `groups` runs of channels."""

    def __init__(self, width: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.eps, self.groups = eps, groups
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, gate, self.groups)


class ResidualNorm(nn.Module):
    """Adds the previous layer's update to the residual stream, and normalises the sum.

    Set `writable` if what follows may change the normalised sum in place.
    """

    def __init__(self, width: int, eps: float, layer_norm: bool, multiplier: float) -> None:
        super().__init__()
        self.eps, self.multiplier, self.writable = eps, multiplier, False
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if layer_norm else None

    def forward(
        self, residual: Tensor, update: Tensor | None, rho: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the normalised sum and the sum times the learned residual scale ρ."""
        settings = self.multiplier, self.weight, self.bias, self.eps
        return add_norm(residual, update, *settings, rho, self.writable)
