"""The sampler in three launches, whatever the settings, so that one CUDA graph serves them all.

`_cut` finds the least logit that a row's filters keep, by bisecting the bits of a float instead of
sorting, and returns at once for a row without filters. `_draw` gives each tile of each row to a
program, so even one row spreads over the GPU. `_choose` picks among the tiles' winners.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.kernel_launch import await_inputs, launch

_TILE = 2048
# Leading bits of a float32 that a value of each type can have set, rounded up to pairs.
_BITS = {torch.bfloat16: 16, torch.float16: 20}


@triton.jit
def _load(row, columns, size):
    return tl.load(row + columns, columns < size, float("-inf")).to(tl.float32)


@triton.jit
def _float_of_rank(rank):
    """The float at `rank`, read as unsigned, in the rising order of all floats."""
    return tl.where(rank < 0, rank & 0x7FFFFFFF, ~rank).to(tl.float32, bitcast=True)


@triton.jit
def _weights(row, size, first, second, third, top, coldness, LANES: tl.constexpr):
    """The sums of exp((x − top) · coldness) over logits x of at least each of three bounds."""
    columns = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    a = tl.zeros((LANES,), tl.float32)
    b, c = a, a
    for start in tl.range(0, size, 8 * LANES, loop_unroll_factor=2):
        x = _load(row, start + columns, size)
        weight = tl.where(x > float("-inf"), tl.exp((x - top) * coldness), 0.0)
        a += tl.sum(tl.where(x >= first, weight, 0.0), 1)
        b += tl.sum(tl.where(x >= second, weight, 0.0), 1)
        c += tl.sum(tl.where(x >= third, weight, 0.0), 1)
    return tl.sum(a), tl.sum(b), tl.sum(c)


@triton.jit
def _bisect(row, size, target, top, coldness, BITS: tl.constexpr, LANES: tl.constexpr):
    """The highest bound whose logits weigh `target`, found two bits at a time."""
    rank = tl.zeros((), tl.int32)
    for done in range(0, BITS, 2):
        low = tl.full((), 1, tl.int32) << (30 - done)
        first, second, third = rank | low, rank | low << 1, rank | low << 1 | low
        a, b, c = _weights(
            row, size, _float_of_rank(first), _float_of_rank(second), _float_of_rank(third),
            top, coldness, LANES,
        )  # fmt: skip
        rank = tl.where(a >= target, first, rank)
        rank = tl.where(b >= target, second, rank)
        rank = tl.where(c >= target, third, rank)
    return tl.where(rank == 0, float("-inf"), _float_of_rank(rank))


@triton.jit
def _cut(
    logits, temperature, top_k, top_p, min_p, cutoffs, stride, size,
    BITS: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * stride
    heat, k = tl.load(temperature + index), tl.load(top_k + index)
    mass, share = tl.load(top_p + index), tl.load(min_p + index)
    cutoff = tl.full((), float("-inf"), tl.float32)
    if (heat > 0) & ((k > 0) | (mass < 1) | (share > 0)):
        tops = tl.full((8 * LANES,), float("-inf"), tl.float32)
        for start in range(0, size, 8 * LANES):
            tops = tl.maximum(tops, _load(row, start + tl.arange(0, 8 * LANES), size))
        top = tl.max(tops)
        if k > 0:  # At coldness 0 every logit weighs 1.
            cutoff = _bisect(row, size, k.to(tl.float32), top, 0.0, BITS, LANES)
        if mass < 1:
            total, _, _ = _weights(row, size, cutoff, cutoff, cutoff, top, 1 / heat, LANES)
            cutoff = _bisect(row, size, mass * total, top, 1 / heat, BITS, LANES)
        if share > 0:
            cutoff = tl.maximum(cutoff, top + heat * tl.log(share))
    tl.store(cutoffs + index, cutoff)


@triton.jit
def _scramble(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _scores(x, ids, top, cutoff, heat, key):
    """What the argmax is taken of: logits, or those past the cutoff, tempered and with noise."""
    if heat > 0:
        low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
        bits = _scramble(_scramble(ids.to(tl.uint32) ^ low) + high) & 0x7FFFFFFF
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        # −log(1 − u), by its series where 1 − u would round.
        wait = tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))
        x = tl.where(x < cutoff, float("-inf"), (x - top) / heat - tl.log(wait))
    return x


@triton.jit
def _draw(
    logits, keys, temperature, cutoffs, winners, tops, totals, stride, size,
    TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index, tile = tl.program_id(0), tl.program_id(1)
    ids = tile * TILE + tl.arange(0, TILE)
    x = _load(logits + index.to(tl.int64) * stride, ids, size)
    top = tl.maximum(tl.max(x), -3e38)
    cutoff, heat = tl.load(cutoffs + index), tl.load(temperature + index)
    best = tl.argmax(_scores(x, ids, top, cutoff, heat, tl.load(keys + index)), 0)
    at = index.to(tl.int64) * tl.num_programs(1) + tile
    tl.store(winners + at, tl.minimum(tile * TILE + best, size - 1))
    tl.store(tops + at, top)
    tl.store(totals + at, tl.sum(tl.exp(x - top)))


@triton.jit
def _choose(
    logits, keys, temperature, cutoffs, winners, tops, totals, tokens, probability, stride, size,
    TILES: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index = tl.program_id(0).to(tl.int64)
    tiles, row = tl.arange(0, PADDED), logits + index * stride
    ids = tl.load(winners + index * TILES + tiles, tiles < TILES, size)
    highest = tl.load(tops + index * TILES + tiles, tiles < TILES, float("-inf"))
    top = tl.max(highest)
    total = tl.sum(
        tl.load(totals + index * TILES + tiles, tiles < TILES, 0) * tl.exp(highest - top)
    )
    cutoff, heat = tl.load(cutoffs + index), tl.load(temperature + index)
    best = tl.argmax(
        _scores(_load(row, ids, size), ids, top, cutoff, heat, tl.load(keys + index)), 0
    )
    token = tl.load(winners + index * TILES + tl.minimum(best, TILES - 1))
    tl.store(tokens + index, token)
    tl.store(probability + index, tl.exp(tl.load(row + token).to(tl.float32) - top) / total)


@torch.library.custom_op("longreach::sample", mutates_args=())
def triton_sample(
    logits: Tensor, keys: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> tuple[Tensor, Tensor]:
    (rows, size), stride = logits.shape, logits.stride(0)
    tiles = triton.cdiv(size, _TILE)
    lanes = min(1024, max(32, triton.next_power_of_2(size) // 8))
    tokens, probability = _outputs(logits)
    cutoffs = torch.empty_like(probability)
    winners = top_k.new_empty(rows, tiles)
    tops, totals = probability.new_empty(rows, tiles), probability.new_empty(rows, tiles)
    launch(
        _cut, (rows,), logits, temperature, top_k, top_p, min_p, cutoffs, stride, size,
        BITS=_BITS.get(logits.dtype, 32), LANES=lanes, num_warps=lanes // 32,
    )  # fmt: skip
    shared = logits, keys, temperature, cutoffs, winners, tops, totals
    launch(_draw, (rows, tiles), *shared, stride, size, TILE=_TILE)
    launch(
        _choose, (rows,), *shared, tokens, probability, stride, size,
        TILES=tiles, PADDED=triton.next_power_of_2(tiles), num_warps=1,
    )  # fmt: skip
    return tokens, probability


@triton_sample.register_fake
def _(logits: Tensor, *settings: Tensor) -> tuple[Tensor, Tensor]:
    return _outputs(logits)


def _outputs(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(logits)
    return logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)
