"""Next-token prediction."""

import torch

from longreach.objectives.objective import Batch, Problem
from longreach.state.step import Sequences, Step


class NextToken:
    """Every token of a document but its first is predicted from those before it."""

    overlap = 1

    def target_count(self, batch: Batch) -> int:
        return sum(len(document) - 1 for document in batch.documents)

    def pose(self, batch: Batch, device: torch.device) -> Problem:
        ids = torch.cat([document[:-1] for document in batch.documents]).to(device)
        targets = torch.cat([document[1:] for document in batch.documents]).to(device)
        sequences = Sequences.of_lengths([len(d) - 1 for d in batch.documents], device)
        weights = torch.ones(len(ids), device=device)
        return Problem(ids, Step.whole(sequences, len(ids)), targets, weights)
