"""The product of a matrix and one vector.

A program loads a few whole rows of the matrix into registers before it waits for the vector. So the
first wave of programs streams weights while the small kernels before it run.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, padded, tile_count
from longreach.ops.operators import operator

_ROWS = 2
_LOADS = 3  # The most 16-byte loads that a thread makes in a row, while there are warps to add.


@triton.jit
def _product(
    x, weight, bias, out,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = tl.minimum(rows, HEIGHT - 1)
    columns = tl.arange(0, COLUMNS)[None, :]
    cells = weight + inside.to(tl.int64)[:, None] * WIDTH + columns
    tiles = ()
    for first in tl.static_range(0, WIDTH, COLUMNS):
        live = first + columns < WIDTH
        tile = tl.load(cells + first, live, 0.0, eviction_policy="evict_first")
        tiles = tiles + (tile,)  # type: ignore[assignment]
    offset = 0.0
    if bias is not None:
        offset = tl.load(bias + inside).to(tl.float32)

    await_inputs(OVERLAP)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(len(tiles)):
        part = tl.load(x + index * COLUMNS + columns, index * COLUMNS + columns < WIDTH, 0.0)
        total += tiles[index].to(tl.float32) * part.to(tl.float32)
    tl.store(out + rows, tl.sum(total, 1) + offset, rows < HEIGHT)


def row_tile(width: int, itemsize: int) -> tuple[int, int, int]:
    """A program's rows, the columns of one load, and its warps, for rows of `width` weights."""
    per_warp = 32 * 16 // itemsize
    warps = min(16, padded(tile_count(width, _LOADS * per_warp), 1))
    return _ROWS if warps < 16 else 1, warps * per_warp, warps


@operator("row_product", lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))
def triton_row_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    height, width = weight.shape
    rows, columns, warps = row_tile(width, weight.itemsize)
    out = x.new_empty(*x.shape[:-1], height)
    launch(
        _product, (tile_count(height, rows),), x, weight, bias, out,
        HEIGHT=height, WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=warps,
    )  # fmt: skip
    return out
