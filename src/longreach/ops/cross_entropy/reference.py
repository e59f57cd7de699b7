"""The cross-entropy with all logits at once."""

from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import upcast


def reference_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    terms = weights * F.cross_entropy(upcast(F.linear(hidden, head)), targets, reduction="none")
    return terms.sum(), terms.detach()
