"""Mamba-1's scan and gate over a short step.

A program holds the state of a few channels in registers, and walks one sequence in one direction.
It asks for each token's inputs while it works on the token before.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, softplus, tile_count
from longreach.ops.gpu.kernel_parts import LAYOUT, load_float, of_direction, sequence_layout, silu
from longreach.ops.operators import operator

_CHANNELS = 64


@triton.jit
def _load_token(inputs, strides, token, live, in_state):
    """u, z, δ, B and C."""
    values = ()
    for i in tl.static_range(5):
        values = values + (tl.load(inputs[i] + token * strides[i], live if i < 3 else in_state, 0),)
    return values


@triton.jit(do_not_specialize=LAYOUT)
def selective_step(
    u, z, deltas, Bs, Cs, gated, memory, dt_biases, A_logs, Ds, states, cu_seqlens, slots, keep,
    z_stride, z_direction_stride, B_stride, C_stride,
    WIDTH: tl.constexpr, STATE: tl.constexpr, BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    direction = tl.program_id(2)
    reverse = direction == 1
    start, count, slot, kept = sequence_layout(cu_seqlens, slots, keep, tl.program_id(1))
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    n = tl.arange(0, triton.next_power_of_2(STATE))
    live = channels < WIDTH
    cells = channels[:, None] * STATE + n[None, :]
    held = live[:, None] & (n < STATE)[None, :]
    states += slot * WIDTH * STATE
    state = load_float(states + cells, held & (direction == 0))
    A_log = load_float(of_direction(A_logs, reverse) + cells, held)
    dt_bias = load_float(of_direction(dt_biases, reverse) + channels, live)
    D = load_float(of_direction(Ds, reverse) + channels, live)
    A = -tl.exp(A_log)
    delta = of_direction(deltas, reverse)
    B, C = of_direction(Bs, reverse), of_direction(Cs, reverse)
    tl.debug_barrier()  # Threads may hold copies of a cell; all read it before any writes.
    z += direction * z_direction_stride
    inputs = (u + direction * WIDTH + channels, z + channels, delta + channels, B + n, C + n)
    strides = (len(deltas) * WIDTH, z_stride, WIDTH, B_stride, C_stride)

    await_inputs(OVERLAP)
    t, ahead = tl.where(reverse, count - 1, 0), tl.where(reverse, -1, 1)
    coming = _load_token(inputs, strides, start + t, live & (count > 0), (n < STATE) & (count > 0))
    for i in range(count):
        x, gate, raw_dt, b, c = coming
        more = i + 1 < count
        coming = _load_token(inputs, strides, start + t + ahead, live & more, (n < STATE) & more)
        row = ((start + t) * len(deltas) + direction) * WIDTH + channels
        if len(deltas) == 2:
            state = tl.where(reverse & ((t + 1) % BLOCK == 0), 0.0, state)
        dt = softplus(raw_dt + dt_bias)
        state = tl.exp(dt[:, None] * A) * state + (dt * x)[:, None] * b[None, :]
        y = tl.sum(state * c[None, :], 1) + D * x
        tl.store(memory + row, y, live)
        tl.store(gated + row, y * silu(gate.to(tl.float32)), live)
        tl.store(states + cells, state, held & (direction == 0) & (t + 1 == kept))
        t += ahead


def _outputs(u: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), u.new_empty(u.shape)


@operator("mamba_step", _outputs, mutates=("states",))
def mamba_step(
    u: Tensor, z: Tensor, delta: list[Tensor], B: list[Tensor], C: list[Tensor],
    dt_bias: list[Tensor], A_log: list[Tensor], D: list[Tensor], states: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    gated, memory = _outputs(u)
    _, width, state = states.shape
    launch(
        selective_step, (tile_count(width, _CHANNELS), len(slots), len(D)),
        u, z, tuple(delta), tuple(B), tuple(C), gated, memory,
        tuple(dt_bias), tuple(A_log), tuple(D), states, cu_seqlens, slots, keep,
        *z.stride()[:2], B[0].stride(0), C[0].stride(0),
        WIDTH=width, STATE=state, BLOCK=block_size, CHANNELS=_CHANNELS,
    )  # fmt: skip
    return gated, memory
