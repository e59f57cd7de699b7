"""Mamba-2's one-token step for a large batch, which seldom writes its states (`state.backlog`).

A program is one warp, with some channels of one head. A row of the state is then one load for each
thread, and its product with C needs no shared memory.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.conv.kernel import convolve_step
from longreach.ops.gpu import await_inputs, launch, padded, softplus, tile_count
from longreach.ops.gpu.kernel_parts import load_float, silu
from longreach.state.backlog import Stack
from longreach.state.cache import upload

_CELLS, _CONVOLVED = 2048, 512  # A program's cells of a state, or its channels to convolve.


@triton.jit
def head_channels(HEAD_DIM: tl.constexpr, CHANNELS: tl.constexpr):
    """This program's head, its channels among all heads', and which of them exist."""
    parts = (HEAD_DIM + CHANNELS - 1) // CHANNELS
    head = tl.program_id(0) // parts
    p = tl.program_id(0) % parts * CHANNELS + tl.arange(0, CHANNELS)
    return head, head * HEAD_DIM + p, p < HEAD_DIM


@triton.jit
def updated(state, a, u, B):
    """exp(a) S + u Bᵀ, rounded in the same way by every kernel."""
    return tl.fma(tl.exp(a), state, u[:, None] * B[None, :])


@triton.jit
def _caught_up(
    states, updates, count,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """This program's part of a slot's state after `count` updates, its cells, and which exist."""
    INNER: tl.constexpr = HEADS * HEAD_DIM
    head, channels, live = head_channels(HEAD_DIM, CHANNELS)
    n = tl.arange(0, triton.next_power_of_2(STATE))
    cells = states + channels[:, None] * STATE + n[None, :]
    held = live[:, None] & (n < STATE)[None, :]
    state = tl.load(cells, held, 0.0, eviction_policy="evict_first")
    for index in tl.range(count, num_stages=1):
        row = updates + index * WIDTH
        u = tl.load(row + channels, live, 0.0)
        B = tl.load(row + INNER + head // (HEADS // GROUPS) * STATE + n, n < STATE, 0.0)
        state = updated(state, tl.load(row + INNER + GROUPS * STATE + head), u, B)
    tl.debug_barrier()  # Threads may hold copies of a cell; all read it before any writes.
    return state, cells, held


@triton.jit(do_not_specialize=["slots", "counts"])
def deferring_step(
    projected, convolved, gated, memory, dt_bias, A_log, D, states, updates, slots, counts,
    dt_min, dt_max, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    CHANNELS: tl.constexpr, MOST: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Every sequence has one token, and keeps it."""
    INNER: tl.constexpr = HEADS * HEAD_DIM
    KEYS: tl.constexpr = GROUPS * STATE
    await_inputs(OVERLAP)
    token = tl.program_id(1).to(tl.int64)
    slot, count = tl.load(slots + token).to(tl.int64), tl.load(counts + token)
    head, channels, live = head_channels(HEAD_DIM, CHANNELS)
    n = tl.arange(0, triton.next_power_of_2(STATE))
    of_B = INNER + head // (HEADS // GROUPS) * STATE + n
    projected += token * STRIDE
    convolved += token * (INNER + 2 * KEYS)
    x, z = tl.load(convolved + channels, live, 0.0), load_float(projected + channels, live)
    B, C = tl.load(convolved + of_B, n < STATE, 0.0), tl.load(convolved + of_B + KEYS, n < STATE, 0)
    dt, skip = tl.load(dt_bias + head).to(tl.float32), tl.load(D + head).to(tl.float32)
    dt += tl.load(projected + 2 * (INNER + KEYS) + head).to(tl.float32)
    A = -tl.exp(tl.load(A_log + head).to(tl.float32))
    updates += slot * MOST * WIDTH
    state, cells, held = _caught_up(
        states + slot * INNER * STATE, updates, count,
        HEADS, HEAD_DIM, GROUPS, STATE, CHANNELS, WIDTH,
    )  # fmt: skip

    dt = tl.clamp(softplus(dt), dt_min, dt_max)
    state = updated(state, dt * A, dt * x, B)
    y = tl.sum(state * C[None, :], 1) + skip * x
    tl.store(memory + token * INNER + channels, y, live)
    tl.store(gated + token * INNER + channels, y * silu(z), live)
    if count == MOST:
        tl.store(cells, state, held)
    else:  # No program reads this row. The first of a group writes B, and the first of a head a.
        row, first = updates + count * WIDTH, tl.program_id(0) % tl.cdiv(HEAD_DIM, CHANNELS) == 0
        tl.store(row + channels, dt * x, live)
        tl.store(row + of_B, B, (n < STATE) & first & (head % (HEADS // GROUPS) == 0))
        tl.store(row + INNER + KEYS + head, dt * A, first)


@triton.jit(do_not_specialize=["slot_count"])
def _settle(
    states, offsets, updates, behind, slot_count,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    CHANNELS: tl.constexpr, MOST: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One launch serves all layers, as a request that ends should not cost the host one each."""
    behind += 2 * tl.program_id(1)
    slot, layer = tl.load(behind).to(tl.int64), tl.program_id(2)
    states += tl.multiple_of(tl.load(offsets + layer), 4) + slot * HEADS * HEAD_DIM * STATE
    state, cells, held = _caught_up(
        states, updates + (layer * slot_count + slot) * MOST * WIDTH, tl.load(behind + 1),
        HEADS, HEAD_DIM, GROUPS, STATE, CHANNELS, WIDTH,
    )  # fmt: skip
    tl.store(cells, state, held)


def _tiling(states: Tensor, updates: Tensor, groups: int) -> tuple[int, dict[str, int]]:
    """The programs of a sequence, and their constants."""
    (heads, head_dim, state), (most, width) = states.shape[1:], updates.shape[-2:]
    channels = min(max(1, _CELLS // padded(state, 128)), padded(head_dim, 1))
    return heads * tile_count(head_dim, channels), {
        "HEADS": heads, "HEAD_DIM": head_dim, "GROUPS": groups, "STATE": state,
        "CHANNELS": channels, "MOST": most, "WIDTH": width, "num_warps": 1,
    }  # fmt: skip


def scan_deferring(
    projected: Tensor, inputs: Tensor, gated: Tensor, memory: Tensor,
    weight: Tensor, bias: Tensor | None, tails: Tensor,
    dt_bias: Tensor, A_log: Tensor, D: Tensor, states: Tensor, updates: Tensor, counts: Tensor,
    dt_min: float, dt_max: float, cu_seqlens: Tensor, slots: Tensor, keep: Tensor,
) -> None:  # fmt: skip
    """Fills `gated` and `memory`. The convolution stays in fp32, as in a small batch's step."""
    (width, taps), (_, heads, head_dim, state) = weight.shape, states.shape
    convolved = inputs.new_empty(inputs.shape, dtype=torch.float32)
    launch(
        convolve_step, (tile_count(width, _CONVOLVED), len(slots), 1),
        inputs, convolved, (weight,), None if bias is None else (bias,), tails,
        cu_seqlens, slots, keep, *inputs.stride()[:2],
        WIDTH=width, TAPS=taps, BLOCK=1, TOKENS=1, CHANNELS=_CONVOLVED, SILU=True,
    )  # fmt: skip
    programs, sizes = _tiling(states, updates, (width - heads * head_dim) // (2 * state))
    launch(
        deferring_step, (programs, len(slots)), projected, convolved, gated, memory,
        dt_bias, A_log, D, states, updates, slots, counts, dt_min, dt_max, projected.stride(0),
        **sizes,
    )  # fmt: skip


def settle(stack: Stack, behind: np.ndarray) -> None:
    """Add waiting updates to their states. A row of `behind` is a slot and its count."""
    states, updates = stack.states[0], stack.updates
    programs, sizes = _tiling(states, updates, stack.groups)
    launch(
        _settle, (programs, len(behind), len(updates)), states, stack.offsets, updates,
        upload(behind.astype(np.int32), states.device), len(states), **sizes,
    )  # fmt: skip
