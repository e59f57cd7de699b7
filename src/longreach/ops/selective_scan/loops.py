"""The selective scan's loops, compiled by numba.

One task is a sequence and `LANES` channels. Its state is laid out (N, LANES), so the innermost loop
runs over channels and vectorises. The backward pass stores one state per `SPAN` tokens and replays
each span, which keeps its scratch in cache at any length.
"""

import numpy as np
from numba import prange

from longreach.ops.compiled.parts import Array, by_channel, by_lane, exp, parallel, task

LANES = 64
SPAN = 16


@task
def _copy(source: Array, out: Array) -> None:
    for n in range(source.shape[0]):
        for d in range(source.shape[1]):
            out[n, d] = source[n, d]


@task
def _scan(
    u: Array, dt: Array, a: Array, B: Array, C: Array, h: Array, y: Array, t0: int, t1: int, c0: int
) -> None:
    """Advance `h` over tokens `t0:t1`, for the channels from `c0`, and write their outputs."""
    width = h.shape[1]
    for t in range(t0, t1):
        u_t, dt_t, y_t = u[t, c0 : c0 + width], dt[t, c0 : c0 + width], y[t, c0 : c0 + width]
        for d in range(width):
            y_t[d] = 0
        for n in range(h.shape[0]):
            b, c = B[t, n], C[t, n]
            for d in range(width):
                value = exp(dt_t[d] * a[n, d]) * h[n, d] + dt_t[d] * u_t[d] * b
                h[n, d] = value
                y_t[d] += value * c


@parallel
def forward(
    u: Array, dt: Array, A: Array, B: Array, C: Array, state: Array, bounds: Array,
    y: Array, final: Array,
) -> None:  # fmt: skip
    tiles = -(-u.shape[1] // LANES)
    for index in prange(len(state) * tiles):
        s, c0 = np.int64(index) // tiles, np.int64(index) % tiles * LANES
        width = min(LANES, u.shape[1] - c0)
        h = by_lane(state[s], c0, width)
        t0, t1 = np.int64(bounds[s]), np.int64(bounds[s + 1])
        _scan(u, dt, by_lane(A, c0, width), B, C, h, y, t0, t1, c0)
        by_channel(h, final[s], c0)


@task
def _unscan(
    u: Array, dt: Array, a: Array, B: Array, C: Array, h: Array, dy: Array, dh: Array,
    du: Array, ddt: Array, da: Array, dB: Array, dC: Array, start: int, end: int, c0: int,
) -> None:  # fmt: skip
    """Take `dh` from a sequence's end to its start, and write every gradient on the way."""
    states, width = h.shape
    spans = -(-(end - start) // SPAN)
    marks = np.empty((spans, states, width), h.dtype)
    for k in range(spans):
        _copy(h, marks[k])
        if k + 1 < spans:  # du is scratch until the reverse pass reaches these tokens
            _scan(u, dt, a, B, C, h, du, start + k * SPAN, start + (k + 1) * SPAN, c0)
    hs = np.empty((SPAN + 1, states, width), h.dtype)
    decays = np.empty((SPAN, states, width), h.dtype)
    zero = h.dtype.type(0)
    for k in range(spans - 1, -1, -1):
        t0 = start + k * SPAN
        count = min(SPAN, end - t0)
        _copy(marks[k], hs[0])
        for i in range(count):
            u_t, dt_t = u[t0 + i, c0 : c0 + width], dt[t0 + i, c0 : c0 + width]
            before, after, decay = hs[i], hs[i + 1], decays[i]
            for n in range(states):
                b = B[t0 + i, n]
                for d in range(width):
                    kept = exp(dt_t[d] * a[n, d])
                    decay[n, d] = kept
                    after[n, d] = kept * before[n, d] + dt_t[d] * u_t[d] * b
        for i in range(count - 1, -1, -1):
            t = t0 + i
            u_t, dt_t, dy_t = u[t, c0 : c0 + width], dt[t, c0 : c0 + width], dy[t, c0 : c0 + width]
            du_t, ddt_t = du[t, c0 : c0 + width], ddt[t, c0 : c0 + width]
            before, after, decay = hs[i], hs[i + 1], decays[i]
            for d in range(width):
                du_t[d] = 0
                ddt_t[d] = 0
            for n in range(states):
                b, c, db, dc = B[t, n], C[t, n], zero, zero
                for d in range(width):
                    g = dh[n, d] + dy_t[d] * c
                    db += g * dt_t[d] * u_t[d]
                    dc += dy_t[d] * after[n, d]
                    du_t[d] += g * b
                    dh[n, d] = g * decay[n, d]
                dB[t, n], dC[t, n] = db, dc
                for d in range(width):
                    dlog = dh[n, d] * before[n, d]
                    da[n, d] += dlog * dt_t[d]
                    ddt_t[d] += dlog * a[n, d]
            for d in range(width):
                ddt_t[d] += du_t[d] * u_t[d]
                du_t[d] *= dt_t[d]


@parallel
def backward(
    u: Array, dt: Array, A: Array, B: Array, C: Array, state: Array, bounds: Array,
    dy: Array, dfinal: Array,
    du: Array, ddt: Array, dA: Array, dB: Array, dC: Array, dstate: Array,
) -> None:  # fmt: skip
    """dA comes per sequence, and dB and dC per tile of channels, for the caller to sum."""
    tiles = -(-u.shape[1] // LANES)
    for index in prange(len(state) * tiles):
        s, tile = np.int64(index) // tiles, np.int64(index) % tiles
        c0 = tile * LANES
        width = min(LANES, u.shape[1] - c0)
        a, h = by_lane(A, c0, width), by_lane(state[s], c0, width)
        dh, da = by_lane(dfinal[s], c0, width), np.zeros_like(a)
        t0, t1 = np.int64(bounds[s]), np.int64(bounds[s + 1])
        _unscan(u, dt, a, B, C, h, dy, dh, du, ddt, da, dB[tile], dC[tile], t0, t1, c0)
        by_channel(dh, dstate[s], c0)
        by_channel(da, dA[s], c0)
