"""The selective scan on a CPU: torch operators around the compiled loops."""

from typing import Any

import torch
from torch import Tensor

from longreach.ops.compiled import run


@torch.library.custom_op("longreach::cpu_selective_scan", mutates_args=())
def cpu_selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    from longreach.ops.selective_scan.loops import forward

    y, final = u.new_empty(u.shape), state.new_empty(state.shape)
    run(forward, u, dt, A, B, C, state, bounds, y, final)
    return y, final


@torch.library.custom_op("longreach::cpu_selective_scan_backward", mutates_args=())
def _backward(inputs: list[Tensor], dy: Tensor, dfinal: Tensor) -> list[Tensor]:
    from longreach.ops.selective_scan.loops import LANES, backward

    u, _, _, B, _, state, _ = inputs
    du, ddt = u.new_empty(u.shape), u.new_empty(u.shape)
    dA, dstate = state.new_empty(state.shape), state.new_empty(state.shape)
    dB, dC = B.new_empty(2, -(-u.shape[1] // LANES), *B.shape)
    run(backward, *inputs, dy, dfinal, du, ddt, dA, dB, dC, dstate)
    return [du, ddt, dA.sum(0), dB.sum(0), dC.sum(0), dstate]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: object) -> None:
    ctx.save_for_backward(*inputs)


cpu_selective_scan.register_fake(
    lambda u, dt, A, B, C, state, bounds: (u.new_empty(u.shape), state.new_empty(state.shape))
)
_backward.register_fake(lambda inputs, dy, dfinal: [t.new_empty(t.shape) for t in inputs[:-1]])
cpu_selective_scan.register_autograd(
    lambda ctx, dy, dfinal: (*_backward(list(ctx.saved_tensors), dy, dfinal), None),
    setup_context=_save,
)
