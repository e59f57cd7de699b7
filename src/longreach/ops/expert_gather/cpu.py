"""One-neuron experts on a CPU: three loops over the picks, each a gradient of the other two.

dots      d[t, k] = x[t] · table[picks[t, k]]
sums      y[t] = Σₖ weights[t, k] · table[picks[t, k]]
spread    table[e] = Σ weights[t, k] · x[t], over the picks of e
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.compiled.arrays import Floats, Ints
from longreach.ops.compiled.launching import loop
from longreach.ops.compiled.vectors import LANES, splat, total, vectors_in
from longreach.ops.operators import differentiable


@loop
def _dot_loop(t: int, _: int, x: Floats, table: Floats, picks: Ints, dots: Floats) -> None:
    for k in range(picks.shape[1]):
        products, expert = splat(0), picks[t, k]
        for c in range(0, x.shape[1], LANES):
            products += x[t, c:] * table[expert, c:]
        dots[t, k] = total(products)


@loop
def _sum_loop(t: int, _: int, weights: Floats, table: Floats, picks: Ints, y: Floats) -> None:
    for c in range(0, y.shape[1], LANES):
        mixed = splat(0)
        for k in range(picks.shape[1]):
            mixed += weights[t, k] * table[picks[t, k], c:]
        y[t, c:] = mixed


@loop
def _spread_loop(part: int, _: int, weights: Floats, x: Floats, picks: Ints, table: Floats) -> None:
    """A task has sixteen columns of the table to itself, so the picks need no sorting."""
    c = part * LANES
    for t in range(len(picks)):
        x_t = x[t, c:]
        for k in range(picks.shape[1]):
            table[picks[t, k], c:] += weights[t, k] * x_t


def _spread(weights: Tensor, x: Tensor, picks: Tensor, like: Tensor) -> Tensor:
    table = like.new_zeros(like.shape)
    _spread_loop((vectors_in(x.shape[1]), 1), weights, x, picks, table)
    return table


def _dots_gradients(x: Tensor, table: Tensor, picks: Tensor, ddots: Tensor) -> list[Tensor]:
    return [_sums(ddots, table, picks), _spread(ddots, x, picks, table)]


def _sums_gradients(weights: Tensor, table: Tensor, picks: Tensor, dy: Tensor) -> list[Tensor]:
    return [_dots(dy, table, picks), _spread(weights, dy, picks, table)]


@differentiable(_dots_gradients)
def _dots(x: Tensor, table: Tensor, picks: Tensor) -> Tensor:
    dots = x.new_empty(picks.shape, dtype=torch.float32)
    _dot_loop((len(x), 1), x, table, picks, dots)
    return dots


@differentiable(_sums_gradients)
def _sums(weights: Tensor, table: Tensor, picks: Tensor) -> Tensor:
    y = weights.new_empty(len(picks), table.shape[1])
    _sum_loop((len(y), 1), weights, table, picks, y)
    return y


def cpu_mix(
    x: Tensor, down: Tensor, up: Tensor, picks: Tensor, weights: Tensor, activation: str,
    steps: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """If `down` is int8, `steps` has the worth of 1 in each pick's row."""
    dots = _dots(x, down, picks := picks.int())
    strengths = weights * getattr(F, activation)(dots if steps is None else dots * steps)
    return _sums(strengths, up, picks).to(x.dtype)
