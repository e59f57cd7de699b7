"""The convolution's state: the last few inputs."""

import torch
from torch import Tensor


def inputs_before(
    x: Tensor, starts: Tensor, ends: Tensor, reach: int, tail: Tensor | None = None
) -> Tensor:
    """The `reach` rows of x before each of `ends`, as (S, reach, C).

    Rows from before the matching entry of `starts` come from `tail`, or are zero.
    """
    index = ends[:, None].long() + torch.arange(-reach, 0, device=x.device)
    offset = index - starts[:, None]
    rows = x[index.clamp(min=0)]
    if tail is None:
        return torch.where(offset[..., None] >= 0, rows, 0)
    older = torch.take_along_dim(tail, (offset + reach).clamp(max=reach - 1)[..., None], dim=1)
    return torch.where(offset[..., None] >= 0, rows, older.to(x.dtype))
