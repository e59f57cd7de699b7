"""The two gathers of one-neuron experts. Both only stream table rows, a few at a time.

Rows are read in the table's own type and summed in fp32, so under autocast a table is never cast.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.kernel_launch import await_inputs, launch

# Rows, channels and warps of a program.
_DOTS_TILE = (8, 256, 2)
_SHORT_BAG_TILE = (4, 512, 2)
_LONG_BAG_TILE = (32, 256, 4)
_LONG_BAG = 64


@triton.jit
def _row_dots(
    x, table, picks, out,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    parts: tl.constexpr = (K + ROWS - 1) // ROWS
    token = tl.program_id(0).to(tl.int64) // parts
    k = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS)
    rows = table + tl.load(picks + token * K + k, k < K, 0)[:, None] * WIDTH
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in tl.static_range(0, WIDTH, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        own = tl.load(x + token * WIDTH + channel, channel < WIDTH, 0).to(tl.float32)
        total += own * tl.load(rows + channel, channel < WIDTH, 0).to(tl.float32)
    tl.store(out + token * K + k, tl.sum(total, 1), k < K)


@triton.jit
def _bag_sums(
    table, rows, weights, bounds, out,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    parts: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    bag = tl.program_id(0).to(tl.int64) // parts
    channel = tl.program_id(0) % parts * CHANNELS + tl.arange(0, CHANNELS)
    end = tl.load(bounds + bag + 1)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in range(tl.load(bounds + bag), end, ROWS):
        entry = first + tl.arange(0, ROWS)[:, None]
        row = tl.load(rows + entry, entry < end, 0)
        values = tl.load(table + row * WIDTH + channel, (entry < end) & (channel < WIDTH), 0)
        total += tl.load(weights + entry, entry < end, 0).to(tl.float32) * values.to(tl.float32)
    tl.store(out + bag * WIDTH + channel, tl.sum(total, 0), channel < WIDTH)


def _tile(tile: tuple[int, int, int], width: int) -> dict[str, int]:
    rows, channels, warps = tile
    channels = min(channels, triton.next_power_of_2(width))
    return {"WIDTH": width, "ROWS": rows, "CHANNELS": channels, "num_warps": warps}


def row_dots(x: Tensor, table: Tensor, picks: Tensor) -> Tensor:
    (tokens, k), tile = picks.shape, _tile(_DOTS_TILE, x.shape[1])
    out = x.new_empty(tokens, k, dtype=torch.float32)
    tensors = (t.contiguous() for t in (x, table, picks))
    launch(_row_dots, (tokens * triton.cdiv(k, tile["ROWS"]),), *tensors, out, K=k, **tile)
    return out


def bag_sums(
    table: Tensor, rows: Tensor, weights: Tensor, bounds: Tensor, dtype: torch.dtype
) -> Tensor:
    bags, width = len(bounds) - 1, table.shape[1]
    tile = _tile(_LONG_BAG_TILE if len(rows) > _LONG_BAG * bags else _SHORT_BAG_TILE, width)
    out = table.new_empty(bags, width, dtype=dtype)
    tensors = (t.contiguous() for t in (table, rows, weights))
    launch(_bag_sums, (bags * triton.cdiv(width, tile["CHANNELS"]),), *tensors, bounds, out, **tile)
    return out
