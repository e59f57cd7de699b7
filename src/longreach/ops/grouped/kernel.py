"""Grouped matrix products whose group sizes never leave the device.

Group e gets the row tiles from offsets[e] // ROWS + e on, which is always enough of them. So the
grid is known on the host, and a program finds its group by bisection. Torch's own grouped product
reads the sizes back for every type but bfloat16, which a CUDA graph cannot capture.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, chunk_capacity, find_chunk, launch, tile_count
from longreach.ops.operators import operator

# Height, width and depth of a program's product, and its warps.
_LARGE_TILE = (128, 128, 64, 8)
_SMALL_TILE = (32, 64, 64, 4)
_LARGE_GROUP = 64  # the mean rows of a group from which the large tile pays


@triton.jit(do_not_specialize=["groups"])
def _products(
    x, weights, offsets, out, groups, group_stride, out_stride, in_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    across: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    group, _, end, first = find_chunk(offsets, groups, tl.program_id(0) // across, HEIGHT)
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
    dy, x, offsets, out,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    across: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
    down: tl.constexpr = (OUTPUTS + HEIGHT - 1) // HEIGHT
    group = tl.program_id(0).to(tl.int64) // (across * down)
    output = tl.program_id(0) // across % down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    end = tl.load(offsets + group + 1)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(tl.load(offsets + group), end, DEPTH):
        row = first + tl.arange(0, DEPTH)
        left = tl.load(dy + row * OUTPUTS + output, (row < end) & (output < OUTPUTS), 0)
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


@operator(
    "grouped_weight_gradients",
    lambda dy, x, offsets: x.new_empty(offsets.shape[0] - 1, dy.shape[1], x.shape[1]),
)
def _dweights(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    groups, outputs, inputs = len(offsets) - 1, dy.shape[1], x.shape[1]
    tile, out = _tile(x, groups, outputs), x.new_empty(groups, outputs, inputs)
    programs = groups * tile_count(outputs, tile["HEIGHT"]) * tile_count(inputs, tile["WIDTH"])
    launch(_weight_gradients, (programs,), dy.contiguous(), x.contiguous(), offsets, out, **tile)
    return out


def _gradients(x: Tensor, weights: Tensor, offsets: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    return triton_grouped_linear(dy, weights.mT, offsets), _dweights(dy, x, offsets)


@operator(
    "grouped_linear",
    lambda x, weights, offsets: x.new_empty(x.shape[0], weights.shape[1]),
    backward=_gradients,
)
def triton_grouped_linear(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    groups, outputs, _ = weights.shape
    tile, out = _tile(x, groups, outputs), x.new_empty(len(x), outputs)
    programs = chunk_capacity(len(x), offsets, tile["HEIGHT"]) * tile_count(outputs, tile["WIDTH"])
    launch(
        _products, (programs,), x.contiguous(), weights, offsets, out, groups, *weights.stride(),
        **tile,
    )  # fmt: skip
    return out
