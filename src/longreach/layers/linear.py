"""The linear maps that layers use.

A user may wrap, hook or replace any of them, as LoRA does, so a layer calls its maps and leaves
`.weight` alone. A shortcut on the weight first asks `is_plain`, and a product that no call can
express takes its `matrix`. Code that can multiply by quantised weights takes the `stored_matrix`.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longreach.ops import product
from longreach.ops.linear import linear
from longreach.ops.quantized import Matrix, Quantized, dense, dequantize, quantize
from longreach.ops.split import split

_ALIGNMENT = 8  # 16 bytes in half precision.


class Linear(nn.Linear):
    """`nn.Linear`, faster on the few rows of a decoding step."""

    def forward(self, input: Tensor) -> Tensor:
        if product.suits(input, self.weight):
            return product.Product.apply(input, self.weight, self.bias, False)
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
        return split(F.linear(input, weight, bias), [self.out_features, padding])[0]


class TiedHead(nn.Module):
    """The product with the embedding's table. Not being an `nn.Linear`, it gets no adapter, whose
    merging would change the embedding too."""

    def forward(self, input: Tensor, weight: Matrix) -> Tensor:
        return linear(input, weight)


class QuantizedMatrix(nn.Module):
    """Holds a weight in 8 bits. `weight` is still the matrix in floats, made anew on each use."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        held = quantize(weight, weight.device, weight.dtype)
        self.qweight = nn.Parameter(held.values, requires_grad=False)
        self.scale = nn.Parameter(held.scale, requires_grad=False)

    @property
    def quantized(self) -> Quantized:
        return Quantized(self.qweight, self.scale)

    @property
    def weight(self) -> Tensor:
        return dense(self.quantized)

    def extra_repr(self) -> str:
        return "int8, {} × {}".format(*self.qweight.shape)


class QuantizedLinear(QuantizedMatrix):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__(base.weight)
        self.out_features, self.in_features = base.weight.shape
        self.bias = base.bias

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.quantized, self.bias)


class QuantizedEmbedding(QuantizedMatrix):
    def __init__(self, base: nn.Embedding) -> None:
        super().__init__(base.weight)
        self.num_embeddings, self.embedding_dim = base.weight.shape

    def forward(self, input: Tensor) -> Tensor:
        ids = input.flatten().contiguous()
        rows = dequantize(self.qweight, self.scale, ids, self.scale.dtype)
        return rows.view(*input.shape, self.embedding_dim)


_PLAIN = (nn.Linear, Linear, AlignedLinear, TiedHead, QuantizedLinear)


def is_plain(module: nn.Module) -> bool:
    """Whether a call of `module` is the product with its weight, plus its bias, and no more."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) in _PLAIN and not hooked and "forward" not in vars(module)


def beside(module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """module(x), and x for one kernel that reads it too. Their gradients add without a pass."""
    if isinstance(module, Linear) and is_plain(module) and product.suits(x, module.weight):
        return product.Product.apply(x, module.weight, module.bias, True)
    return module(x), x


def matrix(module: nn.Module, like: Tensor) -> Tensor:
    """The weight (outputs, inputs) of the map without bias that `module` applies to rows `like`."""
    if is_plain(module):
        return cast(Tensor, module.weight)
    return module(torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)).T.contiguous()


def stored_matrix(module: nn.Module, like: Tensor) -> Matrix:
    """The `matrix`, left in 8 bits if it is held so."""
    if isinstance(module, QuantizedLinear) and is_plain(module):
        return module.quantized
    return matrix(module, like)
