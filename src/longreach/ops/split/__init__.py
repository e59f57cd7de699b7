"""Parts of a projection, whose gradients need no copy to join them.

The gradient of torch's `split` is a `cat`, which reads and writes all of it once more. Here the
whole gradient is allocated first, and each part's kernel writes straight into its own columns.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from longreach.ops.backend import fuses_by_hand


def split(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """`x.split(sizes, dim=-1)`, with a cheaper gradient for (T, channels) on a GPU."""
    if x.ndim == 2 and x.requires_grad and torch.is_grad_enabled() and fuses_by_hand(x):
        from longreach.ops.split.kernel import Split

        return Split.apply(x, list(sizes))
    return x.split(list(sizes), dim=-1)


def halves(x: Tensor) -> tuple[Tensor, ...]:
    return split(x, [x.shape[-1] // 2] * 2)
