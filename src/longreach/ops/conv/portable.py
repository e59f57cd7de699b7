"""The causal convolution as one depthwise convolution over all sequences, tails between them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import precise
from longreach.state.step import Sequences


def portable_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor, sequences: Sequences
) -> Tensor:
    (tokens, channels), (count, reach, _) = x.shape, tail.shape
    if tokens == 0:
        return x
    tail = tail.to(x.dtype)
    if sequences.uniform:
        rows = torch.cat([tail, x.unflatten(0, (count, -1))], dim=1)
        return F.silu(_depthwise(rows, weight, bias).flatten(0, 1))
    owner, _ = sequences.locate(tokens)
    window = torch.arange(tokens, device=x.device) + owner * reach
    first = sequences.bounds[:-1] + torch.arange(count, device=x.device) * reach
    tails = (first[:, None] + torch.arange(reach, device=x.device)).flatten()
    row = x.new_empty(tokens + count * reach, channels)
    row = row.index_copy_(0, window + reach, x).index_copy_(0, tails, tail.flatten(0, 1))
    return F.silu(_depthwise(row[None], weight, bias)[0].index_select(0, window))


def _depthwise(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _Depthwise.apply(rows, weight.to(rows.dtype))
    return y if bias is None else y + bias.to(y.dtype)


class _Depthwise(torch.autograd.Function):
    """Convolves (b, L, C) along L as a few shifted products, since the backward pass of torch's
    depthwise convolution is slow on a CPU."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        taps = weight.T.contiguous()
        ctx.save_for_backward(rows, taps)
        length = rows.shape[1] - len(taps) + 1
        y = precise(rows[:, :length]) * taps[0]
        for k in range(1, len(taps)):
            y.addcmul_(rows[:, k : k + length], taps[k])
        return y.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (rows, taps), dy = ctx.saved_tensors, precise(gradients[0])
        drows, dtaps = dy.new_zeros(rows.shape), []
        for k, tap in enumerate(taps):
            drows[:, k : k + dy.shape[1]].addcmul_(dy, tap)
            dtaps.append((dy * rows[:, k : k + dy.shape[1]]).sum((0, 1)))
        return drows, torch.stack(dtaps, dim=1)
