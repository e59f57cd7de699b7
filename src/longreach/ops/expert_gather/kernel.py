"""The fused gather of one-neuron experts, forward and backward.

`_through` holds one token and streams its picked rows, a few at a time: it takes products with one
table's rows and adds up the other's. The backward pass is the same walk with the tables swapped.
Its time is that of reading the rows, so under autocast a table is cast if they are read often.

`_spread` forms a table's gradient from the picks sorted by expert, with no atomics, so a seeded run
repeats bit for bit. Neighbouring experts own neighbouring picks, and a program sums theirs as one
product with a banded matrix of weights. That serves two picks an expert as well as thousands.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, padded, tile_count
from longreach.ops.grouped import group
from longreach.ops.operators import operator

# Rows in flight and a warp's channels. Once tokens fill the card, fewer warps share a row's sum.
_FEW_TOKENS_TILE, _MANY_TOKENS_TILE = (4, 256), (2, 1024)
_MANY_TOKENS = 4096
_READS_TO_CAST = 8  # of the mean row
# Experts, picks, channels and warps of a `_spread` program. With few picks an expert, a program
# mostly waits for a chain of three loads, so it is small, and many wait together.
_SPARSE_TILE = (16, 16, 256, 2)
_DENSE_TILE = (16, 128, 128, 4)
_WIDE_TILE = (16, 64, 128, 4)  # for fp32, whose rows take twice the shared memory
_DENSE_PICKS = 32  # the mean picks of an expert above which it gets the dense tile


@triton.jit
def activate(z, GELU: tl.constexpr):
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
    x, probed, summed, picks, weights, dots, out, gradients,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, GELU: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """The forward pass writes `dots`. In the backward pass, x is the output's gradient.

    A pick then writes three `gradients`: its weight's, and its factor in either table's gradient.
    """
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    own = tl.load(x + token * WIDTH + channel, channel < WIDTH, 0).to(tl.float32)
    total = tl.zeros_like(own)
    for first in range(0, K, ROWS):
        k = first + tl.arange(0, ROWS)[:, None]
        entry, real = token * K + k, k < K
        rows = tl.load(picks + entry, real, 0) * WIDTH + channel
        probes = tl.load(probed + rows, channel < WIDTH, 0)
        terms = tl.load(summed + rows, channel < WIDTH, 0)
        dot = tl.sum(own * probes.to(tl.float32), 1, keep_dims=True)
        weight = tl.load(weights + entry, real, 0)
        if gradients is not None:
            dweights, probed_shares, summed_shares = gradients
            value, slope = activate(tl.load(dots + entry, real, 0), GELU)
            share = dot * weight * slope
            tl.store(dweights + entry, dot * value, real)
            tl.store(probed_shares + entry, weight * value, real)
            tl.store(summed_shares + entry, share, real)
        else:
            share = weight * activate(dot, GELU)[0]
            tl.store(dots + entry, dot, real)
        total += tl.sum(share * terms.to(tl.float32), 0, keep_dims=True)
    tl.store(out + token * WIDTH + channel, total, channel < WIDTH)


@triton.jit
def _first_pick(offsets, expert, experts):
    """Places among the picks fit 32 bits, since torch sorts no longer vector."""
    return tl.load(offsets + tl.minimum(expert, experts)).to(tl.int32)


@triton.jit(do_not_specialize=["experts"])
def _spread(
    x, shares, order, offsets, out, experts,
    K: tl.constexpr, WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    low = tl.program_id(0) * EXPERTS
    expert = low + tl.arange(0, EXPERTS)[:, None]
    # Channels are the slower axis of the grid, so that their strip of x stays in the L2 cache.
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    starts, ends = _first_pick(offsets, expert, experts), _first_pick(offsets, expert + 1, experts)
    last = _first_pick(offsets, low + EXPERTS, experts)
    total = tl.zeros((EXPERTS, CHANNELS), tl.float32)
    for first in range(_first_pick(offsets, low, experts), last, PICKS):
        place = first + tl.arange(0, PICKS)
        entry = tl.load(order + place, place < last, 0).to(tl.int32)
        token = (entry // K).to(tl.int64)[:, None]
        rows = tl.load(x + token * WIDTH + channel, (place < last)[:, None] & (channel < WIDTH), 0)
        owned = (starts <= place[None, :]) & (place[None, :] < ends)
        band = tl.where(owned, tl.load(shares + entry)[None, :], 0).to(rows.dtype)
        total = tl.dot(band, rows, total, input_precision="tf32x3")
    out += expert.to(tl.int64) * WIDTH + channel
    tl.store(out, total, (expert < experts) & (channel < WIDTH), eviction_policy="evict_first")


def _walk(
    x: Tensor, probed: Tensor, summed: Tensor, picks: Tensor, weights: Tensor, dots: Tensor,
    out: Tensor, gradients: tuple[Tensor, Tensor, Tensor] | None, gelu: bool,
) -> None:  # fmt: skip
    tokens, width = x.shape
    if x.itemsize < probed.itemsize and picks.numel() >= _READS_TO_CAST * len(probed):
        probed, summed = probed.to(x.dtype), summed.to(x.dtype)
    rows, channels = _FEW_TOKENS_TILE if tokens < _MANY_TOKENS else _MANY_TOKENS_TILE
    warps = min(16, padded(tile_count(width, channels), 1))
    launch(
        _through, (tokens,), x.contiguous(), probed.contiguous(), summed.contiguous(),
        picks.contiguous(), weights.contiguous(), dots, out, gradients,
        K=picks.shape[1], WIDTH=width, ROWS=rows, GELU=gelu, num_warps=warps,
    )  # fmt: skip


def _table_gradient(
    table: Tensor, x: Tensor, shares: Tensor, order: Tensor, offsets: Tensor
) -> Tensor:
    (experts, width), out = table.shape, table.new_empty(table.shape)
    tile = _DENSE_TILE if len(order) > _DENSE_PICKS * experts else _SPARSE_TILE
    some, picks, channels, warps = _WIDE_TILE if x.itemsize > 2 else tile
    channels = min(channels, padded(width))
    launch(
        _spread, (tile_count(experts, some), tile_count(width, channels)),
        x.contiguous(), shares, order, offsets, out, experts, K=shares.shape[1], WIDTH=width,
        EXPERTS=some, PICKS=picks, CHANNELS=channels, num_warps=warps,
    )  # fmt: skip
    return out


@operator(
    "mix_experts_backward",
    lambda x, down, up, picks, weights, *_: [t.new_empty(t.shape) for t in (x, down, up, weights)],
)
def _mix_backward(
    x: Tensor, down: Tensor, up: Tensor, picks: Tensor, weights: Tensor, gelu: bool,
    dots: Tensor, dy: Tensor,
) -> list[Tensor]:  # fmt: skip
    dx, dweights = x.new_empty(x.shape), weights.new_empty(weights.shape)
    up_shares, down_shares = torch.empty_like(dots), torch.empty_like(dots)
    _walk(dy, up, down, picks, weights, dots, dx, (dweights, up_shares, down_shares), gelu)
    by_expert = group(picks, len(down))
    ddown = _table_gradient(down, x, down_shares, *by_expert)
    return [dx, ddown, _table_gradient(up, dy, up_shares, *by_expert), dweights]


def _gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    dx, ddown, dup, dweights = _mix_backward(*arguments[:-1])  # The last is for the unused `dots`.
    return dx, ddown, dup, None, dweights


def _outputs(x: Tensor, down: Tensor, up: Tensor, picks: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(picks.shape, dtype=torch.float32)


@operator("mix_experts", _outputs, backward=_gradients, saves=lambda inputs, out: (*inputs, out[1]))
def triton_mix(
    x: Tensor, down: Tensor, up: Tensor, picks: Tensor, weights: Tensor, gelu: bool
) -> tuple[Tensor, Tensor]:
    """The output, and each pick's x · U for the backward pass."""
    out, dots = _outputs(x, down, up, picks)
    _walk(x, down, up, picks, weights, dots, out, None, gelu)
    return out, dots
