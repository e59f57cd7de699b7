"""SSD's gradients for B, C and the decays, with all chunks in parallel.

B and C are shared by a group's heads, so a program takes one chunk and loops over heads, summing in
registers. No atomics are used, and the result is the same from run to run.
"""

import triton
import triton.language as tl

from longreach.ops.scans.ssd.kernel_walk import decay, load_tile


@triton.jit(do_not_specialize=["shares"])
def within_chunks(
    x, dy, B, C, dts, logs, spans, dscores, terms, shares,
    X_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, TILE_P: tl.constexpr, TILE_N: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Paths from x_j to y_i inside a chunk, for one of the `shares` of the heads.

    Writes the gradient of C Bᵀ, and for each head three vectors: paths that end at a token less
    those that start there, the direct gradient of Δ, and dy · x.
    """
    chunk, share = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, length = tl.load(spans + 2 * chunk).to(tl.int64), tl.load(spans + 2 * chunk + 1)
    if length <= 0:
        return
    heads = H // shares
    group = share * heads // (H // G) * N
    index = tl.arange(0, Q)
    i, j, n = index[:, None], index[None, :], tl.arange(0, TILE_N)[None, :]
    b = load_tile(B + first * B_STRIDE + group, i, n, length, B_STRIDE, N).to(OPERAND)
    c = load_tile(C + first * C_STRIDE + group, i, n, length, C_STRIDE, N).to(OPERAND)
    scores = tl.dot(c, tl.trans(b), input_precision=PRECISION)
    own_score = tl.sum(tl.where(i == j, scores, 0.0), 1)
    scores = tl.where(i > j, scores, 0.0)
    total = tl.zeros([Q, Q], tl.float32)
    for head in range(share * heads, (share + 1) * heads):
        entry = chunk * H + head
        dt, log = tl.load(dts + entry * Q + index), tl.load(logs + entry * Q + index)
        pairs = tl.zeros([Q, Q], tl.float32)
        for low in tl.static_range(0, P, TILE_P):
            p = low + tl.arange(0, TILE_P)[None, :]
            x_tile = load_tile(x + first * X_STRIDE + head * P, i, p, length, X_STRIDE, P)
            dy_tile = load_tile(dy + first * DY_STRIDE + head * P, i, p, length, DY_STRIDE, P)
            pairs = tl.dot(
                dy_tile.to(OPERAND), tl.trans(x_tile.to(OPERAND)), pairs, input_precision=PRECISION
            )
        own = tl.sum(tl.where(i == j, pairs, 0.0), 1)
        pairs *= tl.where(i >= j, decay(log[:, None] - log[None, :]), 0.0)
        total += pairs * dt[None, :]
        paths = pairs * scores
        ending, starting = tl.sum(paths * dt[None, :], 1), tl.sum(paths, 0)
        tl.store(terms + entry * 3 * Q + index, ending - starting * dt)
        tl.store(terms + (entry * 3 + 1) * Q + index, starting + own * own_score)
        tl.store(terms + (entry * 3 + 2) * Q + index, own)
    tl.store(dscores + (chunk * shares + share) * (Q * Q) + i * Q + j, total)


@triton.jit(do_not_specialize=["shares"])
def across_chunks(
    x, dy, B, C, dts, logs, spans, states, dstates, dscores, dB, dC, terms, shares,
    X_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, TILE_P: tl.constexpr, TILE_N: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Paths through the states at a chunk's edges, for one share of heads and one tile of N.

    Writes dB and dC, `dscores` included, and for each head three vectors: paths from the entering
    state to a token, from a token to the leaving state (without Δ), and from state to state.
    """
    tiles: tl.constexpr = (N + TILE_N - 1) // TILE_N
    chunk, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    share = tl.program_id(1)
    first, length = tl.load(spans + 2 * chunk).to(tl.int64), tl.load(spans + 2 * chunk + 1)
    if length <= 0:
        return
    heads = H // shares
    group = share * heads // (H // G) * N
    index = tl.arange(0, Q)
    i, j, n = index[:, None], index[None, :], tile * TILE_N + tl.arange(0, TILE_N)[None, :]
    b = load_tile(B + first * B_STRIDE + group, i, n, length, B_STRIDE, N).to(OPERAND)
    c = load_tile(C + first * C_STRIDE + group, i, n, length, C_STRIDE, N).to(OPERAND)
    dscore = dscores + (chunk * shares + share) * (Q * Q)
    dc = tl.dot(tl.load(dscore + i * Q + j), b, input_precision=PRECISION)
    db = tl.dot(tl.load(dscore + j * Q + i), c, input_precision=PRECISION)
    for head in range(share * heads, (share + 1) * heads):
        entry = chunk * H + head
        dt, log = tl.load(dts + entry * Q + index), tl.load(logs + entry * Q + index)
        last = tl.load(logs + entry * Q + Q - 1)
        read = tl.zeros([Q, TILE_N], tl.float32)
        written = tl.zeros([Q, TILE_N], tl.float32)
        passing = tl.zeros([TILE_P], tl.float32)
        for low in tl.static_range(0, P, TILE_P):
            p = low + tl.arange(0, TILE_P)
            S = load_tile(states + entry * (P * N), p[:, None], n, P, N, N)
            dS = load_tile(dstates + entry * (P * N), p[:, None], n, P, N, N)
            x_tile = load_tile(x + first * X_STRIDE + head * P, i, p[None, :], length, X_STRIDE, P)
            dy_tile = load_tile(
                dy + first * DY_STRIDE + head * P, i, p[None, :], length, DY_STRIDE, P
            )
            read = tl.dot(dy_tile.to(OPERAND), S, read, input_precision=PRECISION)
            written = tl.dot(x_tile.to(OPERAND), dS, written, input_precision=PRECISION)
            passing += tl.sum(S.to(tl.float32) * dS.to(tl.float32), 1)
        entering, leaving = decay(log), decay(last - log)
        dc += read * entering[:, None]
        db += written * (leaving * dt)[:, None]
        out = terms + (entry * tiles + tile) * 3 * Q + index
        tl.store(out, tl.sum(read * c, 1) * entering)
        tl.store(out + Q, tl.sum(written * b, 1) * leaving)
        tl.static_assert(TILE_P == Q)  # so that the partial sums of `passing` fill a vector
        tl.store(out + 2 * Q, passing * decay(last))
    place = ((first + i) * shares + share) * N + n
    tl.store(dB + place, db, (i < length) & (n < N))
    tl.store(dC + place, dc, (i < length) & (n < N))
