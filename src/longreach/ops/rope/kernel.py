"""Rotary encoding in one pass. A program turns a few heads of one token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.kernel_launch import await_inputs, launch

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


def _turned(x: Tensor, table: Tensor, sign: float) -> Tensor:
    """x (T, heads, h) turned by the angles of `table`, or with a `sign` of −1 turned back."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    (tokens, heads, head_dim), out = x.shape, x.new_empty(x.shape)
    tile = max(1, _CHANNELS // triton.next_power_of_2(head_dim))
    launch(
        _turn, (tokens, triton.cdiv(heads, tile)), x, table, out, *x.stride()[:2], sign,
        HEADS=heads, HEAD_DIM=head_dim, PAIRS=table.shape[-1], TILE=tile, num_warps=2,
    )  # fmt: skip
    return out


class Turn(torch.autograd.Function):
    """The gradient of a turn is the opposite turn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(table)
        ctx.sign = sign
        return _turned(x, table, sign)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return Turn.apply(grads[0], *ctx.saved_tensors, -ctx.sign), None, None
