"""Attention with the whole matrix of scores."""

import torch
from torch import Tensor

from longreach.ops.attention.visibility import Visibility
from longreach.ops.backend import upcast


def reference_attention(q: Tensor, k: Tensor, v: Tensor, seen: Visibility, scale: float) -> Tensor:
    k, v = (upcast(t).repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    queries, keys = (torch.arange(len(t), device=q.device) for t in (q, k))
    scores = scale * torch.einsum("ihd,jhd->hij", upcast(q), k)
    weights = scores.masked_fill(~seen.sees(queries[:, None], keys), -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, v).to(q.dtype)
