"""The norms on a CPU, with the residual sum or the gate that comes before them.

The loops take activations as (T, groups, width), and gains and biases as (groups, width).
"""

import math
from typing import Any

import torch
from torch import Tensor

from longreach.ops.compiled.arrays import Floats
from longreach.ops.compiled.launching import called, loop
from longreach.ops.compiled.maths import sigmoid, silu_slope
from longreach.ops.compiled.vectors import LANES, splat, total
from longreach.ops.operators import differentiable

_ROWS = 32  # A task of the backward pass sums the gain's gradient over this many.


@called
def _centre(x: Floats, gate: Floats, subtract_mean: bool, eps: float, out: Floats) -> float:
    """Writes one row, gated and centred, and returns the factor that normalises it."""
    sums = squares = splat(0)
    for c in range(0, len(x), LANES):
        value = x[c:] * gate[c:] * sigmoid(gate[c:]) if len(gate) else x[c:]
        out[c:] = value
        sums += value
    mean = total(sums) / len(x) if subtract_mean else 0.0
    for c in range(0, len(x), LANES):
        out[c:] -= mean
        value = out[c:]  # Read again, so that the lanes past the end are zero.
        squares += value * value
    return 1 / math.sqrt(total(squares) / len(x) + eps)


@loop
def _forward(
    t: int, group: int, x: Floats, update: Floats, multiplier: float, gate: Floats,
    weight: Floats, bias: Floats, eps: float, y: Floats, summed: Floats, work: Floats,
) -> None:  # fmt: skip
    """`work` is fp32, and may be y."""
    row = work[t, group, ...]
    for c in range(0, len(row), LANES):
        value = x[t, group, c:]
        if len(update):
            summed[t, group, c:] = value = value + multiplier * update[t, group, c:]
        row[c:] = value
    scale = _centre(row, gate[t, group, ...], len(bias) > 0, eps, row)
    for c in range(0, len(row), LANES):
        value = row[c:] * scale * weight[group, c:]
        y[t, group, c:] = value + bias[group, c:] if len(bias) else value


@loop
def _backward(
    part: int, group: int, x: Floats, gate: Floats, weight: Floats, eps: float,
    dy: Floats, dsummed: Floats, dx: Floats, dgate: Floats, dweights: Floats, dbiases: Floats,
) -> None:  # fmt: skip
    """Adds to the task's own dweights and dbiases."""
    width, centred = x.shape[2], len(dbiases) > 0
    for t in range(part * _ROWS, min(part * _ROWS + _ROWS, len(x))):
        row = dx[t, group, ...]
        scale = _centre(x[t, group, ...], gate[t, group, ...], centred, eps, row)
        along = level = splat(0)
        for c in range(0, width, LANES):
            normed, d = row[c:] * scale, dy[t, group, c:]
            dweights[part, group, c:] += d * normed
            if centred:
                dbiases[part, group, c:] += d
            d *= weight[group, c:]
            along, level = along + d * normed, level + d
        slope, mean = total(along) * scale / width, total(level) / width if centred else 0.0
        for c in range(0, width, LANES):
            d = (dy[t, group, c:] * weight[group, c:] - row[c:] * slope - mean) * scale
            if len(gate):
                z = gate[t, group, c:]
                opening = sigmoid(z)
                dgate[t, group, c:] = d * x[t, group, c:] * silu_slope(z, opening)
                d *= z * opening
            row[c:] = d + dsummed[t, group, c:] if len(dsummed) else d


def _grouped(groups: int, *tensors: Tensor | None) -> list[Tensor | None]:
    return [
        None if t is None else t.view(*t.shape[:-1], groups, t.shape[-1] // groups) for t in tensors
    ]


def _work(y: Tensor) -> Tensor:
    return y if y.dtype == torch.float32 else y.new_empty(y.shape, dtype=torch.float32)


def _gradients(
    x: Tensor, gate: Tensor | None, weight: Tensor, centred: bool, eps: float, groups: int,
    dy: Tensor, dsummed: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:  # fmt: skip
    """Of x, the gate, the gain and the bias."""
    parts = -(-len(x) // _ROWS)
    dx, dgate = x.new_empty(x.shape), None if gate is None else x.new_empty(x.shape)
    dweights = x.new_zeros(parts, len(weight))
    dbiases = x.new_zeros(parts, len(weight)) if centred else None
    gradients = _grouped(groups, dy, dsummed, dx, dgate, dweights, dbiases)
    _backward((parts, groups), *_grouped(groups, x, gate, weight), eps, *gradients)
    return dx, dgate, dweights.sum(0), None if dbiases is None else dbiases.sum(0)


def rms_norm_into(
    x: Tensor, gate: Tensor | None, weight: Tensor, eps: float, groups: int, y: Tensor
) -> Tensor:
    rows, gates, gains, out, work = _grouped(groups, x, gate, weight, y, _work(y))
    _forward((len(x), groups), rows, None, 0, gates, gains, None, eps, out, None, work)
    return y


def _rms_norm_gradients(
    x: Tensor, gate: Tensor | None, weight: Tensor, eps: float, groups: int, dy: Tensor
) -> tuple[Tensor | None, ...]:
    return _gradients(x, gate, weight, False, eps, groups, dy)[:3]


@differentiable(_rms_norm_gradients)
def _rms_norm(x: Tensor, gate: Tensor | None, weight: Tensor, eps: float, groups: int) -> Tensor:
    return rms_norm_into(x, gate, weight, eps, groups, x.new_empty(x.shape))


def cpu_rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, groups: int) -> Tensor:
    rows, gates = x.flatten(0, -2), None if gate is None else gate.flatten(0, -2)
    return _rms_norm(rows, gates, weight, eps, groups).view(x.shape)


def _add_norm_saves(inputs: tuple[Any, ...], output: Any) -> tuple[Any, ...]:
    residual, update, multiplier, weight, bias, eps = inputs
    return residual if update is None else output[1], multiplier, weight, bias is not None, eps


def _add_norm_gradients(
    x: Tensor, multiplier: float, weight: Tensor, centred: bool, eps: float,
    dy: Tensor, dsummed: Tensor | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    dx, _, dweight, dbias = _gradients(x, None, weight, centred, eps, 1, dy, dsummed)
    return dx, dx if multiplier == 1 else dx * multiplier, None, dweight, dbias


@differentiable(_add_norm_gradients, _add_norm_saves)
def _add_norm(
    residual: Tensor, update: Tensor | None, multiplier: float, weight: Tensor, bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    y = weight.new_empty(residual.shape)
    summed = None if update is None else residual.new_empty(residual.shape)
    x, update, gains, bias = _grouped(1, residual, update, weight, bias)
    outputs = _grouped(1, y, summed, _work(y))
    _forward((len(y), 1), x, update, multiplier, None, gains, bias, eps, *outputs)
    return y, summed


def cpu_add_norm(
    residual: Tensor, update: Tensor | None, multiplier: float, weight: Tensor, bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    y, summed = _add_norm(residual, update, multiplier, weight, bias, eps)
    return y, residual if summed is None else summed
