"""Next-token prediction."""

import torch

from longreach.objectives.objective import Batch, Problem
from longreach.state.step import Sequences, Step


class NextToken:
    """Every token of a document but its first is predicted from those before it."""

    overlap = 1

    def target_count(self, batch: Batch) -> int:
        if batch.scored is None:
            return sum(len(document) - 1 for document in batch.documents)
        return sum(int(scored[1:].sum()) for scored in batch.scored)

    def pose(self, batch: Batch, device: torch.device) -> Problem:
        ids = torch.cat([document[:-1] for document in batch.documents]).to(device)
        targets = torch.cat([document[1:] for document in batch.documents]).to(device)
        sequences = Sequences.of_lengths([len(d) - 1 for d in batch.documents], device)
        if batch.scored is None:
            weights = torch.ones(len(ids), device=device)
        else:
            weights = torch.cat([scored[1:] for scored in batch.scored]).to(device, torch.float32)
        return Problem(ids, Step.whole(sequences, len(ids)), targets, weights)
