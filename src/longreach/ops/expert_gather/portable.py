"""One-neuron experts in plain torch, as two gathers.

`_dots` takes a token's products with its picked rows, and `_sums` adds those rows up with weights.
Each is the other's gradient, and a table's gradient is the second over the picks sorted by expert.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import upcast
from longreach.ops.expert_gather.reference import Activation
from longreach.ops.grouped import group

_MOST_GATHERED = 2**18  # Elements in one piece, which then stays in a CPU's cache.


def portable_mix(
    x: Tensor, down: Tensor, up: Tensor, picks: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    strengths = weights * getattr(F, activation)(_Dots.apply(x, down, picks))
    return _Sums.apply(strengths, up, picks).to(x.dtype)


def _dots(x: Tensor, table: Tensor, picks: Tensor) -> Tensor:
    size = max(1, _MOST_GATHERED // (picks.shape[1] * x.shape[1]))
    pieces = zip(upcast(x).split(size), picks.split(size), strict=True)
    return torch.cat([(F.embedding(at, table) * rows[:, None]).sum(-1) for rows, at in pieces])


def _sums(weights: Tensor, table: Tensor, rows: Tensor, starts: Tensor | None = None) -> Tensor:
    weights = weights.to(table.dtype)
    return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)


def _spread(weights: Tensor, x: Tensor, picks: Tensor, table: Tensor) -> Tensor:
    """For each expert of `table`, Σ weights[t, k] · x[t] over its picks."""
    order, offsets = group(picks, len(table))
    return _sums(weights.flatten()[order], x.to(table.dtype), order // picks.shape[1], offsets[:-1])


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, picks: Tensor) -> Tensor:
        ctx.save_for_backward(x, table, picks)
        return _dots(x, table, picks)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        x, table, picks = ctx.saved_tensors
        return _sums(grads[0], table, picks), _spread(grads[0], x, picks, table), None


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, table: Tensor, picks: Tensor) -> Tensor:
        ctx.save_for_backward(weights, table, picks)
        return _sums(weights, table, picks)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, table, picks = ctx.saved_tensors
        return _dots(grads[0], table, picks), _spread(weights, grads[0], picks, table), None
