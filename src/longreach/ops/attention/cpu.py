"""Cached attention for a few queries on a CPU, which reads the cache where it lies.

`table` has each sequence's pages, or with a window its slot. `cached.KeyValues` has the layout.
A head's channels must be contiguous.
"""

import math

from longreach.ops.compiled.arrays import (
    Floats,
    Ints,
    Tile,
    Tiles,
    new_tile,
    prefetch,
    totals,
    whole,
)
from longreach.ops.compiled.launching import inlined, loop
from longreach.ops.compiled.maths import exp
from longreach.ops.compiled.vectors import LANES, Vector, largest, splat, total, where


@inlined
def _scores(q: Floats, keys: Floats, first: int, count: int, head: int) -> Vector:
    """The products of q with `count` keys, and −∞ in the other lanes."""
    sums = new_tile()
    if count == LANES and len(q) % LANES == 0:  # With no tests, the sums stay in registers.
        for j in range(LANES):
            sums[j] = 0
        for c in range(0, len(q), LANES):
            asked = q[c:]
            for j in range(LANES):
                sums[j] += asked * whole(keys, (first + j, head, c))
        return totals(sums)
    few = new_tile()
    for j in range(LANES):
        few[j] = 0 if j < count else -math.inf
        for c in range(0, len(q) if j < count else 0, LANES):
            few[j] += q[c:] * keys[first + j, head, c:]
    return totals(few)


@inlined
def _mixed(weights: Tile, values: Floats, first: int, count: int, head: int, c: int) -> Vector:
    """The weighted sum of `count` values, in the sixteen channels from c on."""
    even = odd = splat(0)
    if count == LANES and c + LANES <= values.shape[2]:
        for j in range(0, LANES, 2):
            even += weights[0, j] * whole(values, (first + j, head, c))
            odd += weights[0, j + 1] * whole(values, (first + j + 1, head, c))
    else:
        for j in range(count):
            even += weights[0, j] * values[first + j, head, c:]
    return even + odd


@loop
def attend(
    head: int, query: int,
    q: Floats, k: Floats, v: Floats, held_k: Floats, held_v: Floats, out: Floats,
    positions: Ints, owners: Ints, cu_seqlens: Ints, lengths: Ints, table: Ints,
    window: int, sinks: int, block_size: int, scale: float, running: Tiles, sums: Tiles,
) -> None:  # fmt: skip
    """One query and one value head, with all the query heads that read it.

    Keys come sixteen at a time. `running` has a tile for each query head, with its largest score so
    far and each lane's sum of weights. `sums` has a tile for every 256 channels of each output.
    """
    group, sharing, span = q.shape[1] // v.shape[1], q.shape[1] // k.shape[1], held_k.shape[1]
    s, block = owners[query], positions[query] // block_size * block_size
    at, oldest = 0, block - window + 1 if window else 0
    end = min(block + block_size, lengths[s] + cu_seqlens[s + 1] - cu_seqlens[s])
    weights, tiles = new_tile(), -(-out.shape[2] // LANES**2)
    for g in range(group):
        running[g, 0], running[g, 1] = -3e38, 0
        for c in range(0, out.shape[2], LANES):
            sums[g * tiles, c // LANES] = 0
    while at < end:
        at = at if at < sinks else max(at, oldest)
        stop = min(sinks, end) if at < sinks else end
        if at < lengths[s]:
            entry = table[s, 0 if window else at // span]
            first = at if at < sinks else sinks + (at - sinks) % (span - sinks)
            keys, values = held_k[entry, ...], held_v[entry, ...]
            count = min(LANES, min(span - first, min(lengths[s], stop) - at))
        else:
            keys, values = k, v
            first, count = cu_seqlens[s] + at - lengths[s], min(LANES, stop - at)
        for g in range(group):
            reader = head * group + g
            source, own = reader // sharing, g * tiles
            scores = _scores(q[query, reader, ...], keys, first, count, source) * scale
            top = where(running[g, 0] < largest(scores), largest(scores), running[g, 0])
            weights[0], fading = exp(scores - top), exp(running[g, 0] - top)
            running[g, 0], running[g, 1] = top, running[g, 1] * fading + weights[0]
            for c in range(0, out.shape[2], LANES):
                # The next keys lie too far apart to be fetched unasked. Each head asks for some.
                for j in range(first + LANES + g, first + LANES + count, group):
                    prefetch((keys, values), (j, head, c))
                mixed = _mixed(weights, values, first, count, head, c)
                sums[own, c // LANES] = sums[own, c // LANES] * fading + mixed
        at += count
    for g in range(group):
        for c in range(0, out.shape[2], LANES):
            out[query, head * group + g, c:] = sums[g * tiles, c // LANES] / total(running[g, 1])


@loop
def commit(
    head: int, s: int, new: Floats, held: Floats, keep: Ints, cu_seqlens: Ints, lengths: Ints,
    table: Ints, ring: bool, sinks: int,
) -> None:  # fmt: skip
    span = held.shape[1]
    for offset in range(keep[s]):
        at = lengths[s] + offset
        entry = table[s, 0 if ring else at // span]
        place = at if at < sinks else sinks + (at - sinks) % (span - sinks)
        for c in range(0, new.shape[2], LANES):
            held[entry, place, head, c:] = new[cu_seqlens[s] + offset, head, c:]
