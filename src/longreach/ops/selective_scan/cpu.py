"""The selective scan on a CPU: torch operators around the compiled loops."""

import torch
from torch import Tensor

from longreach.ops.compiled import run
from longreach.ops.operators import operator


@operator("cpu_selective_scan_backward", lambda *inputs: [t.new_empty(t.shape) for t in inputs[:6]])
def _gradients(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, bounds: Tensor,
    dy: Tensor, dfinal: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    from longreach.ops.selective_scan.loops import LANES, backward

    dfinal = torch.zeros_like(state) if dfinal is None else dfinal
    du, ddt = u.new_empty(u.shape), u.new_empty(u.shape)
    dA, dstate = state.new_empty(state.shape), state.new_empty(state.shape)
    dB, dC = B.new_empty(2, -(-u.shape[1] // LANES), *B.shape)
    run(backward, u, dt, A, B, C, state, bounds, dy, dfinal, du, ddt, dA, dB, dC, dstate)
    return [du, ddt, dA.sum(0), dB.sum(0), dC.sum(0), dstate]


@operator(
    "cpu_selective_scan",
    lambda u, dt, A, B, C, state, bounds: (u.new_empty(u.shape), state.new_empty(state.shape)),
    backward=_gradients,
)
def cpu_selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    from longreach.ops.selective_scan.loops import forward

    y, final = u.new_empty(u.shape), state.new_empty(state.shape)
    run(forward, u, dt, A, B, C, state, bounds, y, final)
    return y, final
