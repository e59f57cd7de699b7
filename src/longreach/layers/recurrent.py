"""The frame of a recurrent mixer, and its bidirectional form for block diffusion.

    mix(u) = Forward(u; state) + flip(Reverse(flip(u); zeros))

The flip reverses each block. The reverse scan and its convolution restart at every block, so no
block depends on a later one, and the forward state is all that has to be cached. The directions
have separate weights, stacked so that each projection is one product.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from longreach.layers.base import Layer
from longreach.layers.context import Context
from longreach.layers.linear import Linear
from longreach.layers.recurrence import Convolution
from longreach.ops import fused
from longreach.spec.layer import RecurrentSpec, Site
from longreach.state.step import Rows, Step


class RecurrentMixer(Layer):
    """`make_scan` builds one direction: a module from its share of the input projection and a
    context to its output and its memory, each (T, spec.scan_width)."""

    def __init__(
        self,
        spec: RecurrentSpec,
        site: Site,
        projected_width: int,
        make_scan: Callable[[], nn.Module],
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.export_memory = spec.export_memory
        self.in_proj = Linear(site.width, spec.directions * projected_width, bias)
        self.scans = nn.ModuleList(make_scan() for _ in range(spec.directions))
        self.out_proj = Linear(spec.directions * spec.scan_width, site.width, bias)

    def prepare(self, step: Step, rows: Rows | None) -> None:
        if len(self.scans) == 2:
            step.reversed_blocks()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        y, memory = self.mix(self.in_proj(x), context)
        if self.export_memory:
            context.shared[self.export_memory] = memory
        return self.out_proj(context.wanted(y))

    def mix(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The directions' outputs side by side, and the sum of their memories if it is exported."""
        if len(self.scans) == 1:
            return self.scans[0](projected, context)
        ahead, behind = projected.chunk(2, dim=-1)
        blocks, flip = context.step.reversed_blocks()
        y, memory = self.scans[0](ahead, context)
        y_back, memory_back = self.scans[1](_Flip.apply(behind, flip), Context(blocks))
        if self.export_memory:
            memory = memory + _Flip.apply(memory_back, flip)
        return torch.cat([y, _Flip.apply(y_back, flip)], dim=-1), memory


class FusedMixer(RecurrentMixer):
    """A mixer with fused cached steps. Its scans have `conv`, `dt_bias`, `A_log`, `D`."""

    def prepare(self, step: Step, rows: Rows | None) -> None:
        if not fused.suits(self.in_proj.weight, step):
            super().prepare(step, rows)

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


class _Flip(torch.autograd.Function):
    """A permutation of rows that is its own inverse, so its gradient is a gather, not a scatter."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, flip: Tensor) -> Tensor:
        ctx.save_for_backward(flip)
        return x[flip]

    @staticmethod
    def backward(ctx: torch.autograd.Function, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0][ctx.saved_tensors[0]], None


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
