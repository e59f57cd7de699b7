"""The fused steps on a CPU: the loops of training, a direction at a time, in place on the slots."""

import math

from torch import Tensor

from longreach.ops.compiled.arrays import Floats
from longreach.ops.compiled.launching import loop
from longreach.ops.compiled.maths import exp
from longreach.ops.compiled.vectors import LANES, vectors_in
from longreach.ops.conv import cpu as conv
from longreach.ops.gate.cpu import gate_into
from longreach.ops.norm.cpu import rms_norm_into
from longreach.ops.scans import cpu as scan


def convolve(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], tails: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int, longest: int,
) -> Tensor:  # fmt: skip
    out = x.new_empty(x.shape)
    for d, weight in enumerate(weights):
        bias = biases[d] if biases else None
        conv.advance(
            x[:, d], weight, bias, out[:, d], tails, cu_seqlens, slots, keep, d * block_size
        )
    return out


def mamba(
    u: Tensor, z: Tensor, delta: list[Tensor], B: list[Tensor], C: list[Tensor],
    dt_bias: list[Tensor], A_log: list[Tensor], D: list[Tensor], states: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    gated, memory = u.new_empty(u.shape), u.new_empty(u.shape)
    for d in range(len(D)):
        scan.advance(
            u[:, d], delta[d], _rates(A_log[d]), B[d], C[d], D[d], dt_bias[d], True, (0, math.inf),
            memory[:, d], states, cu_seqlens, slots, keep, d * block_size,
        )  # fmt: skip
        gate_into(z[:, d], memory[:, d], gated[:, d])
    return gated, memory


def mamba2(
    projected: Tensor, gains: list[Tensor],
    weights: list[Tensor], biases: list[Tensor], tails: Tensor,
    dt_bias: list[Tensor], A_log: list[Tensor], D: list[Tensor], states: Tensor,
    dt_min: float, dt_max: float, norm_groups: int, eps: float,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int, longest: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (_, heads, head_dim, size), width = states.shape, tails.shape[2]
    inner, layout = heads * head_dim, (cu_seqlens, slots, keep)
    z, inputs, delta = projected.split([inner, width, heads], dim=2)
    convolved = convolve(inputs, weights, biases, tails, *layout, block_size, longest)
    x = convolved[..., :inner].unflatten(2, (heads, head_dim))
    B, C = convolved[..., inner:].unflatten(2, (2, -1, size)).unbind(2)
    out, memory = z.new_empty(z.shape), z.new_empty(z.shape)
    for d, gain in enumerate(gains):
        scan.advance(
            x[:, d], delta[:, d], _rates(A_log[d]), B[:, d], C[:, d], D[d], dt_bias[d], True,
            (dt_min, dt_max), memory.view(x.shape)[:, d], states, *layout, d * block_size,
        )  # fmt: skip
        rms_norm_into(memory[:, d], z[:, d], gain, eps, norm_groups, out[:, d])
    return out, memory


@loop
def _negative_exp(part: int, _: int, x: Floats, y: Floats) -> None:
    y[part * LANES :] = -exp(x[part * LANES :])


def _rates(A_log: Tensor) -> Tensor:
    """A = −exp(A_log). As a loop, a replay runs it without coming back to Python."""
    A = A_log.new_empty(A_log.shape)
    _negative_exp((vectors_in(A.numel()), 1), A_log.reshape(-1), A.view(-1))
    return A
