"""Marks the scores from which a layer picks, so that checks can keep rounding out of the choice.

Picking the k best is discontinuous. In about one pick of 100,000 the last winner and the first
loser differ by less than fp32's rounding, and two correct paths through a model choose differently.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Ranked(nn.Identity):
    """Scores (T, ...) pass through this on their way to a top-k."""


def pin_choices(model: nn.Module, tolerance: float) -> None:
    """From now on, scores within `tolerance` of a token's earlier ones take those very values.

    Gradients pass as before, and scores that differ by more are left to differ.
    """
    for module in model.modules():
        if isinstance(module, Ranked):
            module.register_forward_hook(_pinning(tolerance))


def _pinning(tolerance: float) -> Callable[[nn.Module, object, Tensor], Tensor]:
    seen: list[Tensor] = []

    def pin(module: nn.Module, inputs: object, scores: Tensor) -> Tensor:
        rows = scores.detach().flatten(1).cpu().double()
        if seen:
            earlier = torch.cat(seen)
            distance, nearest = torch.cdist(rows, earlier).min(1)
            same = distance <= tolerance * rows.norm(dim=1)
            rows = earlier[nearest].where(same[:, None], rows)
        if len(rows):
            seen.append(rows)
        return rows.to(scores).view(scores.shape) + (scores - scores.detach())

    return pin
