"""The head's product and the cross-entropy together, without ever holding all logits."""

import torch
from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.cross_entropy.chunked import ChunkedCrossEntropy
from longreach.ops.cross_entropy.reference import reference_cross_entropy


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Σ weights · −log softmax(hidden headᵀ)[targets], and its detached terms."""
    if pick(hidden) == "reference":
        return reference_cross_entropy(hidden, head, targets, weights)
    learning = torch.is_grad_enabled() and (hidden.requires_grad or head.requires_grad)
    return ChunkedCrossEntropy.apply(hidden, head, targets, weights, learning)
