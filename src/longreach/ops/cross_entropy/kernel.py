"""A row's cross-entropy in Triton: one pass for the softmax's sum, one for its gradient.

With a teacher's logits t, the first pass also sums p (t − s) over its softmax p and our logits s,
since KL = Σ p (t − s) − logsumexp t + logsumexp s.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import LOG2_E, await_inputs, launch, padded


@triton.jit
def _exp(x):
    """Without `tl.exp`'s extra instructions for denormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def _losses(
    logits, targets, weights, teacher, shares, losses,
    VOCABULARY: tl.constexpr, STRIDE: tl.constexpr,
    TAUGHT: tl.constexpr, TAUGHT_STRIDE: tl.constexpr,
    TILE: tl.constexpr, LEARNING: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    target, weight = tl.load(targets + row), tl.load(weights + row).to(tl.float32)
    largest, total = -float("inf"), 0.0
    # A target outside the vocabulary must not pass for one whose logit is zero.
    known = (target >= 0) & (target < VOCABULARY)
    chosen = tl.load(logits + target, known, float("nan")).to(tl.float32)
    if TAUGHT:
        teacher += row * TAUGHT_STRIDE
        share = tl.load(shares + row).to(tl.float32)
        peak, mass, gap = -float("inf"), 0.0, 0.0
    for first in range(0, STRIDE, TILE):
        column = first + tl.arange(0, TILE)
        value = tl.load(logits + column, column < STRIDE, -float("inf")).to(tl.float32)
        if VOCABULARY < STRIDE:
            value = tl.where(column < VOCABULARY, value, -float("inf"))
        larger = tl.maximum(largest, tl.max(value))
        total = total * _exp(largest - larger) + tl.sum(_exp(value - larger))
        largest = larger
        if TAUGHT:
            taught = tl.load(teacher + column, column < TAUGHT, -float("inf")).to(tl.float32)
            higher = tl.maximum(peak, tl.max(taught))
            odds, shrink = _exp(taught - higher), _exp(peak - higher)
            mass = mass * shrink + tl.sum(odds)
            gap = gap * shrink + tl.sum(odds * tl.where(column < TAUGHT, taught - value, 0.0))
            peak = higher
    log_total = largest + tl.log(total)
    loss = log_total - chosen
    if TAUGHT:
        log_mass = peak + tl.log(mass)
        loss = share * (gap / mass - log_mass + log_total) + (1 - share) * loss
    tl.store(losses + row, weight * loss)
    if LEARNING:
        for first in range(0, STRIDE, TILE):
            column = first + tl.arange(0, TILE)
            value = tl.load(logits + column, column < STRIDE).to(tl.float32)
            probability = tl.where(column < VOCABULARY, _exp(value - log_total), 0.0)
            hit = tl.where(column == target.to(tl.int32), 1.0, 0.0)
            if TAUGHT:
                taught = tl.load(teacher + column, column < TAUGHT, -float("inf")).to(tl.float32)
                hit = share * _exp(taught - log_mass) + (1 - share) * hit
            tl.store(logits + column, weight * (probability - hit), column < STRIDE)


def triton_losses(
    logits: Tensor, vocabulary: int, learning: bool,
    targets: Tensor, weights: Tensor, teacher: Tensor | None, shares: Tensor | None,
) -> Tensor:  # fmt: skip
    rows, stride = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    tile = min(padded(stride), 8192)
    taught = (0, 0) if teacher is None else (teacher.shape[1], teacher.stride(0))
    launch(
        _losses, (rows,), logits, targets.contiguous(), weights.contiguous(), teacher, shares,
        losses, vocabulary, stride, *taught, tile, learning, num_warps=max(1, tile // 512),
    )  # fmt: skip
    return losses
