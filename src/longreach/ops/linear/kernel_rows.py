"""The product of a matrix and a few rows, as in denoising a block or decoding a small batch.

Such a product only streams the weights, and a library's kernel loses microseconds in starting. This
one starts early, and asks for its first weights while it waits for the rows.

A program takes 64 outputs for all the rows. If that would leave half of the GPU idle, the inputs
are split as well, and a second kernel adds the parts in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, card, launch, padded, tile_count
from longreach.ops.gpu.cards import HOPPER_MEMORY
from longreach.ops.operators import operator

_OUTPUTS, _INPUTS = 64, 128
MOST_SPLITS = _MOST_STAGES = 8
_PREFETCHED = 6 * 10**6  # Bytes: about what memory delivers during the small kernels before.
_SUMMED = 512


@triton.jit
def prefetch_rows(rows, start, early, width):
    """Ask for `early` weights from `start` on to be brought into L2, for `rows` (n, 1) of a matrix.
    A program has two threads for each row, so each asks for one half."""
    first = start + tl.arange(0, 2)[None, :] * (early // 2)
    size = tl.minimum(early // 2, width - first) * (rows.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        """{ .reg .pred any; setp.gt.s32 any, $2, 0;
        @any cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }""",
        "=r,l,r", [(rows + first).to(tl.int64), size], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


def early_columns(weight: Tensor, splits: int, most: int) -> int:
    """How many weights of each row a program should prefetch. The copies must be aligned."""
    (height, width), size = weight.shape[-2:], weight.itemsize
    if weight.data_ptr() % 16 or width * size % 16:
        return 0
    return min(most, _PREFETCHED // (height * splits * size)) // 64 * 64


@triton.jit(do_not_specialize=["count", "steps", "early"])
def _multiply(
    x, weight, bias, out, count, height, width, steps, early,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`out` is (splits, count, height). The weights are the left operand, which must be tall."""
    split = tl.program_id(0)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    rows, inputs = tl.arange(0, ROWS)[None, :], tl.arange(0, INPUTS)
    start = split * steps * INPUTS
    weight += tl.minimum(outputs, height - 1).to(tl.int64) * width
    x += tl.minimum(rows, count - 1) * width
    if OVERLAP:
        prefetch_rows(weight, start, early, width)

    await_inputs(OVERLAP, HOLD=True)  # Or the next product's weights would compete with these.
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for first in range(start, tl.minimum(width, start + steps * INPUTS), INPUTS):
        k = first + inputs
        tile = tl.load(weight + k[None, :], k[None, :] < width, 0.0, eviction_policy="evict_first")
        total = tl.dot(tile, tl.load(x + k[:, None], k[:, None] < width, 0.0), total)
    if bias is not None:
        total += tl.load(bias + outputs, (outputs < height) & (split == 0), 0.0).to(tl.float32)
    out += (split * count + rows) * height + outputs
    tl.store(out, total, (rows < count) & (outputs < height))


@triton.jit(do_not_specialize=["splits"])
def _add_splits(
    parts, out, size, splits, MOST: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    cells = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for split in tl.static_range(MOST):
        total += tl.load(parts + split * size + cells, (cells < size) & (split < splits), 0.0)
    tl.store(out + cells, total, cells < size)


def add_splits(parts: Tensor, out: Tensor) -> Tensor:
    size = out.numel()
    launch(
        _add_splits, (tile_count(size, _SUMMED),), parts, out, size, len(parts),
        MOST=MOST_SPLITS, TILE=_SUMMED,
    )  # fmt: skip
    return out


def suits(x: Tensor) -> bool:
    """The gain comes from starting early, and the tiles need a data-centre card's shared memory."""
    gpu = card(x.device)
    return gpu.capability >= (9, 0) and gpu.shared_memory >= HOPPER_MEMORY and x.itemsize == 2


def _output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@operator("rows_product", _output)
def triton_rows_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (height, width), count, gpu = weight.shape, len(x), card(x.device)
    tiles, all_steps = tile_count(height, _OUTPUTS), tile_count(width, _INPUTS)
    steps = tile_count(all_steps, min(max(1, gpu.multiprocessors // tiles), MOST_SPLITS))
    splits, rows = tile_count(all_steps, steps), padded(count)
    # All programs should run at once, so two share a multiprocessor if there are more of them.
    room = gpu.shared_memory // (1 if tiles <= gpu.multiprocessors else 2)
    stages = min(room // ((_OUTPUTS + rows) * _INPUTS * x.element_size()), _MOST_STAGES)
    early = early_columns(weight, splits, steps * _INPUTS)
    out = _output(x, weight, bias)
    parts = out if splits == 1 else x.new_empty(splits, count, height, dtype=torch.float32)
    launch(
        _multiply, (splits, tiles), x, weight, bias, parts, count, height, width, steps, early,
        ROWS=rows, OUTPUTS=_OUTPUTS, INPUTS=_INPUTS, num_stages=stages,
    )  # fmt: skip
    return out if splits == 1 else add_splits(parts, out)
