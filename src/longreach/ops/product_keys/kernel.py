"""The few largest entries of many short rows.

A warp holds whole rows in registers. Each entry becomes one integer, its value above its column,
so that a maximum finds both at once, and no two entries are equal. k such maxima take a fraction
of the time of `torch.topk`, which is made for long rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.kernel_launch import await_inputs, launch

_ENTRIES_PER_WARP = 512


@triton.jit(do_not_specialize=["rows"])
def _largest(
    x, out, rows, outer_stride, inner_stride,
    INNER: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr,
    SHORT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(N))[None, :]
    x += row // INNER * outer_stride + row % INNER * inner_stride
    bits = (
        tl.load(x + column, (row < rows) & (column < N)).to(tl.float32).to(tl.int32, bitcast=True)
    )
    bits ^= (bits >> 31) & 0x7FFFFFFF  # Negative numbers now sort as integers too.
    if SHORT:  # bfloat16 leaves the lower half free.
        entries, least, columns = (bits & -(2**16)) | column, -(2**31), 2**16 - 1
    else:
        entries, least, columns = (bits.to(tl.int64) << 32) | column, -(2**63), 2**31 - 1
    entries = tl.where(column < N, entries, least)
    for rank in range(K):
        best = tl.max(entries, 1, keep_dims=True)
        tl.store(out + row * K + rank, best & columns, row < rows)
        entries = tl.where(entries == best, least, entries)


def largest(x: Tensor, k: int) -> Tensor:
    """For x (outer, inner, n), the columns of each row's k largest entries, the largest first."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    outer, inner, n = x.shape
    out = x.new_empty(outer, inner, k, dtype=torch.int64)
    padded = triton.next_power_of_2(n)
    rows = min(32, max(1, _ENTRIES_PER_WARP // padded))
    launch(
        _largest, (triton.cdiv(outer * inner, rows),), x, out, outer * inner, *x.stride()[:2],
        INNER=inner, N=n, K=k, ROWS=rows, SHORT=x.dtype == torch.bfloat16 and n <= 2**16,
        num_warps=min(8, max(1, padded // 1024)),
    )  # fmt: skip
    return out
