"""The head's product and the cross-entropy together, a chunk of rows at a time.

The loss is one number, so its gradients are known up to a factor as soon as a chunk's logits are.
They are worked out then, and the backward pass only scales them: no logits are kept or recomputed.

    term = weight · (λ KL(teacher ‖ p) − (1 − λ) log p(target))       λ = 0 without a teacher
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from longreach.ops.backend import compute_dtype, pick, upcast

LOGITS_PER_CHUNK = {"cuda": 2**28, "cpu": 2**24}
_ALIGNMENT = 64  # Matrix units run several times slower on a vocabulary of odd size.

Head = Callable[[Tensor], Tensor]


class SoftTargets(NamedTuple):
    """A teacher's `head`, its `hidden` rows, and each row's share λ. It may know fewer ids."""

    head: Head
    hidden: Tensor
    shares: Tensor


class Targets(NamedTuple):
    """Each row's id and weight."""

    ids: Tensor
    weights: Tensor
    soft: SoftTargets | None = None

    def __call__(self, rows: slice) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The ids, weights, teacher's logits and shares of some rows."""
        if self.soft is None:
            return self.ids[rows], self.weights[rows], None, None
        with torch.no_grad():
            logits = self.soft.head(self.soft.hidden[rows])
        return self.ids[rows], self.weights[rows], logits, self.soft.shares[rows]


def cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, soft: SoftTargets | None = None
) -> tuple[Tensor, Tensor]:
    """The sum of the terms for p = softmax(hidden headᵀ), and the detached terms."""
    wanted = Targets(targets, weights, soft)
    if pick(hidden) == "reference":
        terms = _terms(partial(F.linear, weight=head), len(head), hidden, wanted, slice(None))
        return terms.sum(), terms.detach()
    learning = torch.is_grad_enabled() and (hidden.requires_grad or head.requires_grad)
    return ChunkedCrossEntropy.apply(hidden, head, wanted, learning)


def cross_entropy_through(
    head: Head, vocabulary: int, hidden: Tensor, targets: Tensor, weights: Tensor,
    soft: SoftTargets | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The same for any function to logits, which the backward pass calls again."""
    size, wanted = _chunk_rows(hidden, vocabulary), Targets(targets, weights, soft)
    scoring = partial(checkpoint, _terms, head, vocabulary, use_reentrant=False)
    chunks = enumerate(hidden.split(size))
    terms = torch.cat([scoring(x, wanted, slice(i * size, (i + 1) * size)) for i, x in chunks])
    return terms.sum(), terms.detach()


def _terms(head: Head, vocabulary: int, hidden: Tensor, targets: Targets, rows: slice) -> Tensor:
    """The reference, with all the logits of these `rows` at once."""
    return _weighted(upcast(head(hidden)[:, :vocabulary]).log_softmax(1), *targets(rows))


def _weighted(
    log_probs: Tensor, ids: Tensor, weights: Tensor, teacher: Tensor | None, shares: Tensor | None
) -> Tensor:
    hard = F.nll_loss(log_probs, ids, reduction="none")
    if teacher is None or shares is None:
        return weights * hard
    taught = teacher.to(log_probs.dtype).log_softmax(1)
    divergence = (taught.exp() * (taught - log_probs[:, : taught.shape[1]])).sum(1)
    return weights * (shares * divergence + (1 - shares) * hard)


def _chunk_rows(hidden: Tensor, vocabulary: int) -> int:
    return max(1, LOGITS_PER_CHUNK[hidden.device.type] // vocabulary // 128) * 128


class ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Targets, learning: bool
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
            terms[rows] = losses(logits, vocabulary, learning, *targets(rows))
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
        return upcast(dhidden) * gradients[0], dhead, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, fresh: bool) -> None:
    """total += left @ right, with no temporary of that size. A `fresh` total counts as zero."""
    if total.dtype == left.dtype or total.is_cpu:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=0 if fresh else 1)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if fresh else 1, out=total)


def _losses(
    logits: Tensor, vocabulary: int, learning: bool,
    targets: Tensor, weights: Tensor, teacher: Tensor | None, shares: Tensor | None,
) -> Tensor:  # fmt: skip
    """Each row's weighted loss. If `learning`, the logits are replaced by their gradients."""
    log_probs = upcast(logits[:, :vocabulary]).log_softmax(1)
    losses = _weighted(log_probs, targets, weights, teacher, shares)
    if learning:
        probs = log_probs.exp_()
        rows = torch.arange(len(targets), device=targets.device)
        probs[rows, targets] -= 1 if shares is None else 1 - shares
        if teacher is not None and shares is not None:
            probs[:, : teacher.shape[1]].addcmul_(upcast(teacher).softmax(1), -shares[:, None])
        torch.mul(probs, weights[:, None], out=logits)
    return losses
