"""Rotary encoding in one pass. A program turns a few heads of one token."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, padded, tile_count, token_rows
from longreach.ops.operators import differentiable
from longreach.ops.split.kernel import Destination, destination

_CHANNELS = 1024


@triton.jit
def _turn(
    x, table, out, sign, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    live = (heads < HEADS) & (pairs < PAIRS)
    x += token * X_STRIDE + heads * HEAD_DIM
    out += token * OUT_STRIDE + heads * HEAD_DIM
    first = tl.load(x + pairs, live).to(tl.float32)
    second = tl.load(x + PAIRS + pairs, live).to(tl.float32)
    cos = tl.load(table + 2 * token * PAIRS + pairs, live)
    sin = tl.load(table + (2 * token + 1) * PAIRS + pairs, live) * sign
    tl.store(out + pairs, first * cos - second * sin, live)
    tl.store(out + PAIRS + pairs, second * cos + first * sin, live)
    if 2 * PAIRS < HEAD_DIM:
        rest = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(HEAD_DIM - 2 * PAIRS))[None, :]
        still = (heads < HEADS) & (rest < HEAD_DIM)
        tl.store(out + rest, tl.load(x + rest, still), still)


def _turned(x: Tensor, table: Tensor, sign: float, out: Tensor) -> Tensor:
    x, (tokens, heads, head_dim) = token_rows(x), x.shape
    tile = max(1, _CHANNELS // padded(head_dim, 1))
    launch(
        _turn, (tokens, tile_count(heads, tile)), x, table, out, sign, x.stride(0), out.stride(0),
        HEADS=heads, HEAD_DIM=head_dim, PAIRS=table.shape[-1], TILE=tile, num_warps=2,
    )  # fmt: skip
    return out


def _saves(inputs: tuple[Any, ...], output: Tensor) -> tuple[Destination, Tensor]:
    return destination(inputs[0]), inputs[1]


def _gradients(dx: Destination, table: Tensor, dy: Tensor) -> tuple[Tensor]:
    """The gradient of a turn is the opposite turn."""
    return (_turned(dy, table, -1.0, dx()),)


@differentiable(_gradients, _saves)
def triton_turn(x: Tensor, table: Tensor) -> Tensor:
    """x (T, heads, h) turned by the angles of `table`."""
    return _turned(x, table, 1.0, x.new_empty(x.shape))
