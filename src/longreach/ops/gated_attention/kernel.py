"""The keep-window's kernels: each key's expiry, and a cached step.

For their expiries, a warp's `_TILE` keys meet their sequence's keys a few at a time and only count
their losses. Each then returns to the few among which its lives ran out, to find the very key that
took the last. Keys lie along the warp's threads, so no sum crosses threads. Gates are compared as
the integers of their bits, so that even NaN has a rank and every index stays valid.

A cached step is three launches that read nothing back to the host:

1. `_judge` gives an expiry to every cached and every new key, and notes whom each new key evicts.
2. `_read` attends over the cached keys and then the new ones. The query heads of one gate head
   share a program, so a decoding step reads the cache once.
3. `_admit` follows each surviving new key's chain of evictions back to a place in the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.attention.kernel_flash import absorb, dot
from longreach.ops.gpu import LOG2_E, await_inputs, launch, padded, tile_count
from longreach.ops.operators import operator

_TILE = 128
_RIVALS = tl.constexpr(16)
_QUERY_BYTES = 2**14  # in a tile: more would not fit the smallest cards' shared memory in fp32


@triton.jit
def _strengths(gates, mask):
    """A sink, whose sign bit is set, beats every other key. What is masked beats nothing."""
    bits = tl.load(gates, mask).to(tl.uint32, bitcast=True)
    return tl.where(mask, tl.minimum(bits, 0x7FFFFFFF).to(tl.int32), -1)


@triton.jit
def _beaten(strength, index, rivals, first, count):
    """Which of the rivals from `first` on outrank the keys at `index`, as (rivals, keys)."""
    turn = first + tl.arange(0, _RIVALS)[:, None]
    others = _strengths(rivals + turn, turn < count)
    return (others > strength[None, :] - (turn > index[None, :])).to(tl.int32)


@triton.jit
def _losses(strength, index, rivals, count):
    """How many of `count` rivals outrank each key."""
    lost = tl.zeros_like(index)
    for first in range(0, count, _RIVALS):
        lost += tl.sum(_beaten(strength, index, rivals, first, count), 0)
    return lost


@triton.jit
def _contest(strength, index, lives, own, rivals, count):
    """The expiry among `count` rivals of the keys at `index`: the tile that begins at `own`."""
    fatal, entering = tl.zeros_like(lives), lives  # Where a key's lives run out, and those left.
    for first in range(0, count, _RIVALS):
        if (own <= first) & (first < own + index.shape[0]):
            lives -= tl.sum(_beaten(strength, index, rivals, first, count), 0)
        else:  # All of them win a tie, or none does.
            turn = first + tl.arange(0, _RIVALS)[:, None]
            others = _strengths(rivals + turn, turn < count)
            lives -= tl.sum((others > strength[None, :] - (first > own)).to(tl.int32), 0)
        fatal = tl.where(lives > 0, first + _RIVALS, fatal)
        entering = tl.where(lives > 0, lives, entering)
    for _ in range(_RIVALS):
        entering -= (_strengths(rivals + fatal, fatal < count) > strength - (fatal > index)).to(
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
        strength = _strengths(gates + first + index, index < count)
        lives = tl.zeros_like(index) + window
        end = _contest(strength, index, lives, own, gates + first, count)
        tl.store(expiry + first + index, start + end, index < count)


@operator("expiries", lambda gates, *_: gates.new_empty(gates.shape, dtype=torch.int32))
def expiries(gates: Tensor, cu_seqlens: Tensor, longest: int, window: int) -> Tensor:
    (heads, tokens), tiles = gates.shape, tile_count(longest, _TILE)
    expiry = gates.new_full(gates.shape, tokens, dtype=torch.int32)
    launch(
        _expiries, ((len(cu_seqlens) - 1) * tiles, heads), gates.contiguous(), cu_seqlens, expiry,
        tokens, tiles, window, TILE=_TILE, num_warps=1,
    )  # fmt: skip
    return expiry


@triton.jit
def sequence_tile(cu_seqlens, tiles):
    """This program's sequence, its tile in that sequence, and the sequence's start and length."""
    sequence = tl.program_id(0) // tiles
    start = tl.load(cu_seqlens + sequence)
    return sequence, tl.program_id(0) % tiles, start, tl.load(cu_seqlens + sequence + 1) - start


@triton.jit
def _places(entry, WINDOW: tl.constexpr):
    """Where this program's head begins in `entry` of an (entries, heads, WINDOW) tensor."""
    return (entry.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * WINDOW


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _judge(
    gates, held_gates, held_lives, held_expiry, expiry, new_lives, evicted,
    cu_seqlens, slots, lengths, keeps, tokens, tiles,
    WINDOW: tl.constexpr, TILE: tl.constexpr, PLACES: tl.constexpr, RECENT: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """The places of the cache count as keys at the indices −WINDOW … −1."""
    await_inputs(OVERLAP)
    sequence, tile, start, count = sequence_tile(cu_seqlens, tiles)
    count -= RECENT  # The last keys enter the contest only in a later step.
    own = (tile - (WINDOW + TILE - 1) // TILE) * TILE
    if (own < count) & (count > 0):
        first = tl.program_id(1).to(tl.int64) * tokens + start
        held = _places(tl.load(slots + sequence), WINDOW)
        filled, keep = tl.minimum(tl.load(lengths + sequence), WINDOW), tl.load(keeps + sequence)
        index = own + tl.arange(0, TILE)
        place = index + WINDOW
        real, occupied = (place >= 0) & (index < count), (place >= 0) & (place < filled)
        if own < 0:  # Empty places have no strength and give way one after another.
            strength = tl.maximum(_strengths(held_gates + held + place, occupied), 0)
            lives = tl.where(
                occupied, tl.load(held_lives + held + place, occupied), place - filled + 1
            )
        else:
            strength = _strengths(gates + first + index, real)
            lives = tl.full((TILE,), WINDOW, tl.int32)
            for at in range(0, filled, PLACES):
                some = at + tl.arange(0, PLACES)
                earlier = _strengths(held_gates + held + some, some < filled)
                for key in range(own, tl.minimum(own + TILE, count)):
                    stronger = earlier > tl.max(tl.where(index == key, strength, 0))
                    lives -= tl.where(index == key, tl.sum(stronger.to(tl.int32)), 0)
        end = _contest(strength, index, lives, own, gates + first, count)
        tl.store(evicted + first + end, index, real & (index < end) & (end < keep))
        lives -= _losses(strength, index, gates + first, keep)
        if own < 0:
            tl.store(held_expiry + _places(sequence, WINDOW) + place, end, real)
            tl.store(held_lives + held + place, lives, occupied & (keep > 0))
        else:
            tl.store(expiry + first + index, end, real)
            tl.store(new_lives + first + index, lives, real)


@triton.jit
def _absorb_keys(
    q, k, v, gates, expiry, k_stride, v_stride, count, judged, rivals, reach, scale, state,
    DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Add those of `count` keys that lie before `reach` and outlive `rivals`, both per query.

    Only the first `judged` keys have an expiry, and no rival comes after them.
    """
    peak, mass, total = state
    channel = tl.arange(0, q.shape[1])[None, :]
    for first in range(0, count, KEYS):
        key = first + tl.arange(0, KEYS)
        row, inside = key.to(tl.int64)[:, None], (key[:, None] < count) & (channel < DIM)
        keys = tl.load(k + row * k_stride + channel, inside, 0).to(q.dtype)
        values = tl.load(v + row * v_stride + channel, inside, 0).to(q.dtype)
        products = dot(q, keys.T) * scale
        scores = (products + tl.abs(tl.load(gates + key, key < count, 0))[None, :]) * LOG2_E
        end = tl.load(expiry + key, key < judged, key)
        alive = rivals[:, None] <= tl.where(key < count, end, -1)[None, :]
        scores = tl.where(alive & (key[None, :] < reach[:, None]), scores, -float("inf"))
        peak, mass, total = absorb(scores, values, peak, mass, total)
    return peak, mass, total


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _read(
    q, k, v, gates, expiry, held_keys, held_values, held_gates, held_expiry, out,
    positions, query_bounds, cu_seqlens, slots, lengths, scale, tokens, tiles,
    q_stride, k_stride, v_stride,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr, KEEP_OWN: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    RECENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    sequence, tile, first_query, queries = sequence_tile(query_bounds, tiles)
    if tile * ROWS < queries * GROUP:
        gate_head, start = tl.program_id(1), tl.load(cu_seqlens + sequence).to(tl.int64)
        count, length = tl.load(cu_seqlens + sequence + 1) - start, tl.load(lengths + sequence)
        row = tile * ROWS + tl.arange(0, ROWS)
        query = first_query.to(tl.int64) + tl.minimum(row // GROUP, queries - 1)
        head, channel = (gate_head * GROUP + row % GROUP)[:, None], tl.arange(0, PADDED)[None, :]
        own = tl.load(q + query[:, None] * q_stride + head * DIM + channel, channel < DIM, 0)
        offset = (tl.load(positions + query) - length).to(tl.int32)
        rivals = offset - offset % BLOCK if KEEP_OWN else offset + 1
        reach = rivals + BLOCK if KEEP_OWN else rivals
        rivals = tl.maximum(rivals - RECENT, 0)

        peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
        state = peak, mass, tl.zeros((ROWS, PADDED), tl.float32)
        held, filled = _places(tl.load(slots + sequence), WINDOW), tl.minimum(length, WINDOW)
        state = _absorb_keys(
            own, held_keys + held * DIM, held_values + held * DIM, held_gates + held,
            held_expiry + _places(sequence, WINDOW), DIM, DIM, filled, filled,
            rivals, tl.full((ROWS,), WINDOW, tl.int32), scale, state, DIM, KEYS,
        )  # fmt: skip
        first = gate_head.to(tl.int64) * tokens + start
        _, mass, total = _absorb_keys(
            own, k + start * k_stride + gate_head * DIM, v + start * v_stride + gate_head * DIM,
            gates + first, expiry + first, k_stride, v_stride,
            tl.minimum(tl.max(reach), count).to(tl.int32), (count - RECENT).to(tl.int32),
            rivals, reach, scale, state, DIM, KEYS,
        )  # fmt: skip
        target = (query[:, None] * tl.num_programs(1) * GROUP + head) * DIM + channel
        wanted = (row[:, None] < queries * GROUP) & (channel < DIM)
        tl.store(out + target, total / tl.maximum(mass, 1.0)[:, None], wanted)


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _admit(
    k, v, gates, new_lives, evicted, held_keys, held_values, held_gates, held_lives,
    cu_seqlens, slots, keeps, tokens, tiles, k_stride, v_stride,
    WINDOW: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    sequence, tile, start, _ = sequence_tile(cu_seqlens, tiles)
    first = tl.program_id(1).to(tl.int64) * tokens + start
    index = tile * ROWS + tl.arange(0, ROWS)
    lives = tl.load(new_lives + first + index, index < tl.load(keeps + sequence), 0)
    survives = lives > 0
    source = tl.where(survives, index, -1)
    while tl.max(source) >= 0:
        source = tl.where(source >= 0, tl.load(evicted + first + source, source >= 0), source)
    place = _places(tl.load(slots + sequence), WINDOW) + WINDOW + source
    tl.store(held_lives + place, lives, survives)
    tl.store(held_gates + place, tl.load(gates + first + index, survives), survives)
    token, channel = (start + index).to(tl.int64)[:, None], tl.arange(0, PADDED)[None, :]
    moved, column = survives[:, None] & (channel < DIM), tl.program_id(1) * DIM + channel
    target = place[:, None] * DIM + channel
    tl.store(held_keys + target, tl.load(k + token * k_stride + column, moved), moved)
    tl.store(held_values + target, tl.load(v + token * v_stride + column, moved), moved)


_HELD = ("held_keys", "held_values", "held_gates", "held_lives")


@operator("continue_keep_window", lambda q, *_: q.new_empty(q.shape), mutates=_HELD)
def continue_window(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor,
    held_keys: Tensor, held_values: Tensor, held_gates: Tensor, held_lives: Tensor,
    positions: Tensor, query_bounds: Tensor, cu_seqlens: Tensor,
    slots: Tensor, lengths: Tensor, keep: Tensor,
    most_queries: int, longest: int, block_size: int, keep_own: bool, recent: int,
    commits: bool, scale: float,
) -> Tensor:  # fmt: skip
    """`positions` and `query_bounds` describe the rows of q, and `cu_seqlens` those of k and v."""
    q, k, v = (t if t[:1].is_contiguous() else t.contiguous() for t in (q, k, v))
    gates, out = gates.contiguous(), q.new_empty(q.shape)
    (heads, tokens), window, sequences = gates.shape, held_lives.shape[2], len(slots)
    expiry, new_lives, evicted = (held_lives.new_empty(gates.shape) for _ in range(3))
    held_expiry = held_lives.new_empty(sequences, heads, window)
    dim, group = q.shape[2], q.shape[1] // heads
    shapes = {"WINDOW": window, "DIM": dim, "PADDED": padded(dim)}

    tiles = tile_count(window, _TILE) + tile_count(longest - recent, _TILE)
    launch(
        _judge, (sequences * tiles, heads), gates, held_gates, held_lives, held_expiry,
        expiry, new_lives, evicted, cu_seqlens, slots, lengths, keep, tokens, tiles,
        WINDOW=window, TILE=_TILE, PLACES=min(2048, padded(window, 1)), RECENT=recent,
        num_warps=1,
    )  # fmt: skip
    if len(q):
        head_bytes = padded(dim) * q.itemsize
        most_rows = min(64, max(16, _QUERY_BYTES // head_bytes))
        rows = 16 if most_queries * group <= 16 else most_rows
        tiles = tile_count(most_queries * group, rows)
        launch(
            _read, (sequences * tiles, heads), q, k, v, gates, expiry,
            held_keys, held_values, held_gates, held_expiry, out,
            positions, query_bounds, cu_seqlens, slots, lengths, scale, tokens, tiles,
            q.stride(0), k.stride(0), v.stride(0), **shapes,
            BLOCK=block_size, KEEP_OWN=keep_own, RECENT=recent, GROUP=group, ROWS=rows,
            KEYS=64 if head_bytes <= 256 else 16,
        )  # fmt: skip
    if commits:
        tiles = tile_count(longest - recent, 16)
        launch(
            _admit, (sequences * tiles, heads), k, v, gates, new_lives, evicted,
            held_keys, held_values, held_gates, held_lives, cu_seqlens, slots, keep, tokens, tiles,
            k.stride(0), v.stride(0), **shapes, ROWS=16,
        )  # fmt: skip
    return out
