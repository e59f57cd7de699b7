"""Each key's expiry, for TILE keys a warp.

The keys meet their sequence's keys a few at a time and only count their losses. Each then returns
to the few among which its lives ran out, to find the very key that took the last. Keys lie along
the warp's threads, so no sum crosses threads. Gates are compared as the integers of their bits, so
that even NaN has a rank and every index stays valid.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, tile_count
from longreach.ops.operators import operator

TILE = 128
_RIVALS = tl.constexpr(16)


@triton.jit
def strengths(gates, mask):
    """What is masked beats nothing."""
    return tl.where(mask, tl.load(gates, mask).to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)


@triton.jit
def _beaten(strength, index, rivals, first, count):
    """Which of the rivals from `first` on outrank the keys at `index`, as (rivals, keys)."""
    turn = first + tl.arange(0, _RIVALS)[:, None]
    others = strengths(rivals + turn, turn < count)
    return (others > strength[None, :] - (turn > index[None, :])).to(tl.int32)


@triton.jit
def losses(strength, index, rivals, count):
    """How many of `count` rivals outrank each key."""
    lost = tl.zeros_like(index)
    for first in range(0, count, _RIVALS):
        lost += tl.sum(_beaten(strength, index, rivals, first, count), 0)
    return lost


@triton.jit
def contest(strength, index, lives, own, rivals, count):
    """The expiry among `count` rivals of the keys at `index`: the tile that begins at `own`."""
    fatal, entering = tl.zeros_like(lives), lives  # Where a key's lives run out, and those left.
    for first in range(0, count, _RIVALS):
        if (own <= first) & (first < own + index.shape[0]):
            lives -= tl.sum(_beaten(strength, index, rivals, first, count), 0)
        else:  # All of them win a tie, or none does.
            turn = first + tl.arange(0, _RIVALS)[:, None]
            others = strengths(rivals + turn, turn < count)
            lives -= tl.sum((others > strength[None, :] - (first > own)).to(tl.int32), 0)
        fatal = tl.where(lives > 0, first + _RIVALS, fatal)
        entering = tl.where(lives > 0, lives, entering)
    for _ in range(_RIVALS):
        entering -= (strengths(rivals + fatal, fatal < count) > strength - (fatal > index)).to(
            tl.int32
        )
        fatal += (entering > 0).to(tl.int32)
    return tl.maximum(fatal, index)


@triton.jit(do_not_specialize=["tokens", "tiles", "window"])
def _expiries(
    gates, cu_seqlens, expiry, tokens, tiles, window, TILE: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    sequence, own = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE
    start = tl.load(cu_seqlens + sequence)
    count = tl.load(cu_seqlens + sequence + 1) - start
    if (own < count) & (count > window):
        first = tl.program_id(1).to(tl.int64) * tokens + start
        index = own + tl.arange(0, TILE)
        strength = strengths(gates + first + index, index < count)
        lives = tl.zeros_like(index) + window
        end = contest(strength, index, lives, own, gates + first, count)
        tl.store(expiry + first + index, start + end, index < count)


@operator("expiries", lambda gates, *_: gates.new_empty(gates.shape, dtype=torch.int32))
def expiries(gates: Tensor, cu_seqlens: Tensor, longest: int, window: int) -> Tensor:
    (heads, tokens), tiles = gates.shape, tile_count(longest, TILE)
    expiry = gates.new_full(gates.shape, tokens, dtype=torch.int32)
    launch(
        _expiries, ((len(cu_seqlens) - 1) * tiles, heads), gates.contiguous(), cu_seqlens, expiry,
        tokens, tiles, window, TILE=TILE, num_warps=1,
    )  # fmt: skip
    return expiry
