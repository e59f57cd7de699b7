"""Launches the delta rule's Triton kernels, as torch operators.

The forward pass solves all chunks, walks them, and keeps its inputs and the solutions. The backward
pass walks forward and back to record the states, and finishes in parallel over chunks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from longreach.ops.gpu import card, chunk_capacity, dense, launch, tile_count, token_rows
from longreach.ops.operators import operator
from longreach.ops.scans.delta.kernel_gradients import across_chunks, gate_gradients, within_chunks
from longreach.ops.scans.delta.kernel_solve import solve_chunks
from longreach.ops.scans.delta.kernel_walk import walk_backward, walk_forward
from longreach.ops.scans.delta.tiling import Tile, chunk_rows, tiling
from longreach.ops.scans.kernel_chunks import arithmetic, operand_type

_HEADS_PER_GATE_TILE = 8


class _Solved(NamedTuple):
    """What `solve_chunks` writes."""

    spans: Tensor
    inverses: Tensor
    scores: Tensor
    scales: Tensor


def _chunking(k: Tensor, longest: int, block_size: int) -> tuple[int, int, bool]:
    """A tile's rows, a chunk's tokens, and whether each sequence is one chunk, whose states are
    then the sequence's own. Every block has to start a chunk."""
    rows = chunk_rows(k.dtype, k.shape[2], block_size or longest, card(k.device))
    span = next(n for n in range(rows, 0, -1) if block_size % n == 0)
    return rows, span, longest <= span


class _Scan:
    """One call's tensors, and the launches on them."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, cu_seqlens: Tensor, solved: _Solved,
        longest: int, block_size: int,
    ) -> None:  # fmt: skip
        (H, V), (G, K) = v.shape[1:], k.shape[1:]
        Q, span, self.single = _chunking(k, longest, block_size)
        self.q, self.k, self.v, self.g = token_rows(q), token_rows(k), token_rows(v), g.contiguous()
        self.cu_seqlens, self.solved, self.block_size = cu_seqlens, solved, block_size
        self.count, self.chunks = cu_seqlens.shape[0] - 1, solved.spans.shape[0]
        self.state_shape = H, K, V
        walks = 0 if self.single else max(1, v.shape[0] // longest) * H
        self.tiles = tiling(v.dtype, K, V, Q, walks, block_size > 0, card(v.device))
        self.constants = {"H": H, "G": G, "K": K, "Q": Q, **arithmetic(v.dtype)}
        self.chunking = {"SPAN": span, "SINGLE": self.single}

    def solve(self, beta: Tensor) -> None:
        H, K, V = self.state_shape
        options = self.tiles.solve.options(K, V)
        del options["TILE_V"]
        launch(
            solve_chunks, (self.chunks * H,),
            self.q, self.k, self.g, beta.contiguous(), self.cu_seqlens, self.count, *self.solved,
            self.q.stride(0), self.k.stride(0), **self.constants, **self.chunking, **options,
        )  # fmt: skip

    def _walk(self, kernel: object, tile: Tile, values: Tensor, *tensors: Tensor | None) -> None:
        H, K, V = self.state_shape
        options = tile.options(K, V)
        launch(
            kernel, (self.count * H * tile_count(V, options["TILE_V"]),),
            self.q, self.k, values, *self.solved[1:], self.cu_seqlens, *tensors,
            self.q.stride(0), self.k.stride(0), values.stride(0), V=V, BLOCK=self.block_size,
            STAGES=tile.stages, **self.constants, **self.chunking, **options,
        )  # fmt: skip

    def forward(
        self, state: Tensor | None, o: Tensor, final: Tensor | None, entering: Tensor | None
    ) -> None:
        self._walk(walk_forward, self.tiles.forward, self.v, state, o, final, entering, None, None)

    def backward(
        self, state: Tensor | None, do: Tensor, dfinal: Tensor | None, dentering: Tensor | None,
        dq: Tensor, dk: Tensor, dv: Tensor, dg: Tensor, dbeta: Tensor, dstate: Tensor | None,
    ) -> None:  # fmt: skip
        (H, K, V), G, Q = self.state_shape, self.constants["G"], self.constants["Q"]
        q, k, v, g, tiles = self.q, self.k, self.v, self.g, self.tiles
        spans, _, scores, scales = self.solved
        N, R = scores.new_empty(v.shape), scores.new_empty(v.shape)
        states = dstates = None
        if not self.single:
            states, dstates = (scores.new_empty(self.chunks, H, K, V) for _ in range(2))
        self._walk(walk_forward, tiles.record, v, state, None, None, None, states, N)
        self._walk(walk_backward, tiles.backward, do, dfinal, dentering, dstate, dstates, R)
        if self.single:
            states, dstates = state, dfinal

        X, Z = torch.empty_like(scores), torch.empty_like(scores)
        inner = scales.new_empty(self.chunks, H, 2, Q)
        launch(
            within_chunks, (self.chunks * H,),
            k, v, g, do, N, R, scores, scales, spans, dv, X, Z, inner,
            k.stride(0), v.stride(0), do.stride(0),
            V=V, **self.constants, **tiles.within.options(K, V),
        )  # fmt: skip
        options = tiles.across.options(K, V)
        parts = tile_count(K, options["TILE_K"])
        outer = scales.new_empty(self.chunks, H, parts, 4, Q)
        launch(
            across_chunks, (self.chunks * G * parts,),
            q, k, do, N, R, states, dstates, X, Z, scales, spans, dq, dk, outer,
            q.stride(0), k.stride(0), do.stride(0), V=V, **self.constants, **options,
        )  # fmt: skip
        launch(
            gate_gradients, (self.chunks, tile_count(H, _HEADS_PER_GATE_TILE)),
            g, scales, spans, inner, outer, dg, dbeta,
            H=H, Q=Q, HEADS=_HEADS_PER_GATE_TILE, TILES=parts,
        )  # fmt: skip


def _states(count: int, k: Tensor, v: Tensor) -> Tensor:
    return v.new_empty(count, v.shape[1], k.shape[2], v.shape[2], dtype=torch.float32)


def _empty_gradients(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, *_: object
) -> list[Tensor]:
    dstate = _states(0 if state is None else state.shape[0], k, v)
    return [*(tensor.new_empty(tensor.shape) for tensor in (q, k, v, g, beta)), dstate]


@operator("delta_rule_backward", _empty_gradients)
def _gradients(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None,
    cu_seqlens: Tensor, longest: int, final: bool, block_size: int,
    spans: Tensor, inverses: Tensor, scores: Tensor, scales: Tensor,
    do: Tensor, dfinal: Tensor | None, dentering: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    dq, dk, dv, dg, dbeta, dstate = gradients = _empty_gradients(q, k, v, g, beta, state)
    solved = _Solved(spans, inverses, scores, scales)
    _Scan(q, k, v, g, cu_seqlens, solved, longest, block_size).backward(
        dense(state), token_rows(do), dense(dfinal) if final else None,
        dense(dentering) if block_size else None,
        dq, dk, dv, dg, dbeta, None if state is None else dstate,
    )  # fmt: skip
    return gradients


def _backward(*arguments: Any) -> list[Tensor]:
    """Nothing outside uses the solutions, so their gradients, which come last, are left out."""
    return _gradients(*arguments[: -len(_Solved._fields)])


def _inputs_and_solved(inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return *inputs, *outputs[3:]


def _empty_results(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None,
    cu_seqlens: Tensor, longest: int, final: bool, block_size: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    (tokens, H, _), count = v.shape, cu_seqlens.shape[0] - 1
    Q, span, single = _chunking(k, longest, block_size)
    chunks = count if single else chunk_capacity(tokens, cu_seqlens, span)
    return (
        v.new_empty(v.shape),
        _states(count if final else 0, k, v),
        _states(tokens // block_size if block_size else 0, k, v),
        cu_seqlens.new_empty(chunks, 2),
        *(v.new_empty(chunks, H, Q, Q, dtype=operand_type(v.dtype)) for _ in range(2)),
        v.new_empty(chunks, H, 3, Q, dtype=torch.float32),
    )


@operator("delta_rule", _empty_results, backward=_backward, saves=_inputs_and_solved)
def triton_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None,
    cu_seqlens: Tensor, longest: int, final: bool, block_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """o, the final states and the states entering blocks, which are empty unless asked for; and
    then the solutions, for the backward pass."""
    layout = cu_seqlens, longest, final, block_size
    o, last, entering, *solved = _empty_results(q, k, v, g, beta, state, *layout)
    scan = _Scan(q, k, v, g, cu_seqlens, _Solved(*solved), longest, block_size)
    scan.solve(beta)
    scan.forward(dense(state), o, last if final else None, entering if block_size else None)
    return o, last, entering, *scan.solved
