"""Low-rank adapters (LoRA), which learn beside a matrix that stays as it is.

    y = W x + b + s B A x        W: (outputs, inputs); A: (rank, inputs); B: (outputs, rank)

B starts at zero, so training starts from the function of W. Merging replaces W by W + s B A.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longreach.layers.linear import AlignedLinear, is_plain
from longreach.ops.backend import compute_dtype, upcast

FACTORS = ("lora_a", "lora_b")


class AdaptedLinear(AlignedLinear):
    """Takes over the weight and bias of `base`, by the same names. A and B have no values yet."""

    def __init__(self, base: nn.Linear, rank: int, scale: float) -> None:
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias, self.scale = base.weight, base.bias, scale
        self.lora_a = nn.Parameter(base.weight.new_empty(rank, self.in_features))
        self.lora_b = nn.Parameter(base.weight.new_empty(self.out_features, rank))

    def forward(self, input: Tensor) -> Tensor:
        update = F.linear(self.scale * F.linear(input, self.lora_a), self.lora_b)
        if compute_dtype(self.weight) == update.dtype:
            return super().forward(input) + update
        output = _Widened.apply(input, self.weight) + update
        return output if self.bias is None else output + self.bias


class _Widened(torch.autograd.Function):
    """x Wᵀ in the type of x, for a frozen W of fewer bits. No wide copy of W is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return F.linear(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0] @ ctx.saved_tensors[0].to(grads[0].dtype), None


def adaptable(network: nn.Module) -> dict[str, nn.Linear]:
    """The linear maps into which an adapter can be merged, by path."""
    modules = network.named_modules()
    return {path: m for path, m in modules if isinstance(m, nn.Linear) and is_plain(m)}


def first_factors(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every adapter's initial values by name."""
    for path, module in network.named_modules():
        if isinstance(module, AdaptedLinear):
            bound = module.in_features**-0.5
            yield f"{path}.lora_a", torch.empty(module.lora_a.shape).uniform_(-bound, bound)
            yield f"{path}.lora_b", torch.zeros(module.lora_b.shape)


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """W + s B A, in at least fp32."""
    wide = upcast(weight)
    return wide.addmm(b.to(wide), a.to(wide), alpha=scale)
