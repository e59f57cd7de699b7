"""The fused steps' loops, for one direction, in fp32.

A task takes one sequence, and a head or a run of channels, whose state stays in the first-level
cache while it walks the tokens. That is fast enough for steps of any length.
"""

import math

import numpy as np
from numba import float32, prange

from longreach.ops.compiled.parts import Array, by_channel, by_lane, exp, parallel, task

_CONVOLVED = 256
_SELECTED = 64


@task
def _silu(x: float) -> float:
    return x / (float32(1) + exp(-x))


@task
def _softplus(x: float) -> float:
    """log(1 + e) is 2 atanh(e / (2 + e)), whose series vectorises where a logarithm would not."""
    e = exp(-abs(x))
    s = e / (float32(2) + e)
    r = s * s
    p = float32(2 / 7) + r * (float32(2 / 9) + r * (float32(2 / 11) + r * float32(2 / 13)))
    return max(x, float32(0)) + s * (float32(2) + r * (float32(2 / 3) + r * (float32(0.4) + r * p)))


@task
def _convolve(
    x: Array, column: int, out: Array, weight: Array, bias: Array, tail: Array,
    kept: int, reverse_block: int, first: int,
) -> None:  # fmt: skip
    last, reach = min(first + _CONVOLVED, len(weight)), len(tail)
    taps, inputs = by_lane(weight, first, last - first), slice(column + first, column + last)
    for t in range(len(x)):
        y, offsets = out[t, first:last], bias[first:last]
        for c in range(len(y)):
            y[c] = offsets[c]
        end = min(len(x), (t // reverse_block + 1) * reverse_block) if reverse_block else len(x)
        for k in range(reach + 1):
            token = t + reach - k if reverse_block else t - reach + k
            if token < end:
                row = x[token, inputs] if token >= 0 else tail[token + reach, first:last]
                for c in range(len(y)):
                    y[c] += taps[k, c] * row[c]
        for c in range(len(y)):
            y[c] = _silu(y[c])
    for k in range(reach if kept and not reverse_block else 0):
        token = k + kept - reach
        row = x[token, inputs] if token >= 0 else tail[token + reach, first:last]
        held = tail[k, first:last]
        for c in range(len(row)):
            held[c] = row[c]


@parallel
def convolve(
    x: Array, column: int, out: Array, weight: Array, bias: Array, tails: Array,
    bounds: Array, slots: Array, keep: Array, reverse_block: int,
) -> None:  # fmt: skip
    """The inputs start at a `column` of x. A `reverse_block` of 0 means the forward direction."""
    parts = -(-len(weight) // _CONVOLVED)
    for index in prange(len(slots) * parts):
        s, part = divmod(np.int64(index), parts)
        tokens = slice(bounds[s], bounds[s + 1])
        _convolve(
            x[tokens], column, out[tokens], weight, bias, tails[slots[s]],
            keep[s], reverse_block, part * _CONVOLVED,
        )  # fmt: skip


@task
def _select(
    u: Array, z: Array, column: int, delta: Array, B: Array, C: Array, gated: Array, memory: Array,
    dt_bias: Array, A_log: Array, D: Array, state: Array,
    start: int, end: int, kept: int, reverse_block: int, first: int,
) -> None:  # fmt: skip
    width = min(_SELECTED, len(D) - first)
    lanes = slice(first, first + width)
    h, A = by_lane(state, first, width), by_lane(A_log, first, width)
    for n in range(len(A)):
        for c in range(width):
            A[n, c] = -exp(A[n, c])
    dt, offsets, skip = np.empty(width, np.float32), dt_bias[lanes], D[lanes]
    for i in range(end - start):
        t = end - 1 - i if reverse_block else start + i
        if reverse_block and (i == 0 or (t - start + 1) % reverse_block == 0):
            h.fill(0)
        x, raw, y = u[t, lanes], delta[t, lanes], memory[t, lanes]
        for c in range(width):
            dt[c] = _softplus(raw[c] + offsets[c])
            y[c] = skip[c] * x[c]
        for n in range(len(h)):
            write, read = B[t, n], C[t, n]
            for c in range(width):
                value = exp(dt[c] * A[n, c]) * h[n, c] + dt[c] * x[c] * write
                h[n, c] = value
                y[c] += value * read
        gate, out = z[t, column + first :], gated[t, lanes]
        for c in range(width):
            out[c] = y[c] * _silu(gate[c])
        if i + 1 == kept and not reverse_block:
            by_channel(h, state, first)


@parallel
def mamba(
    u: Array, z: Array, column: int, delta: Array, B: Array, C: Array, gated: Array, memory: Array,
    dt_bias: Array, A_log: Array, D: Array, states: Array,
    bounds: Array, slots: Array, keep: Array, reverse_block: int,
) -> None:  # fmt: skip
    parts = -(-len(D) // _SELECTED)
    for index in prange(len(slots) * parts):
        s, part = divmod(np.int64(index), parts)
        _select(
            u, z, column, delta, B, C, gated, memory, dt_bias, A_log, D, states[slots[s]],
            bounds[s], bounds[s + 1], keep[s], reverse_block, part * _SELECTED,
        )  # fmt: skip


@task
def _scan_head(
    projected: Array, convolved: Array, gated: Array, memory: Array,
    dt_bias: Array, A_log: Array, D: Array, state: Array, dt_min: float, dt_max: float,
    start: int, end: int, kept: int, reverse_block: int, head: int,
) -> None:  # fmt: skip
    (head_dim, size), heads, inner = state.shape, len(D), gated.shape[1]
    shared = (convolved.shape[1] - inner) // 2
    of_B = inner + head // (heads * size // shared) * size
    lanes = slice(head * head_dim, (head + 1) * head_dim)
    A = -math.exp(A_log[head])
    for i in range(end - start):
        t = end - 1 - i if reverse_block else start + i
        if reverse_block:
            if i == 0 or (t - start + 1) % reverse_block == 0:
                state = np.zeros((head_dim, size), np.float32)
        elif i == kept:  # The slot has taken all that it keeps.
            state = state.copy()
        dt = _softplus(projected[t, head - heads] + dt_bias[head])
        dt = min(max(dt, float32(dt_min)), float32(dt_max))
        decay, row = exp(dt * A), convolved[t]
        x, B, C, y = row[lanes], row[of_B:], row[of_B + shared :], memory[t, lanes]
        for p in range(0, head_dim, 2):  # Two rows share their loads of B and C.
            q = min(p + 1, head_dim - 1)
            write_p, write_q = dt * x[p], dt * x[q]
            total_p, total_q = D[head] * x[p], D[head] * x[q]
            for n in range(size):
                new_p = decay * state[p, n] + write_p * B[n]
                new_q = decay * state[q, n] + write_q * B[n]
                total_p, total_q = total_p + new_p * C[n], total_q + new_q * C[n]
                state[p, n], state[q, n] = new_p, new_q
            y[p], y[q] = total_p, total_q
        gate, out = projected[t, lanes], gated[t, lanes]
        for p in range(head_dim):
            out[p] = y[p] * _silu(gate[p])


@task
def _normalise(x: Array, gain: Array, groups: int, eps: float) -> None:
    size = len(x) // groups
    for first in range(0, len(x), size):
        run, scales, total = x[first : first + size], gain[first : first + size], float32(0)
        for c in range(size):
            total += run[c] * run[c]
        factor = float32(1 / math.sqrt(total / size + eps))
        for c in range(size):
            run[c] *= factor * scales[c]


@parallel
def mamba2(
    projected: Array, convolved: Array, out: Array, memory: Array,
    dt_bias: Array, A_log: Array, D: Array, states: Array, dt_min: float, dt_max: float,
    gain: Array, norm_groups: int, eps: float,
    bounds: Array, slots: Array, keep: Array, reverse_block: int,
) -> None:  # fmt: skip
    for index in prange(len(slots) * len(D)):
        s, head = divmod(np.int64(index), len(D))
        _scan_head(
            projected, convolved, out, memory, dt_bias, A_log, D, states[slots[s], head],
            dt_min, dt_max, bounds[s], bounds[s + 1], keep[s], reverse_block, head,
        )  # fmt: skip
    for token in prange(len(out)):
        _normalise(out[token], gain, norm_groups, eps)
