"""The bidirectional scan that gives block diffusion an exact cache of constant size.

    mix(u) = Forward(u; cached state) + flip(Reverse(flip(u); zeros))       u: (T, width)

The flip reverses each block. The reverse scan and its convolution restart at every block, so no
block depends on a later one, and the forward state is all that has to be cached. The directions
have separate weights, stacked so that each projection is one product. An autoregressive model has
the forward direction alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from longreach.layers.base import Layer
from longreach.layers.context import Context
from longreach.layers.linear import AlignedLinear, Linear
from longreach.spec.layer import RecurrentSpec, Site
from longreach.state.step import Rows, Step


class RecurrentMixer(Layer):
    """A projection, a scan in each direction, and a projection back.

    `make_scan` builds one direction. That module maps its share of the input projection and a
    context to its output and its memory, each (T, spec.scan_width).
    """

    def __init__(
        self,
        spec: RecurrentSpec,
        site: Site,
        make_scan: Callable[[], nn.Module],
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.export_memory = spec.export_memory
        self.in_proj = AlignedLinear(site.width, spec.directions * spec.projected_width, bias)
        self.scans = nn.ModuleList(make_scan() for _ in range(spec.directions))
        self.out_proj = Linear(spec.directions * spec.scan_width, site.width, bias)

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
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


class _Flip(torch.autograd.Function):
    """A permutation of rows that is its own inverse, so its gradient is a gather, not a scatter."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, flip: Tensor) -> Tensor:
        ctx.save_for_backward(flip)
        return x[flip]

    @staticmethod
    def backward(ctx: torch.autograd.Function, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0][ctx.saved_tensors[0]], None
