"""Cached attention for a few queries on a CPU, reading the cache where it lies.

A task is one query and one value head, with all the query heads that read it.
"""

import numpy as np
from numba import float32, prange

from longreach.ops.compiled.parts import Array, exp, parallel, serial, task


@task
def _attend(
    q: Array, k: Array, v: Array, held_k: Array, held_v: Array, out: Array, entries: Array,
    ring: bool, length: int, low: int, high: int, head: int, scale: float,
) -> None:  # fmt: skip
    """Over the positions `low:high`, of which those from `length` on are the rows of k and v."""
    group, sharing, span = len(q) // v.shape[1], len(q) // k.shape[1], held_k.shape[1]
    weights = np.empty((group, high - low), np.float32)
    for at in range(low, high):
        if at < length:
            keys = held_k[entries[0 if ring else at // span], at % span]
        else:
            keys = k[at - length]
        for g in range(group):
            reader, total = head * group + g, float32(0)
            source = reader // sharing
            for c in range(q.shape[1]):
                total += q[reader, c] * keys[source, c]
            weights[g, at - low] = total * float32(scale)
    for g in range(group):
        row, top, total = weights[g], weights[g, 0], float32(0)
        for j in range(len(row)):
            top = max(top, row[j])
        for j in range(len(row)):
            row[j] = exp(row[j] - top)
            total += row[j]
        for j in range(len(row)):
            row[j] /= total
    for at in range(low, high):
        if at < length:
            values = held_v[entries[0 if ring else at // span], at % span]
        else:
            values = v[at - length]
        for g in range(group):
            reader, weight = head * group + g, weights[g, at - low]
            for c in range(out.shape[1]):
                out[reader, c] += weight * values[head, c]


@parallel
def attend(
    q: Array, k: Array, v: Array, held_k: Array, held_v: Array, out: Array,
    positions: Array, owners: Array, bounds: Array, lengths: Array, table: Array,
    window: int, block_size: int, scale: float,
) -> None:  # fmt: skip
    """Adds to `out`. `table` has each sequence's pages, or with a `window` its slot."""
    heads = v.shape[1]
    for index in prange(len(q) * heads):
        query, head = divmod(np.int64(index), heads)
        s, block = owners[query], positions[query] // block_size * block_size
        tokens = slice(bounds[s], bounds[s + 1])
        low = max(0, block - window + 1) if window else 0
        high = min(block + block_size, lengths[s] + bounds[s + 1] - bounds[s])
        _attend(
            q[query], k[tokens], v[tokens], held_k, held_v, out[query], table[s],
            window > 0, lengths[s], low, high, head, scale,
        )  # fmt: skip


@serial
def commit(
    new: Array, held: Array, keep: Array, bounds: Array, lengths: Array, table: Array, ring: bool
) -> None:
    span = held.shape[1]
    for s in range(len(keep)):
        for offset in range(keep[s]):
            at = lengths[s] + offset
            entry = table[s, 0 if ring else at // span]
            row, target = new[bounds[s] + offset], held[entry, at % span]
            for c in range(len(row)):
                target[c] = row[c]
