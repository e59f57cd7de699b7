"""The forward process of block diffusion, in its count form.

Of a block's n scored tokens, mask m ~ U{1..n}, chosen uniformly, and weight each by n / m:

    ℓ = (n / m) Σ_masked −log p(xᵢ | the noised block, the clean blocks before it)

This has the expectation of masking at a rate t ~ U(0, 1) with weight 1 / t, an upper bound on the
block's −log p. But no draw is empty and no weight exceeds n.

Every draw is a hash of a seed and a counter, so a document's noise does not depend on its
neighbours, and a whole batch takes a few array operations. Arrays of tokens are (blocks, size).
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy import ndarray

from longreach.ops.sampling import GOLDEN, scramble


class Draw(IntEnum):
    """The independent streams of one seed."""

    LEVEL = 1
    ORDER = 2
    FRONTIER = 3


def as_seeds(seeds: Sequence[int]) -> ndarray:
    """Integers of any size and sign, as 64 bits each."""
    return np.array([int(seed) % 2**64 for seed in seeds], dtype=np.uint64)


def uniform(seeds: ndarray, draw: Draw, counters: ndarray | int = 0) -> ndarray:
    """A number in [0, 1) for each seed and counter, which broadcast."""
    steps = np.atleast_1d(counters).astype(np.uint64) * np.uint64(GOLDEN)
    bits = scramble(scramble(scramble(seeds) + np.uint64(draw)) + steps)
    return (bits >> np.uint64(11)) * 2.0**-53


def spread_levels(seeds: ndarray, index: ndarray) -> ndarray:
    """A noise level in [0, 1) for block `index` of each seed's document.

    Each level is uniform. Successive blocks step by the golden ratio, so that those of a document
    cover the interval evenly, however many there are.
    """
    return (uniform(seeds, Draw.LEVEL) + index * (GOLDEN / 2**64)) % 1


def mask_weights(scored: ndarray, counts: ndarray, seeds: ndarray, index: ndarray) -> ndarray:
    """n / m at `counts` = m of each block's n `scored` tokens, the ones to mask; elsewhere zero."""
    size = scored.shape[1]
    keys = uniform(seeds[:, None], Draw.ORDER, index[:, None] * size + np.arange(size))
    order = np.where(scored, keys, 1).argsort(axis=1)
    masked = np.empty_like(scored)
    np.put_along_axis(masked, order, np.arange(size) < counts[:, None], axis=1)
    return (masked & scored) * (scored.sum(1) / counts)[:, None]
