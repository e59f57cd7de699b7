"""A row's cross-entropy in Triton: one pass for the softmax's sum, one for its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, padded


@triton.jit
def _losses(
    logits, targets, weights, losses, VOCABULARY: tl.constexpr, STRIDE: tl.constexpr,
    TILE: tl.constexpr, LEARNING: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    target, weight = tl.load(targets + row), tl.load(weights + row).to(tl.float32)
    largest, total = -float("inf"), 0.0
    chosen = tl.zeros([TILE], tl.float32)
    for first in range(0, STRIDE, TILE):
        column = first + tl.arange(0, TILE)
        value = tl.load(logits + column, column < STRIDE).to(tl.float32)
        value = tl.where(column < VOCABULARY, value, -float("inf"))
        chosen += tl.where(column == target.to(tl.int32), value, 0.0)
        larger = tl.maximum(largest, tl.max(value))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(value - larger))
        largest = larger
    log_total = largest + tl.log(total)
    # A target outside the vocabulary must not pass for one whose logit is zero.
    loss = tl.where((target >= 0) & (target < VOCABULARY), log_total - tl.sum(chosen), float("nan"))
    tl.store(losses + row, weight * loss)
    if LEARNING:
        for first in range(0, STRIDE, TILE):
            column = first + tl.arange(0, TILE)
            value = tl.load(logits + column, column < STRIDE).to(tl.float32)
            probability = tl.where(column < VOCABULARY, tl.exp(value - log_total), 0.0)
            hit = (column == target.to(tl.int32)).to(tl.float32)
            tl.store(logits + column, weight * (probability - hit), column < STRIDE)


def triton_losses(
    logits: Tensor, vocabulary: int, targets: Tensor, weights: Tensor, learning: bool
) -> Tensor:
    rows, stride = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    tile = min(padded(stride), 8192)
    launch(
        _losses, (rows,), logits, targets.contiguous(), weights.contiguous(), losses,
        vocabulary, stride, tile, learning, num_warps=max(1, tile // 512),
    )  # fmt: skip
    return losses
