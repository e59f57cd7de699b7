"""Retrieval by brute force."""

from torch import Tensor

from longreach.ops.backend import upcast


def reference_picks(scores: Tensor, k: int) -> Tensor:
    rows, columns = upcast(scores).unbind(-2)
    return (rows[..., :, None] + columns[..., None, :]).flatten(-2).topk(k).indices
