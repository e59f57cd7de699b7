"""Grouped matrix products whose group sizes never leave the device.

Group e gets the row tiles from bounds[e] // ROWS + e on, which is always enough of them. So the
grid is known on the host, and a program finds its group by bisection. Torch's own grouped product
reads the sizes back for every type but bfloat16, which a CUDA graph cannot capture.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.kernel_launch import await_inputs, launch
from longreach.ops.kernel_parts import chunk_capacity, find_chunk

# Height, width and depth of a program's product, and its warps.
_LARGE_TILE = (128, 128, 64, 8)
_SMALL_TILE = (32, 64, 64, 4)
_LARGE_GROUP = 64


@triton.jit(do_not_specialize=["groups"])
def _products(
    x, weights, bounds, out, groups, group_stride, out_stride, in_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    across: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    group, _, end, first = find_chunk(bounds, groups, tl.program_id(0) // across, HEIGHT)
    if first < end:
        row = first + tl.arange(0, HEIGHT)[:, None]
        column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
        matrix = weights + group.to(tl.int64) * group_stride + column * out_stride
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for offset in range(0, INPUTS, DEPTH):
            inner = offset + tl.arange(0, DEPTH)
            left = tl.load(x + row * INPUTS + inner, (row < end) & (inner < INPUTS), 0)
            inner = inner[:, None]
            right = tl.load(matrix + inner * in_stride, (inner < INPUTS) & (column < OUTPUTS), 0)
            total = tl.dot(left, right, total, input_precision="tf32x3")
        tl.store(out + row * OUTPUTS + column, total, (row < end) & (column < OUTPUTS))


@triton.jit
def _weight_gradients(
    grad, x, bounds, out,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    across: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
    down: tl.constexpr = (OUTPUTS + HEIGHT - 1) // HEIGHT
    group = tl.program_id(0).to(tl.int64) // (across * down)
    output = tl.program_id(0) // across % down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    end = tl.load(bounds + group + 1)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(tl.load(bounds + group), end, DEPTH):
        row = first + tl.arange(0, DEPTH)
        left = tl.load(grad + row * OUTPUTS + output, (row < end) & (output < OUTPUTS), 0)
        row = row[:, None]
        right = tl.load(x + row * INPUTS + column, (row < end) & (column < INPUTS), 0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
    out += (group * OUTPUTS + output) * INPUTS + column
    tl.store(out, total, (output < OUTPUTS) & (column < INPUTS))


def _tile(x: Tensor, groups: int, outputs: int) -> dict[str, int]:
    large = len(x) >= _LARGE_GROUP * groups and x.itemsize == 2
    height, width, depth, warps = _LARGE_TILE if large else _SMALL_TILE
    sizes = {"HEIGHT": height, "WIDTH": width, "DEPTH": depth}
    return {"INPUTS": x.shape[1], "OUTPUTS": outputs, **sizes, "num_warps": warps, "num_stages": 3}


@torch.library.custom_op("longreach::grouped_products", mutates_args=())
def products(x: Tensor, weights: Tensor, bounds: Tensor) -> Tensor:
    groups, outputs, _ = weights.shape
    tile, out = _tile(x, groups, outputs), x.new_empty(len(x), outputs)
    programs = chunk_capacity(len(x), bounds, tile["HEIGHT"]) * triton.cdiv(outputs, tile["WIDTH"])
    launch(
        _products, (programs,), x.contiguous(), weights, bounds, out, groups, *weights.stride(),
        **tile,
    )  # fmt: skip
    return out


@torch.library.custom_op("longreach::grouped_weight_gradients", mutates_args=())
def _gradients(grad: Tensor, x: Tensor, bounds: Tensor) -> Tensor:
    groups, outputs, inputs = len(bounds) - 1, grad.shape[1], x.shape[1]
    tile, out = _tile(x, groups, outputs), x.new_empty(groups, outputs, inputs)
    programs = groups * triton.cdiv(outputs, tile["HEIGHT"]) * triton.cdiv(inputs, tile["WIDTH"])
    launch(_weight_gradients, (programs,), grad.contiguous(), x.contiguous(), bounds, out, **tile)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weights, bounds = ctx.saved_tensors
    return products(grad, weights.mT, bounds), _gradients(grad, x, bounds), None


products.register_fake(lambda x, weights, bounds: x.new_empty(x.shape[0], weights.shape[1]))
_gradients.register_fake(
    lambda grad, x, bounds: x.new_empty(bounds.shape[0] - 1, grad.shape[1], x.shape[1])
)
products.register_autograd(_backward, setup_context=_save)
