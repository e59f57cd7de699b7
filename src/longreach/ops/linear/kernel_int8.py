"""Products with int8 weights, which are widened in registers, and the widening alone.

As in `kernel` and `kernel_rows`, programs ask for their weights before they wait for their inputs.
With half the bytes, memory delivers 13 weights a cycle to each multiprocessor, and a GPU converts
only 16 integers in that time. So a weight becomes a float by arithmetic on its bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops import quantized
from longreach.ops.gpu import await_inputs, card, find_chunk, launch, padded, tile_count
from longreach.ops.gpu.descriptors import Descriptor, describable, describe
from longreach.ops.gpu.kernel_parts import load_float
from longreach.ops.linear.kernel_rows import MOST_SPLITS, add_splits, early_columns, prefetch_rows

STEP = tl.constexpr(quantized.STEP)
_ROWS, _LOADS = 4, 5  # For one row of inputs: a program's rows, and a thread's loads in each.
_STAGED, _MOST_STAGES = 96 * 2**10, 6  # The bytes of a program's tiles in flight, and their number.
_WIDENED = 4096


@triton.jit
def widen(tile):
    """Weights of any type as fp32, without their scale."""
    if tile.dtype == tl.int8:
        # From 256 to 512, the bit 2¹⁵ of a float is worth 1.
        return (tile.to(tl.int32) * 2**15 + 0x43C00000).to(tl.float32, bitcast=True) - 384.0
    else:
        return tile.to(tl.float32)


@triton.jit
def _subnormal(values, HOPPER: tl.constexpr):
    """(128 + values) · 2⁻¹⁴⁹, as floats whose only bits are that byte's."""
    if HOPPER:
        bits = tl.inline_asm_elementwise(
            """{ .reg .b32 four; xor.b32 four, $4, 0x80808080;
            prmt.b32 $0, four, 0, 0x4440; prmt.b32 $1, four, 0, 0x4441;
            prmt.b32 $2, four, 0, 0x4442; prmt.b32 $3, four, 0, 0x4443; }""",
            "=r,=r,=r,=r,r", [values], dtype=tl.int32, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        bits = values.to(tl.int32) + 128
    return bits.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["height"])
def _row_product(
    x, values, scale, bias, out, height,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A thread loads eight weights at once, which match one load of inputs. Those are scaled by
    2⁶⁴, so that their products with subnormal weights lose no bits."""
    COLUMNS: tl.constexpr = 8 * THREADS
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = tl.minimum(rows, height - 1)
    columns = tl.max_contiguous(tl.arange(0, COLUMNS), 8)[None, :]
    cells = values + inside.to(tl.int64)[:, None] * WIDTH + columns
    tiles = ()
    for first in tl.static_range(0, WIDTH, COLUMNS):
        tile = tl.load(cells + first, first + columns < WIDTH, 0, eviction_policy="evict_first")
        tiles = tiles + (tile,)  # type: ignore[assignment]
    step, offset = tl.load(scale + inside), 0.0
    if bias is not None:
        offset = tl.load(bias + inside)

    await_inputs(OVERLAP)
    total = tl.zeros((ROWS, THREADS), tl.float32)
    for index in tl.static_range(len(tiles)):
        at = index * COLUMNS + columns
        part = tl.reshape(load_float(x + at, at < WIDTH), 1, THREADS, 8)
        weights = tl.reshape(_subnormal(tiles[index], OVERLAP), ROWS, THREADS, 8)
        total += tl.sum(weights * (part * 2.0**64), 2) - 128 * 2.0**-85 * tl.sum(part, 2)
    y = tl.sum(total, 1) * 2.0**85 * (step.to(tl.float32) * STEP) + offset
    tl.store(out + rows, y, rows < height)


def row_tile(height: int, width: int) -> tuple[int, int]:
    """A program's rows and warps."""
    warps = min(16, padded(tile_count(width, _LOADS * 256), 1))
    return 1 if height < 1024 else _ROWS if warps < 16 else 2, warps


def triton_row_product(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    height, width = values.shape
    (rows, warps), out = row_tile(height, width), x.new_empty(1, height)
    launch(
        _row_product, (tile_count(height, rows),), x, values, scale, bias, out, height,
        WIDTH=width, ROWS=rows, THREADS=32 * warps, num_warps=warps,
    )  # fmt: skip
    return out


@triton.jit
def _as_operand(tile, dtype: tl.constexpr, HOPPER: tl.constexpr):
    """Triton's own conversion to bfloat16 takes twice the instructions. Under the byte 0x43, a
    weight's low seven bits mean 128 more than they are, and its sign bit means 128 or 256."""
    if HOPPER and dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            """{ .reg .b32 both, low, sign;
            cvt.u32.u16 both, $1; prmt.b32 both, both, 0x43, 0x4140;
            and.b32 low, both, 0xff7fff7f; and.b32 sign, both, 0xff80ff80;
            sub.bf16x2 $0, low, sign; }""",
            "=r,h", [tile], dtype=tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return tile.to(dtype)


@triton.jit
def _awaited(total, HOPPER: tl.constexpr):
    """A use of a product's result, which makes its step wait for it. Triton 3.6 would otherwise let
    it run on, while the next step overwrites the registers that it reads the weights from."""
    if HOPPER:
        return tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [total], dtype=tl.float32, is_pure=True, pack=1
        )
    else:
        return total


@triton.jit(do_not_specialize=["count", "groups", "steps", "early"])
def _rows_product(
    x, values, scale, bias, offsets, out, x_tiles, value_tiles,
    count, groups, height, width, steps, early,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`out` is (splits, count, height). The weights are the left operand, which a product can take
    from registers. With `offsets`, each run of rows has its own matrix, as in `ops.grouped`.

    The tiles come through tensor descriptors if there are any, and else through pointers.
    """
    split, inputs = tl.program_id(1), tl.arange(0, INPUTS)
    outputs = tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    inside, start = tl.minimum(outputs, height - 1).to(tl.int64), split * steps * INPUTS
    if OVERLAP and offsets is None:
        prefetch_rows(values + inside * width, start, early, width)

    await_inputs(OVERLAP, HOLD=True)  # Or the next product's weights would compete with these.
    first, end, top = tl.program_id(0) * ROWS, count, tl.program_id(2) * OUTPUTS
    if offsets is not None:
        group, _, end, first = find_chunk(offsets, groups, tl.program_id(0), ROWS)
        inside, top = inside + group * height, top + group * height
    if first < end:
        rows = first.to(tl.int64) + tl.arange(0, ROWS)[None, :]
        left, right = values + inside * width, x + tl.minimum(rows, end - 1) * width
        step = tl.load(scale + inside).to(tl.float32) * STEP
        total = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for column in range(start, tl.minimum(width, start + steps * INPUTS), INPUTS):
            if x_tiles is not None:
                tile = value_tiles.load([top, column])
                part = x_tiles.load([first.to(tl.int32), column]).T
            else:
                k = column + inputs
                tile = tl.load(left + k[None, :], k[None, :] < width, 0)
                part = tl.load(right + k[:, None], k[:, None] < width, 0.0)
            weights = _as_operand(tile, part.dtype, OVERLAP)
            total = _awaited(tl.dot(weights, part, total, input_precision="tf32x3"), OVERLAP)
        total *= step
        if bias is not None:
            total += load_float(bias + outputs, (outputs < height) & (split == 0))
        cells = out + (split * count + rows) * height + outputs
        tl.store(cells, total, (rows < end) & (outputs < height))


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int
    described: bool


def _is_described(x: Tensor, values: Tensor) -> bool:
    """Whether tensor descriptors can fetch the tiles."""
    return x.itemsize == 2 and describable(x, values.flatten(0, -2))


def suits(x: Tensor, values: Tensor) -> bool:
    """Whether this beats widening for cuBLAS. Large tiles lose on small matrices, or part empty."""
    large = values.numel() >= 2**23 and _is_described(x, values)
    return len(x) <= 64 or (large and (len(x) <= 128 or len(x) in (256, 512)))


def rows_tile(x: Tensor, values: Tensor, groups: int) -> Tile:
    """Two programs share a multiprocessor, so that one widens while the other waits. The inputs
    are split until there are that many. A program that stays alone queues one more tile."""
    gpu, wide, described = card(x.device), x.itemsize > 2, _is_described(x, values)
    most = 32 if wide else 256 if described and groups == 1 else 64
    rows = min(padded(tile_count(len(x), groups)), most)
    outputs = 128 if rows == 64 else 64
    inputs = 64 if wide or rows > 128 else 256 if described and rows <= 32 else 128
    stages = min(_STAGED // ((outputs + rows * x.itemsize) * inputs), _MOST_STAGES)
    programs = tile_count(values.shape[-2], outputs) * tile_count(len(x), rows)
    splits = min(max(1, 2 * gpu.multiprocessors // programs), MOST_SPLITS) if groups == 1 else 1
    mostly_alone = groups == splits == 1 and 2 * programs < 3 * gpu.multiprocessors
    stages = 2 if wide else 3 if rows > 64 else stages + (described and mostly_alone and rows == 32)
    return Tile(rows, outputs, inputs, outputs // 16, stages, splits, described)


def triton_rows_product(
    x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None, offsets: Tensor | None = None
) -> Tensor:
    (height, width), count = values.shape[-2:], len(x)
    groups = 1 if offsets is None else len(values)
    tile = rows_tile(x, values, groups)
    steps = tile_count(tile_count(width, tile.inputs), tile.splits)
    splits = tile_count(width, steps * tile.inputs)
    early = early_columns(values, splits, steps * tile.inputs)
    row_tiles = tile_count(count, tile.rows) if offsets is None else count // tile.rows + groups
    descriptors: tuple[Descriptor | None, ...] = None, None
    if tile.described:
        descriptors = (
            describe(x, (tile.rows, tile.inputs)),
            describe(values.view(-1, width), (tile.outputs, tile.inputs)),
        )
    out = x.new_empty(count, height)
    parts = out if splits == 1 else x.new_empty(splits, count, height, dtype=torch.float32)
    launch(
        _rows_product, (row_tiles, splits, tile_count(height, tile.outputs)),
        x, values, scale, bias, offsets, parts, *descriptors,
        count, groups, height, width, steps, early,
        ROWS=tile.rows, OUTPUTS=tile.outputs, INPUTS=tile.inputs, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip
    return out if splits == 1 else add_splits(parts, out)


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    values, scale, rows, out, count, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    target = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source = tl.minimum(target, count - 1)
    if rows is not None:
        await_inputs(OVERLAP)
        source = tl.load(rows + source).to(tl.int64)
    tile = tl.load(
        values + source * width + columns, columns < width, 0, eviction_policy="evict_first"
    )
    step = tl.load(scale + source)
    if rows is None:
        await_inputs(OVERLAP)
    weights = widen(tile) * (step.to(tl.float32) * STEP)
    tl.store(out + target * width + columns, weights, (target < count) & (columns < width))


def triton_dequantize(values: Tensor, scale: Tensor, rows: Tensor | None, out: Tensor) -> Tensor:
    count, width = out.shape
    columns = min(padded(width), 512)
    grid = tile_count(count, _WIDENED // columns), tile_count(width, columns)
    launch(
        _dequantize, grid, values, scale, rows, out, count, width,
        ROWS=_WIDENED // columns, COLUMNS=columns,
    )  # fmt: skip
    return out
