"""Retrieval by brute force."""

from torch import Tensor

from longreach.ops.backend import precise


def reference_picks(scores: Tensor, k: int) -> Tensor:
    rows, columns = precise(scores).unbind(-2)
    return (rows[..., :, None] + columns[..., None, :]).flatten(-2).topk(k).indices
