"""The product of a matrix and a few rows on a CPU, at the speed at which the matrix is read.

Weights of any type are widened to fp32 in registers. A thread reads the matrix's four quarters side
by side: a CPU fetches ahead in each of several distant streams, but not within neighbouring rows.
So task p takes rows 4p to 4p + 3 of each quarter.
"""

from torch import Tensor

from longreach.ops.compiled.arrays import Floats, Ints, Tile, new_tile, prefetch, totals, whole
from longreach.ops.compiled.launching import inlined, loop
from longreach.ops.compiled.vectors import LANES, splat, vectors_in
from longreach.ops.quantized import STEP

_AHEAD = 512  # Bytes.


@inlined
def _row(part: int, lane: int, height: int) -> int:
    """The row of the matrix that a task sums in a lane. It may lie past the end."""
    return lane // 4 * 4 * -(-height // LANES) + 4 * part + lane % 4


@inlined
def _finish(
    part: int, sums: Tile, x: Floats, weight: Floats, scale: Floats, bias: Floats, y: Floats
) -> None:
    """Adds the columns that fill no vector, and writes the task's outputs for the row x."""
    end = len(x) // LANES * LANES
    for lane in range(LANES if end < len(x) else 0):
        sums[lane] += weight[min(_row(part, lane, len(y)), len(y) - 1), end:] * x[end:]
    found = totals(sums)
    for lane in range(LANES):
        row = _row(part, lane, len(y))
        if row < len(y):
            step = scale[row] * STEP if len(scale) else 1.0
            y[row] = found[lane] * step + (bias[row] if len(bias) else 0.0)


@loop
def _product(
    t: int, part: int, x: Floats, weights: Floats, scales: Floats, bias: Floats, chosen: Ints,
    y: Floats, ahead: int,
) -> None:  # fmt: skip
    """Row t of x, with the matrix that is `chosen` for it or else the first."""
    index = chosen[t] if len(chosen) else 0
    weight, sums, height = weights[index, ...], new_tile(), weights.shape[1]
    last, quarter = height - 1, _row(0, 4, height)
    for j in range(4):
        first = 4 * part + j
        p, q = min(first, last), min(first + quarter, last)
        r, s = min(first + 2 * quarter, last), min(first + 3 * quarter, last)
        rows = weight[p, ...], weight[q, ...], weight[r, ...], weight[s, ...]
        a = b = c = d = splat(0)
        for n in range(0, x.shape[1] - LANES + 1, LANES):
            prefetch(rows, (n + ahead,))
            x_n = whole(x, (t, n))
            a, b = a + whole(rows[0], (n,)) * x_n, b + whole(rows[1], (n,)) * x_n
            c, d = c + whole(rows[2], (n,)) * x_n, d + whole(rows[3], (n,)) * x_n
        sums[j], sums[j + 4], sums[j + 8], sums[j + 12] = a, b, c, d
    _finish(part, sums, x[t, ...], weight, scales[index, ...], bias, y[t, ...])


@loop
def _products(
    part: int, quad: int, x: Floats, weight: Floats, scale: Floats, bias: Floats, y: Floats,
    ahead: int,
) -> None:  # fmt: skip
    """Four rows of x, which share the widening of each weight. Their sums are `_product`'s."""
    running, held, sums = new_tile(), new_tile(), (new_tile(), new_tile(), new_tile(), new_tile())
    for j in range(4):
        for k in range(LANES):
            running[k] = 0
        for n in range(0, x.shape[1] - LANES + 1, LANES):
            for i in range(4):
                held[i] = whole(x, (min(4 * quad + i, len(x) - 1), n))
            for r in range(4):
                row = min(_row(part, j + 4 * r, len(weight)), len(weight) - 1)
                prefetch((weight,), (row, n + ahead))
                w = whole(weight, (row, n))
                for i in range(4):
                    running[4 * i + r] += w * held[i]
        for i in range(4):
            for r in range(4):
                sums[i][j + 4 * r] = running[4 * i + r]
    for t in range(4 * quad, min(4 * quad + 4, len(x))):
        _finish(part, sums[t - 4 * quad], x[t, ...], weight, scale, bias, y[t, ...])


def cpu_product(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """A contiguous `weight` of floats, or of int8 with its `scale`."""
    y, parts = x.new_empty(*x.shape[:-1], len(weight)), vectors_in(len(weight))
    rows, out = x.reshape(-1, x.shape[-1]).contiguous(), y.view(-1, len(weight))
    if len(rows) == 1:
        scales = None if scale is None else scale[None]
        _product((1, parts), rows, weight[None], scales, bias, None, out, _AHEAD // weight.itemsize)
    else:
        _products(
            (parts, -(-len(rows) // 4)), rows, weight, scale, bias, out, _AHEAD // weight.itemsize
        )
    return y


def cpu_chosen_product(x: Tensor, weights: Tensor, scales: Tensor | None, chosen: Tensor) -> Tensor:
    """Each row of x, times the matrix of a contiguous stack that is `chosen` for it."""
    y = x.new_empty(len(x), weights.shape[1])
    grid, ahead = (len(x), vectors_in(y.shape[1])), _AHEAD // weights.itemsize
    _product(grid, x.contiguous(), weights, scales, None, chosen, y, ahead)
    return y


@loop
def _dequantize(row: int, _: int, values: Floats, scale: Floats, out: Floats) -> None:
    step = splat(scale[row]) * STEP
    for n in range(0, values.shape[1], LANES):
        out[row, n:] = values[row, n:] * step


def cpu_dequantize(values: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    _dequantize((len(values), 1), values, scale, out)
    return out
