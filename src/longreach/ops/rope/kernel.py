"""Rotary encoding in one pass. A program turns a few heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, padded, tile_count
from longreach.ops.operators import differentiable

_CHANNELS = 1024


@triton.jit
def _turn(
    x, table, out, token_stride, head_stride, sign,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    live = (heads < HEADS) & (pairs < PAIRS)
    x += token * token_stride + heads.to(tl.int64) * head_stride
    out += (token * HEADS + heads) * HEAD_DIM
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


def _gradients(table: Tensor, sign: float, dy: Tensor) -> tuple[Tensor]:
    """The gradient of a turn is the opposite turn."""
    return (triton_turn(dy, table, -sign),)


@differentiable(_gradients, saves=lambda inputs, output: inputs[1:])
def triton_turn(x: Tensor, table: Tensor, sign: float) -> Tensor:
    """x (T, heads, h) turned by the angles of `table`, or with a `sign` of −1 turned back."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    (tokens, heads, head_dim), out = x.shape, x.new_empty(x.shape)
    tile = max(1, _CHANNELS // padded(head_dim, 1))
    launch(
        _turn, (tokens, tile_count(heads, tile)), x, table, out, *x.stride()[:2], sign,
        HEADS=heads, HEAD_DIM=head_dim, PAIRS=table.shape[-1], TILE=tile, num_warps=2,
    )  # fmt: skip
    return out
