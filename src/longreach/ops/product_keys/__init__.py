"""Product-key retrieval: the k largest of the n² sums α[a] + β[c], without forming them.

A sum among the k largest has both of its terms among the k largest of their kind, so k² candidates
suffice and the result is exact.
"""

import torch
from torch import Tensor

from longreach.ops.backend import pick, precise
from longreach.ops.product_keys.reference import reference_picks


def retrieve(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For scores (T, heads, 2, n): the k largest sums and their ids a n + c, each (T, heads, k)."""
    side = scores.shape[-1]
    picks = _picks(scores.detach(), k)
    terms = scores.gather(-1, torch.stack([picks // side, picks % side], dim=-2))
    return precise(terms).sum(-2), picks


def _picks(scores: Tensor, k: int) -> Tensor:
    backend, side = pick(scores), scores.shape[-1]
    if backend == "reference":
        return reference_picks(scores, k)
    best, where = precise(scores).topk(min(k, side))
    pairs = reference_picks(best, k)
    rows, columns = where.unbind(-2)
    return rows.gather(-1, pairs // best.shape[-1]) * side + columns.gather(
        -1, pairs % best.shape[-1]
    )
