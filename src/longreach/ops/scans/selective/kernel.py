"""Launches the selective scan's Triton kernels, as torch operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.gpu import chunk_capacity, dense, launch, tile_count, token_rows
from longreach.ops.operators import operator
from longreach.ops.scans.kernel_segments import (
    SegmentedScan,
    Summary,
    forward_shapes,
    inputs_and_entering,
)
from longreach.ops.scans.selective.kernel_walk import LANES, walk, walk_back
from longreach.ops.scans.splitting import over_state_slices, segment_length
from longreach.state.step import Sequences

_CELLS = 16
_WALKS = 1024  # warps that fill a large card: two on each scheduler
_FINER = 4  # with more warps than that, one's exponentials overlap another's arithmetic
_SPAN = 8  # tokens in a forward span: enough to cover the latency of memory
_RECORD = 4  # tokens in a backward span: as many states as the registers hold


def triton_selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, state: Tensor | None, sequences: Sequences, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def scan(
        D: Tensor | None, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None
    ) -> Sequence[Tensor]:
        BC, spare = torch.stack([B, C], dim=1).float(), _CELLS - A.shape[1]
        BC, settings = F.pad(BC, (0, spare)) if spare else BC, (sequences.longest, softplus, final)
        return _scan(u, dt, A, BC, D, dt_bias, state, sequences.cu_seqlens, *settings)

    D, dt_bias, state = (None if t is None else t.float() for t in (D, dt_bias, state))
    return over_state_slices(scan, D, _CELLS, A.float(), B, C, state)


def _segment_length(u: Tensor, longest: int) -> int:
    tokens, width = u.shape
    parallel = max(1, _WALKS // tile_count(width, LANES.value))
    return segment_length(tokens, longest, parallel, _FINER)


class _Scan(SegmentedScan):
    def __init__(
        self, u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None,
        dt_bias: Tensor | None, cu_seqlens: Tensor, longest: int, softplus: bool,
    ) -> None:  # fmt: skip
        super().__init__(u, A, A.shape, cu_seqlens, _segment_length(u, longest))
        self.dt, self.width, self.tiles = token_rows(dt), len(A), tile_count(len(A), LANES.value)
        self.inputs = (
            self.x,
            self.dt,
            BC.contiguous(),
            self.A,
            dense(D),
            dense(dt_bias),
            self.cu_seqlens,
        )
        self.constants = {
            "U_STRIDE": self.x.stride(0), "DT_STRIDE": self.dt.stride(0), "WIDTH": self.width,
            "N": A.shape[1], "CELLS": _CELLS, "SOFTPLUS": softplus, "num_warps": 1, "num_stages": 1,
        }  # fmt: skip

    def walk(
        self, initial: Tensor | None, *, outputs: Tensor | None = None,
        final: Tensor | None = None, decays: Tensor | None = None,
        records: Tensor | None = None, dy: Tensor | None = None, dinitial: Tensor | None = None,
    ) -> None:  # fmt: skip
        launch(
            walk, (self.count * self.tiles,),
            *self.inputs, dense(initial), outputs, final, records, decays, dy, dinitial,
            DY_STRIDE=0 if dy is None else dy.stride(0), SPAN=_SPAN, RECORD=_RECORD,
            **self.constants,
        )  # fmt: skip

    def record(self, initial: Tensor | None, dy: Tensor, summary: Summary | None) -> Tensor:
        spans = chunk_capacity(len(dy), self.cu_seqlens, _RECORD)
        dtype = torch.bfloat16 if dy.dtype == torch.bfloat16 else torch.float32  # fp16 overflows
        records = self.A.new_empty(spans, self.width * _CELLS, dtype=dtype)
        if summary is None:
            self.walk(initial, records=records)
        else:
            self.walk(
                initial, records=records, decays=summary.decays, dy=dy, dinitial=summary.added
            )
        return records

    def gradients(
        self, records: Tensor, dy: Tensor, dfinal: Tensor | None, dinitial: Tensor | None
    ) -> list[Tensor]:
        """The gradients of u, dt, A, BC, D and the bias."""
        tokens, tiles = len(dy), self.tiles
        du, ddt = self.x.new_empty(dy.shape), self.dt.new_empty(dy.shape)
        dBC = records.new_empty(tokens, tiles, 2, _CELLS)
        dA, dvectors = self.states(self.count), self.A.new_empty(self.count, 2, self.width)
        launch(
            walk_back, (self.count * tiles,),
            *self.inputs, records, dy, dense(dfinal), du, ddt, dBC, dA, dvectors, dinitial,
            DY_STRIDE=dy.stride(0), **self.constants, SPAN=_RECORD,
        )  # fmt: skip
        sums = dA.sum(0), dBC.sum(1, dtype=torch.float32)
        return [du, ddt, *sums, dvectors[:, 0].sum(0), dvectors[:, 1].sum(0)]


def _backward_shapes(
    u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, *rest: object,
) -> list[Tensor]:  # fmt: skip
    dstate = A.new_empty(0 if state is None else state.shape[0], *A.shape)
    return [*(t.new_empty(t.shape) for t in (u, dt, A, BC, A[:, 0], A[:, 0])), dstate]


@operator("selective_scan_backward", _backward_shapes)
def _backward(
    u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, cu_seqlens: Tensor, longest: int, softplus: bool, final: bool,
    entering: Tensor, dy: Tensor, dfinal: Tensor | None, dentering: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    scan = _Scan(u, dt, A, BC, D, dt_bias, cu_seqlens, longest, softplus)
    return scan.backward(state, entering, dy, dfinal if final else None)


def _forward_shapes(
    u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, cu_seqlens: Tensor, longest: int, softplus: bool, final: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    return forward_shapes(u, A.shape, cu_seqlens, _segment_length(u, longest), final)


@operator("selective_scan", _forward_shapes, backward=_backward, saves=inputs_and_entering)
def _scan(
    u: Tensor, dt: Tensor, A: Tensor, BC: Tensor, D: Tensor | None, dt_bias: Tensor | None,
    state: Tensor | None, cu_seqlens: Tensor, longest: int, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _Scan(u, dt, A, BC, D, dt_bias, cu_seqlens, longest, softplus).forward(state, final)
