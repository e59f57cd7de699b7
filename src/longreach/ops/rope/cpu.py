"""The rotation on a CPU, without a gradient. A task is one head of one token."""

from torch import Tensor

from longreach.ops.compiled.arrays import Floats
from longreach.ops.compiled.launching import loop
from longreach.ops.compiled.vectors import LANES


@loop
def _turn(
    t: int, head: int, x: Floats, table: Floats, y: Floats, rest: Floats, kept: Floats
) -> None:
    """x and y are (T, heads, 2, pairs). The `rest` of each head is `kept` as it is."""
    for c in range(0, table.shape[2], LANES):
        first, second = x[t, head, 0, c:], x[t, head, 1, c:]
        cos, sin = table[t, 0, c:], table[t, 1, c:]
        y[t, head, 0, c:] = first * cos - second * sin
        y[t, head, 1, c:] = second * cos + first * sin
    for c in range(0, rest.shape[2], LANES):
        kept[t, head, c:] = rest[t, head, c:]


def cpu_turn(x: Tensor, table: Tensor) -> Tensor:
    y, pairs = x.new_empty(x.shape), table.shape[2]
    source, target = (t[..., : 2 * pairs].unflatten(2, (2, pairs)) for t in (x, y))
    _turn((len(x), x.shape[1]), source, table, target, x[..., 2 * pairs :], y[..., 2 * pairs :])
    return y
