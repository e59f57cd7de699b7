"""Multi-query associative recall, on token ids.

    k₁ v₁ k₂ v₂ … kₙ vₙ   0 0 k₂ v₂ 0 0 0 0 kₙ vₙ k₁ v₁ …

Keys come from the lower half of the vocabulary and values from the upper. After the pairs, each
key returns once, in the two-token slot m with probability ∝ m^(−0.99). Its value is scored.
"""

from collections.abc import Sequence
from random import Random
from statistics import fmean
from typing import Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from longreach.errors import LongreachError
from longreach.evals.tasks.task import Example, Materials, Solver, Task

_GAP_POWER = 0.99


class Recall(Task):
    """Without `pairs`, there is one for every `tokens_per_pair`, or as many as there are keys."""

    name: str = "mqar"
    pairs: PositiveInt | None = None
    tokens_per_pair: int = Field(16, ge=4)
    vocab_size: int = Field(256, ge=4)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pairs and self.tokens_per_pair != 16:
            raise LongreachError("give pairs or tokens_per_pair, not both")
        return self

    def draw(self, rng: Random, materials: Materials, length: int, depth: float | None) -> Example:
        return self._draw_many(rng, length, 1)[0]

    def several(self, materials: Materials, length: int, key: object, count: int) -> list[Example]:
        return self._draw_many(self._rng(length, key), length, count)

    def _draw_many(self, rng: Random, length: int, count: int) -> list[Example]:
        """All at once: drawn one by one, they take longer than a GPU takes to learn from them."""
        half = self.vocab_size // 2
        pairs = self.pairs or min(max(1, length // self.tokens_per_pair), half - 1)
        if pairs >= half:
            raise LongreachError(f"{pairs} pairs need a vocab_size of at least {2 * pairs + 2}")
        if 4 * pairs > length:
            raise LongreachError(f"{pairs} pairs need a length of at least {4 * pairs}")
        draws = np.random.default_rng(rng.getrandbits(128))

        def distinct(first: int, end: int) -> np.ndarray:
            drawn = draws.integers(end - first, size=(count, pairs))
            for row in (np.diff(np.sort(drawn)) == 0).any(1).nonzero()[0]:
                drawn[row] = draws.choice(end - first, pairs, replace=False)
            return first + drawn

        keys, values = distinct(1, half), distinct(half, self.vocab_size)
        # Slots without replacement: the earliest of exponential times, with the weights as rates.
        weights = np.arange(1, length // 2 - pairs + 1) ** -_GAP_POWER
        times = draws.standard_exponential((count, len(weights))) / weights
        slots = draws.permuted(np.sort(times.argpartition(pairs - 1)[:, :pairs]), axis=1)
        asked = 2 * (pairs + slots)
        ids, rows = np.zeros((count, length), np.int64), np.arange(count)[:, None]
        for starts in (2 * np.arange(pairs), asked):
            ids[rows, starts], ids[rows, starts + 1] = keys, values
        answers = np.sort(asked + 1).tolist()
        return [Example(row, at, at[0]) for row, at in zip(ids.tolist(), answers, strict=True)]

    def marks(self, solver: Solver, examples: Sequence[Example]) -> list[float]:
        return [fmean(hits) for hits in solver.predicts(examples)]
