"""The linear maps that layers use."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longreach.ops.linear import linear

_ALIGNMENT = 8  # 16 bytes in half precision.


class Linear(nn.Linear):
    """`nn.Linear`, faster on the few rows of a decoding step."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class AlignedLinear(Linear):
    """For an awkward number of outputs, such as a scan's channels and one Δ for each head.

    A GPU's fast matrix kernels need aligned rows. So training there multiplies by a weight padded
    with zeros, and returns a view of the real columns.
    """

    def forward(self, input: Tensor) -> Tensor:
        padding = -self.out_features % _ALIGNMENT
        if not (padding and input.is_cuda and torch.is_grad_enabled()):
            return super().forward(input)
        weight = F.pad(self.weight, (0, 0, 0, padding))
        bias = None if self.bias is None else F.pad(self.bias, (0, padding))
        return F.linear(input, weight, bias)[..., : self.out_features]
