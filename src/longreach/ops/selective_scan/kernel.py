"""Launches the selective scan's Triton kernels, as torch operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.carry.kernel import triton_carry
from longreach.ops.kernel_operator import kernel_operator
from longreach.ops.kernel_parts import chunk_capacity, dense, tile_count, token_rows
from longreach.ops.selective_scan.kernel_walk import walk, walk_back
from longreach.ops.splitting import cut, over_state_slices, segment_count, segment_length
from longreach.state.step import Sequences

_CELLS = 16
_LANES = 32
_WALKS = 1024  # warps that fill a large card: two on each scheduler
TUNE = {"span": 8, "back_span": 4, "again": True, "regs": None, "walks": 1024}


def triton_selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, sequences: Sequences, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def scan(
        D: Tensor | None, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None
    ) -> Sequence[Tensor]:
        BC, spare = torch.stack([B, C], dim=1).float(), _CELLS - A.shape[1]
        BC, settings = F.pad(BC, (0, spare)) if spare else BC, (sequences.longest, softplus, final)
        return _scan(u, dt, A, BC, D, dt_bias, state, sequences.bounds, *settings)

    D, dt_bias, state = (None if t is None else t.float() for t in (D, dt_bias, state))
    return over_state_slices(scan, D, _CELLS, A.float(), B, C, state)


def _segment_length(u: Tensor, longest: int) -> int:
    tokens, width = u.shape
    return segment_length(tokens, longest, max(1, TUNE["walks"] // -(-width // _LANES)))


class _Scan:
    """One call's tensors, cut into segments, and the launches on them."""

    def __init__(
        self, u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
        bounds: Tensor, longest: int, softplus: bool,
    ) -> None:  # fmt: skip
        self.u, self.dt, self.A = token_rows(u), token_rows(dt), A.contiguous()
        length = _segment_length(u, longest)
        self.bounds, self.by_sequence = cut(bounds, len(u), length) if length else (bounds, None)
        self.count = len(self.bounds) - 1
        self.width, self.cells = len(A), _CELLS
        self.inputs = (self.dt, BC.contiguous(), self.A, dense(D), dense(dt_bias), self.bounds)
        self.constants = {
            "DT_STRIDE": self.dt.stride(0), "WIDTH": self.width, "N": A.shape[1],
            "CELLS": self.cells, "SOFTPLUS": softplus, "num_warps": 1, "num_stages": 1,
        }  # fmt: skip

    def states(self, count: int) -> Tensor:
        return self.A.new_empty(count, *self.A.shape)

    def walk(
        self, values: Tensor, reverse: bool, initial: Tensor | None, *,
        outputs: Tensor | None = None, final: Tensor | None = None,
        records: Tensor | None = None, decays: Tensor | None = None,
    ) -> None:  # fmt: skip
        walk[(self.count * tile_count(self.width, _LANES),)](
            values, *self.inputs, dense(initial), outputs, final, records, decays,
            U_STRIDE=values.stride(0), REVERSE=reverse, **self.constants,
            SPAN=TUNE["span"], RECORD=TUNE["back_span"], maxnreg=TUNE["regs"],
        )  # fmt: skip

    def carry(self, values: Tensor, reverse: bool, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The state entering each segment, and each sequence's last one."""
        added, decays = self.states(self.count), self.states(self.count)
        self.walk(values, reverse, None, final=added, decays=decays)
        return triton_carry(added, decays, state, self.by_sequence, reverse)

    def gradients(
        self, initial: Tensor | None, dy: Tensor, dfinal: Tensor | None, dinitial: Tensor | None
    ) -> list[Tensor]:
        """The gradients of u, dt, A, BC, D and the bias."""
        tokens, tiles = len(dy), tile_count(self.width, _LANES)
        spans = chunk_capacity(tokens, self.bounds, TUNE["back_span"])
        dtype = torch.bfloat16 if dy.dtype == torch.bfloat16 else torch.float32  # fp16 overflows
        records = self.A.new_empty(spans, self.width * self.cells, dtype=dtype)
        self.walk(self.u, False, initial, records=records)
        du, ddt = self.u.new_empty(dy.shape), self.dt.new_empty(dy.shape)
        dBC = self.A.new_empty(tokens, tiles, 2, self.cells)
        dA, dvectors = self.states(self.count), self.A.new_empty(self.count, 2, self.width)
        walk_back[(self.count * tiles,)](
            self.u, *self.inputs, records, dy, dense(dfinal), du, ddt, dBC, dA, dvectors, dinitial,
            U_STRIDE=self.u.stride(0), DY_STRIDE=dy.stride(0), **self.constants,
            AGAIN=TUNE["again"], SPAN=TUNE["back_span"],
        )  # fmt: skip
        return [du, ddt, dA.sum(0), dBC.sum(1), dvectors[:, 0].sum(0), dvectors[:, 1].sum(0)]


def _forward(
    u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, bounds: Tensor, longest: int, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """y, the final states if asked for, and the states entering the segments if there are any."""
    scan = _Scan(u, dt, A, BC, D, dt_bias, bounds, longest, softplus)
    y = u.new_empty(u.shape)
    if scan.by_sequence is None:
        last = scan.states(scan.count if final else 0)
        scan.walk(scan.u, False, state, outputs=y, final=last if final else None)
        return y, last, scan.states(0)
    entering, last = scan.carry(scan.u, False, state)
    scan.walk(scan.u, False, entering, outputs=y)
    return y, last if final else scan.states(0), entering


def _forward_shapes(
    u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, bounds: Tensor, longest: int, softplus: bool, final: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    count, length = bounds.shape[0] - 1, _segment_length(u, longest)
    counts = (count if final else 0, segment_count(u.shape[0], count, length) if length else 0)
    return u.new_empty(u.shape), *(A.new_empty(n, *A.shape) for n in counts)


def _backward(
    u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, bounds: Tensor, entering: Tensor, dy: Tensor, dfinal: Tensor | None,
    longest: int, softplus: bool, final: bool,
) -> list[Tensor]:  # fmt: skip
    scan = _Scan(u, dt, A, BC, D, dt_bias, bounds, longest, softplus)
    dy, dfinal = token_rows(dy), dfinal if final else None
    if scan.by_sequence is None:
        dstate = scan.states(0 if state is None else scan.count)
        return [*scan.gradients(state, dy, dfinal, None if state is None else dstate), dstate]
    leaving, dstate = scan.carry(dy, True, dfinal)
    return [
        *scan.gradients(entering, dy, leaving, None),
        scan.states(0) if state is None else dstate,
    ]


def _backward_shapes(
    u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, *rest: object,
) -> list[Tensor]:  # fmt: skip
    dstate = A.new_empty(0 if state is None else state.shape[0], *A.shape)
    return [*(t.new_empty(t.shape) for t in (u, dt, A, BC, A[:, 0], A[:, 0])), dstate]


_scan = kernel_operator(
    "selective_scan", _forward, _backward, (_forward_shapes, _backward_shapes), settings=3, kept=1
)
