"""The additive gate and its keep-window, with the whole matrix of scores."""

import torch
from torch import Tensor

from longreach.ops.attention.visibility import Visibility
from longreach.ops.backend import upcast


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, seen: Visibility, keep: int | None, scale: float
) -> Tensor:
    k, v, gates = (upcast(t).repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v, gates))
    keys = torch.arange(len(k), device=q.device)
    competing = (seen.first[:, None] <= keys) & (keys < seen.last[:, None])
    own = (seen.start[:, None] <= keys) & (keys < seen.end[:, None])
    bias = gates.T[:, None]
    # A stable ascending sort puts the later of two equal gates higher.
    ranks = bias.float().where(competing, -1).argsort(dim=-1, stable=True).argsort(dim=-1)
    kept = competing & (ranks >= len(k) - (keep or len(k)))
    scores = scale * torch.einsum("ihd,jhd->hij", upcast(q), k) + bias
    weights = scores.masked_fill(~(kept | own), -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, v).to(q.dtype)
