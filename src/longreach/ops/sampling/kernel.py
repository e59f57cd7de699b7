"""The sampler in three launches, whatever the settings, so that one CUDA graph serves them all.

`_cut` finds the least logit that a row's filters keep, by a search over all floats instead of
a sort, and returns at once for a row without filters. `_draw` gives each tile of each row to a
program, so even one row spreads over the GPU. `_choose` picks among the tiles' winners.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, tile_count
from longreach.ops.operators import operator

_TILE = 2048
# The last bits of a float32 that are zero in every value of a narrower type.
_UNUSED_BITS = {torch.bfloat16: 16, torch.float16: 13}


@triton.jit
def _load(row, columns, size):
    return tl.load(row + columns, columns < size, float("-inf")).to(tl.float32)


@triton.jit
def _rank(x, SHIFT: tl.constexpr):
    """Consecutive integers for the floats whose last SHIFT bits are zero, in rising order."""
    bits = x.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> SHIFT).to(tl.int64)


@triton.jit
def _bound(rank, SHIFT: tl.constexpr):
    """The least float of a rank."""
    key = rank.to(tl.int32) << SHIFT
    return tl.where(key < 0, key ^ 0x7FFFFFFF, key).to(tl.float32, bitcast=True)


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
def _search(row, size, target, floor, top, coldness, SHIFT: tl.constexpr, LANES: tl.constexpr):
    """The highest bound from `floor` to `top` whose logits weigh `target`. A pass quarters it."""
    low, high = _rank(floor, SHIFT), _rank(top, SHIFT)
    while low < high:
        span = high - low
        first, second, third = low + (span + 3) // 4, low + (span + 1) // 2, high - span // 4
        a, b, c = _weights(
            row, size, _bound(first, SHIFT), _bound(second, SHIFT), _bound(third, SHIFT),
            top, coldness, LANES,
        )  # fmt: skip
        if c >= target:
            low = third
        elif b >= target:
            low, high = second, third - 1
        elif a >= target:
            low, high = first, second - 1
        else:
            high = first - 1
    return tl.where(_bound(low, SHIFT) > floor, _bound(low, SHIFT), floor)


@triton.jit
def _cut(
    logits, temperature, top_k, top_p, min_p, cutoffs, stride, size,
    SHIFT: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * stride
    heat, k = tl.load(temperature + index), tl.load(top_k + index)
    mass, share = tl.load(top_p + index), tl.load(min_p + index)
    cutoff = tl.full((), float("-inf"), tl.float32)
    if (heat > 0) & ((k > 0) | (mass < 1) | (share > 0)):
        columns = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
        tops = tl.full((LANES,), float("-inf"), tl.float32)
        for start in range(0, size, 8 * LANES):
            tops = tl.maximum(tops, tl.max(_load(row, start + columns, size), 1))
        top = tl.max(tops)
        if k > 0:
            # Every lane has a logit above this floor, and at coldness 0 each weighs 1.
            floor = tl.where(k <= LANES, tl.min(tops), float("-inf"))
            cutoff = _search(row, size, k.to(tl.float32), floor, top, 0.0, SHIFT, LANES)
        if mass < 1:
            total, _, _ = _weights(row, size, cutoff, cutoff, cutoff, top, 1 / heat, LANES)
            # All the logits below this floor weigh less than what may be left out.
            floor = tl.maximum(cutoff, top + heat * tl.log((1 - mass) / size))
            cutoff = _search(row, size, mass * total, floor, top, 1 / heat, SHIFT, LANES)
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
    """What the argmax is taken of: the logits, or for a sample exp(score / 2).

    That keeps the scores' order, and saves a logarithm and a division for every logit.
    """
    if heat > 0:
        low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
        bits = _scramble(_scramble(ids.to(tl.uint32) ^ low) + high) & 0x7FFFFFFF
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        # −log(1 − u), by its series where 1 − u would round.
        wait = tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))
        x = tl.where(x < cutoff, 0.0, tl.exp((x - top) * (0.5 / heat)) * tl.rsqrt(wait))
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


@triton.jit
def _forbid(logits, rows, masks, stride, words, size, TILE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if tl.load(rows + index) >= 0:
        word = tl.load(masks + index * words + ids // 32, ids < size, 0)
        row = logits + tl.load(rows + index).to(tl.int64) * stride
        x = tl.where(word >> ids % 32 & 1 != 0, _load(row, ids, size), float("-inf"))
        tl.store(row + ids, x.to(logits.dtype.element_ty), ids < size)


def triton_forbid(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    size = logits.shape[1]
    grid = len(rows), tile_count(size, _TILE)
    launch(_forbid, grid, logits, rows, masks, logits.stride(0), masks.stride(0), size, TILE=_TILE)


def _outputs(logits: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)


@operator("sample", _outputs)
def triton_sample(
    logits: Tensor, keys: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> tuple[Tensor, Tensor]:
    (rows, size), stride = logits.shape, logits.stride(0)
    tiles = tile_count(size, _TILE)
    lanes = min(1024, max(32, triton.next_power_of_2(size) // 8))
    tokens, probability = _outputs(logits)
    cutoffs = torch.empty_like(probability)
    winners = top_k.new_empty(rows, tiles)
    tops, totals = probability.new_empty(rows, tiles), probability.new_empty(rows, tiles)
    launch(
        _cut, (rows,), logits, temperature, top_k, top_p, min_p, cutoffs, stride, size,
        SHIFT=_UNUSED_BITS.get(logits.dtype, 0), LANES=lanes, num_warps=lanes // 32,
    )  # fmt: skip
    shared = logits, keys, temperature, cutoffs, winners, tops, totals
    launch(_draw, (rows, tiles), *shared, stride, size, TILE=_TILE)
    launch(
        _choose, (rows,), *shared, tokens, probability, stride, size,
        TILES=tiles, PADDED=triton.next_power_of_2(tiles), num_warps=1,
    )  # fmt: skip
    return tokens, probability
