"""The delta rule's gradients, for all chunks at once, from what the two walks recorded: N, R, the
state S that enters each chunk, and the gradient dS of the one that leaves it.

    X = dO Nᵀ ⊙ Γ                Y = −low(RNᵀ) ⊙ Γ                Z = βY
    dV = βR
    dQ = γ dO Sᵀ + XK
    dK = ρ N dSᵀ − γβ R Sᵀ + XᵀQ + (Z + Zᵀ) K
    dβ = rowsum(R ⊙ (V − γ KS)) + rowsum(Y ⊙ KKᵀ)

X and Z pass through memory between two kernels. That halves the accumulators that a program holds,
and no product's result is transposed into another, which Triton can miscompile.

On Hopper, products of 64 rows that only accumulate run on into the loop's next turn. Triton 3.6
gives a prefetched tile one buffer too few if it is also read into registers, and then overwrites it
under such a product. So `across_chunks` takes sum(S ⊙ dS) as the trace of one more product.
"""

import triton
import triton.language as tl

from longreach.ops.gpu import LOG2_E
from longreach.ops.scans.delta.kernel_solve import (
    decays_between,
    load_scales,
    load_square,
    step_log,
)
from longreach.ops.scans.kernel_chunks import LEAST_LOG_DECAY, load_tile


@triton.jit
def _span(spans, chunk):
    return tl.load(spans + 2 * chunk).to(tl.int64), tl.load(spans + 2 * chunk + 1)


@triton.jit
def within_chunks(
    k, v, g, do, writes, residuals, scores, scales, spans, dv, Xs, Zs, inner,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, DO_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, Q: tl.constexpr,
    TILE_V: tl.constexpr, TILE_K: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For one head of one chunk: dV, X, Z, and the terms of dg and dβ that need no state."""
    entry, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % H
    first, length = _span(spans, tl.program_id(0) // H)
    if length > 0:
        i, row = tl.arange(0, Q), (first * H + head) * V
        strength = tl.load(scales + (entry * 3 + 2) * Q + i)[:, None]
        steps = tl.load(g + (first + i) * H + head, i < length, 0.0)
        X, Y = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, Q), tl.float32)
        dbeta = tl.zeros((Q,), tl.float32)
        for part in range(0, V, TILE_V):
            p = part + tl.arange(0, TILE_V)
            N = tl.trans(load_tile(writes + row, i, p, length, H * V, V))
            R = load_tile(residuals + row, i, p, length, H * V, V)
            dO = load_tile(do + first * DO_STRIDE + head * V, i, p, length, DO_STRIDE, V)
            values = load_tile(v + first * V_STRIDE + head * V, i, p, length, V_STRIDE, V)
            X = tl.dot(dO.to(OPERAND), N, X, input_precision=PRECISION)
            Y = tl.dot(R, N, Y, input_precision=PRECISION)
            dbeta += tl.sum(R.to(tl.float32) * values.to(tl.float32), 1)
            inside = (i[:, None] < length) & (p[None, :] < V)
            tl.store(dv + row + i[:, None] * (H * V) + p[None, :], R * strength, inside)
        P, KK = load_square(scores, entry, Q), tl.zeros((Q, Q), tl.float32)
        own_keys = k + first * K_STRIDE + head // (H // G) * K
        for part in range(0, K, TILE_K):
            n = part + tl.arange(0, TILE_K)
            keys = load_tile(own_keys, i, n, length, K_STRIDE, K).to(OPERAND)
            KK = tl.dot(keys, tl.trans(keys), KK, input_precision=PRECISION)

        log, below = tl.cumsum(step_log(steps, PRECISION), 0), i[:, None] > i[None, :]
        between = decays_between(log, i[:, None] >= i[None, :])
        square = entry * Q * Q + i[:, None] * Q + i[None, :]
        tl.store(Xs + square, X * between)
        Y = tl.where(below, -Y * between, 0.0)
        tl.store(Zs + square, Y * strength)
        Y *= KK
        paths = tl.where(below, X * P, 0.0) + Y * strength
        tl.store(inner + entry * 2 * Q + i, tl.sum(paths, 1) - tl.sum(paths, 0))
        tl.store(inner + (entry * 2 + 1) * Q + i, dbeta + tl.sum(Y, 1))


@triton.jit
def across_chunks(
    q, k, do, writes, residuals, states, dstates, Xs, Zs, scales, spans, dq, dk, outer,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, DO_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, Q: tl.constexpr,
    TILE_V: tl.constexpr, TILE_K: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For some channels of one key head of one chunk: dQ and dK, summed over its value heads, and
    the states' terms of dg and dβ. `states` and `dstates` may be None, for zeros."""
    tiles: tl.constexpr = (K + TILE_K - 1) // TILE_K
    chunk, group = tl.program_id(0) // (G * tiles), tl.program_id(0) // tiles % G
    tile = tl.program_id(0) % tiles
    first, length = _span(spans, chunk)
    if length > 0:
        i, n = tl.arange(0, Q), tile * TILE_K + tl.arange(0, TILE_K)
        own_queries, own_keys = q + first * Q_STRIDE + group * K, k + first * K_STRIDE + group * K
        dQ, dK = tl.zeros((Q, TILE_K), tl.float32), tl.zeros((Q, TILE_K), tl.float32)
        for member in range(H // G):
            head = group * (H // G) + member
            entry, row = chunk.to(tl.int64) * H + head, (first * H + head) * V
            read, write, strength, across = load_scales(scales, entry, Q)
            by_query = tl.zeros((Q, TILE_K), tl.float32)  # dO Sᵀ
            by_recall = tl.zeros((Q, TILE_K), tl.float32)  # R Sᵀ
            by_write = tl.zeros((Q, TILE_K), tl.float32)  # N dSᵀ
            passing = tl.zeros((TILE_K, TILE_K), tl.float32)  # S dSᵀ
            for part in range(0, V, TILE_V):
                p = part + tl.arange(0, TILE_V)
                if states is not None:
                    S = load_tile(states + entry * (K * V), n, p, K, V, V).to(OPERAND)
                    dO = load_tile(do + first * DO_STRIDE + head * V, i, p, length, DO_STRIDE, V)
                    R = load_tile(residuals + row, i, p, length, H * V, V)
                    dO = dO.to(OPERAND)
                    by_query = tl.dot(dO, tl.trans(S), by_query, input_precision=PRECISION)
                    by_recall = tl.dot(R, tl.trans(S), by_recall, input_precision=PRECISION)
                if dstates is not None:
                    dS = load_tile(dstates + entry * (K * V), n, p, K, V, V).to(OPERAND)
                    N = load_tile(writes + row, i, p, length, H * V, V)
                    by_write = tl.dot(N, tl.trans(dS), by_write, input_precision=PRECISION)
                    if states is not None:
                        passing = tl.dot(S, tl.trans(dS), passing, input_precision=PRECISION)
            trace = tl.sum(tl.sum(tl.where(n[:, None] == n[None, :], passing, 0.0), 1))

            # Read again for each head, since holding them would spill registers.
            queries = load_tile(own_queries, i, n, length, Q_STRIDE, K).to(OPERAND)
            keys = load_tile(own_keys, i, n, length, K_STRIDE, K).to(OPERAND)
            X, Z = load_square(Xs, entry, Q), load_square(Zs, entry, Q)
            by_query *= read[:, None]
            by_recall *= read[:, None]
            by_write *= write[:, None]
            terms = outer + (entry * tiles + tile) * 4 * Q + i
            tl.store(terms, tl.sum(by_query * queries, 1))
            tl.store(terms + Q, tl.sum(by_recall * keys, 1))
            tl.store(terms + 2 * Q, tl.sum(by_write * keys, 1))
            tl.store(terms + 3 * Q, trace * across)
            dQ += by_query
            dK += by_write - by_recall * strength[:, None]
            dQ = tl.dot(X, keys, dQ, input_precision=PRECISION)
            dK = tl.dot(tl.trans(X), queries, dK, input_precision=PRECISION)
            dK = tl.dot(Z, keys, dK, input_precision=PRECISION)
            dK = tl.dot(tl.trans(Z), keys, dK, input_precision=PRECISION)
        place = (first * G + group) * K + i[:, None] * (G * K) + n[None, :]
        inside = (i[:, None] < length) & (n[None, :] < K)
        tl.store(dq + place, dQ, inside)
        tl.store(dk + place, dK, inside)


@triton.jit
def gate_gradients(
    g, scales, spans, inner, outer, dg, dbeta,
    H: tl.constexpr, Q: tl.constexpr, HEADS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Joins the terms that `within_chunks` and `across_chunks` wrote into dg and dβ.

    Token t's decay acts on every path from before t to t or later: those that end in the chunk,
    leave it, or pass through it. Summed in that way, nothing large cancels in half precision.
    """
    chunk = tl.program_id(0).to(tl.int64)
    first, length = _span(spans, chunk)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    i = tl.arange(0, Q)[None, :]
    entry, inside = chunk * H + head, (head < H) & (i < length)
    strength = tl.load(scales + (entry * 3 + 2) * Q + i, inside, 0.0)
    ending = tl.load(inner + entry * 2 * Q + i, inside, 0.0)
    dstrength = tl.load(inner + (entry * 2 + 1) * Q + i, inside, 0.0)
    leaving, passing = tl.zeros((HEADS, Q), tl.float32), tl.zeros((HEADS, Q), tl.float32)
    for tile in tl.static_range(TILES):
        terms = outer + (entry * TILES + tile) * 4 * Q + i
        recalled = tl.load(terms + Q, inside, 0.0)
        ending += tl.load(terms, inside, 0.0) - strength * recalled
        dstrength -= recalled
        leaving += tl.load(terms + 2 * Q - 1, inside & (i > 0), 0.0)
        passing += tl.load(terms + 3 * Q, inside, 0.0)
    dlog = tl.cumsum(ending, 1, reverse=True) + tl.cumsum(leaving, 1) + passing
    token = (first + i) * H + head
    floored = tl.load(g + token, inside, 0.0).to(tl.float32) * LOG2_E < LEAST_LOG_DECAY
    tl.store(dg + token, tl.where(floored, 0.0, dlog), inside)
    tl.store(dbeta + token, dstrength, inside)
