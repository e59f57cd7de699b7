"""Gating on a CPU, in one pass each way. A task is a row."""

from torch import Tensor

from longreach.ops.compiled.arrays import Floats
from longreach.ops.compiled.launching import loop
from longreach.ops.compiled.maths import sigmoid, silu_slope
from longreach.ops.compiled.vectors import LANES
from longreach.ops.operators import differentiable


@loop
def _gate(t: int, _: int, gate: Floats, x: Floats, y: Floats, dgate: Floats, dx: Floats) -> None:
    """Fills y; or, given `dgate` and `dx`, takes y for its gradient and fills those."""
    for c in range(0, x.shape[1], LANES):
        z = gate[t, c:]
        opening = sigmoid(z)
        if len(dx):
            dy = y[t, c:]
            dgate[t, c:], dx[t, c:] = dy * x[t, c:] * silu_slope(z, opening), dy * z * opening
        else:
            y[t, c:] = x[t, c:] * z * opening


def gate_into(gate: Tensor, x: Tensor, y: Tensor) -> Tensor:
    _gate((len(x), 1), gate, x, y, None, None)
    return y


def _gate_gradients(x: Tensor, gate: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    dx, dgate = x.new_empty(x.shape), x.new_empty(x.shape)
    _gate((len(x), 1), gate, x, dy, dgate, dx)
    return dx, dgate


@differentiable(_gate_gradients)
def cpu_gate(x: Tensor, gate: Tensor) -> Tensor:
    return gate_into(gate, x, x.new_empty(x.shape))


def _swiglu_gradient(gate_and_x: Tensor, dy: Tensor) -> tuple[Tensor]:
    gradient = gate_and_x.new_empty(gate_and_x.shape)
    _gate((len(dy), 1), *gate_and_x.chunk(2, dim=1), dy, *gradient.chunk(2, dim=1))
    return (gradient,)


@differentiable(_swiglu_gradient)
def cpu_swiglu(gate_and_x: Tensor) -> Tensor:
    gate, x = gate_and_x.chunk(2, dim=1)
    return gate_into(gate, x, x.new_empty(x.shape))
