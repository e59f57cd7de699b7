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

`prepare_steps` lays Δ and l out as (chunks, H, 2, Q), padded with Δ = 0, so the large kernels read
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
from triton.tools.ragged_tma import to_ragged_indices

from longreach.ops.gpu import (
    card,
    chunk_capacity,
    dense,
    launch,
    padded,
    sum_rows,
    tile_count,
    token_rows,
    token_stride,
)
from longreach.ops.gpu.cards import AMPERE_MEMORY
from longreach.ops.gpu.descriptors import describable, describe, describe_spans
from longreach.ops.gpu.kernel_parts import LOG2_E, find_chunk, prefetch, sigmoid, softplus
from longreach.ops.scans import kernel_segments as segments
from longreach.ops.scans.kernel_chunks import (
    LEAST_LOG_DECAY,
    arithmetic,
    decay,
    load_tile,
    operand_type,
)
from longreach.ops.scans.kernel_segments import Boundary, SegmentedScan
from longreach.ops.split.kernel import destination
from longreach.state.step import Sequences

_WIDEST_STATE = 128
_WALKS = 256  # programs that fill a large card: two on each multiprocessor
_HEADS_PER_STEP_TILE = 16
_LONG = 256  # tokens of the mean sequence, from which few chunks are partly empty
_TILE_N = 64  # of `across_chunks`, whose four accumulators then just fit the registers
_AHEAD = 2  # chunks between the one that a walk asks L2 for and the one that it is at


@triton.jit
def _biased(rows, dt_bias, head, inside, H: tl.constexpr):
    dt = tl.load(rows + head, inside, 0.0).to(tl.float32)
    if dt_bias is not None:
        dt += tl.load(dt_bias + head, head < H, 0.0)
    return dt


@triton.jit(do_not_specialize=["count"])
def prepare_steps(
    raw, A, dt_bias, cu_seqlens, count, spans, steps, STRIDE: tl.constexpr,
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
    dt = _biased(raw + (first + row).to(tl.int64) * STRIDE, dt_bias, head, inside, H)
    dt = tl.where(inside, softplus(dt) if SOFTPLUS else dt, 0.0)
    log = tl.maximum(dt * tl.load(A + head, head < H, 0.0) * LOG2_E, LEAST_LOG_DECAY)
    steps += (chunk.to(tl.int64) * H + head) * (2 * Q)
    tl.store(steps + row, dt, head < H)
    tl.store(steps + Q + row, tl.cumsum(log.to(steps.dtype.element_ty), 1), head < H)


@triton.jit
def _tokens(
    source, first, length, part, low, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    Q: tl.constexpr, TILE: tl.constexpr, DESCRIBED: tl.constexpr = False,
):  # fmt: skip
    """A chunk's rows of one head or group, from its channel `low`."""
    if DESCRIBED:
        a, b, row = to_ragged_indices(first, length, 0)
        tile = source.load([a, b, row, part * WIDTH + low]).reshape(Q, TILE)
    else:
        base = source + first.to(tl.int64) * STRIDE + part * WIDTH
        tile = load_tile(base, tl.arange(0, Q), low + tl.arange(0, TILE), length, STRIDE, WIDTH)
    return tile


@triton.jit
def _steps(source, entry, Q: tl.constexpr, DESCRIBED: tl.constexpr = False):
    """Δ and l of one chunk and head."""
    if DESCRIBED:
        row = 2 * entry.to(tl.int32)
        dt, log = source.load([row, 0]).reshape(Q), source.load([row + 1, 0]).reshape(Q)
    else:
        place = source + entry * (2 * Q) + tl.arange(0, Q)
        dt, log = tl.load(place), tl.load(place + Q)
    return dt.to(tl.float32), log


@triton.jit
def walk(
    cu_seqlens, outputs, queries, keys, values, steps, records, plain_values, plain_steps, D,
    initial, final, decays,
    OUTPUT_STRIDE: tl.constexpr, QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr, H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, TILE_P: tl.constexpr, TILE_N: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, REVERSE: tl.constexpr, DESCRIBED: tl.constexpr,
    AHEAD: tl.constexpr,
):  # fmt: skip
    """Writes whichever is not None of the outputs, the final state, the state entering each chunk
    (`records`) and the decay over the whole sequence.

    If `DESCRIBED`, the arguments from `outputs` to `records` are descriptors.
    """
    tiles: tl.constexpr = (P + TILE_P - 1) // TILE_P
    sequence = tl.program_id(0) // (H * tiles)
    head = tl.program_id(0) // tiles % H
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    i = tl.arange(0, Q)
    low = tl.program_id(0) % tiles * TILE_P
    p, n = low + tl.arange(0, TILE_P), tl.arange(0, TILE_N)
    cell = p[:, None] * N + n[None, :]
    in_state = (p[:, None] < P) & (n[None, :] < N)
    own = (sequence.to(tl.int64) * H + head) * (P * N)
    group = head // (H // G)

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
        first = start + chunk * Q
        length = end - first
        entry = (start // Q + sequence + chunk).to(tl.int64) * H + head
        dt, log = _steps(steps, entry, Q, DESCRIBED)
        last = tl.load(plain_steps + (entry + 1) * (2 * Q) - 1)
        rows = i[:, None]
        if AHEAD:  # Shared memory has no room for more tiles in flight.
            coming = tl.minimum(tl.maximum(first + AHEAD * Q + rows, start), end - 1).to(tl.int64)
            lines = head * P + low + tl.arange(0, 2)[None, :] * (TILE_P // 2)
            prefetch(plain_values + coming * VALUE_STRIDE + lines)
        k = _tokens(keys, first, length, group, 0, KEY_STRIDE, N, Q, TILE_N, DESCRIBED)
        v = _tokens(values, first, length, head, low, VALUE_STRIDE, P, Q, TILE_P, DESCRIBED)
        k, v, rounded = k.to(OPERAND), tl.trans(v.to(OPERAND)), S.to(OPERAND)
        read, write = decay(log), decay(last - log) * dt
        if REVERSE:
            read, write = write, read
        if records is not None:
            if DESCRIBED:
                records.store([entry.to(tl.int32), low, 0], rounded.reshape(1, TILE_P, TILE_N))
            else:
                tl.store(records + entry * (P * N) + cell, rounded, in_state)
        if outputs is not None:
            q = _tokens(queries, first, length, group, 0, QUERY_STRIDE, N, Q, TILE_N, DESCRIBED)
            q = tl.trans(q.to(OPERAND))
            y = tl.dot(rounded, q, input_precision=PRECISION) * read[None, :]
            # The skip goes wherever this kind of walk has the registers for it.
            if D is not None and (REVERSE or DESCRIBED):
                y += skip * v
            scores = tl.dot(k, q, input_precision=PRECISION)  # (keys, queries)
            if REVERSE:
                scores *= decay(log[:, None] - log[None, :]) * dt[None, :]
                scores = tl.where(rows >= i[None, :], scores, 0.0)
            else:
                scores *= decay(log[None, :] - log[:, None]) * dt[:, None]
                scores = tl.where(rows <= i[None, :], scores, 0.0)
                if D is not None and not DESCRIBED:
                    scores = tl.where(rows == i[None, :], scores + skip, scores)
            y = tl.dot(v, scores.to(OPERAND), y, input_precision=PRECISION)
            if DESCRIBED:
                a, b, row = to_ragged_indices(first, length, 0)
                tile = tl.trans(y.to(OPERAND)).reshape(1, 1, Q, TILE_P)
                outputs.store([a, b, row, head * P + low], tile)
            else:
                place = outputs + first.to(tl.int64) * OUTPUT_STRIDE + head * P
                place += i[None, :] * OUTPUT_STRIDE + p[:, None]
                tl.store(place, y, (i[None, :] < length) & (p[:, None] < P))
        S = tl.dot((v * write[None, :]).to(OPERAND), k, S * decay(last), input_precision=PRECISION)
        total += last.to(tl.float32)
    if final is not None:
        tl.store(final + own + cell, S, in_state)
    if decays is not None:
        tl.store(decays + sequence.to(tl.int64) * H + head, tl.exp2(total))


@triton.jit(do_not_specialize=["shares"])
def within_chunks(
    x, dy, B, C, steps, spans, dscores, own_scores, terms, shares,
    X_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, TILE_P: tl.constexpr, TILE_N: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Paths from x_j to y_i inside a chunk, for one of the `shares` of the heads.

    Writes the gradient of C Bᵀ and that matrix's diagonal. For each head it writes the paths that
    end at a token, in pairs with dy · x, and then those that start at one (without Δ).
    """
    chunk, share = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, length = tl.load(spans + 2 * chunk), tl.load(spans + 2 * chunk + 1)
    if length <= 0:
        return
    heads = H // shares
    group = share * heads // (H // G)
    index = tl.arange(0, Q)
    i, j = index[:, None], index[None, :]
    b = _tokens(B, first, length, group, 0, B_STRIDE, N, Q, TILE_N).to(OPERAND)
    c = _tokens(C, first, length, group, 0, C_STRIDE, N, Q, TILE_N).to(OPERAND)
    scores = tl.dot(c, tl.trans(b), input_precision=PRECISION)
    tl.store(own_scores + (chunk * G + group) * Q + index, tl.sum(tl.where(i == j, scores, 0.0), 1))
    scores = tl.where(i > j, scores, 0.0)
    total = tl.zeros([Q, Q], tl.float32)
    for head in tl.range(share * heads, (share + 1) * heads, num_stages=STAGES):
        entry = chunk * H + head
        dt, log = _steps(steps, entry, Q)
        pairs = tl.zeros([Q, Q], tl.float32)
        for low in tl.static_range(0, P, TILE_P):
            x_tile = _tokens(x, first, length, head, low, X_STRIDE, P, Q, TILE_P)
            dy_tile = _tokens(dy, first, length, head, low, DY_STRIDE, P, Q, TILE_P)
            pairs = tl.dot(
                dy_tile.to(OPERAND), tl.trans(x_tile.to(OPERAND)), pairs, input_precision=PRECISION
            )
        own = tl.sum(tl.where(i == j, pairs, 0.0), 1)
        pairs *= tl.where(i >= j, decay(log[:, None] - log[None, :]), 0.0)
        stepped = pairs * dt[None, :]
        total += stepped
        by_end = tl.join(tl.sum(stepped * scores, 1), own)
        tl.store(terms + entry * 3 * Q + 2 * i + tl.arange(0, 2)[None, :], by_end)
        tl.store(terms + (entry * 3 + 2) * Q + index, tl.sum(pairs * scores, 0))
    tl.store(dscores + (chunk * shares + share) * (Q * Q) + i * Q + j, total)


@triton.jit(do_not_specialize=["shares"])
def across_chunks(
    x, dy, B, C, steps, spans, states, dstates, dscores, dB, dC, terms, shares,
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
    i, j, n = index[:, None], index[None, :], tile * TILE_N + tl.arange(0, TILE_N)
    b = load_tile(B + first * B_STRIDE + group, index, n, length, B_STRIDE, N).to(OPERAND)
    c = load_tile(C + first * C_STRIDE + group, index, n, length, C_STRIDE, N).to(OPERAND)
    dscore = dscores + (chunk * shares + share) * (Q * Q)
    dc = tl.dot(tl.load(dscore + i * Q + j), b, input_precision=PRECISION)
    db = tl.dot(tl.load(dscore + j * Q + i), c, input_precision=PRECISION)
    for head in range(share * heads, (share + 1) * heads):
        entry = chunk * H + head
        dt, log = _steps(steps, entry, Q)
        last = tl.load(steps + (entry + 1) * (2 * Q) - 1)
        read = tl.zeros([Q, TILE_N], tl.float32)
        written = tl.zeros([Q, TILE_N], tl.float32)
        passing = tl.zeros([TILE_P], tl.float32)
        for low in tl.static_range(0, P, TILE_P):
            p = low + tl.arange(0, TILE_P)
            S = load_tile(states + entry * (P * N), p, n, P, N, N)
            dS = load_tile(dstates + entry * (P * N), p, n, P, N, N)
            x_tile = load_tile(x + first * X_STRIDE + head * P, index, p, length, X_STRIDE, P)
            dy_tile = load_tile(dy + first * DY_STRIDE + head * P, index, p, length, DY_STRIDE, P)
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
    raw, A, dt_bias, spans, steps, own_scores, inner, outer, draw, totals,
    STRIDE: tl.constexpr, DRAW_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, Q: tl.constexpr, HEADS: tl.constexpr, TILES: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Joins the terms that `within_chunks` and `across_chunks` wrote into dΔ, and into each
    chunk's part of dA, dD and the bias's gradient.

    Step t's decay acts on every path from before t to t or later. Each term below is a sum over
    such paths only, so nothing large has to cancel in half precision.
    """
    chunk = tl.program_id(0).to(tl.int64)
    first, length = tl.load(spans + 2 * chunk), tl.load(spans + 2 * chunk + 1)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    row = tl.arange(0, Q)[None, :]
    entry = chunk * H + head
    live = (head < H) & (length > 0)
    dt = tl.load(steps + entry * (2 * Q) + row, live, 0.0).to(tl.float32)
    earlier_dt = tl.load(steps + entry * (2 * Q) + row - 1, live & (row > 0), 0.0).to(tl.float32)
    ending = tl.load(inner + entry * 3 * Q + 2 * row, live, 0.0)
    skip = tl.load(inner + entry * 3 * Q + 2 * row + 1, live, 0.0)
    starting = tl.load(inner + (entry * 3 + 2) * Q + row, live, 0.0)
    ending -= starting * dt
    own_score = tl.load(own_scores + (chunk * G + head // (H // G)) * Q + row, live, 0.0)
    ddt = starting + skip * own_score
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
    token = (first + row).to(tl.int64)
    if SOFTPLUS:
        ddt *= sigmoid(_biased(raw + token * STRIDE, dt_bias, head, inside, H))
    tl.store(draw + token * DRAW_STRIDE + head, ddt, inside)
    totals += chunk * 3 * H + head
    tl.store(totals, tl.sum(dlog * dt, 1, keep_dims=True), head < H)
    tl.store(totals + H, tl.sum(skip, 1, keep_dims=True), head < H)
    tl.store(totals + 2 * H, tl.sum(tl.where(inside, ddt, 0.0), 1, keep_dims=True), head < H)


def triton_ssd(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, state: Tensor | None, sequences: Sequences, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    learning = torch.is_grad_enabled() and any(t.requires_grad for t in (x, dt, A, B, C))
    settings = sequences.longest, softplus, final, learning and not torch.compiler.is_compiling()

    def scan(D: Tensor | None, B: Tensor, C: Tensor, state: Tensor | None) -> Sequence[Tensor]:
        tensors = x, dt, A.float(), B, C, D, dt_bias, None, state
        return _scan(*tensors, sequences.cu_seqlens, *settings)

    D, dt_bias, state = (None if t is None else t.float() for t in (D, dt_bias, state))
    return segments.over_state_slices(scan, D, _WIDEST_STATE, B.to(x.dtype), C.to(x.dtype), state)


class _Scan(SegmentedScan):
    def __init__(
        self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
        dt_bias: Tensor | None, gate: None, cu_seqlens: Tensor, longest: int, softplus: bool,
    ) -> None:  # fmt: skip
        (tokens, H, P), (G, N) = x.shape, B.shape[1:]
        super().__init__(x, A, B, cu_seqlens, longest)
        self.dt, self.B, self.C = token_rows(dt), token_rows(B), token_rows(C)
        self.D, self.dt_bias = dense(D), dense(dt_bias)
        self.operand = operand_type(x.dtype)
        Q = 128 // self.operand.itemsize
        self.chunks = chunk_capacity(tokens, self.cu_seqlens, Q)
        self.constants: dict[str, Any] = {"H": H, "G": G, "P": P, "N": N, "Q": Q}
        self.constants |= arithmetic(x.dtype)
        self.step_grid = (self.chunks, tile_count(H, _HEADS_PER_STEP_TILE))
        self.step_constants = {
            "STRIDE": self.dt.stride(0), "H": H, "Q": Q, "HEADS": _HEADS_PER_STEP_TILE,
            "SOFTPLUS": softplus,
        }  # fmt: skip
        self.spans = cu_seqlens.new_empty(self.chunks, 2)
        # In fp32, differences of an fp32 running sum would be the largest error.
        precise = torch.float64 if x.itemsize == 4 else torch.float32
        self.steps = A.new_empty(self.chunks, H, 2, Q, dtype=precise)
        launch(
            prepare_steps, self.step_grid,
            self.dt, self.A, self.dt_bias, self.cu_seqlens, self.count, self.spans, self.steps,
            **self.step_constants,
        )  # fmt: skip

    @staticmethod
    def segment_length(x: Tensor, longest: int) -> int:
        tokens, H, P = x.shape
        return segments.segment_length(tokens, longest, max(1, _WALKS // (H * tile_count(P, 64))))

    def _is_long(self) -> bool:
        """Whether the chunks' states are compact enough to keep, and worth a descriptor's cost."""
        return self.operand == torch.bfloat16 and self.x.shape[0] >= _LONG * self.count

    def _describes(self, *tensors: Tensor | None) -> bool:
        """Whether Hopper's copy engine can move the tiles of these."""
        (_, P, N), Q = self.state_shape, self.constants["Q"]
        return self._is_long() and P % Q == 0 and padded(N) == N and describable(self.x, *tensors)

    def _stages(self, best: int) -> int:
        """Tiles in flight: the H100's best, where shared memory allows."""
        roomy = card(self.x.device).shared_memory >= AMPERE_MEMORY
        return best if roomy and self.operand == torch.bfloat16 else 1

    def walk(
        self, initial: Tensor | None, *, outputs: Tensor | None = None,
        final: Tensor | None = None, decays: Tensor | None = None, keep: bool = False,
        records: Tensor | None = None, dy: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Given `dy` the walk goes backward, and carries the state's gradient."""
        if keep and self._is_long():
            records = self.kept = self.states(self.chunks, self.operand)
        queries, keys, values = (self.C, self.B, self.x) if dy is None else (self.B, self.C, dy)
        (H, P, N), G, Q = self.state_shape, self.constants["G"], self.constants["Q"]
        tile, reverse = min(padded(P), Q), dy is not None
        tiled: list[Any] = [outputs, queries, keys, values, self.steps, records]
        strides = map(token_stride, tiled[:4])
        if described := outputs is not None and self._describes(outputs, queries, keys, values):
            tiled = [
                describe_spans(outputs, H * P, (Q, tile)), describe_spans(queries, G * N, (Q, N)),
                describe_spans(keys, G * N, (Q, N)), describe_spans(values, H * P, (Q, tile)),
                describe(self.steps.view(-1, Q), (1, Q)),
                None if records is None else describe(records.view(-1, P, N), (1, tile, N)),
            ]  # fmt: skip
        ahead = _AHEAD if described and not values.is_cpu else 0  # The interpreter cannot prefetch.
        launch(
            walk, (self.count * H * tile_count(P, tile),),
            self.cu_seqlens, *tiled, values, self.steps,
            None if outputs is None else self.D, dense(initial), final, decays, *strides,
            TILE_P=tile, TILE_N=padded(N), REVERSE=reverse, DESCRIBED=described,
            AHEAD=-ahead if reverse else ahead, **self.constants,
            num_stages=self._stages(3 if outputs is None else 2 if reverse or described else 1),
        )  # fmt: skip

    def gradients(
        self, initial: Tensor | None, y: Tensor | None, dy: Tensor, boundary: Boundary
    ) -> list[Tensor | None]:
        """A walk back records the state's gradient at every chunk; the rest runs in parallel."""
        if boundary.summary is not None:
            self.walk(None, final=boundary.summary[0], decays=boundary.summary[1], dy=dy)
        if not (states := self.kept).numel():
            self.walk(initial, records=(states := self.states(self.chunks, self.operand)))
        dx, dstates = destination(self.x)(), torch.empty_like(states)
        self.walk(boundary.dfinal(), outputs=dx, records=dstates, final=boundary.dinitial, dy=dy)
        (H, P, N), G, Q = self.state_shape, self.constants["G"], self.constants["Q"]
        shares = G
        while shares * self.chunks < 2 * _WALKS and H // shares % 2 == 0:
            shares *= 2
        # One head has no loop to pipeline, and a wide one's tiles would not fit three times.
        stages = self._stages(1 if G == H or P > 2 * Q else 3)
        tile_n = min(padded(N), _TILE_N)
        tiles = tile_count(N, tile_n)
        inputs = (self.x, dy, self.B, self.C)
        strides = [tensor.stride(0) for tensor in inputs]
        dscores = states.new_empty(self.chunks, shares, Q, Q)
        own_scores = self.A.new_empty(self.chunks, G, Q)
        inner = self.A.new_empty(self.chunks, H, 3, Q)
        launch(
            within_chunks, (self.chunks, shares),
            *inputs, self.steps, self.spans, dscores, own_scores, inner, shares, *strides,
            TILE_P=Q, TILE_N=padded(N), **self.constants, STAGES=stages, num_stages=1,
        )  # fmt: skip
        outer = self.A.new_empty(self.chunks, H, tiles, 3, Q)
        whole = shares == G  # Otherwise each share writes a part of the sum, in fp32.
        dB, dC = (
            destination(tensor)() if whole else self.A.new_empty(len(dy), G, shares // G, N)
            for tensor in (self.B, self.C)
        )
        launch(
            across_chunks, (self.chunks * tiles, shares),
            *inputs, self.steps, self.spans, states, dstates, dscores, dB, dC, outer,
            shares, *strides, dB.stride(0), dC.stride(0),
            TILE_P=Q, TILE_N=tile_n, **self.constants, num_stages=stages,
        )  # fmt: skip
        ddt, totals = destination(self.dt)(), self.A.new_empty(self.chunks, 3, H)
        launch(
            step_gradients, self.step_grid,
            self.dt, self.A, self.dt_bias, self.spans, self.steps, own_scores, inner, outer, ddt,
            totals, DRAW_STRIDE=ddt.stride(0), G=G, TILES=tiles, **self.step_constants,
        )  # fmt: skip
        if not whole:
            dB, dC = dB.sum(2).to(dy.dtype), dC.sum(2).to(dy.dtype)
        dA, dD, dbias = sum_rows(totals)
        return [dx, ddt, dA, dB, dC, dD, dbias, None]


_scan = segments.scan_operator("ssd", _Scan)
