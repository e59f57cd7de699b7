"""What every objective does: it collates documents into model inputs, and takes their loss.

The trainer asks nothing else of one. Another loss, such as the divergence from a teacher, overrides
`loss`, and adds any tensors that it needs to a subclass of `ModelInputs`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.network import Network
from longreach.state.step import Sequences, Step

IGNORED = -100
"""The label of a token that is not scored."""


@dataclass(frozen=True)
class Batch:
    """Documents, or pieces of them, as vectors of ids on the CPU.

    Each has a seed of its own for the objective's noise, so that its loss does not depend on which
    micro-batch or rank it falls in. `scored` has a boolean vector for each document, true at the
    tokens to predict, such as a task's answers; the others are given. By default all are scored.
    `labels` are the ids to predict there, by default the documents' own.
    """

    documents: Sequence[Tensor]
    seeds: Sequence[int]
    scored: Sequence[Tensor] | None = None
    labels: Sequence[Tensor] | None = None

    @classmethod
    def labelled(
        cls, tokens: Tensor, labels: Tensor, lengths: Sequence[int], seed: int | None = None
    ) -> Self:
        """Packed documents with a label a token. Without a `seed`, torch's generator draws one."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        lengths, tokens, labels = [n for n in lengths if n], tokens.cpu(), labels.cpu()
        seeds = torch.randint(2**62, (len(lengths),), generator=generator, device="cpu").tolist()
        scored = labels != IGNORED
        labels = labels.where(scored, tokens)
        return cls(tokens.split(lengths), seeds, scored.split(lengths), labels.split(lengths))


@dataclass(frozen=True)
class ModelInputs:
    """The network runs `ids` through `step`, and each wanted row has a target and a weight.

    This is a pytree: dataclasses and containers, whose leaves are tensors or hashable constants.
    """

    ids: Tensor
    step: Step
    targets: Tensor
    weights: Tensor

    def by_document(self, terms: Tensor) -> Tensor:
        """Each document's sum of a loss's `terms`, in float64."""
        sequences = (self.step.wanted or self.step).sequences
        running = F.pad(terms.double().cumsum(0), (1, 0))
        return running[sequences.cu_seqlens].diff()


class Loss(NamedTuple):
    """The differentiable sum over targets, its detached terms by row, and means to report."""

    total: Tensor
    terms: Tensor
    reports: dict[str, Tensor]

    def sums(self, count: Tensor | int) -> tuple[Tensor, dict[str, Tensor]]:
        """Over `count` targets: what to minimise, and each figure. Reports named *_loss join it."""
        reports = {name: count * value for name, value in self.reports.items()}
        auxiliary = (value for name, value in reports.items() if name.endswith("_loss"))
        return sum(auxiliary, self.total), {"loss": self.total} | reports

    def mean(self, count: int, divisor: Tensor | int | None = None) -> Tensor:
        """What to minimise, for each of `count` targets or of a whole step's `divisor`."""
        return self.sums(count)[0] / (max(count, 1) if divisor is None else divisor)


class Objective(ABC):
    overlap = 0
    """Tokens that consecutive pieces of a document share, so that each is predicted once."""
    upper_bound = False
    """Whether the loss only bounds −log p."""

    def target_count(self, batch: Batch) -> int:
        """The tokens that the loss accounts for, by which its sum is to be divided."""
        if batch.scored is None:
            return sum(len(document) - self.overlap for document in batch.documents)
        return int(torch.cat(list(batch.scored))[self._predicted(batch)].sum())

    def _predicted(self, batch: Batch) -> Tensor:
        """The places, in the joined documents, of all but each one's first `overlap` tokens.

        Slicing a thousand short documents one by one takes longer than a small model's step.
        """
        lengths = np.array([document.shape[0] for document in batch.documents])
        places = np.arange(lengths.sum())
        within = places - (lengths.cumsum() - lengths).repeat(lengths)
        return torch.from_numpy(places[within >= self.overlap])

    @abstractmethod
    def collate(self, batch: Batch, device: torch.device) -> ModelInputs:
        """All the host's work. A batch that scores nothing must still run every layer."""

    def loss(self, network: Network, inputs: ModelInputs) -> Loss:
        """Σ weights · −log p(targets). It never waits for the device, so a graph can hold it."""
        hidden, reports = network(inputs.ids, inputs.step)
        return Loss(*network.cross_entropy(hidden, inputs.targets, inputs.weights), reports)

    def for_validation(self) -> "Objective":
        """The objective that scores held-out text."""
        return self


class NextToken(Objective):
    """Every token of a document but its first is predicted from those before it."""

    overlap = 1

    def collate(self, batch: Batch, device: torch.device) -> ModelInputs:
        predicted, tokens = self._predicted(batch), torch.cat(list(batch.documents))
        ids = tokens[predicted - 1].to(device)
        targets = (torch.cat(list(batch.labels)) if batch.labels else tokens)[predicted].to(device)
        sequences = Sequences.of_lengths([d.shape[0] - 1 for d in batch.documents], device)
        if batch.scored is None:
            weights = torch.ones(len(ids), device=device)
        else:
            weights = torch.cat(list(batch.scored))[predicted].to(device, torch.float32)
        return ModelInputs(ids, Step.whole(sequences, len(ids)), targets, weights)
