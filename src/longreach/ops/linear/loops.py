"""The product of a matrix and one vector on a CPU, at the speed at which the matrix is read."""

from numba import float32, prange

from longreach.ops.compiled.parts import Array, parallel, task


@task
def _four_rows(x: Array, weight: Array, out: Array, first: int) -> None:
    """Four streams keep more of memory's answers in flight than one."""
    last = len(weight) - 1
    i, j, k = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    a = b = c = d = float32(0)
    for n in range(len(x)):
        a += weight[first, n] * x[n]
        b += weight[i, n] * x[n]
        c += weight[j, n] * x[n]
        d += weight[k, n] * x[n]
    out[first], out[i], out[j], out[k] = a, b, c, d


@parallel
def row_product(x: Array, weight: Array, out: Array) -> None:
    for index in prange(-(-len(weight) // 4)):
        _four_rows(x, weight, out, 4 * index)
