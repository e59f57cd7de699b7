"""The causal convolution as one depthwise convolution over all sequences, tails between them."""

import torch
from torch import Tensor
from torch.nn import functional as F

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
    """Convolve (b, L, C) along L. Channels stay last, which is the layout that CPUs run fast."""
    kernel = weight.to(rows.dtype)[:, None, None]
    bias = None if bias is None else bias.to(rows.dtype)
    if rows.dtype == torch.float64 or rows.shape[1] < 4 * weight.shape[1]:
        y = (rows.unfold(1, weight.shape[1], 1) * kernel[:, 0, 0]).sum(-1)
        return y if bias is None else y + bias
    image = rows[:, None].permute(0, 3, 1, 2)
    return F.conv2d(image, kernel, bias, groups=len(weight)).permute(0, 2, 3, 1)[:, 0]
