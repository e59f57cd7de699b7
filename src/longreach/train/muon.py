"""Muon, as `torch.optim.Muon` defines it with `match_rms_adamw`, on many matrices at once.

    M ← β M + (1 − β) G;   W ← (1 − η λ) W − 0.2 η √max(rows, columns) · orthogonal(β M + (1 − β) G)

One matrix at a time, a small model's step would be thousands of launches.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor

from longreach.train.world import gathered, local_shard, share_of

_QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_STACKED_ELEMENTS = 2**26


@torch.no_grad()
def muon_step(
    weights: Sequence[Tensor], momenta: Sequence[Tensor], rows: Sequence[int], rate: float,
    decay: float, beta: float,
) -> None:  # fmt: skip
    """The `weights` have one shape, and each is matrices of these `rows`, one below the other."""
    size = max(_STACKED_ELEMENTS // weights[0].numel(), 1)
    live = [(w, w.grad, m) for w, m in zip(weights, momenta, strict=True) if w.grad is not None]
    for first in range(0, len(live), size):
        values, grads, moving = map(list, zip(*live[first : first + size], strict=True))
        torch._foreach_lerp_(moving, grads, 1 - beta)
        # Every rank needs whole matrices, but keeps only its share of the result.
        ahead = torch.stack([gathered(t) for t in torch._foreach_lerp(grads, moving, beta)])
        by_height: dict[int, list[Tensor]] = defaultdict(list)
        for part in ahead.split(list(rows), 1):
            by_height[part.shape[1]].append(part)
        for parts in by_height.values():
            found = orthogonal(torch.cat(parts)).to(ahead.dtype)
            found *= 0.2 * rate * sqrt(max(found.shape[1:]))
            torch._foreach_copy_(parts, found.chunk(len(parts)))
        held = [local_shard(value) for value in values]
        torch._foreach_mul_(held, 1 - rate * decay)
        torch._foreach_sub_(held, list(map(share_of, values, ahead)))


def orthogonal(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations in bf16, which move every singular value to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonal(matrices.mT).mT
    a, b, c = _QUINTIC
    x = matrices.bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
