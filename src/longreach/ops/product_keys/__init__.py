"""Product-key retrieval: the k largest of the n² sums α[a] + β[c], without forming them.

With α and β sorted, the sum of the a-th and the c-th largest (counted from 1) is matched by the
a c sums above and left of it. So the pairs with a c ≤ k, about k ln k, hold the exact answer.
"""

from functools import cache

import torch
from torch import Tensor

from longreach.ops.backend import pick, precise
from longreach.ops.product_keys.reference import reference_picks


def retrieve(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For scores (T, heads, 2, n): the k largest sums and their ids a n + c, each (T, heads, k)."""
    side = scores.shape[-1]
    picks = (reference_picks if pick(scores) == "reference" else _picks)(scores.detach(), k)
    terms = scores.gather(-1, torch.stack([picks // side, picks % side], dim=-2))
    return precise(terms).sum(-2), picks


@torch.library.custom_op("longreach::product_key_picks", mutates_args=())
def _picks(scores: Tensor, k: int) -> Tensor:
    side = scores.shape[-1]
    best = _largest(scores.flatten(1, 2), min(k, side)).unflatten(1, (-1, 2))
    pairs = _candidates(k, side, scores.device)
    terms = best.gather(-1, pairs.expand(*best.shape[:2], -1, -1))
    winners = _largest(precise(scores.gather(-1, terms)).sum(-2), k)
    return torch.add(terms[:, :, 1], terms[:, :, 0], alpha=side).gather(-1, winners)


_picks.register_fake(lambda scores, k: scores.new_empty(*scores.shape[:2], k, dtype=torch.int64))


@cache
def _candidates(k: int, side: int, device: torch.device) -> Tensor:
    """The ranks, from 0, of the row and of the column in each pair that can win: (2, pairs)."""
    pairs = [(a, c) for a in range(min(k, side)) for c in range(min(k // (a + 1), side))]
    with torch.inference_mode(False):
        return torch.tensor(pairs, device=device).T.contiguous()


def _largest(x: Tensor, k: int) -> Tensor:
    """Where the k largest along the last of three axes are, the largest first."""
    if pick(x) == "triton":
        from longreach.ops.product_keys.kernel import largest

        return largest(x, k)
    return x.topk(k).indices
