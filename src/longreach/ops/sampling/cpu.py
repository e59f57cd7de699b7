"""The sampler on a CPU. A task is a row, which it keeps in the cache as a run of vectors.

The filters' bounds come from a search instead of a sort. With w = exp(logit / T) and a uniform u,
the winner has the largest w / E, where E = −log(1 − u) is at least u. So only the few tokens whose
w / u beats the best so far need their logarithms.
"""

import math

import numpy as np
import torch
from torch import Tensor

from longreach.ops.compiled.arrays import Floats, Ints, Tile, Tiles, new_tile
from longreach.ops.compiled.launching import called, inlined, loop
from longreach.ops.compiled.maths import exp
from longreach.ops.compiled.vectors import LANES, Vector, largest, splat, total, vectors_in, where

_LOWEST = -3e38
_MARGIN = 0.999  # For the rounding of w.


@called
def _measure(
    scores: Tile, weights: Tile, count: int, weighted: bool, bound: Vector
) -> tuple[float, float, float]:
    """The number or weight of the scores from `bound` up, the least of them, and the next below."""
    sums, above, below = splat(0), splat(math.inf), splat(-math.inf)
    for n in range(count):
        x = scores[n]
        out = x < bound
        sums += where(out, 0, weights[n] if weighted else splat(1))
        kept, dropped = where(out, math.inf, x), where(out, x, -math.inf)
        above, below = where(kept < above, kept, above), where(dropped > below, dropped, below)
    return total(sums), -largest(-above), largest(below)


@called
def _search(
    scores: Tile, weights: Tile, count: int, weighted: bool, target: float, low: float
) -> float:
    """The highest score that `target` is reached from, or `low` if none above that is."""
    high = 0.0
    while low < high:
        middle = np.float32(low / 2 + high / 2)
        bound = splat(middle if middle > low else high)
        reached, above, below = _measure(scores, weights, count, weighted, bound)
        if reached >= target:
            low = above
        else:
            high = below
    return low


@inlined
def _scramble(x: np.uint32) -> np.uint32:
    x = np.uint32((x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    x = np.uint32((x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ x >> np.uint32(16))


@called
def _draw(scores: Tile, weights: Tile, count: int, cutoff: float, key: Ints) -> int:
    low, high, noise = np.uint32(key[0]), np.uint32(key[1]), new_tile()
    token, best, bar = 0, -math.inf, splat(0)
    for first in range(0, count, LANES):
        for i in range(LANES**2):  # The compiler makes vectors of this.
            mixed = _scramble(np.uint32(np.uint32(first * LANES + i) ^ low))
            noise[0, i] = np.int32(_scramble(np.uint32(mixed + high)) & np.uint32(0x7FFFFFFF))
        for n in range(first, min(first + LANES, count)):
            u = (noise[n - first] + 0.5) * 2.0**-31
            u = where(u > 1 - 2.0**-24, 1 - 2.0**-24, u)
            hopeful = where(where(scores[n] < cutoff, 0, weights[n]) > bar * u, 1, 0)
            for j in range(LANES if total(hopeful) else 0):
                if hopeful[j]:
                    score = scores[n, j] - math.log(-math.log1p(-np.float64(u[j])))
                    if score > best:
                        token, best, bar = n * LANES + j, score, splat(_MARGIN * math.exp(score))
    return token


@loop
def _sample(
    row: int, _: int, logits: Floats, keys: Ints, temperature: Floats, top_k: Ints, top_p: Floats,
    min_p: Floats, tokens: Ints, probability: Floats, scratch: Tiles,
) -> None:  # fmt: skip
    size, heat = logits.shape[1], temperature[row]
    count = -(-size // LANES)
    scores, weights, tops = scratch[0], scratch[-(-count // LANES)], splat(-math.inf)
    for n in range(count):
        scores[n] = logits[row, n * LANES :]
    for i in range(size, count * LANES):
        scores[0, i] = -math.inf
    for n in range(count):
        tops = where(scores[n] > tops, scores[n], tops)
    top, sums, token = largest(tops), splat(0), 0
    for n in range(count):
        weights[n] = weight = exp(scores[n] - top)
        sums += weight
    if heat > 0 and total(sums) > 0:  # Unless it is NaN.
        for n in range(count):
            scores[n] = (scores[n] - top) / heat
            if heat != 1:
                weights[n] = exp(scores[n])
        cutoff = _LOWEST
        if 0 < top_k[row] < size:
            cutoff = _search(scores, weights, count, False, np.float64(top_k[row]), cutoff)
        if top_p[row] < 1:
            mass = np.float64(top_p[row] * _measure(scores, weights, count, True, splat(cutoff))[0])
            cutoff = _search(scores, weights, count, True, mass, cutoff)
        if min_p[row] > 0:
            cutoff = max(cutoff, math.log(min_p[row]))
        token = _draw(scores, weights, count, cutoff, keys[row, ...])
    else:
        while token < size - LANES and not total(where(scores[token // LANES] < top, 0, 1)):
            token += LANES
        while token < size - 1 and scores[0, token] < top:
            token += 1
    tokens[row] = token
    probability[row] = math.exp(logits[row, token] - top) / total(sums)


def cpu_sample(
    logits: Tensor, keys: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> tuple[Tensor, Tensor]:
    tokens = keys.new_empty(len(keys), dtype=torch.int32)
    probability, halves = torch.empty_like(temperature), keys[:, None].view(torch.int32)
    _sample(
        (len(logits), 1), logits, halves, temperature, top_k.int(), top_p, min_p, tokens,
        probability, 2 * vectors_in(vectors_in(logits.shape[1])),
    )  # fmt: skip
    return tokens.long(), probability
