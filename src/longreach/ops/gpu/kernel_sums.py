"""Adds up the parts of a weight's gradient that a kernel's programs wrote, in a fixed order.

torch's sum down a few hundred rows takes several times as long.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu.launching import await_inputs, launch
from longreach.ops.gpu.tiles import tile_count

_ROWS, _COLUMNS = 256, 16


@triton.jit(do_not_specialize=["rows"])
def _sum_rows(
    parts, out, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, rows, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total += tl.load(parts + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0)
    tl.store(out + column, tl.sum(total, 0), column < WIDTH)


def sum_rows(parts: Tensor) -> Tensor:
    """`parts.sum(0)`, of a contiguous fp32 tensor."""
    out = parts.new_empty(parts.shape[1:])
    rows, width = parts.shape[0], out.numel()
    launch(_sum_rows, (tile_count(width, _COLUMNS),), parts, out, rows, width, _ROWS, _COLUMNS)
    return out
