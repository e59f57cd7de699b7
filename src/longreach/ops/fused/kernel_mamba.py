"""Mamba-1's scan and gate over a short step.

A program holds the state of a few channels in registers, and walks one sequence in one direction.
"""

import triton
import triton.language as tl

from longreach.ops.fused.kernel_conv import (
    LAYOUT,
    load_float,
    of_direction,
    sequence_layout,
    silu,
)
from longreach.ops.kernel_launch import await_inputs
from longreach.ops.kernel_parts import softplus


@triton.jit(do_not_specialize=LAYOUT)
def selective_step(
    u, z, deltas, Bs, Cs, gated, memory, dt_biases, A_logs, Ds, states, bounds, slots, keep,
    z_stride, z_direction_stride, B_stride, C_stride,
    WIDTH: tl.constexpr, STATE: tl.constexpr, BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    direction = tl.program_id(2)
    reverse = direction == 1
    start, count, slot, kept = sequence_layout(bounds, slots, keep, tl.program_id(1))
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
    delta, B, C = (
        of_direction(deltas, reverse),
        of_direction(Bs, reverse),
        of_direction(Cs, reverse),
    )
    tl.debug_barrier()  # Threads may hold copies of a cell; all read it before any writes.

    await_inputs(OVERLAP)
    for i in range(count):
        t = tl.where(reverse, count - 1 - i, i)
        token = start + t
        row = (token * len(deltas) + direction) * WIDTH + channels
        x = load_float(u + row, live)
        gate = load_float(z + token * z_stride + direction * z_direction_stride + channels, live)
        raw_dt = load_float(delta + token * WIDTH + channels, live)
        b = load_float(B + token * B_stride + n, n < STATE)
        c = load_float(C + token * C_stride + n, n < STATE)
        if len(deltas) == 2:
            state = tl.where(reverse & ((t + 1) % BLOCK == 0), 0.0, state)
        dt = softplus(raw_dt + dt_bias)
        state = tl.exp(dt[:, None] * A) * state + (dt * x)[:, None] * b[None, :]
        y = tl.sum(state * c[None, :], 1) + D * x
        tl.store(memory + row, y, live)
        tl.store(gated + row, y * silu(gate), live)
        tl.store(states + cells, state, held & (direction == 0) & (t + 1 == kept))
