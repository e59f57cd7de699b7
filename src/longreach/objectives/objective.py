"""What every objective does: it turns documents into a weighted prediction problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.network import Network
from longreach.state.step import Step


@dataclass(frozen=True)
class Batch:
    """Documents, or pieces of them, as vectors of ids on the CPU.

    Each has a seed of its own for the objective's noise, so that its loss does not depend on which
    micro-batch or rank it falls in. `scored` has a boolean vector for each document, true at the
    tokens to predict, such as a task's answers; the others are given. By default all are scored.
    """

    documents: Sequence[Tensor]
    seeds: Sequence[int]
    scored: Sequence[Tensor] | None = None


@dataclass(frozen=True)
class Problem:
    """Run `ids` through `step`; the loss is Σ weights · −log p(targets) over the wanted rows."""

    ids: Tensor
    step: Step
    targets: Tensor
    weights: Tensor

    def by_document(self, terms: Tensor) -> Tensor:
        """Each document's sum of a score's `terms`, in float64."""
        sequences = (self.step.wanted or self.step).sequences
        running = F.pad(terms.double().cumsum(0), (1, 0))
        return running[sequences.cu_seqlens].diff()


class Objective(Protocol):
    overlap: int
    """Tokens that consecutive pieces of a document share, so that each is predicted once."""

    def target_count(self, batch: Batch) -> int:
        """The tokens that the loss accounts for, by which its sum is to be divided."""

    def pose(self, batch: Batch, device: torch.device) -> Problem: ...


class Score(NamedTuple):
    """The differentiable sum in nats, its detached terms by row, and the layers' reports."""

    total: Tensor
    terms: Tensor
    reports: dict[str, Tensor]


def score(network: Network, problem: Problem) -> Score:
    hidden, reports = network(problem.ids, problem.step)
    return Score(*network.cross_entropy(hidden, problem.targets, problem.weights), reports)
