"""The cross-entropy a chunk of rows at a time.

The loss is one number, so its gradients are known up to a factor as soon as a chunk's logits are.
They are worked out then, and the backward pass only scales them: no logits are kept or recomputed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, pick, upcast

LOGITS_PER_CHUNK = {"cuda": 2**28, "cpu": 2**24}
_ALIGNMENT = 64  # Matrix units run several times slower on a vocabulary of odd size.


class ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, learning: bool
    ) -> tuple[Tensor, Tensor]:
        dtype, vocabulary = compute_dtype(head), len(head)
        hidden, matrix, losses = hidden.to(dtype), head.to(dtype), _losses
        if pick(hidden) == "triton":
            from longreach.ops.cross_entropy.kernel import triton_losses as losses

            matrix = F.pad(matrix, (0, 0, 0, -vocabulary % _ALIGNMENT))
        terms = upcast(hidden.new_empty(len(hidden)))
        dhidden = hidden.new_empty(hidden.shape)
        dhead = terms.new_empty(matrix.shape if learning else 0)
        size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(matrix) // 128) * 128
        for first in range(0, max(len(hidden), 1), size):
            rows = slice(first, first + size)
            logits = hidden[rows] @ matrix.T
            terms[rows] = losses(logits, vocabulary, targets[rows], weights[rows], learning)
            if learning:
                torch.mm(logits, matrix, out=dhidden[rows])
                _add_product(dhead, logits.T, hidden[rows], fresh=first == 0)
        ctx.save_for_backward(dhidden, dhead[:vocabulary])
        ctx.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dhead = ctx.saved_tensors
        return upcast(dhidden) * gradients[0], dhead * gradients[0], None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, fresh: bool) -> None:
    """total += left @ right, with no temporary of that size. A `fresh` total counts as zero."""
    if total.dtype == left.dtype or total.is_cpu:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=0 if fresh else 1)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if fresh else 1, out=total)


def _losses(
    logits: Tensor, vocabulary: int, targets: Tensor, weights: Tensor, learning: bool
) -> Tensor:
    """Each row's weighted loss. If `learning`, the logits are replaced by their gradients."""
    log_probs = upcast(logits[:, :vocabulary]).log_softmax(1)
    chosen = torch.arange(len(targets), device=targets.device), targets
    losses = -weights * log_probs[chosen]
    if learning:
        probs = log_probs.exp_()
        probs[chosen] -= 1
        torch.mul(probs, weights[:, None], out=logits)
    return losses
