"""The two gathers in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import precise

_MOST_GATHERED = 2**18  # Elements in one piece, which then stays in a CPU's cache.


def row_dots(x: Tensor, table: Tensor, picks: Tensor) -> Tensor:
    size = max(1, _MOST_GATHERED // (picks.shape[1] * x.shape[1]))
    pieces = zip(precise(x).split(size), picks.split(size), strict=True)
    return torch.cat([(F.embedding(at, table) * rows[:, None]).sum(-1) for rows, at in pieces])


def bag_sums(
    table: Tensor, rows: Tensor, weights: Tensor, bounds: Tensor, dtype: torch.dtype
) -> Tensor:
    weights = weights.to(table.dtype)
    sums = F.embedding_bag(rows, table, bounds[:-1], mode="sum", per_sample_weights=weights)
    return sums.to(dtype)
