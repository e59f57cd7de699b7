"""The fused step on a GPU, in one launch.

A program takes some value channels of one head, for one sequence and direction, and all of them if
it is to normalise the head. It reads the slots and the step's layout before it waits for its
inputs, which is safe because a layer's projection runs between it and whatever wrote those.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, sigmoid, softplus, tile_count
from longreach.ops.gpu.kernel_parts import LAYOUT, load_float, of_direction, sequence_layout, silu
from longreach.ops.operators import operator
from longreach.ops.scans.delta.kernel_solve import decays_between, invert, step_log
from longreach.ops.scans.delta.tiling import step_options
from longreach.ops.scans.kernel_chunks import arithmetic, decay, load_tile


@triton.jit
def _head_channels(V: tl.constexpr, TILE_V: tl.constexpr):
    """This program's head, and its value channels in that head."""
    tiles: tl.constexpr = (V + TILE_V - 1) // TILE_V
    return tl.program_id(1) // tiles, tl.program_id(1) % tiles * TILE_V + tl.arange(0, TILE_V)


@triton.jit
def _decay_parameters(A_logs, dt_biases, head, reverse):
    rate = -tl.exp(tl.load(of_direction(A_logs, reverse) + head).to(tl.float32))
    return rate, tl.load(of_direction(dt_biases, reverse) + head).to(tl.float32)


@triton.jit(do_not_specialize=LAYOUT)
def token_step(
    qkv, a, b, z, normed, outputs, A_logs, dt_biases, gains, states, cu_seqlens, slots, keep,
    beta_max, l2_eps, norm_eps,
    STRIDE: tl.constexpr, A_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, Z_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TILE_V: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """The recurrence itself, for one token. All but the token is fetched before the wait."""
    direction = tl.program_id(2)
    token, count, slot, kept = sequence_layout(cu_seqlens, slots, keep, tl.program_id(0))
    head, p = _head_channels(V, TILE_V)
    n = tl.arange(0, triton.next_power_of_2(K))
    cells = states + (slot * H + head) * (K * V) + n[:, None] * V + p[None, :]
    held = (n[:, None] < K) & (p[None, :] < V) & (direction == 0)
    S = load_float(cells, held)
    rate, dt_bias = _decay_parameters(A_logs, dt_biases, head, direction == 1)
    if gains is not None:
        gain = load_float(of_direction(gains, direction == 1) + p, p < V)
    tl.debug_barrier()  # Threads may hold copies of a cell; all read it before any writes.

    await_inputs(OVERLAP)
    if count > 0:
        row, channels = token * len(A_logs) + direction, head * V + p
        of_q = qkv + row * STRIDE + head // (H // G) * K + n
        q, k = load_float(of_q, n < K), load_float(of_q + G * K, n < K)
        v = load_float(qkv + row * STRIDE + 2 * G * K + channels, p < V)
        g = rate * softplus(tl.load(a + row * A_STRIDE + head).to(tl.float32) + dt_bias)
        beta = beta_max * sigmoid(tl.load(b + row * B_STRIDE + head).to(tl.float32))
        if gains is not None:
            gate = gain * silu(load_float(z + row * Z_STRIDE + channels, p < V))
        k *= tl.rsqrt(tl.sum(k * k) + l2_eps)
        S *= tl.exp(g)
        S += k[:, None] * (beta * (v - tl.sum(S * k[:, None], 0)))[None, :]
        o = tl.sum(S * q[:, None], 0) * tl.rsqrt(K * (tl.sum(q * q) + l2_eps))
        tl.store(outputs + row * (H * V) + channels, o, p < V)
        if gains is not None:
            o *= tl.rsqrt(tl.sum(o * o) / V + norm_eps) * gate
            tl.store(normed + row * (H * V) + channels, o, p < V)
        tl.store(cells, S, held & (kept > 0))


@triton.jit(do_not_specialize=LAYOUT)
def chunk_step(
    qkv, a, b, z, normed, outputs, A_logs, dt_biases, gains, states, cu_seqlens, slots, keep,
    beta_max, l2_eps, norm_eps,
    STRIDE: tl.constexpr, A_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, Z_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TILE_V: tl.constexpr,
    TILE_K: tl.constexpr, Q: tl.constexpr, BLOCK: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The tokens as one chunk. The reverse direction is a mask: later tokens of one block.

    The norms of q and k scale the products' results, so the operands are not rounded again.
    """
    DIRECTIONS: tl.constexpr = len(A_logs)
    TOKEN: tl.constexpr = DIRECTIONS * STRIDE
    direction = tl.program_id(2)
    reverse = direction == 1
    start, count, slot, kept = sequence_layout(cu_seqlens, slots, keep, tl.program_id(0))
    head, p = _head_channels(V, TILE_V)
    t, n = tl.arange(0, Q), tl.arange(0, TILE_K)
    state, state_rows = states + (slot * H + head) * (K * V), tl.where(reverse, 0, K)
    S = load_tile(state, n, p, state_rows, V, V).to(OPERAND)
    rate, dt_bias = _decay_parameters(A_logs, dt_biases, head, reverse)

    await_inputs(OVERLAP)
    first = start * DIRECTIONS + direction
    rows, fed = first + t * DIRECTIONS, t < count
    g = tl.where(fed, rate * softplus(load_float(a + rows * A_STRIDE + head, fed) + dt_bias), 0.0)
    beta = tl.where(fed, beta_max * sigmoid(load_float(b + rows * B_STRIDE + head, fed)), 0.0)
    v = load_tile(qkv + first * STRIDE + 2 * G * K + head * V, t, p, count, TOKEN, V)
    queries = qkv + first * STRIDE + head // (H // G) * K
    qq, kk = tl.zeros((Q,), tl.float32), tl.zeros((Q,), tl.float32)
    QK, KK = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, Q), tl.float32)
    QS, KS = tl.zeros((Q, TILE_V), tl.float32), tl.zeros((Q, TILE_V), tl.float32)
    for part in tl.static_range(0, K, TILE_K):
        q = load_tile(queries, t, part + n, count, TOKEN, K).to(OPERAND)
        k = load_tile(queries + G * K, t, part + n, count, TOKEN, K).to(OPERAND)
        if part > 0:
            S = load_tile(state, part + n, p, state_rows, V, V).to(OPERAND)
        qq += tl.sum(q.to(tl.float32) * q, 1)
        kk += tl.sum(k.to(tl.float32) * k, 1)
        QK = tl.dot(q, tl.trans(k), QK, input_precision=PRECISION)
        KK = tl.dot(k, tl.trans(k), KK, input_precision=PRECISION)
        QS = tl.dot(q, S, QS, input_precision=PRECISION)
        KS = tl.dot(k, S, KS, input_precision=PRECISION)
    query_scale, key_scale = tl.rsqrt(K * (qq + l2_eps)), tl.rsqrt(kk + l2_eps)

    i, j = t[:, None], t[None, :]
    steps = step_log(g, PRECISION)
    log = tl.cumsum(steps, 0)
    seen = tl.where(reverse, (i <= j) & (i // BLOCK == j // BLOCK), j <= i)
    between = decays_between(tl.where(reverse, steps - log, log), seen) * key_scale[None, :]
    read = decay(log)
    T = invert(tl.where(i == j, 0.0, KK * between * (beta * key_scale)[:, None]), Q, OPERAND)
    error = (v - KS * (read * key_scale)[:, None]) * beta[:, None]
    N = tl.dot(T.to(OPERAND), error.to(OPERAND), input_precision=PRECISION)
    o = QS * read[:, None]
    o = tl.dot((QK * between).to(OPERAND), N.to(OPERAND), o, input_precision=PRECISION)
    o *= query_scale[:, None]
    channels, inside = head * V + p[None, :], fed[:, None] & (p[None, :] < V)
    tl.store(outputs + rows[:, None] * (H * V) + channels, o, inside)
    if gains is not None:
        o *= tl.rsqrt(tl.sum(o * o, 1) / V + norm_eps)[:, None]
        o *= load_float(of_direction(gains, reverse) + p, p < V)[None, :]
        o *= silu(load_float(z + rows[:, None] * Z_STRIDE + channels, inside))
        tl.store(normed + rows[:, None] * (H * V) + channels, o, inside)

    # Most steps keep nothing. Reading k and the state again here saves them registers above.
    if (direction == 0) & (kept > 0):
        at_keep = tl.sum(tl.where(t + 1 == kept, log, 0.0))
        share = decay(tl.where(t < kept, at_keep - log, float("-inf"))) * key_scale
        added = (N * share[:, None]).to(OPERAND)
        for done in range(0, K, TILE_K):
            keys = load_tile(queries + G * K, t, done + n, count, TOKEN, K).to(OPERAND)
            moved = load_tile(state, done + n, p, K, V, V) * decay(at_keep)
            moved = tl.dot(tl.trans(keys), added, moved, input_precision=PRECISION)
            tl.debug_barrier()  # Threads may hold copies of a cell; all have read it by now.
            within = (done + n[:, None] < K) & (p[None, :] < V)
            tl.store(state + (done + n[:, None]) * V + p[None, :], moved, within)


def _empty_results(
    qkv: Tensor, a: Tensor, b: Tensor, A_log: list[Tensor], dt_bias: list[Tensor],
    beta_max: float, states: Tensor, *rest: object,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shape = *qkv.shape[:2], states.shape[1] * states.shape[3]
    return qkv.new_empty(shape), qkv.new_empty(shape)


@operator("delta_step", _empty_results, mutates=("states",))
def triton_step(
    qkv: Tensor, a: Tensor, b: Tensor, A_log: list[Tensor], dt_bias: list[Tensor],
    beta_max: float, states: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int, l2_eps: float, longest: int,
    z: Tensor | None, gains: list[Tensor], norm_eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The normalised output, which is left unwritten without z, and o."""
    (_, H, K, V), directions = states.shape, len(A_log)
    normed, o = _empty_results(qkv, a, b, A_log, dt_bias, beta_max, states)
    # A row is one direction of one token.
    rows: list[Any] = [None if t is None else t.flatten(0, 1) for t in (qkv, a, b, z)]
    options = step_options(qkv.dtype, K, V, longest, bool(gains))
    kernel = token_step
    if longest > 1:
        kernel, options = chunk_step, options | arithmetic(qkv.dtype) | {"BLOCK": block_size}
    launch(
        kernel, (len(slots), H * tile_count(V, options["TILE_V"]), directions),
        *rows, normed, o, tuple(A_log), tuple(dt_bias), tuple(gains) or None,
        states, cu_seqlens, slots, keep, beta_max, l2_eps, norm_eps,
        *[0 if tensor is None else tensor.stride(0) for tensor in rows],
        H=H, G=(qkv.shape[2] - H * V) // (2 * K), K=K, V=V, **options,
    )  # fmt: skip
    return normed, o
