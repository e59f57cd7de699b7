"""SSD's Triton kernels. In `walk`, one program takes one head of one sequence, a chunk at a time.

With l the running log-decay in a chunk of Q tokens, and S the (P, N) state entering it:

    y_i = e^l_i · S C_i + Σ_{j≤i} (C_i · B_j) e^(l_i − l_j) Δ_j x_j
    S  ← e^l_Q · S + Σ_j e^(l_Q − l_j) Δ_j x_j B_jᵀ

The state stays in registers, so the forward pass moves only x and y. The gradients of x and of the
state obey the same two equations backward in time, with dy for x and with B and C exchanged. So
the kernel speaks of queries, keys and values, and serves both directions.

Outputs are computed transposed, (P, Q). The state is then the left operand of its product, which
Hopper reads from registers, and no product's result is ever transposed into another, which Triton
can miscompile.

`prepare_steps` lays Δ and l out as (chunks, H, Q), padded with Δ = 0, so the large kernels read
them as short contiguous vectors, with no masks, softplus or cumulative sum of their own.

The other gradients take all chunks in parallel. B and C are shared by a group's heads, so a program
takes one chunk and loops over heads, summing in registers, with no atomics.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import (
    card,
    chunk_capacity,
    dense,
    launch,
    padded,
    tile_count,
    token_rows,
    token_stride,
)
from longreach.ops.gpu.kernel_parts import LOG2_E, find_chunk, sigmoid, softplus
from longreach.ops.scans import kernel_segments as segments
from longreach.ops.scans.kernel_segments import SegmentedScan, Summary
from longreach.ops.split.kernel import destination
from longreach.state.step import Sequences

_WIDEST_STATE = 128
_WALKS = 256  # programs that fill a large card: two on each multiprocessor
_HEADS_PER_STEP_TILE = 16
_ROOMY = 160 * 1024  # bytes of shared memory that data-centre cards give a program
# Chunk length, operand type and precision. fp16 would overflow on states, so it is widened to tf32.
_ARITHMETIC = {
    torch.bfloat16: (64, torch.bfloat16, "tf32"),
    torch.float16: (32, torch.float32, "tf32"),
    torch.float32: (32, torch.float32, "tf32x3"),
}
_TILE_N = 64  # of `across_chunks`, whose four accumulators then just fit the registers
# One step keeps at least 2^-64 of the state. That is nothing, and it bounds the running sum, whose
# differences would otherwise lose the small steps that follow a huge one.
LEAST_LOG_DECAY = tl.constexpr(-64.0)


@triton.jit(do_not_specialize=["count"])
def prepare_steps(
    raw, A, cu_seqlens, count, spans, dts, logs,
    H: tl.constexpr, Q: tl.constexpr, HEADS: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Also writes each chunk's first token and length to `spans`."""
    chunk = tl.program_id(0)
    _, _, end, first = find_chunk(cu_seqlens, count, chunk, Q)
    tl.store(spans + 2 * chunk, first)
    tl.store(spans + 2 * chunk + 1, tl.minimum(end - first, Q))
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    row = tl.arange(0, Q)[None, :]
    inside = (head < H) & (first + row < end)
    dt = tl.load(raw + (first + row).to(tl.int64) * H + head, inside, 0.0).to(tl.float32)
    if SOFTPLUS:
        dt = tl.where(inside, softplus(dt), 0.0)
    log = tl.maximum(dt * tl.load(A + head, head < H, 0.0) * LOG2_E, LEAST_LOG_DECAY)
    place = (chunk.to(tl.int64) * H + head) * Q + row
    tl.store(dts + place, dt, head < H)
    tl.store(logs + place, tl.cumsum(log.to(logs.dtype.element_ty), 1), head < H)


@triton.jit
def load_tile(base, rows, columns, length, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Tokens `rows` and channels `columns`, which broadcast together; zero past the edges."""
    return tl.load(base + rows * STRIDE + columns, (rows < length) & (columns < WIDTH), 0.0)


@triton.jit
def decay(log):
    return tl.exp2(log.to(tl.float32))


@triton.jit
def walk(
    queries, keys, values, dts, logs, D, cu_seqlens, initial, outputs, final, records, decays,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, TILE_P: tl.constexpr, TILE_N: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Writes whichever is not None of the outputs, the final state, the state entering each chunk
    (`records`) and the decay over the whole sequence."""
    tiles: tl.constexpr = (P + TILE_P - 1) // TILE_P
    sequence = tl.program_id(0) // (H * tiles)
    head = tl.program_id(0) // tiles % H
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    i = tl.arange(0, Q)
    p = tl.program_id(0) % tiles * TILE_P + tl.arange(0, TILE_P)
    n = tl.arange(0, TILE_N)
    cell = p[:, None] * N + n[None, :]
    in_state = (p[:, None] < P) & (n[None, :] < N)
    own = (sequence.to(tl.int64) * H + head) * (P * N)
    group = head // (H // G) * N

    S = tl.zeros(cell.shape, tl.float32)
    if initial is not None:
        S = tl.load(initial + own + cell, in_state, 0.0)
    skip = 0.0
    if D is not None:
        skip = tl.load(D + head)
    total = 0.0
    chunks = tl.cdiv(end - start, Q)
    for step in range(chunks):
        chunk = chunks - 1 - step if REVERSE else step
        length = end - start - chunk * Q
        first = (start + chunk * Q).to(tl.int64)
        entry = (start // Q + sequence + chunk).to(tl.int64) * H + head
        dt, log = tl.load(dts + entry * Q + i), tl.load(logs + entry * Q + i)
        last = tl.load(logs + entry * Q + Q - 1)
        rows = i[:, None]
        k = load_tile(keys + first * KEY_STRIDE + group, rows, n[None, :], length, KEY_STRIDE, N)
        v_base = values + first * VALUE_STRIDE + head * P
        v = load_tile(v_base, rows, p[None, :], length, VALUE_STRIDE, P)
        k, v, rounded = k.to(OPERAND), tl.trans(v.to(OPERAND)), S.to(OPERAND)
        read, write = decay(log), decay(last - log) * dt
        if REVERSE:
            read, write = write, read
        if records is not None:
            tl.store(records + entry * (P * N) + cell, rounded, in_state)
        if outputs is not None:
            q_base = queries + first * QUERY_STRIDE + group
            q = tl.trans(load_tile(q_base, rows, n[None, :], length, QUERY_STRIDE, N).to(OPERAND))
            scores = tl.dot(k, q, input_precision=PRECISION)  # (keys, queries)
            if REVERSE:
                scores *= decay(log[:, None] - log[None, :]) * dt[None, :]
                scores = tl.where(rows >= i[None, :], scores, 0.0)
            else:
                scores *= decay(log[None, :] - log[:, None]) * dt[:, None]
                scores = tl.where(rows <= i[None, :], scores, 0.0)
            if D is not None:
                scores = tl.where(rows == i[None, :], scores + skip, scores)
            y = tl.dot(rounded, q, input_precision=PRECISION) * read[None, :]
            y = tl.dot(v, scores.to(OPERAND), y, input_precision=PRECISION)
            place = outputs + first * OUTPUT_STRIDE + head * P + i[None, :] * OUTPUT_STRIDE
            place += p[:, None]
            tl.store(place, y, (i[None, :] < length) & (p[:, None] < P))
        S = tl.dot((v * write[None, :]).to(OPERAND), k, S * decay(last), input_precision=PRECISION)
        total += last.to(tl.float32)
    if final is not None:
        tl.store(final + own + cell, S, in_state)
    if decays is not None:
        tl.store(decays + sequence.to(tl.int64) * H + head, tl.exp2(total))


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
    DB_STRIDE: tl.constexpr, DC_STRIDE: tl.constexpr,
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
    tl.store(dB + (first + i) * DB_STRIDE + share * N + n, db, (i < length) & (n < N))
    tl.store(dC + (first + i) * DC_STRIDE + share * N + n, dc, (i < length) & (n < N))


@triton.jit
def step_gradients(
    raw, A, spans, dts, inner, outer, draw, totals,
    H: tl.constexpr, Q: tl.constexpr, HEADS: tl.constexpr, TILES: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Joins the terms that `within_chunks` and `across_chunks` wrote into dΔ, dA and dD.

    Step t's decay acts on every path from before t to t or later. Each term below is a sum over
    such paths only, so nothing large has to cancel in half precision.
    """
    chunk = tl.program_id(0).to(tl.int64)
    first, length = tl.load(spans + 2 * chunk), tl.load(spans + 2 * chunk + 1)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    row = tl.arange(0, Q)[None, :]
    entry = chunk * H + head
    live = (head < H) & (length > 0)
    dt = tl.load(dts + entry * Q + row, live, 0.0)
    earlier_dt = tl.load(dts + entry * Q + row - 1, live & (row > 0), 0.0)
    ending = tl.load(inner + entry * 3 * Q + row, live, 0.0)
    ddt = tl.load(inner + (entry * 3 + 1) * Q + row, live, 0.0)
    skip = tl.load(inner + (entry * 3 + 2) * Q + row, live, 0.0)
    leaving = tl.zeros([HEADS, Q], tl.float32)
    passing = tl.zeros([HEADS, Q], tl.float32)
    for tile in tl.static_range(TILES):
        terms = outer + (entry * TILES + tile) * 3 * Q + row
        ending += tl.load(terms, live, 0.0)
        ddt += tl.load(terms + Q, live, 0.0)
        leaving += earlier_dt * tl.load(terms + Q - 1, live & (row > 0), 0.0)
        passing += tl.load(terms + 2 * Q, live, 0.0)
    dlog = tl.cumsum(ending, 1, reverse=True) + tl.cumsum(leaving, 1)
    dlog += tl.sum(passing, 1, keep_dims=True)
    a = tl.load(A + head, head < H, 0.0)
    dlog = tl.where(dt * a * LOG2_E > LEAST_LOG_DECAY, dlog, 0.0)
    ddt += dlog * a
    inside = (head < H) & (row < length)
    token = (first + row).to(tl.int64) * H + head
    if SOFTPLUS:
        ddt *= sigmoid(tl.load(raw + token, inside, 0.0).to(tl.float32))
    tl.store(draw + token, ddt, inside)
    tl.store(totals + chunk * 2 * H + head, tl.sum(dlog * dt, 1, keep_dims=True), head < H)
    tl.store(totals + (chunk * 2 + 1) * H + head, tl.sum(skip, 1, keep_dims=True), head < H)


def triton_ssd(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None,
    sequences: Sequences, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def scan(D: Tensor | None, B: Tensor, C: Tensor, state: Tensor | None) -> Sequence[Tensor]:
        settings = (sequences.longest, softplus, final)
        return _scan(x, dt, A.float(), B, C, D, None, state, sequences.cu_seqlens, *settings)

    D, state = (None if tensor is None else tensor.float() for tensor in (D, state))
    return segments.over_state_slices(scan, D, _WIDEST_STATE, B.to(x.dtype), C.to(x.dtype), state)


class _Scan(SegmentedScan):
    def __init__(
        self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
        dt_bias: None, cu_seqlens: Tensor, longest: int, softplus: bool,
    ) -> None:  # fmt: skip
        (tokens, H, P), (G, N) = x.shape, B.shape[1:]
        super().__init__(x, A, B, cu_seqlens, longest)
        self.dt, self.B, self.C, self.D = dt.contiguous(), token_rows(B), token_rows(C), dense(D)
        Q, self.operand, precision = _ARITHMETIC[x.dtype]
        self.chunks = chunk_capacity(tokens, self.cu_seqlens, Q)
        self.constants: dict[str, Any] = {
            "H": H, "G": G, "P": P, "N": N, "Q": Q, "PRECISION": precision,
            "OPERAND": tl.bfloat16 if self.operand == torch.bfloat16 else tl.float32,
        }  # fmt: skip
        self.step_grid = (self.chunks, tile_count(H, _HEADS_PER_STEP_TILE))
        self.step_constants = {"H": H, "Q": Q, "HEADS": _HEADS_PER_STEP_TILE, "SOFTPLUS": softplus}
        self.spans = cu_seqlens.new_empty(self.chunks, 2)
        self.dts = A.new_empty(self.chunks, H, Q)
        # In fp32, differences of an fp32 running sum would be the largest error.
        self.logs = torch.empty_like(self.dts, dtype=torch.float64 if x.itemsize == 4 else None)
        launch(
            prepare_steps, self.step_grid,
            self.dt, self.A, self.cu_seqlens, self.count, self.spans, self.dts, self.logs,
            **self.step_constants,
        )  # fmt: skip

    @staticmethod
    def segment_length(x: Tensor, longest: int) -> int:
        tokens, H, P = x.shape
        return segments.segment_length(tokens, longest, max(1, _WALKS // (H * tile_count(P, 64))))

    def _stages(self, best: int) -> int:
        """Tiles in flight: the H100's best, where shared memory allows."""
        roomy = self.operand == torch.bfloat16 and card(self.x.device).shared_memory >= _ROOMY
        return best if roomy else 1

    def walk(
        self, initial: Tensor | None, *, outputs: Tensor | None = None,
        final: Tensor | None = None, decays: Tensor | None = None,
        records: Tensor | None = None, dy: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Given `dy` the walk goes backward, and carries the state's gradient."""
        reverse = dy is not None
        queries, keys, values = (self.C, self.B, self.x) if dy is None else (self.B, self.C, dy)
        H, P, N = self.state_shape
        tile = min(padded(P), self.constants["Q"])
        launch(
            walk, (self.count * H * tile_count(P, tile),),
            queries, keys, values, self.dts, self.logs, None if outputs is None else self.D,
            self.cu_seqlens, dense(initial),
            outputs, final, records, decays, *map(token_stride, (queries, keys, values, outputs)),
            TILE_P=tile, TILE_N=padded(N), REVERSE=reverse, **self.constants,
            num_stages=self._stages(3 if outputs is None else 2 if reverse else 1),
        )  # fmt: skip

    def record(self, initial: Tensor | None, dy: Tensor, summary: Summary | None) -> Tensor:
        if summary is not None:
            self.walk(None, final=summary[0], decays=summary[1], dy=dy)
        states = self.states(self.chunks, self.operand)
        self.walk(initial, records=states)
        return states

    def gradients(
        self, records: Tensor, dy: Tensor, dfinal: Tensor | None, dinitial: Tensor | None
    ) -> list[Tensor]:
        """A walk back records the state's gradient at every chunk; the rest runs in parallel."""
        dx, dstates = destination(self.x)(), torch.empty_like(records)
        self.walk(dfinal, outputs=dx, records=dstates, final=dinitial, dy=dy)
        (H, _, N), G, Q = self.state_shape, self.constants["G"], self.constants["Q"]
        shares = G
        while shares * self.chunks < 2 * _WALKS and H // shares % 2 == 0:
            shares *= 2
        tile_n = min(padded(N), _TILE_N)
        tiles = tile_count(N, tile_n)
        inputs = (self.x, dy, self.B, self.C)
        common = (*inputs, self.dts, self.logs, self.spans)
        strides = [tensor.stride(0) for tensor in inputs]
        dscores = records.new_empty(self.chunks, shares, Q, Q)
        inner = self.A.new_empty(self.chunks, H, 3, Q)
        launch(
            within_chunks, (self.chunks, shares),
            *common, dscores, inner, shares, *strides,
            TILE_P=Q, TILE_N=padded(N), **self.constants, num_stages=1,
        )  # fmt: skip
        outer = self.A.new_empty(self.chunks, H, tiles, 3, Q)
        whole = shares == G  # Otherwise each share writes a part of the sum, in fp32.
        dB, dC = (
            destination(tensor)() if whole else self.A.new_empty(len(dy), G, shares // G, N)
            for tensor in (self.B, self.C)
        )
        launch(
            across_chunks, (self.chunks * tiles, shares),
            *common, records, dstates, dscores, dB, dC, outer, shares, *strides,
            dB.stride(0), dC.stride(0),
            TILE_P=Q, TILE_N=tile_n, **self.constants,
            num_stages=self._stages(1 if G == H else 3),  # One head has no loop to pipeline.
        )  # fmt: skip
        ddt, totals = torch.empty_like(self.dt), self.A.new_empty(self.chunks, 2, H)
        launch(
            step_gradients, self.step_grid,
            self.dt, self.A, self.spans, self.dts, inner, outer, ddt, totals,
            TILES=tiles, **self.step_constants,
        )  # fmt: skip
        if not whole:
            dB, dC = dB.sum(2).to(dy.dtype), dC.sum(2).to(dy.dtype)
        return [dx, ddt, totals[:, 0].sum(0), dB, dC, totals[:, 1].sum(0), torch.empty_like(self.A)]


_scan = segments.scan_operator("ssd", _Scan)
