"""The fused gather of one-neuron experts, forward and backward.

`_through` holds one token and streams its picked rows, a few at a time: it takes products with one
table's rows and adds up the other's. The backward pass is the same walk with the tables swapped.
Rows are read in the table's own type, so under autocast a table is never cast.

`_spread` forms a table's gradient from the picks sorted by expert, with no atomics, so a seeded run
repeats bit for bit. Neighbouring experts own neighbouring picks, and a program sums theirs as one
product with a banded matrix of weights. That serves two picks an expert as well as thousands.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.grouped import group
from longreach.ops.kernel_launch import await_inputs, launch
from longreach.ops.kernel_parts import padded

_ROWS = 4
_CHANNELS_PER_WARP = 256
# Experts, picks, channels and warps of a `_spread` program.
_SPARSE_TILE = (32, 32, 256, 4)
_DENSE_TILE = (16, 64, 128, 4)
_DENSE_PICKS = 32


@triton.jit
def _activate(z, GELU: tl.constexpr):
    """The activation and its slope. Both activations are z times a distribution function."""
    if GELU:
        below = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * z * z)
    else:
        below = tl.sigmoid(z)
        density = below * (1 - below)
    return z * below, below + z * density


@triton.jit
def _through(
    x, probed, summed, picks, weights, dots, out, grad_weights, probed_shares, summed_shares,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, GELU: tl.constexpr,
    BACKWARD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Forward, this writes `dots`. Backward, x is the output's gradient, and it writes what each
    pick adds to the gradient of either table's row."""
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    own = tl.load(x + token * WIDTH + channel, channel < WIDTH, 0).to(tl.float32)
    total = tl.zeros_like(own)
    for first in range(0, K, ROWS):
        k = first + tl.arange(0, ROWS)[:, None]
        entry, real = token * K + k, k < K
        rows = tl.load(picks + entry, real, 0) * WIDTH + channel
        probes, terms = (
            tl.load(probed + rows, channel < WIDTH, 0),
            tl.load(summed + rows, channel < WIDTH, 0),
        )
        dot = tl.sum(own * probes.to(tl.float32), 1, keep_dims=True)
        weight = tl.load(weights + entry, real, 0)
        if BACKWARD:
            value, slope = _activate(tl.load(dots + entry, real, 0), GELU)
            share = dot * weight * slope
            tl.store(grad_weights + entry, dot * value, real)
            tl.store(probed_shares + entry, weight * value, real)
            tl.store(summed_shares + entry, share, real)
        else:
            share = weight * _activate(dot, GELU)[0]
            tl.store(dots + entry, dot, real)
        total += tl.sum(share * terms.to(tl.float32), 0, keep_dims=True)
    tl.store(out + token * WIDTH + channel, total, channel < WIDTH)


@triton.jit(do_not_specialize=["experts"])
def _spread(
    x, shares, order, bounds, out, experts,
    K: tl.constexpr, WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    expert = tl.program_id(0).to(tl.int64) * EXPERTS + tl.arange(0, EXPERTS)[:, None]
    # Channels are the slower axis of the grid, so that their strip of x stays in the L2 cache.
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    starts = tl.load(bounds + tl.minimum(expert, experts))
    ends = tl.load(bounds + tl.minimum(expert + 1, experts))
    last = tl.max(ends)
    total = tl.zeros((EXPERTS, CHANNELS), tl.float32)
    for first in range(tl.min(starts), last, PICKS):
        place = first + tl.arange(0, PICKS)
        entry = tl.load(order + place, place < last, 0)
        rows = tl.load(x + entry[:, None] // K * WIDTH + channel, channel < WIDTH, 0)
        owned = (starts <= place[None, :]) & (place[None, :] < ends)
        band = tl.where(owned, tl.load(shares + entry)[None, :], 0).to(rows.dtype)
        total = tl.dot(band, rows, total, input_precision="tf32x3")
    tl.store(out + expert * WIDTH + channel, total, (expert < experts) & (channel < WIDTH))


def _walk(*tensors: Tensor, gelu: bool, backward: bool) -> None:
    (tokens, width), k = tensors[0].shape, tensors[3].shape[1]
    warps = min(16, triton.next_power_of_2(triton.cdiv(width, _CHANNELS_PER_WARP)))
    launch(
        _through, (tokens,), *(t.contiguous() for t in tensors),
        K=k, WIDTH=width, ROWS=_ROWS, GELU=gelu, BACKWARD=backward, num_warps=warps,
    )  # fmt: skip


def _table_gradient(
    table: Tensor, x: Tensor, shares: Tensor, order: Tensor, bounds: Tensor
) -> Tensor:
    (experts, width), out = table.shape, table.new_empty(table.shape)
    dense = len(order) > _DENSE_PICKS * experts or x.itemsize > 2
    some, picks, channels, warps = _DENSE_TILE if dense else _SPARSE_TILE
    channels = min(channels, padded(width))
    launch(
        _spread, (triton.cdiv(experts, some), triton.cdiv(width, channels)),
        x.contiguous(), shares, order, bounds, out, experts, K=shares.shape[1], WIDTH=width,
        EXPERTS=some, PICKS=picks, CHANNELS=channels, num_warps=warps,
    )  # fmt: skip
    return out


@torch.library.custom_op("longreach::mix_experts", mutates_args=())
def fused_mix(
    x: Tensor, down: Tensor, up: Tensor, picks: Tensor, weights: Tensor, gelu: bool
) -> tuple[Tensor, Tensor]:
    """The output, and each pick's x · U for the backward pass."""
    out, dots = x.new_empty(x.shape), x.new_empty(picks.shape, dtype=torch.float32)
    _walk(x, down, up, picks, weights, dots, out, dots, dots, dots, gelu=gelu, backward=False)
    return out, dots


@torch.library.custom_op("longreach::mix_experts_backward", mutates_args=())
def _gradients(
    grad: Tensor, dots: Tensor, x: Tensor, down: Tensor, up: Tensor, picks: Tensor,
    weights: Tensor, gelu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    grad_x, grad_weights = x.new_empty(x.shape), weights.new_empty(weights.shape)
    up_shares, down_shares = torch.empty_like(dots), torch.empty_like(dots)
    _walk(
        grad, up, down, picks, weights, dots, grad_x, grad_weights, up_shares, down_shares,
        gelu=gelu, backward=True,
    )  # fmt: skip
    by_expert = group(picks, len(down))
    grad_down = _table_gradient(down, x, down_shares, *by_expert)
    return grad_x, grad_down, _table_gradient(up, grad, up_shares, *by_expert), grad_weights


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:-1])
    ctx.mark_non_differentiable(output[1])
    ctx.gelu = inputs[-1]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_down, grad_up, grad_weights = _gradients(grad, *ctx.saved_tensors, ctx.gelu)
    return grad_x, grad_down, grad_up, None, grad_weights, None


fused_mix.register_fake(
    lambda x, down, up, picks, *_: (
        x.new_empty(x.shape),
        x.new_empty(picks.shape, dtype=torch.float32),
    )
)
_gradients.register_fake(
    lambda grad, dots, x, down, up, picks, weights, gelu: tuple(
        t.new_empty(t.shape) for t in (x, down, up, weights)
    )
)
fused_mix.register_autograd(_backward, setup_context=_save)
