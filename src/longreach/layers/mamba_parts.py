"""What the Mambas share: the short convolution, the bias of Δ, and the fused cached step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from longreach.layers.bidirectional import RecurrentMixer
from longreach.layers.context import Context
from longreach.layers.scans import Convolution
from longreach.ops import fused
from longreach.state.step import Rows, Step


class ShortConvolution(nn.Module):
    """A depthwise causal convolution and SiLU, whose tail is cached in the slot `conv`."""

    def __init__(self, channels: int, size: int, bias: bool) -> None:
        super().__init__()
        bound = size**-0.5
        self.weight = nn.Parameter(torch.empty(channels, size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return context.recur(Convolution(self.weight, self.bias), "conv", x)


def initial_dt_bias(count: int) -> Tensor:
    """Biases whose softplus is log-uniform on [0.001, 0.1]."""
    dt = torch.empty(count).uniform_(math.log(1e-3), math.log(0.1)).exp()
    return dt.expm1().log()


class FusedMixer(RecurrentMixer):
    """Runs a short cached step, both directions together, in the kernels of `ops.fused`.

    Any other step takes the general path. Each scan has `conv`, `dt_bias`, `A_log` and `D`.
    """

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        if not fused.suits(like, step):
            super().prepare(like, step, rows)

    def mix(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if not fused.suits(self.in_proj.weight, context.step):
            return super().mix(projected, context)
        scans: list[Any] = list(self.scans)
        convolutions = fused.Convolutions(
            [scan.conv.weight for scan in scans],
            [scan.conv.bias for scan in scans if scan.conv.bias is not None],
            context.storage["conv"],
        )
        parameters = fused.Scans(
            [scan.dt_bias for scan in scans],
            [scan.A_log for scan in scans],
            [scan.D for scan in scans],
            context.storage["ssm"],
        )
        by_direction = projected.view(len(projected), len(scans), -1)
        y, memory = self.mix_fused(by_direction, scans, convolutions, parameters, context.step)
        summed = self.export_memory and len(scans) == 2
        return y.flatten(1), memory.sum(1) if summed else memory[:, 0]

    def mix_fused(
        self,
        projected: Tensor,
        scans: list[Any],
        convolutions: fused.Convolutions,
        parameters: fused.Scans,
        step: Step,
    ) -> tuple[Tensor, Tensor]:
        """Each direction's output and memory. These and `projected` are (T, directions, ...)."""
        raise NotImplementedError
