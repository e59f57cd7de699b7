"""The product of a matrix and one vector on a CPU, at the speed at which the matrix is read."""

from torch import Tensor

from longreach.ops.compiled.arrays import Floats, new_tile, totals
from longreach.ops.compiled.launching import loop
from longreach.ops.compiled.vectors import LANES, splat, vectors_in


@loop
def _product(part: int, _: int, x: Floats, weight: Floats, bias: Floats, y: Floats) -> None:
    """Sixteen rows, four at a time: four streams keep more of memory's answers in flight."""
    first, last, sums = part * LANES, len(weight) - 1, new_tile()
    for j in range(4):
        p, q = min(first + j, last), min(first + j + 4, last)
        r, s = min(first + j + 8, last), min(first + j + 12, last)
        a = b = c = d = splat(0)
        for n in range(0, len(x), LANES):
            x_n = x[n:]
            a, b = a + weight[p, n:] * x_n, b + weight[q, n:] * x_n
            c, d = c + weight[r, n:] * x_n, d + weight[s, n:] * x_n
        sums[j], sums[j + 4], sums[j + 8], sums[j + 12] = a, b, c, d
    y[first:] = totals(sums) + bias[first:]


def cpu_row_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty(*x.shape[:-1], len(weight))
    _product((vectors_in(len(weight)), 1), x.reshape(-1), weight, bias, y.view(-1))
    return y
