"""Linear maps. A single row, as in decoding one sequence, gets a kernel of its own."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, pick

_WIDEST = 2**15  # The kernel holds whole rows of the weight in registers.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b."""
    if (
        not torch.is_grad_enabled()
        and x.numel() == weight.shape[1] <= _WIDEST
        and pick(x) == "triton"
        and x.dtype == weight.dtype == compute_dtype(weight)
        and weight.is_contiguous()
    ):
        from longreach.ops.linear.kernel import row_product

        return row_product(x.contiguous(), weight, bias)
    return F.linear(x, weight, bias)
