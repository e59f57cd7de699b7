"""The pairs of a row and a column that can be among the k best."""

from functools import cache

import torch
from torch import Tensor


@cache
def candidates(k: int, side: int, device: torch.device) -> Tensor:
    """The rank, from 0, of each pair's row and of its column: (2, pairs)."""
    pairs = [(a, c) for a in range(min(k, side)) for c in range(min(k // (a + 1), side))]
    with torch.inference_mode(False):
        return torch.tensor(pairs, device=device).T.contiguous()
