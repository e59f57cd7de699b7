"""Which masked places of a block one denoising step reveals.

Every rule is `reveal` with a score, a quota and a threshold:

    rule         score                          quota      threshold
    random       uniform noise                  `quota`    ∞
    confidence   its candidate's probability    `quota`    ∞
    threshold    its candidate's probability    1          the user's
"""

import torch
from torch import Tensor


def quota(masked: int, steps: int, step: int) -> int:
    """Places to reveal at `step`, from 0, so that `steps` steps reveal all that began `masked`."""
    return masked // steps + (step < masked % steps)


def reveal(masked: Tensor, score: Tensor, quota: Tensor, threshold: Tensor) -> Tensor:
    """Each row's `quota` best masked places, and every other whose score reaches its `threshold`.

    `masked`, `score` and the result are (rows, G); `quota` and `threshold` are (rows,). Ties go to
    the left. Nothing waits for the device.
    """
    # A NaN must not hold a place back, or its block would never finish.
    score = score.nan_to_num().masked_fill_(~masked, -torch.inf)
    order = score.argsort(dim=1, descending=True, stable=True)
    leading = torch.arange(score.shape[1], device=score.device) < quota[:, None]
    best = torch.empty_like(masked).scatter_(1, order, leading)
    return masked & (best | (score >= threshold[:, None]))
