"""The selective scan's Triton kernels: one warp walks 32 channels of one sequence.

Every state cell has a decay of its own, so there is no matrix form, and the floor is one
exponential a cell and token. The work is laid out to leave little else:

- The state is (LANES, CELLS / 4, 4). For that shape Triton gives each thread all cells of one
  channel, so sums over cells need no shuffle.
- B and C come as one fp32 row a token, (2, CELLS), padded with zeros. Each thread loads one value,
  and shared memory broadcasts them: direct loads would queue behind those that wait for memory.
- Tokens go in unrolled spans whose inputs are loaded one span ahead, since few warps run at once
  and nothing else would hide the latency.
- Past a sequence's end, loads repeat its last token and Δ is zero, which leaves the state alone.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.gpu import chunk_capacity, dense, launch, tile_count, token_rows
from longreach.ops.gpu.kernel_parts import LOG2_E, sigmoid, softplus
from longreach.ops.scans import kernel_segments as segments
from longreach.ops.scans.kernel_segments import SegmentedScan, Summary
from longreach.state.step import Sequences

LANES = tl.constexpr(32)
_CELLS = 16
_WALKS = 1024  # warps that fill a large card: two on each scheduler
_FINER = 4  # with more warps than that, one's exponentials overlap another's arithmetic
_SPAN = 8  # tokens in a forward span: enough to cover the latency of memory
_RECORD = 4  # tokens in a backward span: as many states as the registers hold


@triton.jit
def _token(token, start, end):
    return tl.maximum(tl.minimum(token, end - 1), start).to(tl.int64)


@triton.jit
def _load_span(row, first, start, end, inside, STRIDE: tl.constexpr, SPAN: tl.constexpr):
    values = ()
    for i in tl.static_range(SPAN):
        values += (tl.load(row + _token(first + i, start, end) * STRIDE, inside, 0.0),)
    return values


@triton.jit
def _step_size(raw, bias, live, SOFTPLUS: tl.constexpr):
    dt = raw.to(tl.float32) + bias
    if SOFTPLUS:
        dt = softplus(dt)
    return tl.where(live, dt, 0.0)


@triton.jit
def _per_channel(vector, d, inside):
    values = tl.zeros(d.shape, tl.float32)
    if vector is not None:
        values = tl.load(vector + d, inside, 0.0)
    return values


@triton.jit
def _layout(tile, WIDTH: tl.constexpr, N: tl.constexpr, CELLS: tl.constexpr):
    """A tile's channels and mask, its cells' offsets and mask in a state, and those in a record."""
    d = tile * LANES + tl.arange(0, LANES)
    inside = (d < WIDTH) | (WIDTH % LANES.value == 0)
    quad, k = tl.arange(0, CELLS // 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    n = quad * 4 + k
    in_state = inside[:, None, None] & ((n < N) | (N == CELLS))
    recorded = (quad * WIDTH + d[:, None, None]) * 4 + k
    return d, inside, d[:, None, None] * N + n, in_state, recorded


@triton.jit
def _sum_cells(values):
    return tl.sum(tl.sum(values, 2), 1)


@triton.jit
def _spread(row):
    """B and C, for every thread, from a row of which each thread holds one value."""
    return tl.split(tl.permute(tl.reshape(row, (1, 2, row.shape[0] // 8, 4)), (0, 2, 3, 1)))


@triton.jit
def walk(
    u, dt, BC, A, D, dt_bias, cu_seqlens, initial, y, final, records, decays, dy, dinitial,
    U_STRIDE: tl.constexpr, DT_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, N: tl.constexpr, CELLS: tl.constexpr, SPAN: tl.constexpr,
    SOFTPLUS: tl.constexpr, RECORD: tl.constexpr,
):  # fmt: skip
    """Writes whichever is not None of y, the final state, the state at every `RECORD`-th token,
    the decay over the whole sequence, and the gradient that `dy` alone gives the initial state.

    That gradient is Σₜ (the decay so far) ⊙ dyₜ Cₜ, so it needs no exponentials of its own.
    """
    tiles: tl.constexpr = (WIDTH + LANES - 1) // LANES
    sequence = tl.program_id(0) // tiles
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    d, inside, cell, in_state, recorded = _layout(tl.program_id(0) % tiles, WIDTH, N, CELLS)
    own = sequence.to(tl.int64) * (WIDTH * N)
    BC += tl.arange(0, 2 * CELLS)

    rate = tl.load(A + cell, in_state, 0.0) * LOG2_E
    skip, bias = _per_channel(D, d, inside), _per_channel(dt_bias, d, inside)
    S = tl.zeros(cell.shape, tl.float32)
    if initial is not None:
        S = tl.load(initial + own + cell, in_state, 0.0)
    elapsed = tl.zeros([LANES], tl.float32)
    remains, dS = tl.full(cell.shape, 1.0, tl.float32), tl.zeros(cell.shape, tl.float32)
    spans = tl.cdiv(end - start, SPAN)
    if spans > 0:
        first = start
        next_bc = _load_span(BC, first, start, end, True, 2 * CELLS, SPAN)
        next_u = _load_span(u + d, first, start, end, inside, U_STRIDE, SPAN)
        next_dt = _load_span(dt + d, first, start, end, inside, DT_STRIDE, SPAN)
        if dy is not None:
            next_dy = _load_span(dy + d, first, start, end, inside, DY_STRIDE, SPAN)
        for span in range(spans):
            us, dts, bcs = next_u, next_dt, next_bc
            next_u = _load_span(u + d, first + SPAN, start, end, inside, U_STRIDE, SPAN)
            next_dt = _load_span(dt + d, first + SPAN, start, end, inside, DT_STRIDE, SPAN)
            next_bc = _load_span(BC, first + SPAN, start, end, True, 2 * CELLS, SPAN)
            if dy is not None:
                dys = next_dy
                next_dy = _load_span(dy + d, first + SPAN, start, end, inside, DY_STRIDE, SPAN)
            ys = ()
            for j in tl.static_range(SPAN):
                token = first + j
                if records is not None and j % RECORD == 0:
                    number = start // RECORD + sequence + span * (SPAN // RECORD) + j // RECORD
                    place = records + number.to(tl.int64) * (WIDTH * CELLS) + recorded
                    tl.store(place, S, inside[:, None, None] & (token < end))
                b, c = _spread(bcs[j])
                value = us[j].to(tl.float32)
                step = _step_size(dts[j], bias, token < end, SOFTPLUS)
                kept = tl.exp2(step[:, None, None] * rate)
                elapsed += step
                S = kept * S + (step * value)[:, None, None] * b
                if dy is not None:
                    remains *= kept
                    dout = tl.where(token < end, dys[j].to(tl.float32), 0.0)
                    dS += remains * (dout[:, None, None] * c)
                if y is not None:
                    ys += (_sum_cells(S * c) + skip * value,)
            if y is not None:
                out = y + first.to(tl.int64) * WIDTH + d
                for i in tl.static_range(SPAN):
                    tl.store(out + i * WIDTH, ys[i], inside & (first + i < end))
            first += SPAN
    if final is not None:
        tl.store(final + own + cell, S, in_state)
    if decays is not None:
        tl.store(decays + own + cell, tl.exp2(elapsed[:, None, None] * rate), in_state)
    if dy is not None:
        tl.store(dinitial + own + cell, dS, in_state)


@triton.jit
def _sum_channels(values, totals, i: tl.constexpr, OPERAND: tl.constexpr):
    """Add the sum over channels to column i of `totals`.

    Channels lie across threads, where a sum takes five shuffles a cell. A product with a column of
    ones on the matrix units takes a fifth of the instructions. Even and odd channels stay apart,
    (2 · CELLS, 8), because Triton only then stages the operand with 16-byte stores.
    """
    ones = tl.broadcast_to((tl.arange(0, 8) == i)[None, :], (LANES // 2, 8))
    pairs = tl.reshape(values.to(OPERAND), (LANES // 2, totals.shape[0]))
    return tl.dot(
        tl.trans(pairs), ones.to(tl.float32).to(OPERAND), totals, input_precision="tf32x3"
    )


@triton.jit
def _afresh(value, first, start):
    """`value`, in a form that the compiler cannot recognise, since `first` is never below `start`.

    What follows from it is then computed again, not kept in registers that are needed for states.
    """
    return tl.where(first >= start, value, 0.0)


@triton.jit
def walk_back(
    u, dt, BC, A, D, dt_bias, cu_seqlens, records, dy, dfinal, du, ddt, dBC, dA, dvectors, dinitial,
    U_STRIDE: tl.constexpr, DT_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, N: tl.constexpr, CELLS: tl.constexpr, SPAN: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Last span first: replays a span from its record into registers, then unwinds it.

    dB and dC come per tile of channels, and dA, dD and the bias's gradient per sequence, for the
    caller to sum. No atomics are used, and the result is the same from run to run.
    """
    OPERAND: tl.constexpr = records.dtype.element_ty
    tiles: tl.constexpr = (WIDTH + LANES - 1) // LANES
    sequence, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    d, inside, cell, in_state, recorded = _layout(tile, WIDTH, N, CELLS)
    own = sequence.to(tl.int64) * (WIDTH * N)
    BC += tl.arange(0, 2 * CELLS)
    records += (start // SPAN + sequence).to(tl.int64) * (WIDTH * CELLS) + recorded

    rate = tl.load(A + cell, in_state, 0.0) * LOG2_E
    skip, bias = _per_channel(D, d, inside), _per_channel(dt_bias, d, inside)
    dS = tl.zeros(cell.shape, tl.float32)
    if dfinal is not None:
        dS = tl.load(dfinal + own + cell, in_state, 0.0)
    drate = tl.zeros(cell.shape, tl.float32)
    dskip, dbias = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    span = tl.cdiv(end - start, SPAN) - 1
    if span >= 0:
        first = start + span * SPAN
        next_S = tl.load(records + span.to(tl.int64) * (WIDTH * CELLS), inside[:, None, None], 0.0)
        next_bc = _load_span(BC, first, start, end, True, 2 * CELLS, SPAN)
        next_u = _load_span(u + d, first, start, end, inside, U_STRIDE, SPAN)
        next_dt = _load_span(dt + d, first, start, end, inside, DT_STRIDE, SPAN)
        next_dy = _load_span(dy + d, first, start, end, inside, DY_STRIDE, SPAN)
        for _ in range(span + 1):
            S, us, dts, dys = next_S.to(tl.float32), next_u, next_dt, next_dy
            bcs = next_bc
            span = tl.maximum(span - 1, 0)
            next_S = tl.load(
                records + span.to(tl.int64) * (WIDTH * CELLS), inside[:, None, None], 0.0
            )
            next_u = _load_span(u + d, first - SPAN, start, end, inside, U_STRIDE, SPAN)
            next_dt = _load_span(dt + d, first - SPAN, start, end, inside, DT_STRIDE, SPAN)
            next_dy = _load_span(dy + d, first - SPAN, start, end, inside, DY_STRIDE, SPAN)
            next_bc = _load_span(BC, first - SPAN, start, end, True, 2 * CELLS, SPAN)
            db, dc = tl.zeros([2 * CELLS, 8], tl.float32), tl.zeros([2 * CELLS, 8], tl.float32)
            decayed, steps, douts = (), (), ()
            for i in tl.static_range(SPAN):
                step = _step_size(dts[i], bias, first + i < end, SOFTPLUS)
                dout = tl.where(first + i < end, dys[i].to(tl.float32), 0.0)
                b, _c = _spread(bcs[i])
                S *= tl.exp2(step[:, None, None] * rate)
                decayed, steps, douts = decayed + (S,), steps + (step,), douts + (dout,)
                S += (step * us[i].to(tl.float32))[:, None, None] * b
                dc = _sum_channels(dout[:, None, None] * S, dc, i, OPERAND)
            dus, ddts = (), ()
            for i in tl.static_range(SPAN - 1, -1, -1):
                b, c = _spread(_afresh(bcs[i], first, start))
                step, dout, value = steps[i], douts[i], us[i].to(tl.float32)
                dS += dout[:, None, None] * c
                db = _sum_channels(dS * (step * value)[:, None, None], db, i, OPERAND)
                dadded = _sum_cells(dS * b)
                dlog = dS * decayed[i]
                drate += dlog * step[:, None, None]
                dstep = _sum_cells(dlog * rate) * (1 / LOG2_E) + dadded * value
                dS *= tl.exp2(_afresh(step, first, start)[:, None, None] * rate)
                if SOFTPLUS:
                    dstep *= sigmoid(dts[i].to(tl.float32) + bias)
                dskip += dout * value
                dbias += tl.where(first + i < end, dstep, 0.0)
                dus, ddts = (dadded * step + skip * dout,) + dus, (dstep,) + ddts
            out = first.to(tl.int64) * WIDTH + d
            for i in tl.static_range(SPAN):
                tl.store(du + out + i * WIDTH, dus[i], inside & (first + i < end))
                tl.store(ddt + out + i * WIDTH, ddts[i], inside & (first + i < end))
            column = tl.arange(0, 8)[None, :]
            sums = dBC + (first.to(tl.int64) * tiles + tile) * (2 * CELLS)
            sums += column * (tiles * 2 * CELLS) + tl.arange(0, CELLS)[:, None]
            db, dc = tl.sum(db.reshape(2, CELLS, 8), 0), tl.sum(dc.reshape(2, CELLS, 8), 0)
            tl.store(sums, db, column < tl.minimum(end - first, SPAN))
            tl.store(sums + CELLS, dc, column < tl.minimum(end - first, SPAN))
            first -= SPAN
    tl.store(dA + own + cell, drate, in_state)
    tl.store(dvectors + sequence.to(tl.int64) * (2 * WIDTH) + d, dskip, inside)
    tl.store(dvectors + sequence.to(tl.int64) * (2 * WIDTH) + WIDTH + d, dbias, inside)
    if dinitial is not None:
        tl.store(dinitial + own + cell, dS, in_state)


def triton_selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, state: Tensor | None, sequences: Sequences, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def scan(
        D: Tensor | None, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None
    ) -> Sequence[Tensor]:
        BC, spare = torch.stack([B, C], dim=1).float(), _CELLS - A.shape[1]
        BC, settings = F.pad(BC, (0, spare)) if spare else BC, (sequences.longest, softplus, final)
        return _scan(u, dt, A, BC, None, D, dt_bias, state, sequences.cu_seqlens, *settings)

    D, dt_bias, state = (None if t is None else t.float() for t in (D, dt_bias, state))
    return segments.over_state_slices(scan, D, _CELLS, A.float(), B, C, state)


class _Scan(SegmentedScan):
    def __init__(
        self, u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, C: None, D: Tensor | None,
        dt_bias: Tensor | None, cu_seqlens: Tensor, longest: int, softplus: bool,
    ) -> None:  # fmt: skip
        super().__init__(u, A, BC, cu_seqlens, longest)
        self.dt, self.width, self.tiles = token_rows(dt), len(A), tile_count(len(A), LANES.value)
        self.inputs = (self.x, self.dt, BC.contiguous(), self.A, dense(D), dense(dt_bias))
        self.constants = {
            "U_STRIDE": self.x.stride(0), "DT_STRIDE": self.dt.stride(0), "WIDTH": self.width,
            "N": A.shape[1], "CELLS": _CELLS, "SOFTPLUS": softplus, "num_warps": 1, "num_stages": 1,
        }  # fmt: skip

    @staticmethod
    def segment_length(u: Tensor, longest: int) -> int:
        parallel = max(1, _WALKS // tile_count(u.shape[1], LANES.value))
        return segments.segment_length(u.shape[0], longest, parallel, _FINER)

    def walk(
        self, initial: Tensor | None, *, outputs: Tensor | None = None,
        final: Tensor | None = None, decays: Tensor | None = None,
        records: Tensor | None = None, dy: Tensor | None = None, dinitial: Tensor | None = None,
    ) -> None:  # fmt: skip
        launch(
            walk, (self.count * self.tiles,),
            *self.inputs, self.cu_seqlens, dense(initial), outputs, final, records, decays,
            dy, dinitial, DY_STRIDE=0 if dy is None else dy.stride(0), SPAN=_SPAN, RECORD=_RECORD,
            **self.constants,
        )  # fmt: skip

    def record(self, initial: Tensor | None, dy: Tensor, summary: Summary | None) -> Tensor:
        spans = chunk_capacity(len(dy), self.cu_seqlens, _RECORD)
        dtype = torch.bfloat16 if dy.dtype == torch.bfloat16 else torch.float32  # fp16 overflows
        records = self.A.new_empty(spans, self.width * _CELLS, dtype=dtype)
        added, decays, way_back = (*summary, dy) if summary else (None, None, None)
        self.walk(initial, records=records, decays=decays, dinitial=added, dy=way_back)
        return records

    def gradients(
        self, records: Tensor, dy: Tensor, dfinal: Tensor | None, dinitial: Tensor | None
    ) -> list[Tensor]:
        tokens, tiles = len(dy), self.tiles
        du, ddt = self.x.new_empty(dy.shape), self.dt.new_empty(dy.shape)
        dBC = records.new_empty(tokens, tiles, 2, _CELLS)
        dA, dvectors = self.states(self.count), self.A.new_empty(self.count, 2, self.width)
        launch(
            walk_back, (self.count * tiles,),
            *self.inputs, self.cu_seqlens, records, dy, dense(dfinal),
            du, ddt, dBC, dA, dvectors, dinitial, DY_STRIDE=dy.stride(0),
            **self.constants, SPAN=_RECORD,
        )  # fmt: skip
        sums = dA.sum(0), dBC.sum(1, dtype=torch.float32), torch.empty_like(self.A[:0])
        return [du, ddt, *sums, dvectors[:, 0].sum(0), dvectors[:, 1].sum(0)]


_scan = segments.scan_operator("selective_scan", _Scan)
