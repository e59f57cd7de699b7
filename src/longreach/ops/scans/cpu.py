"""Both scans on a CPU, in fp32: their arguments in the loops' common form, and their gradients.

The shapes are Mamba-2's if A is a vector, and otherwise Mamba-1's.
"""

import math

import torch
from torch import Tensor

from longreach.ops.compiled.vectors import LANES, vectors_in
from longreach.ops.operators import operator
from longreach.ops.scans import cpu_loops


def advance(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, softplus: bool, dt_limits: tuple[float, float],
    y: Tensor, states: Tensor, cu_seqlens: Tensor, slots: Tensor, keep: Tensor, reverse_block: int,
) -> None:  # fmt: skip
    """Fills y, and moves each sequence's slot of `states` on by its first `keep` tokens."""
    inputs, per_head = _by_head(x, dt, A, B, C, D, dt_bias), A.ndim == 1
    y, states = (y, states) if per_head else (y[:, None], states[:, None])
    _, heads, head_dim, size = states.shape
    cpu_loops.forward(
        (heads * vectors_in(head_dim), len(slots)), *inputs, per_head, softplus, *dt_limits,
        y, states, cu_seqlens, slots, keep, reverse_block, *[vectors_in(size)] * 3,
    )  # fmt: skip


def _by_head(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *vectors: Tensor | None
) -> list[Tensor | None]:
    if A.ndim == 2:
        rows = [None if vector is None else vector[None] for vector in vectors]
        return [x[:, None], dt[:, None], A[None], B[:, None], C[:, None], *rows]
    rows = [None if vector is None else vector[:, None].expand(x.shape[1:]) for vector in vectors]
    return [x, dt[..., None].expand(x.shape), A[:, None, None], B, C, *rows]


def _gradient_shapes(x: Tensor, *others: Tensor) -> list[Tensor]:
    dt, A, B, C, _, _, state = others[:7]
    shapes = x.shape, dt.shape, A.shape, B.shape, C.shape, dt.shape[1:], dt.shape[1:], state.shape
    return [x.new_empty(shape) for shape in shapes]


@operator("cpu_scan_backward", _gradient_shapes)
def _gradients(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, state: Tensor, cu_seqlens: Tensor, softplus: bool,
    dy: Tensor, dfinal: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    inputs, per_head = _by_head(x, dt, A, B, C, D, dt_bias), A.ndim == 1
    dstate = state.new_zeros(state.shape) if dfinal is None else _copied(dfinal)
    states, dstates, dy = (t if per_head else t[:, None] for t in (state, dstate, dy))
    (count, heads, head_dim, size), groups = states.shape, B.shape[1] if per_head else 1
    runs = -(-heads // groups * vectors_in(head_dim) // cpu_loops.RUN)
    tiles, spans = vectors_in(size), int(cu_seqlens.diff().max()) // cpu_loops.SPAN + 1
    # A head's ddt and dA are spread over whole vectors.
    dx = x.new_empty(dy.shape)
    ddt = x.new_empty(len(x), heads, vectors_in(head_dim) * LANES if per_head else head_dim)
    dA = x.new_empty(count, heads, head_dim, LANES if per_head else size)
    dD = x.new_empty(count, heads, head_dim)
    dB, dC = x.new_zeros(2, groups * runs, len(x), size)
    cpu_loops.backward(
        (groups * runs, count), *inputs, per_head, softplus, states, cu_seqlens, dy,
        dx, ddt, dA, dB, dC, dD, dstates,
        spans * tiles, tiles, tiles, tiles, cpu_loops.SPAN + 1, cpu_loops.SPAN,
    )  # fmt: skip
    dB, dC = (t.unflatten(0, (groups, runs)).sum(1).transpose(0, 1).contiguous() for t in (dB, dC))
    if per_head:
        ddt = ddt.sum(2)
        return [dx, ddt, dA.sum((0, 2, 3)), dB, dC, dD.sum((0, 2)), ddt.sum(0), dstate]
    dx, ddt, dB, dC = (t[:, 0] for t in (dx, ddt, dB, dC))
    return [dx, ddt, dA.sum((0, 1)), dB, dC, dD.sum((0, 1)), ddt.sum(0), dstate]


def _output_shapes(x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(others[6].shape)


@operator("cpu_scan", _output_shapes, backward=_gradients)
def cpu_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, state: Tensor, cu_seqlens: Tensor, softplus: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    y, final = x.new_empty(x.shape), _copied(state)
    layout = (
        cu_seqlens,
        torch.arange(len(state), dtype=torch.int32, device=x.device),
        cu_seqlens.diff(),
        0,
    )
    advance(x, dt, A, B, C, D, dt_bias, softplus, (0, math.inf), y, final, *layout)
    return y, final


def _copied(state: Tensor) -> Tensor:
    return state.clone(memory_format=torch.contiguous_format)
