"""Matrix products in which each run of rows has a matrix of its own."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import pick


def group(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the flattened `keys`, which are below `count`, and their offsets.

    Key e fills the places `offsets[e]:offsets[e + 1]` of that order.
    """
    ordered, order = keys.flatten().int().sort(stable=True)
    edges = torch.arange(count + 1, dtype=torch.int32, device=keys.device)
    return order, torch.searchsorted(ordered, edges)


def grouped_linear(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Rows `offsets[e]:offsets[e + 1]` of x (R, in), each through `weights[e]` (out, in)."""
    if pick(x) == "triton":
        from longreach.ops.grouped.kernel import triton_grouped_linear

        return triton_grouped_linear(x, weights.to(x.dtype), offsets)
    runs = zip(x.split(offsets.diff().tolist()), weights, strict=True)
    return torch.cat([F.linear(run, weight) for run, weight in runs if len(run) or not len(x)])
