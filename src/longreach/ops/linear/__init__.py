"""Linear maps. The few rows of a decoding step get kernels of their own."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, pick
from longreach.ops.compiled import loops_suit

_WIDEST = 2**15  # The kernel holds whole rows of the weight in registers.
_MOST_ROWS = 64  # Beyond these, arithmetic counts, and cuBLAS is better at it.
_LEAST_WEIGHTS = 2**21  # Fewer would not keep a GPU's memory busy.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b."""
    plain = x.dtype == weight.dtype and x.shape[-1] == weight.shape[1] and weight.is_contiguous()
    if torch.is_grad_enabled() or not plain:
        return F.linear(x, weight, bias)
    width, kernels = x.shape[-1], pick(x) == "triton" and x.dtype == compute_dtype(weight)
    if x.numel() == width:
        if kernels and width <= _WIDEST:
            from longreach.ops.linear.kernel import triton_row_product

            return triton_row_product(x.contiguous(), weight, bias)
        if loops_suit(x, weight, bias):
            from longreach.ops.linear.cpu import cpu_row_product

            return cpu_row_product(x, weight, bias)
    elif kernels and _are_few_rows(x, weight):
        from longreach.ops.linear.kernel_rows import suits, triton_rows_product

        if suits(x):
            return triton_rows_product(x.contiguous(), weight, bias)
    return F.linear(x, weight, bias)


def _are_few_rows(x: Tensor, weight: Tensor) -> bool:
    """Not when compiling: a test of the number of rows would have each graph compiled twice."""
    if torch.compiler.is_compiling() or x.ndim != 2:
        return False
    return 0 < len(x) <= _MOST_ROWS and weight.numel() >= _LEAST_WEIGHTS and x.shape[1] % 16 == 0
