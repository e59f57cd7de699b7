"""A linear map that learns on a GPU, with fewer passes over memory than autograd's.

Under autocast, the product writes the weight's gradient in fp32, not in half precision for another
kernel to widen. And if the input has a second reader, the product that finds the input's gradient
adds to that reader's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, fuses_by_hand


def suits(x: Tensor, weight: Tensor) -> bool:
    learning = torch.is_grad_enabled() and x.is_cuda and fuses_by_hand(x)
    return learning and x.ndim == 2 and x.dtype == compute_dtype(weight)


def weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    if dy.is_cuda and dtype == torch.float32 != dy.dtype:
        return torch.mm(dy.T, x, out_dtype=dtype)
    return dy.T @ x


class Product(torch.autograd.Function):
    """x Wᵀ + b. If `shared`, also x for a second reader, whose gradient is then overwritten."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shared: bool) -> Any:
        narrow = weight.to(x.dtype)
        ctx.save_for_backward(x if weight.requires_grad else None, narrow)
        ctx.dtype = weight.dtype
        y = F.linear(x, narrow, bias)
        return (y, x) if shared else y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, dx: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        if needed[0]:
            dx = dy @ weight if dx is None else dx.addmm_(dy, weight)
        dweight = weight_gradient(dy, x, ctx.dtype) if needed[1] else None
        return dx, dweight, dy.sum(0) if needed[2] else None, None
