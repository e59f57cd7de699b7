"""The causal convolution in plain torch: all sequences in one row, each after its tail."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import upcast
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
    first = sequences.cu_seqlens[:-1] + torch.arange(count, device=x.device) * reach
    tails = (first[:, None] + torch.arange(reach, device=x.device)).flatten()
    row = x.new_empty(tokens + count * reach, channels)
    row = row.index_copy_(0, window + reach, x).index_copy_(0, tails, tail.flatten(0, 1))
    return F.silu(_depthwise(row[None], weight, bias)[0].index_select(0, window))


def _depthwise(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves (b, L, C) along L, as shifted products summed in at least fp32."""
    wide, length = upcast(rows), rows.shape[1] - weight.shape[1] + 1
    y = wide.new_zeros(()) if bias is None else bias
    for k, tap in enumerate(weight.T.contiguous()):
        y = y + wide[:, k : k + length] * tap
    return y.to(rows.dtype)
