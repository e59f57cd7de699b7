"""The head's product and the cross-entropy together, a chunk of rows at a time.

The loss is one number, so its gradients are known up to a factor as soon as a chunk's logits are.
They are worked out then, and the backward pass only scales them: no logits are kept or recomputed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from longreach.ops.backend import compute_dtype, pick, upcast

LOGITS_PER_CHUNK = {"cuda": 2**28, "cpu": 2**24}
_ALIGNMENT = 64  # Matrix units run several times slower on a vocabulary of odd size.

Head = Callable[[Tensor], Tensor]


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Σ weights · −log softmax(hidden headᵀ)[targets], and its detached terms."""
    if pick(hidden) == "reference":
        terms = _terms(partial(F.linear, weight=head), len(head), hidden, targets, weights)
        return terms.sum(), terms.detach()
    learning = torch.is_grad_enabled() and (hidden.requires_grad or head.requires_grad)
    return ChunkedCrossEntropy.apply(hidden, head, targets, weights, learning)


def cross_entropy_through(
    head: Head, vocabulary: int, hidden: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for any function to logits, which the backward pass calls again."""
    size = _chunk_rows(hidden, vocabulary)
    chunks = zip(hidden.split(size), targets.split(size), weights.split(size), strict=True)
    terms = torch.cat(
        [checkpoint(_terms, head, vocabulary, *chunk, use_reentrant=False) for chunk in chunks]
    )
    return terms.sum(), terms.detach()


def _terms(head: Head, vocabulary: int, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The reference, with all of these rows' logits at once."""
    logits = upcast(head(hidden)[:, :vocabulary])
    return weights * F.cross_entropy(logits, targets, reduction="none")


def _chunk_rows(hidden: Tensor, vocabulary: int) -> int:
    return max(1, LOGITS_PER_CHUNK[hidden.device.type] // vocabulary // 128) * 128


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
        head_learns = learning and head.requires_grad
        dhead = terms.new_empty(matrix.shape if head_learns else 0)
        size = _chunk_rows(hidden, len(matrix))
        for first in range(0, max(len(hidden), 1), size):
            rows = slice(first, first + size)
            logits = hidden[rows] @ matrix.T
            terms[rows] = losses(logits, vocabulary, targets[rows], weights[rows], learning)
            if learning:
                torch.mm(logits, matrix, out=dhidden[rows])
            if head_learns:
                _add_product(dhead, logits.T, hidden[rows], fresh=first == 0)
        ctx.save_for_backward(dhidden, dhead[:vocabulary])
        ctx.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dhead = ctx.saved_tensors
        dhead = dhead * gradients[0] if ctx.needs_input_grad[1] else None
        return upcast(dhidden) * gradients[0], dhead, None, None, None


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
