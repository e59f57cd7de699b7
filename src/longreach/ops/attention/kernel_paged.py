"""Flash attention over cached keys and a step's new ones, and the write to the cache.

A program takes one value head and a tile of rows. A row is a query token and one of the heads that
read that value head, so a group's keys and values are loaded once. Where several key heads share a
value head, as in differential attention, they are read as one wide head, and each row's query is
zero outside its own key head.

A sequence's tiles of keys, cached and then new, are divided among `splits` programs when there are
too few rows to fill the GPU, and a second kernel merges their results. The host chooses the number
from bounds; the division follows the true lengths, on the device.

With sinks, tiles count from position 0 and leave out the gap between the sinks and the window, so
the sinks share a tile with the oldest keys.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, card, launch, padded, token_rows
from longreach.ops.operators import operator

_LENGTHS = ["cu_seqlens", "lengths", "table", "table_stride", "count"]
_MOST_SPLITS = 64
_MOST_WAVES = 4
_START_UP = 3  # What starting and ending a program costs, in tiles of keys.


class Tiles(NamedTuple):
    """A program's rows and keys, and how many such programs are `resident` on a multiprocessor."""

    rows: int
    keys: int
    warps: int
    stages: int
    resident: int


# For decoding, for a block or a few drafts, and for prefill.
_ROOMY = (Tiles(16, 64, 4, 2, 3), Tiles(64, 64, 4, 3, 2), Tiles(128, 64, 8, 3, 1))
_TIGHT = (Tiles(16, 32, 4, 2, 2), Tiles(64, 32, 4, 2, 2))
_LEAST = (Tiles(16, 16, 4, 1, 2),)


def _choose_tiles(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    """Tiles for sequences of up to `rows` rows, and heads padded to `width` channels."""
    # Products in fp32 keep each operand in two parts.
    head_bytes = width * (8 if dtype == torch.float32 else 2)
    room = card(device).shared_memory // head_bytes
    table = _ROOMY if room >= 640 else _TIGHT if room >= 256 else _LEAST
    return next((tiles for tiles in table if rows <= tiles.rows), table[-1])


@lru_cache(256)
def _choose_splits(
    programs: int, key_tiles: int, resident: int, ragged: bool, device: torch.device
) -> int:
    """Into how many programs to split each of `programs`, so that the last of them ends soonest.

    Programs run in waves. If their lengths may be `ragged`, long ones trail the last wave.
    """
    wave = resident * card(device).multiprocessors

    def duration(splits: int) -> float:
        waves = -(-programs * splits // wave)
        return (1.02 * waves - 0.02 + 0.25 * ragged) * (-(-key_tiles // splits) + _START_UP)

    most = min(_MOST_SPLITS, key_tiles, _MOST_WAVES * wave // programs)
    return min(range(1, max(1, most) + 1), key=duration)


@triton.jit
def _locate(cu_seqlens, count, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The sequence that a tile of rows belongs to, or `count`, and the tile's place in it."""
    sequence, before, total = 0, 0, 0
    for first in range(0, count, 128):
        s = first + tl.arange(0, 128)
        tokens = tl.load(cu_seqlens + s + 1, s < count, 0) - tl.load(cu_seqlens + s, s < count, 0)
        tiles = (tokens * GROUP + ROWS - 1) // ROWS
        passed = (total + tl.cumsum(tiles, 0) <= tile) & (s < count)
        sequence += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, tiles, 0))
        total += tl.sum(tiles)
    return sequence, tile - before


@triton.jit
def _cache_rows(
    entries, first, offsets, SPAN: tl.constexpr, RING: tl.constexpr, SINKS: tl.constexpr
):
    """Where a cache holds the positions `first + offsets`, which lie in one page."""
    if SINKS:
        at = first + offsets
        place = tl.where(at < SINKS, at, SINKS + (at - SINKS) % (SPAN - SINKS))
        return tl.load(entries).to(tl.int64) * SPAN + place
    elif RING:
        return tl.load(entries).to(tl.int64) * SPAN + (first + offsets) % SPAN
    else:
        return tl.load(entries + first // SPAN).to(tl.int64) * SPAN + first % SPAN + offsets


@triton.jit
def _load_head(starts, live, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    channels = tl.arange(0, PADDED)[None, :]
    if live is not None:
        return tl.load(starts[:, None] + channels, live[:, None] & (channels < WIDTH), 0.0)
    elif WIDTH < PADDED:
        return tl.load(starts[:, None] + channels, channels < WIDTH, 0.0)
    else:
        return tl.load(starts[:, None] + channels)


@triton.jit
def _absorb(softmax, q, k, v, seen, scale, PRECISION: tl.constexpr):
    """Add a tile of keys to the running softmax: weighted values, top score, sum of weights."""
    weighted, top, total = softmax
    scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision=PRECISION)
    if seen is not None:
        scores = tl.where(seen, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    weighted = tl.dot(
        weights.to(q.dtype), v.to(q.dtype), weighted * shrink[:, None], input_precision=PRECISION
    )
    return weighted, new_top, total * shrink + tl.sum(weights, 1)


@triton.jit(do_not_specialize=[*_LENGTHS, "positions", "query_bounds", "splits"])
def _attend(
    q, k, v, held_k, held_v, out, parts, log_sums,
    positions, query_bounds, cu_seqlens, lengths, table, table_stride, count, splits,
    q_stride, k_stride, v_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    K_DIM: tl.constexpr, V_DIM: tl.constexpr, K_PAD: tl.constexpr, V_PAD: tl.constexpr,
    SPAN: tl.constexpr, RING: tl.constexpr, SINKS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    # Neighbouring programs read neighbouring heads, and the tiles with most keys go first.
    head, split = tl.program_id(0) % HEADS, tl.program_id(1)
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS
    sequence, tile = _locate(query_bounds, count, tile, GROUP, ROWS)
    if sequence == count:
        return
    first_query, start = tl.load(query_bounds + sequence), tl.load(cu_seqlens + sequence)
    last_row = (tl.load(query_bounds + sequence + 1) - first_query) * GROUP - 1
    length = tl.load(lengths + sequence)
    end = length + tl.load(cu_seqlens + sequence + 1) - start
    entries = table + sequence.to(tl.int64) * table_stride

    rows = tile * ROWS + tl.arange(0, ROWS)
    query = (first_query + tl.minimum(rows, last_row) // GROUP).to(tl.int64)
    query_head = head * GROUP + rows % GROUP
    channels = tl.arange(0, K_PAD)[None, :]
    key_head = rows % GROUP // (GROUP * HEAD_DIM // K_DIM)
    starts = q + query * q_stride + query_head * HEAD_DIM
    own = channels // HEAD_DIM == key_head[:, None]
    queries = tl.load(starts[:, None] + channels % HEAD_DIM, own, 0.0)

    # Each row sees the positions low:high, and the sinks below high.
    block = tl.load(positions + query).to(tl.int32) // BLOCK * BLOCK
    high = tl.minimum(block + BLOCK, end)
    if RING:
        low = tl.maximum(block - (SPAN - SINKS) + 1, 0)
        oldest = tl.min(low)
    else:
        low = tl.zeros_like(block)
        oldest = 0
    if SINKS:
        gap, oldest = tl.maximum(oldest - SINKS, 0), 0
        first_new = tl.maximum(length - gap, tl.minimum(length, SINKS))
    else:
        gap, first_new = 0, tl.maximum(oldest, length)
    cached_tiles = tl.cdiv(first_new - oldest, KEYS)
    tiles = cached_tiles + tl.cdiv(tl.max(high) - gap - first_new, KEYS)
    share = tl.cdiv(tiles, splits)
    begin, stop = split * share, tl.minimum((split + 1) * share, tiles)

    # A finite top score keeps rows that see none of these keys free of NaN.
    top = tl.full((ROWS,), -1e30, tl.float32)
    softmax = (tl.zeros((ROWS, V_PAD), tl.float32), top, tl.zeros_like(top))
    offsets = tl.arange(0, KEYS)
    edge = begin
    if not RING:  # Every row sees all of a full tile of a page.
        edge = tl.maximum(begin, tl.minimum(stop, length // KEYS))
        for index in range(begin, edge):
            at = _cache_rows(entries, index * KEYS, offsets, SPAN, RING, SINKS) * HEADS + head
            keys = _load_head(held_k + at * K_DIM, None, K_DIM, K_PAD)
            values = _load_head(held_v + at * V_DIM, None, V_DIM, V_PAD)
            softmax = _absorb(softmax, queries, keys, values, None, scale, PRECISION)
    for index in tl.range(edge, tl.minimum(stop, cached_tiles), num_stages=None if RING else 1):
        first = oldest + index * KEYS
        steps = offsets + tl.where(first + offsets < SINKS, 0, gap) if SINKS else offsets
        at = _cache_rows(entries, first, steps, SPAN, RING, SINKS) * HEADS + head
        live = first + steps < length
        keys = _load_head(held_k + at * K_DIM, live, K_DIM, K_PAD)
        values = _load_head(held_v + at * V_DIM, live, V_DIM, V_PAD)
        seen = live[None, :] & (low[:, None] <= (first + steps)[None, :])
        if SINKS:
            seen |= (live & (first + steps < SINKS))[None, :]
        softmax = _absorb(softmax, queries, keys, values, seen, scale, PRECISION)
    for index in tl.range(tl.maximum(begin, cached_tiles), stop, num_stages=STAGES):
        position = first_new + (index - cached_tiles) * KEYS + offsets
        if SINKS:
            position += tl.where(position < SINKS, 0, gap)
        token = (start + position - length).to(tl.int64)
        keys = _load_head(k + token * k_stride + head * K_DIM, position < end, K_DIM, K_PAD)
        values = _load_head(v + token * v_stride + head * V_DIM, position < end, V_DIM, V_PAD)
        seen = position[None, :] < high[:, None]
        if SINKS:
            seen &= (low[:, None] <= position[None, :]) | (position < SINKS)[None, :]
        elif RING:
            seen &= low[:, None] <= position[None, :]
        softmax = _absorb(softmax, queries, keys, values, seen, scale, PRECISION)

    weighted, top, total = softmax
    total = tl.maximum(total, 1e-30)
    result = weighted * (1 / total)[:, None]
    target = (query * (HEADS * GROUP) + query_head) * splits + split
    channels = tl.arange(0, V_PAD)[None, :]
    stored = (rows <= last_row)[:, None] & (channels < V_DIM)
    if splits == 1:
        tl.store(out + target[:, None] * V_DIM + channels, result, stored)
    else:
        tl.store(parts + target[:, None] * V_DIM + channels, result, stored)
        tl.store(log_sums + target, top + tl.log2(total), rows <= last_row)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, log_sums, out, splits,
    V_DIM: tl.constexpr, V_PAD: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    split, channels = tl.arange(0, SPLITS), tl.arange(0, V_PAD)
    logs = tl.load(log_sums + row * splits + split, split < splits, float("-inf"))
    values = _load_head(parts + (row * splits + split) * V_DIM, split < splits, V_DIM, V_PAD)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * V_DIM + channels, merged, channels < V_DIM)


@triton.jit(do_not_specialize=[*_LENGTHS, "keep"])
def _commit(
    k, v, held_k, held_v, keep, cu_seqlens, lengths, table, table_stride, count, k_stride, v_stride,
    K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, SPAN: tl.constexpr, RING: tl.constexpr,
    SINKS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    sequence, offset = _locate(cu_seqlens, count, tl.program_id(0), 1, 1)
    to_go = tl.load(keep + sequence, sequence < count, 0) - offset
    kept = to_go > 0
    # In a ring, earlier tokens would race with the later ones that replace them.
    if SINKS:
        is_sink = tl.load(lengths + sequence, sequence < count, 0) + offset < SINKS
        kept &= is_sink | (to_go <= SPAN - SINKS)
    elif RING:
        kept &= to_go <= SPAN
    if kept:
        entries = table + sequence.to(tl.int64) * table_stride
        at = _cache_rows(entries, tl.load(lengths + sequence) + offset, 0, SPAN, RING, SINKS)
        channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
        key = tl.load(k + token * k_stride + channels, channels < K_WIDTH)
        value = tl.load(v + token * v_stride + channels, channels < V_WIDTH)
        tl.store(held_k + at * K_WIDTH + channels, key, channels < K_WIDTH)
        tl.store(held_v + at * V_WIDTH + channels, value, channels < V_WIDTH)


@operator("paged_attention", lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[-1]))
def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, held_k: Tensor, held_v: Tensor,
    positions: Tensor, query_bounds: Tensor, cu_seqlens: Tensor, lengths: Tensor, table: Tensor,
    ring: bool, sinks: int, block_size: int, most_queries: int, most_keys: int, scale: float,
) -> Tensor:  # fmt: skip
    """`table` has each sequence's pages, or for a `ring` its slot. `positions` are the queries'.

    No sequence has more than `most_queries` queries, and no query sees more than `most_keys` keys.
    """
    q, k, v = map(token_rows, (q, k, v))
    (queries, query_heads, head_dim), (_, heads, v_dim) = q.shape, v.shape
    group, k_dim, count = query_heads // heads, k.shape[1] // heads * head_dim, len(lengths)
    k_pad, v_pad, span = padded(k_dim), padded(v_dim), held_k.shape[1]
    tiles = _choose_tiles(most_queries * group, max(k_pad, v_pad), q.dtype, q.device)
    assert ring or span % tiles.keys == 0, "a tile of keys must lie in one page"
    row_tiles = min(
        count * triton.cdiv(most_queries * group, tiles.rows), queries * group // tiles.rows + count
    )
    key_tiles = triton.cdiv(most_keys, tiles.keys) + 1
    splits = _choose_splits(row_tiles * heads, key_tiles, tiles.resident, count > 1, q.device)
    out = q.new_empty(queries, query_heads, v_dim)
    log_sums = q.new_empty(queries * query_heads * splits if splits > 1 else 1, dtype=torch.float32)
    parts = log_sums.new_empty(len(log_sums), v_dim)
    stages = tiles.stages if ring else 2 * tiles.stages - 1  # Looking up pages takes half.
    launch(
        _attend, (row_tiles * heads, splits), q, k, v, held_k, held_v, out, parts, log_sums,
        positions, query_bounds, cu_seqlens, lengths, table, table.stride(0), count, splits,
        q.stride(0), k.stride(0), v.stride(0), scale * math.log2(math.e),
        HEADS=heads, GROUP=group, HEAD_DIM=head_dim, K_DIM=k_dim, V_DIM=v_dim,
        K_PAD=k_pad, V_PAD=v_pad, SPAN=span, RING=ring, SINKS=sinks, BLOCK=block_size,
        PRECISION="tf32x3" if q.dtype == torch.float32 else "tf32",
        ROWS=tiles.rows, KEYS=tiles.keys, STAGES=tiles.stages,
        num_warps=tiles.warps, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        launch(
            _merge, (queries * query_heads,), parts, log_sums, out, splits,
            V_DIM=v_dim, V_PAD=v_pad, SPLITS=_MOST_SPLITS,
        )  # fmt: skip
    return out


@operator("paged_commit", lambda *_: None, mutates=("held_k", "held_v"))
def paged_commit(
    k: Tensor, v: Tensor, held_k: Tensor, held_v: Tensor,
    keep: Tensor, cu_seqlens: Tensor, lengths: Tensor, table: Tensor, ring: bool, sinks: int,
) -> None:  # fmt: skip
    k, v = map(token_rows, (k, v))
    k_width, v_width = k[0].numel(), v[0].numel()
    width = max(k_width, v_width)
    channels = min(1024, triton.next_power_of_2(width))
    launch(
        _commit, (len(k), triton.cdiv(width, channels)), k, v, held_k, held_v,
        keep, cu_seqlens, lengths, table, table.stride(0), len(lengths), k.stride(0), v.stride(0),
        K_WIDTH=k_width, V_WIDTH=v_width, SPAN=held_k.shape[1], RING=ring, SINKS=sinks,
        CHANNELS=channels,
    )  # fmt: skip
