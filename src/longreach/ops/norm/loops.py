"""The residual sum and its norm on a CPU, in inference, where torch would take six operations."""

import math

from numba import float32, prange

from longreach.ops.compiled.parts import Array, parallel, task


@task
def _row(
    residual: Array, update: Array, multiplier: float, weight: Array, bias: Array | None,
    eps: float, y: Array, x: Array,
) -> None:  # fmt: skip
    width = len(x)
    added = squares = float32(0)
    for c in range(width):
        x[c] = residual[c] + float32(multiplier) * update[c]
        added += x[c]
    mean = float32(0 if bias is None else added / width)
    for c in range(width):
        squares += (x[c] - mean) * (x[c] - mean)
    scale = float32(1 / math.sqrt(squares / width + eps))
    for c in range(width):
        y[c] = (x[c] - mean) * scale * weight[c]
        if bias is not None:
            y[c] += bias[c]


@parallel
def add_norm(
    residual: Array, update: Array, multiplier: float, weight: Array, bias: Array | None,
    eps: float, normed: Array, total: Array,
) -> None:  # fmt: skip
    for row in prange(len(residual)):
        _row(residual[row], update[row], multiplier, weight, bias, eps, normed[row], total[row])
