"""Cached attention for a few queries on a CPU, which reads the cache where it lies.

`table` has each sequence's pages, or with a window its slot. `cached.KeyValues` has the layout.
"""

from longreach.ops.compiled.arrays import Floats, Ints, Tiles, new_tile, totals
from longreach.ops.compiled.launching import loop
from longreach.ops.compiled.maths import exp
from longreach.ops.compiled.vectors import LANES, splat, where


@loop
def attend(
    head: int, query: int,
    q: Floats, k: Floats, v: Floats, held_k: Floats, held_v: Floats, out: Floats,
    positions: Ints, owners: Ints, cu_seqlens: Ints, lengths: Ints, table: Ints,
    window: int, sinks: int, block_size: int, scale: float, running: Tiles, sums: Tiles,
) -> None:  # fmt: skip
    """One query and one value head, with all the query heads that read it.

    Keys come sixteen at a time. `running` has a tile for each query head, with its largest score so
    far and the sum of its weights. `sums` has a tile for every 256 channels of each head's output.
    """
    group, sharing, span = q.shape[1] // v.shape[1], q.shape[1] // k.shape[1], held_k.shape[1]
    s, block = owners[query], positions[query] // block_size * block_size
    at, oldest = 0, block - window + 1 if window else 0
    end = min(block + block_size, lengths[s] + cu_seqlens[s + 1] - cu_seqlens[s])
    products, tiles = new_tile(), -(-out.shape[2] // LANES**2)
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
            source = reader // sharing
            for j in range(LANES):
                product = splat(0)
                for c in range(0, q.shape[2] if j < count else 0, LANES):
                    product += q[query, reader, c:] * keys[first + j, source, c:]
                products[j] = product
            scores, top = totals(products) * scale, running[g, 0]
            for j in range(count):
                top = where(top < scores[j], scores[j], top)
            weights, fading = exp(scores - top), exp(running[g, 0] - top)
            mass = running[g, 1] * fading
            for j in range(count):
                mass += weights[j]
            running[g, 0], running[g, 1] = top, mass
            for c in range(0, out.shape[2], LANES):
                mixed = sums[g * tiles, c // LANES] * fading
                for j in range(count):
                    mixed += weights[j] * values[first + j, head, c:]
                sums[g * tiles, c // LANES] = mixed
                if at + count == end:
                    out[query, reader, c:] = mixed / mass
        at += count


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
