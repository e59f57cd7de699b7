"""The causal convolution on a CPU. A task takes one sequence and `_WIDTH` channels."""

import torch
from torch import Tensor

from longreach.ops.compiled.arrays import Floats, Ints, Tiles, prefetch
from longreach.ops.compiled.launching import called, loop
from longreach.ops.compiled.maths import sigmoid, silu_slope
from longreach.ops.compiled.vectors import LANES
from longreach.ops.operators import differentiable

_WIDTH = 8 * LANES
_AHEAD = 4  # Tokens lie too far apart for the CPU to fetch later ones unasked.


@called
def _load_taps(weight: Floats, first: int, last: int, taps: Tiles) -> None:
    """`taps[k, v]` becomes tap k of the task's vth vector of channels."""
    for k in range(weight.shape[1]):
        for c in range(first, last, LANES):
            taps[k, (c - first) // LANES] = weight[c:, k]


@loop
def _forward(
    part: int, s: int, x: Floats, weight: Floats, bias: Floats, silu: bool, y: Floats,
    tails: Floats, cu_seqlens: Ints, slots: Ints, keep: Ints, reverse_block: int, taps: Tiles,
) -> None:  # fmt: skip
    """With a `reverse_block`, each block of that length is convolved backwards from zeros."""
    first, last = part * _WIDTH, min(part * _WIDTH + _WIDTH, len(weight))
    start, length, reach = cu_seqlens[s], cu_seqlens[s + 1] - cu_seqlens[s], weight.shape[1] - 1
    tail = tails[slots[s], ...]
    _load_taps(weight, first, last, taps)
    for i in range(length):
        end = min(length, (i // reverse_block + 1) * reverse_block) if reverse_block else length
        for c in range(first, last, LANES):
            prefetch((x, y), (start + i + _AHEAD, c))
            z = bias[c:]
            for k in range(reach + 1):
                token = i + reach - k if reverse_block else i - reach + k
                if token < end:
                    seen = x[start + token, c:] if token >= 0 else tail[token + reach, c:]
                    z += taps[k, (c - first) // LANES] * seen
            y[start + i, c:] = z * sigmoid(z) if silu else z
    if len(keep) and keep[s] and not reverse_block:
        for k in range(reach):
            token = k + keep[s] - reach
            for c in range(first, last, LANES):
                tail[k, c:] = x[start + token, c:] if token >= 0 else tail[token + reach, c:]


@loop
def _backward(
    part: int, s: int, x: Floats, weight: Floats, bias: Floats, silu: bool, tails: Floats,
    cu_seqlens: Ints, dy: Floats, dx: Floats, dweights: Floats, dbiases: Floats, dtails: Floats,
    taps: Tiles,
) -> None:  # fmt: skip
    """Adds to the sequence's own dweights, dbiases and dtails."""
    first, last = part * _WIDTH, min(part * _WIDTH + _WIDTH, len(weight))
    start, reach = cu_seqlens[s], weight.shape[1] - 1
    _load_taps(weight, first, last, taps)
    for t in range(start, cu_seqlens[s + 1]):
        for c in range(first, last, LANES):
            prefetch((x, dy, dx), (t + _AHEAD, c))
            z, v = bias[c:], (c - first) // LANES
            for k in range(reach + 1):
                token = t - reach + k
                z += taps[k, v] * (x[token, c:] if token >= start else tails[s, t - start + k, c:])
            dz = dy[t, c:] * silu_slope(z, sigmoid(z)) if silu else dy[t, c:]
            dbiases[s, c:] += dz
            dx[t, c:] = 0
            for k in range(reach + 1):
                token = t - reach + k
                if token >= start:
                    dweights[s, k, c:] += dz * x[token, c:]
                    dx[token, c:] += dz * taps[k, v]
                else:
                    dweights[s, k, c:] += dz * tails[s, t - start + k, c:]
                    dtails[s, t - start + k, c:] += dz * taps[k, v]


def advance(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, y: Tensor, tails: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor | None, reverse_block: int,
) -> None:  # fmt: skip
    """Fills y, and moves each sequence's slot of `tails` on by its first `keep` tokens."""
    grid, size = (-(-len(weight) // _WIDTH), len(slots)), weight.shape[1]
    _forward(grid, x, weight, bias, silu, y, tails, cu_seqlens, slots, keep, reverse_block, size)


def _gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor, cu_seqlens: Tensor, silu: bool,
    dy: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    count, (channels, size) = len(tail), weight.shape
    dx, dtail = x.new_empty(x.shape), x.new_zeros(tail.shape)
    dweights, dbiases = x.new_zeros(count, size, channels), x.new_zeros(count, channels)
    grid = -(-channels // _WIDTH), count
    _backward(grid, x, weight, bias, silu, tail, cu_seqlens, dy, dx, dweights, dbiases, dtail, size)
    return dx, dweights.sum(0).T.contiguous(), dbiases.sum(0), dtail


@differentiable(_gradients)
def cpu_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor, cu_seqlens: Tensor, silu: bool
) -> Tensor:
    y, slots = x.new_empty(x.shape), torch.arange(len(tail), dtype=torch.int32, device=x.device)
    advance(x, weight, bias, silu, y, tail, cu_seqlens, slots, None, 0)
    return y
