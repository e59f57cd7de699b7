"""The head's product and the cross-entropy together."""

from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import precise


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Σ weights · −log softmax(hidden headᵀ)[targets], and its detached terms."""
    terms = weights * F.cross_entropy(precise(F.linear(hidden, head)), targets, reduction="none")
    return terms.sum(), terms.detach()
