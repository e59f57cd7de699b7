"""The parts of a recurrent mixer: its projections around a scan in each direction, the short
convolution, and the bias of Δ.

    mix(u) = Forward(u; cached state) + flip(Reverse(flip(u); zeros))       u: (T, width)

The flip reverses each block. The reverse scan and its convolution restart at every block, so no
block depends on a later one, and the forward state is all that block diffusion has to cache. The
directions have separate weights, stacked so that each projection is one product. An autoregressive
model has the forward direction alone.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from longreach.errors import LongreachError
from longreach.layers.base import Layer
from longreach.layers.context import Context
from longreach.layers.linear import AlignedLinear, Linear
from longreach.ops.conv import Convolution
from longreach.ops.recurrence import fits_in_place
from longreach.ops.split import halves
from longreach.spec.layer import ScanSpec, Site, Slot
from longreach.state.step import Step


class RecurrentMixer(Layer):
    """A projection, a scan in each direction, and a projection back.

    `make_scan` builds one direction. That module maps its share of the input projection and a
    context to its output and its memory, each (T, spec.scan_width).
    """

    def __init__(
        self, spec: ScanSpec, site: Site, make_scan: Callable[[], nn.Module], bias: bool = False
    ) -> None:
        super().__init__()
        self.export_memory = spec.export_memory
        self.in_proj = AlignedLinear(site.width, spec.directions * spec.projected_width, bias)
        self.scans: Any = nn.ModuleList(make_scan() for _ in range(spec.directions))
        self.out_proj = Linear(spec.directions * spec.scan_width, site.width, bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        y, memory = self._mix(self.in_proj(x), context)
        if self.export_memory:
            context.shared[self.export_memory] = memory
        return self.out_proj(context.wanted(y))

    def step_in_place(
        self, projected: Tensor, held: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensor, Tensor] | None:
        """The outputs and memories of a step that `fits_in_place`, if kernels fuse more than one
        recurrence does, such as both directions. These and `projected` are (T, directions, ...)."""
        return None

    def _mix(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The directions' outputs side by side, and the sum of their memories if it is exported."""
        step, held, directions = context.step, context.storage, len(self.scans)
        summed = bool(self.export_memory) and directions == 2
        if fits_in_place(step, projected, *held.values()):
            by_direction = projected.contiguous().unflatten(1, (directions, -1))
            if fused := self.step_in_place(by_direction, held, step):
                y, memory = fused
                return y.flatten(1), memory.sum(1) if summed else memory[:, 0]
        if directions == 1:
            return self.scans[0](projected, context)
        ahead, behind = halves(projected)
        y, memory = self.scans[0](ahead, context)
        back = context.reverse(lambda u, blocks: self.scans[1](u, blocks)[: 1 + summed], behind)
        return torch.cat([y, back[0]], dim=-1), memory + back[1] if summed else memory


class ShortConvolution(nn.Module):
    """A depthwise causal convolution of (T, channels) over `size` tokens, and its activation.

    Its last inputs are cached in the mixer's `slot`, a Slot((size - 1, channels)).
    """

    def __init__(
        self, channels: int, size: int = 4, *, bias: bool = True,
        activation: Literal["silu"] | None = "silu", slot: str = "conv",
    ) -> None:  # fmt: skip
        super().__init__()
        if size < 2 or activation not in ("silu", None):
            raise LongreachError(
                "a short convolution needs a size of 2 or more, and 'silu' or None for its "
                f"activation; got {size} and {activation!r}"
            )
        self.silu, self.slot, bound = activation == "silu", slot, size**-0.5
        self.weight = nn.Parameter(torch.empty(channels, size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        # The kernels trust these shapes, and would write outside a slot that is too small.
        (channels, size), declared = self.weight.shape, (context.declared or {}).get(self.slot)
        if x.shape[1:] != (channels,):
            raise LongreachError(f"a short convolution takes (T, {channels}), got {tuple(x.shape)}")
        if declared and (type(declared), declared.shape) != (Slot, (size - 1, channels)):
            raise LongreachError(
                f"a short convolution needs {self.slot!r}: Slot({(size - 1, channels)}) in the "
                f"spec's storage(), which has {declared}"
            )
        return context.recur(self.recurrence(), self.slot, x)

    def recurrence(self) -> Convolution:
        return Convolution(self.weight, self.bias, self.silu)


def initial_dt_bias(count: int) -> Tensor:
    """Biases whose softplus is log-uniform on [0.001, 0.1]."""
    dt = torch.empty(count).uniform_(math.log(1e-3), math.log(0.1)).exp()
    return dt.expm1().log()
