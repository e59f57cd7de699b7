"""The results of a pass, on their way from the device to the host."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longreach.engine.events import Logprob
from longreach.engine.scoring import Scores


class Result(NamedTuple):
    """A feed's samples, or under diffusion its block as it now stands."""

    tokens: list[int]
    finite: bool
    logprobs: list[Logprob]


class Flight:
    """Row r of the tensors, and entry r of `scores` if there is one, belong to feed `order[r]`."""

    def __init__(
        self,
        order: Sequence[int],
        tokens: Tensor,
        probability: Tensor,
        scores: Mapping[int, Scores],
    ) -> None:
        def fetch(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", non_blocking=True)

        self._rows = sorted(range(len(order)), key=order.__getitem__)
        self._tokens, self._probability = fetch(tokens), fetch(probability)
        self._scores = {row: Scores._make(map(fetch, pair)) for row, pair in scores.items()}
        self._landed = (
            torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        )

    def wait(self) -> list[Result]:
        """The results in the order of the feeds. Later passes keep running meanwhile."""
        if self._landed is not None:
            self._landed.synchronize()
        tokens = self._tokens.tolist()
        finite = np.isfinite(self._probability.numpy()).all(1).tolist()
        logprobs = {row: scores.read() for row, scores in self._scores.items()}
        return [Result(tokens[row], finite[row], logprobs.get(row, [])) for row in self._rows]
