"""The causal convolution in Triton: for any length with its gradients, and as a cached step.

For any length, a program slides a window of K tokens, held in registers, along one chunk of one
sequence, for a tile of channels. So each input is read once, and boundaries cost nothing.

A cached step works in place on the slots' tails. Tokens stay in their order in both directions: the
forward taps reach back into the tail, and the reverse ones ahead, as far as the end of the block.
Like the scans' cached kernels, it reads the slots and the step's layout before it waits for its
inputs. That is safe because a block's norm always runs between it and whatever wrote those.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import (
    await_inputs,
    chunk_capacity,
    dense,
    launch,
    sum_rows,
    tile_count,
    token_rows,
)
from longreach.ops.gpu.kernel_parts import (
    LAYOUT,
    find_chunk,
    load_float,
    of_direction,
    sequence_layout,
    sigmoid,
)
from longreach.ops.operators import operator
from longreach.ops.split.kernel import destination

_CHUNK = 64  # tokens of a program
_LANES = 256  # channels of a program
_UNROLL = tl.constexpr(4)  # tokens whose loads are in flight together
_STEP_LANES = {1: 128, 16: 64, 32: 32, 64: 32}  # of a cached step, for each tile of tokens


@triton.jit
def _taps(weight, bias, c, inside, K: tl.constexpr):
    """The K weights and the bias of the channels c."""
    taps = ()
    for k in tl.static_range(K):
        taps += (tl.load(weight + c * K + k, inside, 0.0).to(tl.float32),)
    offset = tl.zeros(c.shape, tl.float32)
    if bias is not None:
        offset = tl.load(bias + c, inside, 0.0).to(tl.float32)
    return taps, offset


@triton.jit
def _window_before(
    x, tail, sequence, start, first, inside, STRIDE: tl.constexpr, C: tl.constexpr, K: tl.constexpr
):
    """The K − 1 inputs before token `first`, after one placeholder."""
    window = (tl.zeros(inside.shape, tl.float32),)
    for k in tl.static_range(K - 1):
        token = first - (K - 1) + k
        value = tl.load(x + token.to(tl.int64) * STRIDE, inside & (token >= start), 0.0)
        value = value.to(tl.float32)
        if tail is not None:
            row = sequence.to(tl.int64) * (K - 1) + k
            value += tl.load(tail + row * C, inside & (token < start), 0.0).to(tl.float32)
        window += (value,)
    return window


@triton.jit
def _load_rows(base, token, end, inside, STRIDE: tl.constexpr):
    rows = ()
    for i in tl.static_range(_UNROLL):
        rows += (
            tl.load(base + tl.cast(token + i, tl.int64) * STRIDE, inside & (token + i < end), 0.0),
        )
    return rows


@triton.jit
def _slide(window, value, K: tl.constexpr):
    """Drop the oldest entry, and add `value`."""
    moved = ()
    for k in tl.static_range(1, K):
        moved += (window[k],)
    return moved + (value.to(tl.float32),)


@triton.jit
def _weighted(window, taps, total, K: tl.constexpr):
    for k in tl.static_range(K):
        total += window[k] * taps[k]
    return total


@triton.jit(do_not_specialize=["count"])
def _convolve(
    x, weight, bias, tail, cu_seqlens, count, y,
    STRIDE: tl.constexpr, C: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr,
    LANES: tl.constexpr, SILU: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    tiles: tl.constexpr = (C + LANES - 1) // LANES
    sequence, start, end, first = find_chunk(cu_seqlens, count, tl.program_id(0) // tiles, CHUNK)
    if first >= end:
        return
    c = tl.program_id(0) % tiles * LANES + tl.arange(0, LANES)
    inside = c < C
    taps, offset = _taps(weight, bias, c, inside, K)
    window = _window_before(
        x + c, None if tail is None else tail + c, sequence, start, first, inside, STRIDE, C, K
    )
    for token in tl.range(first, tl.minimum(first + CHUNK, end), _UNROLL, num_stages=STAGES):
        rows = _load_rows(x + c, token, end, inside, STRIDE)
        for i in tl.static_range(_UNROLL):
            window = _slide(window, rows[i], K)
            z = _weighted(window, taps, offset, K)
            if SILU:
                z *= sigmoid(z)
            tl.store(y + tl.cast(token + i, tl.int64) * C + c, z, inside & (token + i < end))


@triton.jit(do_not_specialize=["count"])
def _convolve_back(
    x, weight, bias, tail, cu_seqlens, count, dy, dx, dtaps, dtail,
    DY_STRIDE: tl.constexpr, DX_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr, C: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr,
    LANES: tl.constexpr, SILU: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Runs K − 1 tokens past the chunk, since an input's gradient is whole only that much later.

    `pending` holds the gradients of the window's inputs so far. Those of the weights and the bias
    come per chunk, for the caller to sum.
    """
    tiles: tl.constexpr = (C + LANES - 1) // LANES
    chunk = tl.program_id(0) // tiles
    sequence, start, end, first = find_chunk(cu_seqlens, count, chunk, CHUNK)
    c = tl.program_id(0) % tiles * LANES + tl.arange(0, LANES)
    inside = c < C
    zero = tl.zeros([LANES], tl.float32)
    dweight, pending, dbias = (zero,) * K, (zero,) * K, zero
    if first < end:
        last = tl.minimum(first + CHUNK, end)
        taps, offset = _taps(weight, bias, c, inside, K)
        window = _window_before(
            x + c, None if tail is None else tail + c, sequence, start, first, inside, STRIDE, C, K
        )
        for token in tl.range(first, last + K - 1, _UNROLL, num_stages=STAGES):
            rows = _load_rows(x + c, token, end, inside, STRIDE)
            douts = _load_rows(dy + c, token, end, inside, DY_STRIDE)
            for i in tl.static_range(_UNROLL):
                window = _slide(window, rows[i], K)
                dz = douts[i].to(tl.float32)
                if SILU:
                    z = _weighted(window, taps, offset, K)
                    gate = sigmoid(z)
                    dz = dz * gate * (1.0 + z * (1.0 - gate))
                counted = tl.where(token + i < last, dz, 0.0)
                dbias += counted
                pending = _slide(pending, zero, K)
                summed, spread = (), ()
                for k in tl.static_range(K):
                    summed += (dweight[k] + counted * window[k],)
                    spread += (pending[k] + dz * taps[k],)
                dweight, pending = summed, spread
                done = token + i - (K - 1)
                mine = inside & (done >= first) & (done < last)
                tl.store(dx + tl.cast(done, tl.int64) * DX_STRIDE + c, pending[0], mine)
                if tail is not None:
                    row = sequence.to(tl.int64) * (K - 1) + token + i - start
                    tl.store(dtail + row * C + c, pending[0], inside & (done < start))
    dtaps += chunk.to(tl.int64) * ((K + 1) * C)
    for k in tl.static_range(K):
        tl.store(dtaps + k * C + c, dweight[k], inside)
    tl.store(dtaps + K * C + c, dbias, inside)


def _launch(
    kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None,
    cu_seqlens: Tensor, silu: bool, *rest: object,
) -> None:  # fmt: skip
    x, (channels, size) = token_rows(x), weight.shape
    launch(
        kernel, (chunk_capacity(x.shape[0], cu_seqlens, _CHUNK) * tile_count(channels, _LANES),),
        x, dense(weight), dense(bias), dense(tail), cu_seqlens, cu_seqlens.shape[0] - 1, *rest,
        STRIDE=x.stride(0), C=channels, K=size, CHUNK=_CHUNK, LANES=_LANES, SILU=silu,
        STAGES=3 if tail is None and x.dtype == torch.bfloat16 else 1,  # tuned for training
        num_warps=2, num_stages=1,
    )  # fmt: skip


def _gradient_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None, *_: object
) -> list[Tensor]:
    dweight, dbias = (x.new_empty(t.shape, dtype=torch.float32) for t in (weight, weight[:, 0]))
    dtail = x.new_empty(0) if tail is None else tail.new_empty(tail.shape)
    return [x.new_empty(x.shape), dweight, dbias, dtail]


@operator("causal_conv_backward", _gradient_shapes)
def _gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None, cu_seqlens: Tensor,
    silu: bool, dy: Tensor,
) -> list[Tensor]:  # fmt: skip
    dy, dx = token_rows(dy), destination(x)()
    chunks, (channels, size) = chunk_capacity(x.shape[0], cu_seqlens, _CHUNK), weight.shape
    dtaps = x.new_empty(chunks, size + 1, channels, dtype=torch.float32)
    dtail = x.new_empty(0) if tail is None else tail.new_zeros(tail.shape)
    gradients = dy, dx, dtaps, dtail, dy.stride(0), dx.stride(0)
    _launch(_convolve_back, x, weight, bias, tail, cu_seqlens, silu, *gradients)
    total = sum_rows(dtaps)
    return [dx, total[:-1].T.contiguous(), total[-1], dtail]


@operator("causal_conv", lambda x, *_: x.new_empty(x.shape), backward=_gradients)
def triton_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None, cu_seqlens: Tensor,
    silu: bool,
) -> Tensor:  # fmt: skip
    y = x.new_empty(x.shape)
    _launch(_convolve, x, weight, bias, tail, cu_seqlens, silu, y)
    return y


def token_tile(longest: int) -> int:
    return next(tokens for tokens in _STEP_LANES if longest <= tokens)


@triton.jit
def tail_taps(tail, weight, t, channels, live, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """What the inputs before the step add to the convolution at its token t."""
    total = 0.0
    for k in tl.static_range(TAPS - 1):
        before = load_float(tail + (t + k) * WIDTH + channels, live & (t + k < TAPS - 1))
        total += before * load_float(weight + channels * TAPS + k, live)
    return total


@triton.jit
def advance_tail(x, stride, tail, kept, channels, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """Shift `kept` rows of x into a tail. No other program may be using these (1, C) channels."""
    rows = tl.arange(0, triton.next_power_of_2(TAPS - 1))[:, None]
    live = (rows < TAPS - 1) & (channels < WIDTH)
    token = rows + kept - (TAPS - 1)
    old = tl.load(tail + (rows + kept) * WIDTH + channels, live & (token < 0))
    new = tl.load(x + token * stride + channels, live & (token >= 0))
    tl.debug_barrier()  # Every thread has read the tail before any writes it.
    tl.store(tail + rows * WIDTH + channels, tl.where(token < 0, old, new.to(old.dtype)), live)


@triton.jit(do_not_specialize=LAYOUT)
def convolve_step(
    x, out, weights, biases, tails, cu_seqlens, slots, keep, stride, direction_stride,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr, SILU: tl.constexpr,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one sequence's tokens, for some channels of one direction."""
    direction = tl.program_id(2)
    reverse = direction == 1
    start, count, slot, kept = sequence_layout(cu_seqlens, slots, keep, tl.program_id(1))
    t = tl.arange(0, TOKENS)[:, None]
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    live = channels < WIDTH
    weight, tail = of_direction(weights, reverse), tails + slot * (TAPS - 1) * WIDTH
    total = tail_taps(tail, weight, t, channels, live & (direction == 0), WIDTH, TAPS)
    if biases is not None:
        total += load_float(of_direction(biases, reverse) + channels, live)

    await_inputs(OVERLAP, HOLD=True)  # The scan that follows reads the projection early.
    x += start * stride + direction * direction_stride
    end = tl.minimum(count, (t // BLOCK + 1) * BLOCK)
    for k in tl.static_range(TAPS):
        token = t + tl.where(reverse, TAPS - 1 - k, k + 1 - TAPS)
        tap = load_float(x + token * stride + channels, live & (token >= 0) & (token < end))
        total += tap * load_float(weight + channels * TAPS + k, live)
    out += ((start + t) * len(weights) + direction) * WIDTH
    if SILU:
        total *= sigmoid(total)
    tl.store(out + channels, total, live & (t < count))
    if (direction == 0) & (kept > 0):
        advance_tail(x, stride, tail, kept, channels, WIDTH, TAPS)


@operator("convolve_step", lambda x, *_: x.new_empty(x.shape), mutates=("tails",))
def triton_step(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], silu: bool, tails: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int, longest: int,
) -> Tensor:  # fmt: skip
    (width, taps), tokens = weights[0].shape, token_tile(longest)
    out, channels = x.new_empty(x.shape), _STEP_LANES[tokens]
    launch(
        convolve_step, (tile_count(width, channels), len(slots), len(weights)),
        x, out, tuple(weights), tuple(biases) or None, tails, cu_seqlens, slots, keep,
        *x.stride()[:2], WIDTH=width, TAPS=taps, BLOCK=block_size, TOKENS=tokens, CHANNELS=channels,
        SILU=silu,
    )  # fmt: skip
    return out
