"""The causal convolution, one sequence at a time."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import upcast
from longreach.state.step import Sequences


def reference_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor, sequences: Sequences
) -> Tensor:
    outputs = []
    for before, (start, end) in zip(tail, sequences.spans(), strict=True):
        inputs = upcast(torch.cat([before, x[start:end]]))
        taps = [inputs[k : k + end - start] * tap for k, tap in enumerate(weight.T)]
        outputs.append(torch.stack(taps).sum(0))
    y = torch.cat(outputs)
    return F.silu(y if bias is None else y + bias).to(x.dtype)
