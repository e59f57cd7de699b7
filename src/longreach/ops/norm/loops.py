"""The residual sum and its norm for a few rows on a CPU, where torch would take six operations."""

import math

from numba import float32

from longreach.ops.compiled.parts import Array, serial


@serial
def add_norm(
    residual: Array, update: Array, multiplier: float, weight: Array, bias: Array | None,
    eps: float, normed: Array, total: Array,
) -> None:  # fmt: skip
    rows, width = residual.shape
    for row in range(rows):
        x, y = total[row], normed[row]
        added = squares = float32(0)
        for c in range(width):
            x[c] = residual[row, c] + float32(multiplier) * update[row, c]
            added += x[c]
        mean = float32(0 if bias is None else added / width)
        for c in range(width):
            squares += (x[c] - mean) * (x[c] - mean)
        scale = float32(1 / math.sqrt(squares / width + eps))
        for c in range(width):
            y[c] = (x[c] - mean) * scale * weight[c]
            if bias is not None:
                y[c] += bias[c]
