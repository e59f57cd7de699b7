"""The fused steps on a CPU: the same operations as `kernels`, a direction at a time."""

from torch import Tensor

from longreach.ops.compiled import run
from longreach.ops.fused import loops


def convolve(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], tails: Tensor,
    bounds: Tensor, slots: Tensor, keep: Tensor, block_size: int, longest: int,
) -> Tensor:  # fmt: skip
    out = _by_direction(x, x.shape[2])
    for d, weight in enumerate(weights):
        bias = biases[d] if biases else weight.new_zeros(len(weight))
        layout = bounds, slots, keep, d * block_size
        run(loops.convolve, *_in_rows(x[:, d]), out[d], weight, bias, tails, *layout)
    return out.transpose(0, 1)


def mamba(
    u: Tensor, z: Tensor, delta: list[Tensor], B: list[Tensor], C: list[Tensor],
    dt_bias: list[Tensor], A_log: list[Tensor], D: list[Tensor], states: Tensor,
    bounds: Tensor, slots: Tensor, keep: Tensor, block_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    gated, memory = _by_direction(u, u.shape[2]), _by_direction(u, u.shape[2])
    for d in range(len(D)):
        run(
            loops.mamba, u[:, d], *_in_rows(z[:, d]), delta[d], B[d], C[d], gated[d], memory[d],
            dt_bias[d], A_log[d], D[d], states, bounds, slots, keep, d * block_size,
        )  # fmt: skip
    return gated.transpose(0, 1), memory.transpose(0, 1)


def mamba2(
    projected: Tensor, gains: list[Tensor],
    weights: list[Tensor], biases: list[Tensor], tails: Tensor,
    dt_bias: list[Tensor], A_log: list[Tensor], D: list[Tensor], states: Tensor,
    dt_min: float, dt_max: float, norm_groups: int, eps: float,
    bounds: Tensor, slots: Tensor, keep: Tensor, block_size: int, longest: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    inner, layout = gains[0].shape[0], (bounds, slots, keep)
    inputs = projected[..., inner : inner + tails.shape[2]]
    convolved = convolve(inputs, weights, biases, tails, *layout, block_size, longest)
    out, memory = _by_direction(projected, inner), _by_direction(projected, inner)
    for d, gain in enumerate(gains):
        run(
            loops.mamba2, projected[:, d], convolved[:, d], out[d], memory[d],
            dt_bias[d], A_log[d], D[d], states, dt_min, dt_max, gain, norm_groups, eps,
            *layout, d * block_size,
        )  # fmt: skip
    return out.transpose(0, 1), memory.transpose(0, 1)


def _in_rows(part: Tensor) -> tuple[Tensor, int]:
    """The whole rows that `part` was cut from, and its first column in them, to spare a copy."""
    width, offset = part.stride(0), int(part.storage_offset())
    if part.is_contiguous() or part.stride(1) != 1 or offset + part.shape[1] > width:
        return part, 0
    return part.as_strided((len(part), width), (width, 1), 0), offset


def _by_direction(like: Tensor, channels: int) -> Tensor:
    """Room for each direction's rows, which the loops need contiguous."""
    return like.new_empty(like.shape[1], like.shape[0], channels)
