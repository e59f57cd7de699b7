"""Retrieval with each token's and head's scores in one warp's registers.

Each score becomes one integer, its value above its index, so that a maximum finds both at once, no
two are equal, and even NaN yields a valid id. For so few picks, repeated maxima beat any sort.
Short `ROWS` share a warp, whose shuffles then serve them all.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, padded, tile_count
from longreach.ops.operators import operator
from longreach.ops.product_keys.candidates import candidates

_LEAST = tl.constexpr(-(2**63))


@triton.jit
def _ordered(bits):
    """Makes the bits of negative floats sort as integers too. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _pack(value, index):
    return (_ordered(value.to(tl.float32).to(tl.int32, bitcast=True)).to(tl.int64) << 32) | index


@triton.jit
def _unpack(entry):
    return _ordered((entry >> 32).to(tl.int32)).to(tl.float32, bitcast=True), entry & 0x7FFFFFFF


@triton.jit
def _rows(count, ROWS: tl.constexpr):
    """This program's pairs of a token and a head. Those past the last repeat it."""
    return tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], count - 1)


@triton.jit
def _by_rank(scores, ranks, SIDE: tl.constexpr, K: tl.constexpr):
    """The value and the index of the score that has each of `ranks`."""
    index = tl.arange(0, triton.next_power_of_2(SIDE))[None, :]
    entries = _pack(tl.load(scores + index, index < SIDE), index)
    entries = tl.where(index < SIDE, entries, _LEAST)
    short: tl.constexpr = scores.dtype.element_ty == tl.bfloat16 and SIDE < 2**16
    if short:  # Half of the value's bits are free, and a maximum of 32 bits is one instruction.
        entries = ((entries >> 48) << 16 | entries & 0xFFFF).to(tl.int32)
    found = tl.zeros((scores.shape[0], ranks.shape[1]), entries.dtype)
    for rank in range(min(K, SIDE)):
        best = tl.max(entries, 1, keep_dims=True)
        found = tl.where(ranks == rank, best, found)
        entries = tl.where(entries == best, -(2**31) if short else _LEAST, entries)
    index = found & (0xFFFF if short else 0x7FFFFFFF)
    return tl.load(scores + index).to(tl.float32), index.to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def _best_sums(
    scores, ranks, sums, picks, count, token_stride, head_stride, half_stride,
    HEADS: tl.constexpr, SIDE: tl.constexpr, K: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    own = _rows(count, ROWS)
    scores += own // HEADS * token_stride + own % HEADS * head_stride
    pair = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    alpha, row = _by_rank(scores, tl.load(ranks + pair, pair < PAIRS, 0), SIDE, K)
    beta, column = _by_rank(
        scores + half_stride, tl.load(ranks + PAIRS + pair, pair < PAIRS, 0), SIDE, K
    )
    entries = tl.where(pair < PAIRS, _pack(alpha + beta, row * SIDE + column), _LEAST)
    found = tl.zeros_like(entries)
    for rank in range(K):
        best = tl.max(entries, 1, keep_dims=True)
        found = tl.where(pair == rank, best, found)
        entries = tl.where(entries == best, _LEAST, entries)
    value, expert = _unpack(found)
    tl.store(sums + own * K + pair, value, pair < K)
    tl.store(picks + own * K + pair, expert, pair < K)


@triton.jit(do_not_specialize=["count"])
def _score_gradients(
    dsums, picks, out, count,
    HEADS: tl.constexpr, SIDE: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """`out` is (heads, 2, T, n), as the products that made the scores want it."""
    await_inputs(OVERLAP)
    own, tokens = _rows(count, ROWS), count.to(tl.int64) // HEADS
    index = tl.arange(0, triton.next_power_of_2(SIDE))[None, :]
    rows = tl.zeros((ROWS, index.shape[1]), tl.float32)
    columns = tl.zeros_like(rows)
    for rank in range(K):
        expert = tl.load(picks + own * K + rank).to(tl.int32)
        share = tl.load(dsums + own * K + rank)
        rows += tl.where(index == expert // SIDE, share, 0)
        columns += tl.where(index == expert % SIDE, share, 0)
    out += (own % HEADS * 2 * tokens + own // HEADS) * SIDE + index
    tl.store(out, rows, index < SIDE)
    tl.store(out + tokens * SIDE, columns, index < SIDE)


def _constants(heads: int, side: int, k: int) -> dict[str, int]:
    rows = max(1, 512 // padded(max(side, 8 * k), 64))
    warps = min(8, padded(tile_count(side, 1024), 1))
    return {"HEADS": heads, "SIDE": side, "K": k, "ROWS": rows, "num_warps": warps}


def _empty_dscores(dsums: Tensor, picks: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    return dsums.new_empty(picks.shape[1], 2, picks.shape[0], side, dtype=dtype)


@operator("retrieve_backward", _empty_dscores)
def _dscores(dsums: Tensor, picks: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    (tokens, heads, k), out = picks.shape, _empty_dscores(dsums, picks, side, dtype)
    constants = _constants(heads, side, k)
    grid = (tile_count(tokens * heads, constants["ROWS"]),)
    launch(_score_gradients, grid, dsums.contiguous(), picks, out, tokens * heads, **constants)
    return out


def _saves(inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    scores, picks = inputs[0], outputs[1]
    return picks, scores.shape[-1], scores.dtype


def _gradients(
    picks: Tensor, side: int, dtype: torch.dtype, dsums: Tensor, dpicks: None
) -> tuple[Tensor]:
    return (_dscores(dsums, picks, side, dtype).permute(2, 0, 1, 3),)


def _outputs(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*scores.shape[:2], k)
    return scores.new_empty(shape, dtype=torch.float32), scores.new_empty(shape, dtype=torch.int64)


@operator("retrieve", _outputs, backward=_gradients, saves=_saves)
def triton_retrieve(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    scores = scores if scores.stride(-1) == 1 else scores.contiguous()
    tokens, heads, _, side = scores.shape
    (sums, picks), ranks = _outputs(scores, k), candidates(k, side, scores.device)
    count, constants = tokens * heads, _constants(heads, side, k)
    launch(
        _best_sums, (tile_count(count, constants["ROWS"]),), scores, ranks, sums, picks, count,
        *scores.stride()[:3], PAIRS=ranks.shape[1], **constants,
    )  # fmt: skip
    return sums, picks
