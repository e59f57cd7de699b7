"""Linear maps. A single row, as in decoding one sequence, gets a kernel of its own."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, pick
from longreach.ops.compiled import loops_suit, run

_WIDEST = 2**15  # The kernel holds whole rows of the weight in registers.
_LEAST_STREAMED = 2**16  # For fewer weights, calling a loop costs more than it saves.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b."""
    one_row = not torch.is_grad_enabled() and x.numel() == x.shape[-1] == weight.shape[1]
    if not (one_row and x.dtype == weight.dtype and weight.is_contiguous()):
        return F.linear(x, weight, bias)
    if pick(x) == "triton" and x.dtype == compute_dtype(weight) and x.numel() <= _WIDEST:
        from longreach.ops.linear.kernel import triton_row_product

        return triton_row_product(x.contiguous(), weight, bias)
    if weight.numel() >= _LEAST_STREAMED and loops_suit(x):
        from longreach.ops.linear import loops

        out = x.new_empty(*x.shape[:-1], weight.shape[0])
        run(loops.row_product, x.reshape(-1), weight, out.view(-1))
        return out if bias is None else out.add_(bias)
    return F.linear(x, weight, bias)
