"""Product-key retrieval: the k largest of the n² sums α[a] + β[c], without forming them.

Take the a-th largest α and the c-th largest β, counted from 1. At least a · c sums are as large as
theirs. So the pairs with a · c ≤ k, of which there are about k ln k, hold the exact answer.
"""

import torch
from torch import Tensor

from longreach.ops.backend import pick, upcast
from longreach.ops.operators import operator
from longreach.ops.product_keys.candidates import candidates
from longreach.ops.product_keys.reference import reference_picks


def retrieve(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For scores (T, heads, 2, n): the k largest sums and their ids a n + c, each (T, heads, k)."""
    backend, side = pick(scores), scores.shape[-1]
    if backend == "triton":
        from longreach.ops.product_keys.kernel import triton_retrieve

        return triton_retrieve(scores, k)
    picks = (reference_picks if backend == "reference" else _picks)(scores.detach(), k)
    terms = upcast(scores).gather(-1, torch.stack([picks // side, picks % side], dim=-2))
    return terms.sum(-2), picks


@operator(
    "product_key_picks", lambda scores, k: scores.new_empty(*scores.shape[:2], k, dtype=torch.int64)
)
def _picks(scores: Tensor, k: int) -> Tensor:
    side = scores.shape[-1]
    ranks = candidates(k, side, scores.device).expand(*scores.shape[:2], -1, -1)
    terms = scores.topk(min(k, side)).indices.gather(-1, ranks)
    winners = upcast(scores.gather(-1, terms)).sum(-2).topk(k).indices
    return (terms[:, :, 0] * side + terms[:, :, 1]).gather(-1, winners)
