"""The product of a matrix and a few rows on a CPU, at the speed at which the matrix is read.

Weights of any type are widened to fp32 in registers. A task takes sixteen rows of the matrix, and
asks for the next task's as it goes: short rows give the CPU no stream to follow.
"""

from torch import Tensor

from longreach.ops.compiled.arrays import Floats, Ints, new_tile, prefetch, totals, whole
from longreach.ops.compiled.launching import loop
from longreach.ops.compiled.vectors import LANES, splat, vectors_in
from longreach.ops.quantized import STEP


@loop
def _product(
    t: int, part: int, x: Floats, weights: Floats, scales: Floats, bias: Floats, chosen: Ints,
    y: Floats,
) -> None:  # fmt: skip
    """Row t of x, with the matrix that is `chosen` for it or else the first."""
    index = chosen[t] if len(chosen) else 0
    weight, first, sums = weights[index, ...], part * LANES, new_tile()
    last, end = len(weight) - 1, x.shape[1] // LANES * LANES
    for j in range(4):
        p, q = min(first + j, last), min(first + j + 4, last)
        r, s = min(first + j + 8, last), min(first + j + 12, last)
        a = b = c = d = splat(0)
        for n in range(0, end, LANES):
            for row in (p, q, r, s):
                prefetch((weight,), (row + LANES, n))
            x_n = whole(x, (t, n))
            a, b = a + whole(weight, (p, n)) * x_n, b + whole(weight, (q, n)) * x_n
            c, d = c + whole(weight, (r, n)) * x_n, d + whole(weight, (s, n)) * x_n
        if end < x.shape[1]:
            x_n = x[t, end:]
            a, b = a + weight[p, end:] * x_n, b + weight[q, end:] * x_n
            c, d = c + weight[r, end:] * x_n, d + weight[s, end:] * x_n
        sums[j], sums[j + 4], sums[j + 8], sums[j + 12] = a, b, c, d
    step = scales[index, first:] * STEP if len(scales) else splat(1)
    y[t, first:] = totals(sums) * step + bias[first:]


@loop
def _products(
    part: int, quad: int, x: Floats, weight: Floats, scale: Floats, bias: Floats, y: Floats
) -> None:
    """Four rows of x, which share the widening of each weight. Their sums are `_product`'s."""
    first, last, end = part * LANES, len(weight) - 1, x.shape[1] // LANES * LANES
    running, held, sums = new_tile(), new_tile(), (new_tile(), new_tile(), new_tile(), new_tile())
    for j in range(0, LANES, 4):
        for k in range(LANES):
            running[k] = 0
        for n in range(0, end, LANES):
            for i in range(4):
                held[i] = whole(x, (min(4 * quad + i, len(x) - 1), n))
            for r in range(4):
                row = min(first + j + r, last)
                prefetch((weight,), (row + LANES, n))
                w = whole(weight, (row, n))
                for i in range(4):
                    running[4 * i + r] += w * held[i]
        for i in range(4):
            for r in range(4):
                sums[i][j + r] = running[4 * i + r]
    step = scale[first:] * STEP if len(scale) else splat(1)
    for t in range(4 * quad, min(4 * quad + 4, len(x))):
        own = sums[t - 4 * quad]
        for j in range(LANES if end < x.shape[1] else 0):
            own[j] += weight[min(first + j, last), end:] * x[t, end:]
        y[t, first:] = totals(own) * step + bias[first:]


def cpu_product(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """A contiguous `weight` of floats, or of int8 with its `scale`."""
    y, parts = x.new_empty(*x.shape[:-1], len(weight)), vectors_in(len(weight))
    rows, out = x.reshape(-1, x.shape[-1]).contiguous(), y.view(-1, len(weight))
    if len(rows) == 1:
        scales = None if scale is None else scale[None]
        _product((1, parts), rows, weight[None], scales, bias, None, out)
    else:
        _products((parts, -(-len(rows) // 4)), rows, weight, scale, bias, out)
    return y


def cpu_chosen_product(x: Tensor, weights: Tensor, scales: Tensor | None, chosen: Tensor) -> Tensor:
    """Each row of x, times the matrix of a contiguous stack that is `chosen` for it."""
    y = x.new_empty(len(x), weights.shape[1])
    _product((len(x), vectors_in(y.shape[1])), x.contiguous(), weights, scales, None, chosen, y)
    return y


@loop
def _dequantize(row: int, _: int, values: Floats, scale: Floats, out: Floats) -> None:
    step = splat(scale[row]) * STEP
    for n in range(0, values.shape[1], LANES):
        out[row, n:] = values[row, n:] * step


def cpu_dequantize(values: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    _dequantize((len(values), 1), values, scale, out)
    return out
