"""The selective scan's Triton kernels: one warp walks 32 channels of one sequence.

Every state cell has a decay of its own, so there is no matrix form, and the floor is one
exponential a cell and token. The work is laid out to leave little else:

- The state is (LANES, CELLS / 4, 4). For that shape Triton gives each thread all cells of one
  channel, so sums over cells need no shuffle.
- Tokens go in unrolled spans, whose inputs are copied to shared memory two spans ahead, since few
  warps run at once and nothing else would hide the latency.
- B and C come as one fp32 row a token, (2, CELLS), padded with zeros, which every thread reads.
- The first span may begin before its sequence. Its inputs and Δ are zero there, which
  leaves the state alone.

The backward pass stores no states. It walks forward again with S, and then back with its gradient.
Only the decay's gradient needs both, as step t's decay acts on every path from a token before t to
an output at t or later:

- For Δ, that sum is the paths that end at t or later, less those that start there or later. Each
  walk finds one kind. A token's path to itself is in neither, so a fast decay cancels nothing.
- For A, which each cell has, the forward walk carries ∂S/∂A beside S.

A gate's gradient comes from the gated output, as in `ops.gate`. No atomics are used.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.gpu import dense, launch, sum_rows, tile_count, token_rows, token_stride
from longreach.ops.gpu.kernel_parts import LOG2_E, nonzero, sigmoid, softplus
from longreach.ops.scans import kernel_segments as segments
from longreach.ops.scans.kernel_segments import Boundary, SegmentedScan
from longreach.ops.split.kernel import destination
from longreach.state.step import Sequences

LANES = tl.constexpr(32)
_WIPING = tl.constexpr(-64.0)  # log₂ of a decay that leaves nothing
_CELLS = 16
_WALKS = 1024  # warps that fill a large card: two on each scheduler
_FINER = 4  # with more warps than that, one's exponentials overlap another's arithmetic
_SPAN = 8  # tokens of a forward span; the backward walks hold more, and take half
_STAGES = 3  # spans in flight
# Told no limit, ptxas saves registers for warps that will not come, and waits for each exponential.
_REGISTERS = 255


@triton.jit
def _columns(tile):
    if tile.shape[1] == 1:
        return (tile.reshape(LANES),)
    else:
        early, late = tl.split(tile.reshape(LANES, 2, tile.shape[1] // 2).permute(0, 2, 1))
        return _columns(early) + _columns(late)


@triton.jit
def _load_span(row, first, start, inside, STRIDE: tl.constexpr, SPAN: tl.constexpr):
    """A vector for each token, in fp32."""
    i = tl.arange(0, SPAN)[None, :]
    place = (row + tl.cast(first, tl.int64) * STRIDE)[:, None] + i * STRIDE
    return _columns(tl.load(place, inside[:, None] & (first + i >= start), 0.0).to(tl.float32))


@triton.jit
def _step_size(raw, bias, live, SOFTPLUS: tl.constexpr):
    dt = raw + bias
    if SOFTPLUS:
        dt = softplus(dt)
    return tl.where(live, dt, 0.0)


@triton.jit
def _or_zeros(tensor, offsets, inside):
    values = tl.zeros(offsets.shape, tl.float32)
    if tensor is not None:
        values = tl.load(tensor + offsets, inside, 0.0)
    return values


@triton.jit
def _layout(cu_seqlens, WIDTH: tl.constexpr, N: tl.constexpr, CELLS: tl.constexpr):
    """A program's sequence: its start, end and place among states. Then its channels and its cells'
    offsets in a state, each with a mask."""
    tiles: tl.constexpr = (WIDTH + LANES - 1) // LANES
    sequence = tl.program_id(0) // tiles
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    d = tl.program_id(0) % tiles * LANES + tl.arange(0, LANES)
    inside = (d < WIDTH) | (WIDTH % LANES.value == 0)
    n = tl.arange(0, CELLS // 4)[None, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    in_state = inside[:, None, None] & ((n < N) | (N == CELLS))
    own = sequence.to(tl.int64) * (WIDTH * N)
    return start, end, own, d, inside, d[:, None, None] * N + n, in_state


@triton.jit
def _reciprocal(x):
    root = tl.rsqrt(x * x)
    return x * root * root


@triton.jit
def _sum_cells(values):
    return tl.sum(tl.sum(values, 2), 1)


@triton.jit
def _spread(BC, token, start):
    """A token's B and C, for every thread."""
    row = tl.load(BC + tl.maximum(token, start).to(tl.int64) * BC.shape[0])
    return tl.split(tl.permute(tl.reshape(row, (1, 2, row.shape[0] // 8, 4)), (0, 2, 3, 1)))


@triton.jit
def _sum_channels(values, factor, totals, i: tl.constexpr, OPERAND: tl.constexpr):
    """Add the sum over channels of `factor` · `values` to column i of `totals`, (CELLS, 8).

    Channels lie across threads, where a sum takes five shuffles a cell. Two products with zeros and
    ones do it on the matrix units: the first adds runs of four threads, and the second the eight
    runs. The operands are shuffled into the order in which the registers already hold them.
    """
    CELLS: tl.constexpr = totals.shape[0]
    PACKED: tl.constexpr = 32 // OPERAND.primitive_bitwidth  # in a register
    terms = values.to(OPERAND) * factor.to(OPERAND)[:, None, None]
    terms = terms.reshape(8, 4, CELLS // PACKED, PACKED).permute(2, 1, 3, 0).reshape(4 * CELLS, 8)
    k = tl.arange(0, 4 * CELLS)[None, :]
    own = (k // (4 * PACKED) * PACKED + k % PACKED == tl.arange(0, CELLS)[:, None]).to(tl.float32)
    runs = tl.dot(own.to(OPERAND), terms, input_precision="tf32x3").to(OPERAND)
    twice = tl.broadcast_to(runs[:, None, :], (CELLS, 2, 8)).reshape(CELLS, 16)
    halves = tl.broadcast_to(tl.where(tl.arange(0, 8) == i, 0.5, 0.0)[None, :], (16, 8))
    return tl.dot(twice, halves.to(OPERAND), totals, input_precision="tf32x3")


@triton.jit
def _store_sums(sums, totals, first, start, STRIDE: tl.constexpr, SPAN: tl.constexpr):
    column = tl.arange(0, 8)[None, :]
    place = tl.cast(first, tl.int64) * STRIDE + (
        column * STRIDE + tl.arange(0, totals.shape[0])[:, None]
    )
    tl.store(sums + place, totals, (column < SPAN) & (first + column >= start))


@triton.jit
def _store_span(row, values, first, start, inside, STRIDE: tl.constexpr):
    row += tl.cast(first, tl.int64) * STRIDE
    for i in tl.static_range(len(values)):
        tl.store(row + i * STRIDE, values[i], inside & (first + i >= start))


@triton.jit
def walk(
    u, dt, BC, A, D, dt_bias, cu_seqlens, initial, gate, y, final, decays,
    U_STRIDE: tl.constexpr, DT_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, N: tl.constexpr, CELLS: tl.constexpr, SPAN: tl.constexpr,
    STAGES: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Writes whichever is not None of y, the final state, and the decay over the whole sequence."""
    start, end, own, d, inside, cell, in_state = _layout(cu_seqlens, WIDTH, N, CELLS)
    BC += tl.arange(0, 2 * CELLS)
    rate = tl.load(A + cell, in_state, 0.0) * LOG2_E
    skip, bias = _or_zeros(D, d, inside), _or_zeros(dt_bias, d, inside)
    S = _or_zeros(initial, own + cell, in_state)
    elapsed = tl.zeros([LANES], tl.float32)
    for first in tl.range(end - tl.cdiv(end - start, SPAN) * SPAN, end, SPAN, num_stages=STAGES):
        us = _load_span(u + d, first, start, inside, U_STRIDE, SPAN)
        dts = _load_span(dt + d, first, start, inside, DT_STRIDE, SPAN)
        if gate is not None:
            zs = _load_span(gate + d, first, start, inside, GATE_STRIDE, SPAN)
        ys = ()
        for i in tl.static_range(SPAN):
            b, c = _spread(BC, first + i, start)
            value = us[i]
            step = _step_size(dts[i], bias, first + i >= start, SOFTPLUS)
            elapsed += step
            S = tl.exp2(step[:, None, None] * rate) * S + (step * value)[:, None, None] * b
            ys += (_sum_cells(S * c) + skip * value,)
        if gate is not None:
            gated = ()
            for i in tl.static_range(SPAN):
                z = nonzero(zs[i])
                gated += (ys[i] * z * sigmoid(z),)
            ys = gated
        if y is not None:
            _store_span(y + d, ys, first, start, inside, WIDTH)
    if final is not None:
        tl.store(final + own + cell, S, in_state)
    if decays is not None:
        tl.store(decays + own + cell, tl.exp2(elapsed[:, None, None] * rate), in_state)


@triton.jit
def walk_again(
    u, dt, BC, A, dt_bias, cu_seqlens, initial, gate, y, dy, dmemory, dgate, ending, dBC, dA,
    last, dinitial, decays,
    U_STRIDE: tl.constexpr, DT_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    DY_STRIDE: tl.constexpr, DGATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, N: tl.constexpr, CELLS: tl.constexpr, SPAN: tl.constexpr,
    STAGES: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """The gradients that need the state: dC for each tile of channels, dA for each sequence, and
    the paths `ending` at each token. With a gate, also its gradient and that of its input.

    `last` takes what a final state's gradient will multiply: the last decayed state, and ∂S/∂A.
    A segment also writes its whole decay, and the gradient that dy alone gives its initial state.
    """
    OPERAND: tl.constexpr = dBC.dtype.element_ty
    tiles: tl.constexpr = (WIDTH + LANES - 1) // LANES
    start, end, own, d, inside, cell, in_state = _layout(cu_seqlens, WIDTH, N, CELLS)
    BC += tl.arange(0, 2 * CELLS)
    dBC += (tl.program_id(0) % tiles * 2 + 1) * CELLS
    rate = tl.load(A + cell, in_state, 0.0) * LOG2_E
    bias = _or_zeros(dt_bias, d, inside)
    S = _or_zeros(initial, own + cell, in_state)
    zeros = tl.zeros(cell.shape, tl.float32)
    decayed, by_rate, drate, dS, remains = zeros, zeros, zeros, zeros, zeros + 1.0
    for first in tl.range(end - tl.cdiv(end - start, SPAN) * SPAN, end, SPAN, num_stages=STAGES):
        us = _load_span(u + d, first, start, inside, U_STRIDE, SPAN)
        dts = _load_span(dt + d, first, start, inside, DT_STRIDE, SPAN)
        dys = _load_span(dy + d, first, start, inside, DY_STRIDE, SPAN)
        if gate is not None:
            zs = _load_span(gate + d, first, start, inside, GATE_STRIDE, SPAN)
            ys = _load_span(y + d, first, start, inside, WIDTH, SPAN)
        dc, endings, douts, dzs = tl.zeros([CELLS, 8], tl.float32), (), (), ()
        for i in tl.static_range(SPAN):
            b, c = _spread(BC, first + i, start)
            step = _step_size(dts[i], bias, first + i >= start, SOFTPLUS)
            dout = dys[i]
            if gate is not None:
                z = nonzero(zs[i])
                opening = sigmoid(z)
                dzs += (dout * ys[i] * (_reciprocal(z) + 1.0 - opening),)
                # Rounded as `walk_back` will read it, since their paths must cancel.
                douts += ((dout * z * opening).to(dmemory.dtype.element_ty),)
                dout = douts[i].to(tl.float32)
            kept = tl.exp2(step[:, None, None] * rate)
            decayed = kept * S
            S = decayed + (step * us[i])[:, None, None] * b
            by_rate = kept * by_rate + step[:, None, None] * decayed
            read = dout[:, None, None] * c
            drate += read * by_rate
            endings += (_sum_cells(read * decayed * rate),)
            dc = _sum_channels(S, dout, dc, i, OPERAND)
            remains *= kept
            dS += remains * read
        if gate is not None:
            _store_span(dmemory + d, douts, first, start, inside, WIDTH)
            _store_span(dgate + d, dzs, first, start, inside, DGATE_STRIDE)
        _store_span(ending + d, endings, first, start, inside, WIDTH)
        _store_sums(dBC, dc, first, start, tiles * 2 * CELLS, SPAN)
    tl.store(dA + own + cell, drate, in_state)
    if last is not None:
        tl.store(last + 2 * own + cell, decayed, in_state)
        tl.store(last + 2 * own + WIDTH * N + cell, by_rate, in_state)
    if dinitial is not None:
        tl.store(dinitial + own + cell, dS, in_state)
        tl.store(decays + own + cell, remains, in_state)


@triton.jit
def walk_back(
    u, dt, BC, A, D, dt_bias, cu_seqlens, dy, ending, last, dfinal, du, ddt, dBC, dA, dvectors,
    dinitial, U_STRIDE: tl.constexpr, DT_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, N: tl.constexpr, CELLS: tl.constexpr, SPAN: tl.constexpr,
    STAGES: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """The gradients that need the state's: du, dΔ, dB for each tile of channels, and dD and the
    bias's for each sequence. `du` may be `dy`."""
    OPERAND: tl.constexpr = dBC.dtype.element_ty
    tiles: tl.constexpr = (WIDTH + LANES - 1) // LANES
    start, end, own, d, inside, cell, in_state = _layout(cu_seqlens, WIDTH, N, CELLS)
    BC += tl.arange(0, 2 * CELLS)
    dBC += tl.program_id(0) % tiles * 2 * CELLS
    rate = tl.load(A + cell, in_state, 0.0) * LOG2_E
    skip, bias = _or_zeros(D, d, inside), _or_zeros(dt_bias, d, inside)
    dS = _or_zeros(dfinal, own + cell, in_state)
    zeros = tl.zeros([LANES], tl.float32)
    crossing, dskip, dbias = zeros, zeros, zeros
    slowest = tl.max(tl.max(tl.where(in_state, rate, -float("inf")), 2), 1)
    if dfinal is not None:
        crossing = _sum_cells(dS * _or_zeros(last, 2 * own + cell, in_state) * rate)
        by_rate = _or_zeros(last, 2 * own + WIDTH * N + cell, in_state)
        tl.store(dA + own + cell, _or_zeros(dA, own + cell, in_state) + dS * by_rate, in_state)
    for span in tl.range(tl.cdiv(end - start, SPAN), num_stages=STAGES):
        first = end - (span + 1) * SPAN
        us = _load_span(u + d, first, start, inside, U_STRIDE, SPAN)
        dts = _load_span(dt + d, first, start, inside, DT_STRIDE, SPAN)
        dys = _load_span(dy + d, first, start, inside, DY_STRIDE, SPAN)
        endings = _load_span(ending + d, first, start, inside, WIDTH, SPAN)
        db, dus, ddts = tl.zeros([CELLS, 8], tl.float32), (), ()
        for i in tl.static_range(SPAN - 1, -1, -1):
            b, c = _spread(BC, first + i, start)
            live, value = first + i >= start, us[i]
            step = _step_size(dts[i], bias, live, SOFTPLUS)
            dout = dys[i]
            starting = _sum_cells(dS * b * rate) * (step * value)
            if i == SPAN - 1:  # `crossing` began without the last token's path to the end.
                starting = tl.where(span == 0, 0.0, starting)
            # No path crosses a step that wipes the state. What huge ones left in rounding goes too.
            crossing = tl.where(step * slowest < _WIPING, 0.0, crossing + endings[i] - starting)
            dS += dout[:, None, None] * c
            db = _sum_channels(dS, step * value, db, i, OPERAND)
            dadded = _sum_cells(dS * b)
            dS *= tl.exp2(step[:, None, None] * rate)
            dstep = crossing * (1 / LOG2_E) + dadded * value
            if SOFTPLUS:
                dstep *= sigmoid(dts[i] + bias)
            dskip += dout * value
            dbias += tl.where(live, dstep, 0.0)
            dus, ddts = (dadded * step + skip * dout,) + dus, (dstep,) + ddts
        _store_span(du + d, dus, first, start, inside, WIDTH)
        _store_span(ddt + d, ddts, first, start, inside, WIDTH)
        _store_sums(dBC, db, first, start, tiles * 2 * CELLS, SPAN)
    tl.store(dvectors + 2 * (own // N) + d, dskip, inside)
    tl.store(dvectors + 2 * (own // N) + WIDTH + d, dbias, inside)
    if dinitial is not None:
        tl.store(dinitial + own + cell, dS, in_state)


def triton_selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, gate: Tensor | None, state: Tensor | None, sequences: Sequences,
    softplus: bool, final: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def scan(
        D: Tensor | None, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None
    ) -> Sequence[Tensor]:
        BC, spare = torch.stack([B, C], dim=1).float(), _CELLS - A.shape[1]
        BC, settings = F.pad(BC, (0, spare)) if spare else BC, (sequences.longest, softplus)
        tensors = u, dt, A, BC, None, D, dt_bias, gate, state
        return _scan(*tensors, sequences.cu_seqlens, *settings, final, False)

    D, dt_bias, state = (None if t is None else t.float() for t in (D, dt_bias, state))
    return segments.over_state_slices(scan, D, _CELLS, A.float(), B, C, state)


class _Scan(SegmentedScan):
    def __init__(
        self, u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, C: None, D: Tensor | None,
        dt_bias: Tensor | None, gate: Tensor | None, cu_seqlens: Tensor, longest: int,
        softplus: bool,
    ) -> None:  # fmt: skip
        super().__init__(u, A, BC, cu_seqlens, longest)
        self.dt, self.gate = token_rows(dt), None if gate is None else token_rows(gate)
        self.inputs = (self.x, self.dt, BC.contiguous(), self.A)
        self.D, self.dt_bias, self.tiles = dense(D), dense(dt_bias), tile_count(len(A), LANES.value)
        self.grid = (self.count * self.tiles,)
        self.constants = {
            "U_STRIDE": self.x.stride(0), "DT_STRIDE": self.dt.stride(0), "WIDTH": len(A),
            "N": A.shape[1], "CELLS": _CELLS, "SOFTPLUS": softplus, "STAGES": _STAGES,
            "num_warps": 1, "maxnreg": _REGISTERS,
        }  # fmt: skip

    @staticmethod
    def segment_length(u: Tensor, longest: int) -> int:
        parallel = max(1, _WALKS // tile_count(u.shape[1], LANES.value))
        return segments.segment_length(u.shape[0], longest, parallel, _FINER)

    def walk(
        self, initial: Tensor | None, *, outputs: Tensor | None = None,
        final: Tensor | None = None, decays: Tensor | None = None, keep: bool = False,
    ) -> None:  # fmt: skip
        gate = None if outputs is None else self.gate
        launch(
            walk, self.grid,
            *self.inputs, self.D, self.dt_bias, self.cu_seqlens, dense(initial), gate,
            outputs, final, decays, GATE_STRIDE=token_stride(gate), SPAN=_SPAN,
            **self.constants,
        )  # fmt: skip

    def gradients(
        self, initial: Tensor | None, y: Tensor | None, dy: Tensor, boundary: Boundary
    ) -> list[Tensor | None]:
        (tokens, width), gate, A = dy.shape, self.gate, self.A
        du, ddt = self.x.new_empty(dy.shape), self.dt.new_empty(dy.shape)
        dgate = None if gate is None else destination(gate)()
        operand = torch.bfloat16 if dy.dtype == torch.bfloat16 else torch.float32  # fp16 overflows
        ending = A.new_empty(dy.shape)
        dBC = A.new_empty(tokens, self.tiles, 2, _CELLS, dtype=operand)
        dA, dvectors = self.states(self.count), A.new_empty(self.count, 2, width)
        last = self.states(2 * self.count) if boundary.has_dfinal else None
        launch(
            walk_again, self.grid,
            *self.inputs, self.dt_bias, self.cu_seqlens, dense(initial), gate, y, dy, du, dgate,
            ending, dBC, dA, last, *(boundary.summary or (None, None)),
            GATE_STRIDE=token_stride(gate), DY_STRIDE=dy.stride(0),
            DGATE_STRIDE=token_stride(dgate), SPAN=_SPAN // 2, **self.constants,
        )  # fmt: skip
        dy = dy if gate is None else du
        launch(
            walk_back, self.grid,
            *self.inputs, self.D, self.dt_bias, self.cu_seqlens, dy, ending, last,
            dense(boundary.dfinal()), du, ddt, dBC, dA, dvectors, boundary.dinitial,
            DY_STRIDE=dy.stride(0), SPAN=_SPAN // 2, **self.constants,
        )  # fmt: skip
        dD, dbias = sum_rows(dvectors)
        return [du, ddt, sum_rows(dA), dBC.sum(1, dtype=torch.float32), None, dD, dbias, dgate]


_scan = segments.scan_operator("selective_scan", _Scan)
