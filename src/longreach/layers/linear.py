"""The linear map that layers use."""

from torch import Tensor, nn

from longreach.ops.linear import linear


class Linear(nn.Linear):
    """`nn.Linear`, faster on the single row of a decoding step."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
