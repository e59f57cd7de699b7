"""Gates in Triton. Halves of one tensor get one gradient, with no copy to join them."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, sigmoid, tile_count, token_rows, token_stride
from longreach.ops.operators import differentiable
from longreach.ops.recompute import recomputable
from longreach.ops.split.kernel import destination

_TILE = 1024


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    gate, x, y, dgate, dx, tokens,
    GATE_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, DGATE_STRIDE: tl.constexpr,
    DX_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, SILU: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Writes y; or, given somewhere to put the gradients, reads dy in its place."""
    await_inputs(OVERLAP)
    first = tl.program_id(0).to(tl.int64) * TILE
    offset = tl.multiple_of((first % WIDTH).to(tl.int32), min(WIDTH & -WIDTH, TILE))
    offset += tl.arange(0, TILE)
    row, column = first // WIDTH + offset // WIDTH, offset % WIDTH
    inside = row < tokens
    z = tl.load(gate + row * GATE_STRIDE + column, inside).to(tl.float32)
    value = tl.load(x + row * X_STRIDE + column, inside).to(tl.float32)
    opening, factor = sigmoid(z), z if SILU else 1.0
    if dx is None:
        tl.store(y + row * WIDTH + column, value * factor * opening, inside)
    else:
        dopen = tl.load(y + row * WIDTH + column, inside).to(tl.float32) * opening
        tl.store(dx + row * DX_STRIDE + column, dopen * factor, inside)
        dz = dopen * value * (SILU + factor * (1.0 - opening))
        tl.store(dgate + row * DGATE_STRIDE + column, dz, inside)


def _halves(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors if len(tensors) == 2 else tensors[0].chunk(2, dim=1)


def _launch(
    silu: bool, inputs: Sequence[Tensor], y: Tensor, gradients: Sequence[Tensor] = ()
) -> None:
    gate, x = _halves(inputs)
    dgate, dx = _halves(gradients) if gradients else (None, None)
    tokens, width = y.shape
    launch(
        _gate, (tile_count(tokens * width, _TILE),), gate, x, y, dgate, dx, tokens,
        *map(token_stride, (gate, x, dgate, dx)), WIDTH=width, TILE=_TILE, SILU=int(silu),
    )  # fmt: skip


def _gradients(silu: bool, *arguments: Tensor) -> list[Tensor | None]:
    *inputs, dy = arguments
    gradients = [destination(tensor)() for tensor in inputs]
    _launch(silu, inputs, dy.contiguous(), gradients)
    return [None, *gradients]


@differentiable(_gradients)
def _gated(silu: bool, *inputs: Tensor) -> Tensor:
    gate, x = halves = _halves(inputs)
    y = x.new_empty(x.shape, dtype=torch.promote_types(gate.dtype, x.dtype))
    _launch(silu, halves, y)
    return y


def triton_gate(*inputs: Tensor, silu: bool = True) -> Tensor:
    """Takes the gate and x, or one tensor that holds them side by side."""
    inputs = tuple(map(token_rows, inputs))
    return recomputable(_gated(silu, *inputs), lambda: _gated(silu, *inputs))
