"""Multi-query associative recall, on token ids.

    k₁ v₁ k₂ v₂ … kₙ vₙ   0 0 k₂ v₂ 0 0 0 0 kₙ vₙ k₁ v₁ …

Keys come from the lower half of the vocabulary and values from the upper. After the pairs, each
key returns once, in the two-token slot m with probability ∝ m^(−0.99). Its value is scored.
"""

from collections.abc import Sequence
from heapq import nsmallest
from random import Random
from statistics import fmean

from pydantic import Field, PositiveInt

from longreach.errors import LongreachError
from longreach.evals.tasks.task import Example, Materials, Solver, Task

_GAP_POWER = 0.99


class Recall(Task):
    """By default there is a pair for every 16 tokens, or as many as there are keys."""

    name: str = "mqar"
    pairs: PositiveInt | None = None
    vocab_size: int = Field(256, ge=4)

    def draw(self, rng: Random, materials: Materials, length: int, depth: float | None) -> Example:
        half = self.vocab_size // 2
        pairs = self.pairs or min(max(1, length // 16), half - 1)
        if pairs >= half:
            raise LongreachError(f"{pairs} pairs need a vocab_size of at least {2 * pairs + 2}")
        if 4 * pairs > length:
            raise LongreachError(f"{pairs} pairs need a length of at least {4 * pairs}")
        keys = rng.sample(range(1, half), pairs)
        values = rng.sample(range(half, self.vocab_size), pairs)
        # Weighted sampling without replacement: the least of exponential draws at those rates.
        slots = nsmallest(
            pairs, range(length // 2 - pairs), lambda m: rng.expovariate((m + 1) ** -_GAP_POWER)
        )
        rng.shuffle(slots)
        ids = [0] * length
        for index, (key, value, slot) in enumerate(zip(keys, values, slots, strict=True)):
            for start in (2 * index, 2 * (pairs + slot)):
                ids[start : start + 2] = key, value
        scored = sorted(2 * (pairs + slot) + 1 for slot in slots)
        return Example(ids, scored, scored[0])

    def marks(self, solver: Solver, examples: Sequence[Example]) -> list[float]:
        return [fmean(hits) for hits in solver.predicts(examples)]
