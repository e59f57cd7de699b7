"""Launches SSD's Triton kernels, as torch operators."""

from collections.abc import Sequence
from typing import Any

import torch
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
)
from longreach.ops.operators import operator
from longreach.ops.scans.kernel_segments import (
    SegmentedScan,
    Summary,
    forward_shapes,
    inputs_and_entering,
)
from longreach.ops.scans.splitting import over_state_slices, segment_length
from longreach.ops.scans.ssd.kernel_gradients import across_chunks, within_chunks
from longreach.ops.scans.ssd.kernel_steps import prepare_steps, step_gradients
from longreach.ops.scans.ssd.kernel_walk import walk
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


def triton_ssd(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None,
    sequences: Sequences, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def scan(D: Tensor | None, B: Tensor, C: Tensor, state: Tensor | None) -> Sequence[Tensor]:
        settings = (sequences.longest, softplus, final)
        return _scan(x, dt, A.float(), B, C, D, state, sequences.cu_seqlens, *settings)

    D, state = (None if tensor is None else tensor.float() for tensor in (D, state))
    return over_state_slices(scan, D, _WIDEST_STATE, B.to(x.dtype), C.to(x.dtype), state)


def _segment_length(x: Tensor, longest: int) -> int:
    tokens, heads, head_dim = x.shape
    return segment_length(tokens, longest, max(1, _WALKS // (heads * tile_count(head_dim, 64))))


class _Scan(SegmentedScan):
    def __init__(
        self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
        cu_seqlens: Tensor, longest: int, softplus: bool,
    ) -> None:  # fmt: skip
        (tokens, H, P), (G, N) = x.shape, B.shape[1:]
        super().__init__(x, A, (H, P, N), cu_seqlens, _segment_length(x, longest))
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
            outputs, final, records, decays, queries.stride(0), keys.stride(0), values.stride(0),
            TILE_P=tile, TILE_N=padded(N), REVERSE=reverse, **self.constants,
            num_stages=self._stages(3 if outputs is None else 2 if reverse else 1),
        )  # fmt: skip

    def record(self, initial: Tensor | None, dy: Tensor, summary: Summary | None) -> Tensor:
        if summary is not None:
            self.walk(None, final=summary.added, decays=summary.decays, dy=dy)
        states = self.states(self.chunks, self.operand)
        self.walk(initial, records=states)
        return states

    def gradients(
        self, records: Tensor, dy: Tensor, dfinal: Tensor | None, dinitial: Tensor | None
    ) -> list[Tensor]:
        """A walk back records the state's gradient at every chunk; the rest runs in parallel."""
        dx, dstates = self.x.new_empty(dy.shape), torch.empty_like(records)
        self.walk(dfinal, outputs=dx, records=dstates, final=dinitial, dy=dy)
        return [dx, *self._parallel_gradients(dy, records, dstates)]

    def _parallel_gradients(self, dy: Tensor, states: Tensor, dstates: Tensor) -> list[Tensor]:
        """The gradients of dt, A, B, C and D, from the states at every chunk's edges."""
        (H, _, N), G, Q = self.state_shape, self.constants["G"], self.constants["Q"]
        shares = G
        while shares * self.chunks < 2 * _WALKS and H // shares % 2 == 0:
            shares *= 2
        tile_n = min(padded(N), _TILE_N)
        tiles = tile_count(N, tile_n)
        inputs = (self.x, dy, self.B, self.C)
        common = (*inputs, self.dts, self.logs, self.spans)
        strides = [tensor.stride(0) for tensor in inputs]
        dscores = states.new_empty(self.chunks, shares, Q, Q)
        inner = self.A.new_empty(self.chunks, H, 3, Q)
        launch(
            within_chunks, (self.chunks, shares),
            *common, dscores, inner, shares, *strides,
            TILE_P=Q, TILE_N=padded(N), **self.constants, num_stages=1,
        )  # fmt: skip
        outer = self.A.new_empty(self.chunks, H, tiles, 3, Q)
        whole = shares == G  # Otherwise each share writes a part of the sum, in fp32.
        shape, like = ((len(dy), G, N), dy) if whole else ((len(dy), G, shares // G, N), self.A)
        dB, dC = like.new_empty(shape), like.new_empty(shape)
        launch(
            across_chunks, (self.chunks * tiles, shares),
            *common, states, dstates, dscores, dB, dC, outer, shares, *strides,
            TILE_P=Q, TILE_N=tile_n, **self.constants, num_stages=self._stages(3),
        )  # fmt: skip
        ddt, totals = torch.empty_like(self.dt), self.A.new_empty(self.chunks, 2, H)
        launch(
            step_gradients, self.step_grid,
            self.dt, self.A, self.spans, self.dts, inner, outer, ddt, totals,
            TILES=tiles, **self.step_constants,
        )  # fmt: skip
        if not whole:
            dB, dC = dB.sum(2).to(dy.dtype), dC.sum(2).to(dy.dtype)
        return [ddt, totals[:, 0].sum(0), dB, dC, totals[:, 1].sum(0)]


def _backward_shapes(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None,
    *rest: object,
) -> list[Tensor]:  # fmt: skip
    dstate = A.new_empty(0 if state is None else state.shape[0], *x.shape[1:], B.shape[-1])
    return [*(t.new_empty(t.shape) for t in (x, dt, A, B, C, A)), dstate]


@operator("ssd_backward", _backward_shapes)
def _backward(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None,
    cu_seqlens: Tensor, longest: int, softplus: bool, final: bool,
    entering: Tensor, dy: Tensor, dfinal: Tensor | None, dentering: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    scan = _Scan(x, dt, A, B, C, D, cu_seqlens, longest, softplus)
    return scan.backward(state, entering, dy, dfinal if final else None)


def _forward_shapes(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None,
    cu_seqlens: Tensor, longest: int, softplus: bool, final: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    state_shape = (*x.shape[1:], B.shape[-1])
    return forward_shapes(x, state_shape, cu_seqlens, _segment_length(x, longest), final)


@operator("ssd", _forward_shapes, backward=_backward, saves=inputs_and_entering)
def _scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None,
    cu_seqlens: Tensor, longest: int, softplus: bool, final: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _Scan(x, dt, A, B, C, D, cu_seqlens, longest, softplus).forward(state, final)
