"""Gates in Triton. Halves of one tensor get one gradient, with no copy to join them.

The product that follows a gate keeps y for its own gradient. So where x is a tensor of its own, the
backward pass reads y in its place and divides the gate out again, unless fp16 would underflow.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, sigmoid, tile_count, token_rows, token_stride
from longreach.ops.gpu.kernel_parts import nonzero
from longreach.ops.operators import differentiable
from longreach.ops.split.kernel import Destination, destination

_TILE = 1024


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    gate, x, y, dgate, dx, tokens, GATE_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr,
    DGATE_STRIDE: tl.constexpr, DX_STRIDE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    SILU: tl.constexpr, FROM_OUTPUT: tl.constexpr, OVERLAP: tl.constexpr,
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
    opening, factor = sigmoid(z), (nonzero(z) if FROM_OUTPUT else z) if SILU else 1.0
    if dx is None:
        tl.store(y + row * WIDTH + column, value * factor * opening, inside)
    else:
        dy = tl.load(y + row * WIDTH + column, inside).to(tl.float32)
        tl.store(dx + row * DX_STRIDE + column, dy * opening * factor, inside)
        dz = dy * value * (SILU + factor * (1.0 - opening))
        dz = dz / factor if FROM_OUTPUT else dz * opening
        tl.store(dgate + row * DGATE_STRIDE + column, dz, inside)


def _launch(
    gate: Tensor, x: Tensor, y: Tensor, dgate: Tensor | None = None, dx: Tensor | None = None,
    *, silu: bool = True, from_output: bool = False,
) -> Tensor:  # fmt: skip
    tokens, width = y.shape
    launch(
        _gate, (tile_count(tokens * width, _TILE),), gate, x, y, dgate, dx, tokens,
        *map(token_stride, (gate, x, dgate, dx)), WIDTH=width, TILE=_TILE, SILU=int(silu),
        FROM_OUTPUT=from_output,
    )  # fmt: skip
    return y


def _saves(inputs: tuple[Any, ...], y: Tensor) -> tuple[Any, ...]:
    x, gate, silu, from_output = inputs
    return y if from_output else x, destination(x), gate, silu, from_output


def _gradients(
    kept: Tensor, new_dx: Destination, gate: Tensor, silu: bool, from_output: bool, dy: Tensor
) -> tuple[Tensor, Tensor]:
    dx, dgate = new_dx(), destination(gate)()
    _launch(gate, kept, dy.contiguous(), dgate, dx, silu=silu, from_output=from_output)
    return dx, dgate


@differentiable(_gradients, _saves)
def _gated(x: Tensor, gate: Tensor, silu: bool, from_output: bool) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.promote_types(gate.dtype, x.dtype))
    return _launch(gate, x, y, silu=silu, from_output=from_output)


def triton_gate(x: Tensor, gate: Tensor, silu: bool) -> Tensor:
    from_output = x.dtype != torch.float16 and torch.is_grad_enabled()
    return _gated(token_rows(x), token_rows(gate), silu, from_output)


def _swiglu_gradient(gate_and_x: Tensor, dy: Tensor) -> tuple[Tensor]:
    (gate, x), both = token_rows(gate_and_x).chunk(2, dim=1), destination(gate_and_x)()
    _launch(gate, x, dy.contiguous(), *both.chunk(2, dim=1))
    return (both,)


@differentiable(_swiglu_gradient)
def triton_swiglu(gate_and_x: Tensor) -> Tensor:
    gate, x = token_rows(gate_and_x).chunk(2, dim=1)
    return _launch(gate, x, x.new_empty(x.shape))
