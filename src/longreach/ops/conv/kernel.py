"""The causal convolution in Triton.

A program slides a window of K tokens, held in registers, along one chunk of one sequence, for a
tile of channels. So each input is read once, and boundaries cost nothing inside the loop.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import (
    chunk_capacity,
    dense,
    find_chunk,
    launch,
    sigmoid,
    tile_count,
    token_rows,
)
from longreach.ops.operators import operator

_CHUNK = 64  # tokens of a program
_LANES = 256  # channels of a program
_UNROLL = tl.constexpr(4)  # tokens whose loads are in flight together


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
    LANES: tl.constexpr,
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
    for token in range(first, tl.minimum(first + CHUNK, end), _UNROLL):
        rows = _load_rows(x + c, token, end, inside, STRIDE)
        for i in tl.static_range(_UNROLL):
            window = _slide(window, rows[i], K)
            z = _weighted(window, taps, offset, K)
            tl.store(
                y + tl.cast(token + i, tl.int64) * C + c, z * sigmoid(z), inside & (token + i < end)
            )


@triton.jit(do_not_specialize=["count"])
def _convolve_back(
    x, weight, bias, tail, cu_seqlens, count, dy, dx, dtaps, dtail, DY_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr, C: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr,
    LANES: tl.constexpr,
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
        for token in range(first, last + K - 1, _UNROLL):
            rows = _load_rows(x + c, token, end, inside, STRIDE)
            douts = _load_rows(dy + c, token, end, inside, DY_STRIDE)
            for i in tl.static_range(_UNROLL):
                window = _slide(window, rows[i], K)
                z = _weighted(window, taps, offset, K)
                gate = sigmoid(z)
                dz = douts[i].to(tl.float32) * gate * (1.0 + z * (1.0 - gate))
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
                tl.store(dx + tl.cast(done, tl.int64) * C + c, pending[0], mine)
                if tail is not None:
                    row = sequence.to(tl.int64) * (K - 1) + token + i - start
                    tl.store(dtail + row * C + c, pending[0], inside & (done < start))
    out = dtaps + chunk.to(tl.int64) * ((K + 1) * C) + c
    for k in tl.static_range(K):
        tl.store(out + k * C, dweight[k], inside)
    tl.store(out + K * C, dbias, inside)


def _launch(
    kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None,
    cu_seqlens: Tensor, *rest: object,
) -> None:  # fmt: skip
    x, (channels, size) = token_rows(x), weight.shape
    launch(
        kernel, (chunk_capacity(len(x), cu_seqlens, _CHUNK) * tile_count(channels, _LANES),),
        x, dense(weight), dense(bias), dense(tail), cu_seqlens, len(cu_seqlens) - 1, *rest,
        STRIDE=x.stride(0), C=channels, K=size, CHUNK=_CHUNK, LANES=_LANES,
        num_warps=2, num_stages=1,
    )  # fmt: skip


def _gradient_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None, *_: Tensor
) -> list[Tensor]:
    dweight, dbias = (x.new_empty(t.shape, dtype=torch.float32) for t in (weight, weight[:, 0]))
    dtail = x.new_empty(0) if tail is None else tail.new_empty(tail.shape)
    return [x.new_empty(x.shape), dweight, dbias, dtail]


@operator("causal_conv_backward", _gradient_shapes)
def _gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tail: Tensor | None,
    cu_seqlens: Tensor,
    dy: Tensor,
) -> list[Tensor]:
    dy, dx = token_rows(dy), x.new_empty(x.shape)
    chunks, (channels, size) = chunk_capacity(len(x), cu_seqlens, _CHUNK), weight.shape
    dtaps = x.new_empty(chunks, size + 1, channels, dtype=torch.float32)
    dtail = x.new_empty(0) if tail is None else tail.new_zeros(tail.shape)
    _launch(_convolve_back, x, weight, bias, tail, cu_seqlens, dy, dx, dtaps, dtail, dy.stride(0))
    total = dtaps.sum(0)
    return [dx, total[:-1].T.contiguous(), total[-1].clone(), dtail]


@operator("causal_conv", lambda x, *_: x.new_empty(x.shape), backward=_gradients)
def triton_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None, cu_seqlens: Tensor
) -> Tensor:
    y = x.new_empty(x.shape)
    _launch(_convolve, x, weight, bias, tail, cu_seqlens, y)
    return y
