"""Linear maps. A single row, as in decoding one sequence, gets a kernel of its own."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, pick
from longreach.ops.compiled import loops_suit

_WIDEST = 2**15  # The kernel holds whole rows of the weight in registers.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b."""
    one_row = not torch.is_grad_enabled() and x.numel() == x.shape[-1] == weight.shape[1]
    if not (one_row and x.dtype == weight.dtype and weight.is_contiguous()):
        return F.linear(x, weight, bias)
    if pick(x) == "triton" and x.dtype == compute_dtype(weight) and x.numel() <= _WIDEST:
        from longreach.ops.linear.kernel import triton_row_product

        return triton_row_product(x.contiguous(), weight, bias)
    if loops_suit(x, weight, bias):
        from longreach.ops.linear.cpu import cpu_row_product

        return cpu_row_product(x, weight, bias)
    return F.linear(x, weight, bias)
