"""Attention with the whole matrix of scores."""

import torch
from torch import Tensor

from longreach.ops.attention.visibility import Visibility
from longreach.ops.backend import upcast


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, seen: Visibility, scale: float, bias: Tensor | None = None
) -> Tensor:
    """`bias` joins the scores, and broadcasts to (Hk, R, T)."""
    k, v = (upcast(t).repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    queries, keys = (torch.arange(len(t), device=q.device) for t in (q, k))
    scores = scale * torch.einsum("ihd,jhd->hij", upcast(q), k)
    if bias is not None:
        scores = scores + bias.repeat_interleave(len(scores) // len(bias), dim=0)
    weights = scores.masked_fill(~seen.sees(queries[:, None], keys), -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, v).to(q.dtype)


def dropped_keys(gates: Tensor, seen: Visibility, keep: int, recent: int = 0) -> Tensor:
    """Which keys before a query's block and its `recent` ones are not among the best `keep` of
    those, as (Hg, R, T)."""
    keys = torch.arange(gates.shape[1], device=gates.device)
    competing = (seen.first[:, None] <= keys) & (keys < seen.last[:, None] - recent)
    strengths = gates.float().masked_fill(gates.signbit(), torch.inf)[:, None].where(competing, -1)
    # A stable ascending sort puts the later of two equal gates higher.
    return competing & (strengths.argsort(dim=-1, stable=True).argsort(dim=-1) < len(keys) - keep)
