"""Mamba-2 over a short step: a scan with its gate, then the norm.

A scanning program takes some channels of one head, for one sequence and direction. For one token it
convolves its own inputs. All heads then read the tail of B and C, so none may advance it; that is
left to spare programs of the norm's kernel. For more tokens, convolving B and C again in every head
would cost more than a launch, so `convolve_step` runs first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.conv.kernel import advance_tail, tail_taps, token_tile, triton_step
from longreach.ops.gpu import await_inputs, launch, padded, softplus, tile_count
from longreach.ops.gpu.kernel_parts import LAYOUT, load_float, of_direction, sequence_layout, silu
from longreach.ops.operators import operator
from longreach.ops.scans.kernel_chunks import arithmetic
from longreach.ops.scans.ssd.kernel_backlog import head_channels, scan_deferring, updated

# For each tile of tokens, the channels and warps of a scanning program.
_SCANNED = {1: (16, 4), 16: (32, 2), 32: (32, 2), 64: (32, 4)}
_TAIL_CHANNELS = 512


@triton.jit
def _begin_convolution(tail, weight, bias, channels, live, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """The convolution at one token is a + b · input. Returns a and b."""
    known = tail_taps(tail, weight, 0, channels, live, WIDTH, TAPS)
    if bias is not None:
        known += load_float(bias + channels, live)
    return known, load_float(weight + channels * TAPS + TAPS - 1, live)


@triton.jit(do_not_specialize=LAYOUT)
def token_step(
    projected, gated, memory, weight, bias, tails, dt_bias, A_log, D, states, cu_seqlens, slots,
    keep, stride, dt_min, dt_max,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The recurrence itself, for one token. All but the token is fetched before the wait."""
    INNER: tl.constexpr = HEADS * HEAD_DIM
    WIDTH: tl.constexpr = INNER + 2 * GROUPS * STATE
    token, count, slot, kept = sequence_layout(cu_seqlens, slots, keep, tl.program_id(1))
    head, channels, live = head_channels(HEAD_DIM, CHANNELS)
    n = tl.arange(0, triton.next_power_of_2(STATE))
    of_B = INNER + head // (HEADS // GROUPS) * STATE + n
    of_C = of_B + GROUPS * STATE
    cells = states + slot * INNER * STATE + channels[:, None] * STATE + n[None, :]
    held = live[:, None] & (n < STATE)[None, :]
    state = load_float(cells, held)
    tail = tails + slot * (TAPS - 1) * WIDTH
    x, x_tap = _begin_convolution(tail, weight, bias, channels, live, WIDTH, TAPS)
    B, B_tap = _begin_convolution(tail, weight, bias, of_B, n < STATE, WIDTH, TAPS)
    C, C_tap = _begin_convolution(tail, weight, bias, of_C, n < STATE, WIDTH, TAPS)
    dt, skip = tl.load(dt_bias + head).to(tl.float32), tl.load(D + head).to(tl.float32)
    A = -tl.exp(tl.load(A_log + head).to(tl.float32))
    tl.debug_barrier()  # Threads may hold copies of a cell; all read it before any writes.

    await_inputs(OVERLAP)
    if count > 0:
        row = projected + token * stride
        z = load_float(row + channels, live)
        x += x_tap * load_float(row + INNER + channels, live)
        B += B_tap * load_float(row + INNER + of_B, n < STATE)
        C += C_tap * load_float(row + INNER + of_C, n < STATE)
        dt += tl.load(row + INNER + WIDTH + head).to(tl.float32)
        x, B, C, dt = silu(x), silu(B), silu(C), tl.clamp(softplus(dt), dt_min, dt_max)
        state = updated(state, dt * A, dt * x, B)
        y = tl.sum(state * C[None, :], 1) + skip * x
        tl.store(memory + token * INNER + channels, y, live)
        tl.store(gated + token * INNER + channels, y * silu(z), live)
        tl.store(cells, state, held & (kept > 0))


@triton.jit(do_not_specialize=LAYOUT)
def chunk_step(
    projected, convolved, gated, memory, dt_biases, A_logs, Ds, states, cu_seqlens, slots,
    keep, stride, direction_stride, dt_min, dt_max,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    BLOCK: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, STATES: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The dual form, as one chunk. The reverse direction is a mask: later tokens of one block."""
    INNER: tl.constexpr = HEADS * HEAD_DIM
    WIDTH: tl.constexpr = INNER + 2 * GROUPS * STATE
    direction = tl.program_id(2)
    reverse = direction == 1
    start, count, slot, kept = sequence_layout(cu_seqlens, slots, keep, tl.program_id(1))
    head, channels, live = head_channels(HEAD_DIM, CHANNELS)
    t, n = tl.arange(0, TOKENS), tl.arange(0, STATES)[None, :]
    fed = (t < count)[:, None]
    cells = states + slot * INNER * STATE + channels[:, None] * STATE + n
    held = live[:, None] & (direction == 0)
    state = load_float(cells, held & (n < STATE)).to(OPERAND)
    # The projection is complete, since the convolution holds this kernel back until then.
    projected += (start + t) * stride + direction * direction_stride
    z = tl.load(projected[:, None] + channels[None, :], fed & live[None, :], 0.0)
    dt = load_float(projected + INNER + WIDTH + head, t < count)
    dt += tl.load(of_direction(dt_biases, reverse) + head).to(tl.float32)
    A = -tl.exp(tl.load(of_direction(A_logs, reverse) + head).to(tl.float32))
    skip = tl.load(of_direction(Ds, reverse) + head).to(tl.float32)
    dt = tl.where(t < count, tl.clamp(softplus(dt), dt_min, dt_max), 0.0)
    # A decay below e⁻⁴⁰ is as good as zero, and would swamp the small ones in a running sum.
    log_decay = tl.maximum(dt * A, -40.0)
    reached = tl.cumsum(log_decay, 0)
    level = tl.where(reverse, log_decay - reached, reached)

    await_inputs(OVERLAP)
    row = ((start + t) * len(Ds) + direction)[:, None]
    x = tl.load(convolved + row * WIDTH + channels[None, :], fed & live[None, :], 0.0)
    of_B = convolved + row * WIDTH + INNER + head // (HEADS // GROUPS) * STATE + n
    scores = tl.zeros((TOKENS, TOKENS), tl.float32)
    y = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for first in tl.static_range(0, STATE, STATES):
        inside = first + n < STATE
        B = tl.load(of_B + first, fed & inside, 0.0).to(OPERAND)
        C = tl.load(of_B + first + GROUPS * STATE, fed & inside, 0.0).to(OPERAND)
        if first > 0:
            state = load_float(cells + first, held & inside).to(OPERAND)
        scores = tl.dot(C, tl.trans(B), scores, input_precision=PRECISION)
        y = tl.dot(C, tl.trans(state), y, input_precision=PRECISION)

    i, j = t[:, None], t[None, :]
    seen = tl.where(reverse, (i <= j) & (i // BLOCK == j // BLOCK), j <= i)
    scores *= tl.exp(tl.where(seen, level[:, None] - level[None, :], float("-inf"))) * dt[None, :]
    y = y * tl.exp(reached)[:, None] + skip * x
    y = tl.dot(scores.to(OPERAND), x.to(OPERAND), y, input_precision=PRECISION)
    tl.store(memory + row * INNER + channels[None, :], y, fed & live[None, :])
    y *= silu(z.to(tl.float32))
    tl.store(gated + row * INNER + channels[None, :], y, fed & live[None, :])

    # Most steps keep nothing. Reading B and the state again here saves them registers above.
    if (direction == 0) & (kept > 0):
        at_keep = tl.sum(tl.where(t + 1 == kept, reached, 0.0))
        share = dt * tl.exp(tl.where(t < kept, at_keep - reached, float("-inf")))
        added = tl.trans((x * share[:, None]).to(OPERAND))
        for part in range(0, STATE, STATES):
            within = part + n < STATE
            moved = load_float(cells + part, held & within) * tl.exp(at_keep)
            keys = tl.load(of_B + part, fed & within, 0.0).to(OPERAND)
            moved = tl.dot(added, keys, moved, input_precision=PRECISION)
            tl.debug_barrier()  # Threads may hold copies of a cell; all have read it by now.
            tl.store(cells + part, moved, held & within)


@triton.jit(do_not_specialize=[*LAYOUT, "runs"])
def norm_step(
    gated, out, gains, inputs, tails, cu_seqlens, slots, keep, runs, stride, eps,
    RUN: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The first programs normalise a run of channels each. Any others advance the tails."""
    program = tl.program_id(0)
    if program < runs:
        run = tl.arange(0, triton.next_power_of_2(RUN))
        gain = of_direction(gains, program // GROUPS % len(gains) == 1) + program % GROUPS * RUN
        scale = load_float(gain + run, run < RUN)
        await_inputs(OVERLAP)
        x = load_float(gated + program.to(tl.int64) * RUN + run, run < RUN)
        x *= tl.rsqrt(tl.sum(x * x) / RUN + eps) * scale
        tl.store(out + program.to(tl.int64) * RUN + run, x, run < RUN)
    else:
        parts = (WIDTH + CHANNELS - 1) // CHANNELS
        start, _, slot, kept = sequence_layout(cu_seqlens, slots, keep, (program - runs) // parts)
        channels = (program - runs) % parts * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        await_inputs(OVERLAP)
        if kept > 0:
            tail = tails + slot * (TAPS - 1) * WIDTH
            advance_tail(inputs + start * stride, stride, tail, kept, channels, WIDTH, TAPS)


def _outputs(projected: Tensor, gains: list[Tensor], *_: object) -> tuple[Tensor, Tensor]:
    shape = (*projected.shape[:2], len(gains[0]))
    return projected.new_empty(shape), projected.new_empty(shape)


@operator("mamba2_step", _outputs, mutates=("tails", "states", "updates"))
def mamba2_step(
    projected: Tensor, gains: list[Tensor],
    weights: list[Tensor], biases: list[Tensor], tails: Tensor,
    dt_bias: list[Tensor], A_log: list[Tensor], D: list[Tensor], states: Tensor,
    updates: Tensor | None, waiting: Tensor | None,
    dt_min: float, dt_max: float, norm_groups: int, eps: float,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int, longest: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count, (heads, head_dim, state), (width, taps) = len(slots), states.shape[1:], weights[0].shape
    inner, directions, layout = heads * head_dim, len(D), (cu_seqlens, slots, keep)
    inputs = projected[..., inner : inner + width]
    out, memory = _outputs(projected, gains)
    gated = torch.empty_like(out, dtype=torch.float32)
    tokens = token_tile(max(longest, directions))  # The one-token kernel has only one direction.
    channels, warps = _SCANNED[tokens]
    channels = min(channels, padded(head_dim))
    programs = heads * tile_count(head_dim, channels)
    sizes = {"HEADS": heads, "HEAD_DIM": head_dim, "STATE": state, "CHANNELS": channels}
    sizes["GROUPS"] = (width - inner) // (2 * state)
    bias, advancing = biases[0] if biases else None, 0
    if updates is not None and waiting is not None:
        scan_deferring(
            projected, inputs, gated, memory, weights[0], bias, tails, dt_bias[0], A_log[0], D[0],
            states, updates, waiting, dt_min, dt_max, *layout,
        )  # fmt: skip
    elif tokens == 1:
        advancing = count * tile_count(width, _TAIL_CHANNELS)
        launch(
            token_step, (programs, count), projected, gated, memory,
            weights[0], bias, tails, dt_bias[0], A_log[0], D[0], states,
            *layout, projected.stride(0), dt_min, dt_max, TAPS=taps, **sizes, num_warps=warps,
        )  # fmt: skip
    else:
        convolved = triton_step(inputs, weights, biases, True, tails, *layout, block_size, tokens)
        launch(
            chunk_step, (programs, count, directions), projected, convolved, gated, memory,
            tuple(dt_bias), tuple(A_log), tuple(D), states, *layout, *projected.stride()[:2],
            dt_min, dt_max, BLOCK=block_size, TOKENS=tokens, **sizes, num_warps=warps,
            STATES=min(64, padded(state)), **arithmetic(projected.dtype),
        )  # fmt: skip
    runs, run = len(projected) * directions * norm_groups, inner // norm_groups
    launch(
        norm_step, (runs + advancing,), gated, out, tuple(gains), inputs, tails, *layout,
        runs, projected.stride(0), eps, RUN=run, GROUPS=norm_groups, WIDTH=width, TAPS=taps,
        CHANNELS=_TAIL_CHANNELS, num_warps=4 if run <= 2048 else 8,
    )  # fmt: skip
    return out, memory
