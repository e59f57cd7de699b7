"""Linear maps. The few rows of a decoding step get kernels of their own.

More rows are worth a library's product. Quantised weights are widened for it, a piece at a time.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype, pick
from longreach.ops.compiled import loops_suit
from longreach.ops.quantized import Matrix, Quantized, dequantize, inference

_WIDEST = 2**15  # The kernel holds whole rows of the weight in registers.
_MOST_ROWS = 64  # Beyond these, arithmetic counts, and cuBLAS is better at it.
_LEAST_WEIGHTS = 2**21  # Fewer would not keep a GPU's memory busy.
_MOST_CPU_ROWS, _MOST_INT8_CPU_ROWS = 16, 32
_WIDENED = {"cuda": 2**26, "cpu": 2**21}  # The weights in a piece.


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b."""
    if isinstance(weight, Quantized):
        rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(weight.scale))
        y = _int8_linear(rows, weight.values, weight.scale, bias)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])
    plain = x.dtype == weight.dtype and x.shape[-1] == weight.shape[1] and weight.is_contiguous()
    if torch.is_grad_enabled() or not plain:
        return F.linear(x, weight, bias)
    width, kernels = x.shape[-1], pick(x) == "triton" and x.dtype == compute_dtype(weight)
    if kernels and x.numel() == width <= _WIDEST:
        from longreach.ops.linear.kernel import triton_row_product

        return triton_row_product(x.contiguous(), weight, bias)
    if kernels and x.numel() != width and _are_few_rows(x, weight):
        from longreach.ops.linear.kernel_rows import suits, triton_rows_product

        if suits(x):
            return triton_rows_product(x.contiguous(), weight, bias)
    if loops_suit(x, weight, bias) and 0 < x.numel() <= _MOST_CPU_ROWS * width:
        from longreach.ops.linear.cpu import cpu_product

        return cpu_product(x, weight, None, bias)
    return F.linear(x, weight, bias)


def _are_few_rows(x: Tensor, weight: Tensor) -> bool:
    """Not when compiling: a test of the number of rows would have each graph compiled twice."""
    if torch.compiler.is_compiling() or x.ndim != 2:
        return False
    return 0 < len(x) <= _MOST_ROWS and weight.numel() >= _LEAST_WEIGHTS and x.shape[1] % 16 == 0


@inference("int8_linear", lambda x, values, scale, bias: x.new_empty(x.shape[0], values.shape[0]))
def _int8_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    (count, width), height = x.shape, len(values)
    if width != values.shape[1]:  # The kernels would read past the end of one.
        raise RuntimeError(f"rows of {width} cannot multiply a matrix of {values.shape[1]} inputs")
    if count == 0:
        return x.new_empty(0, height)
    if pick(x) == "triton":
        from longreach.ops.linear import kernel_int8

        x = x.contiguous()
        if count == 1 and width <= _WIDEST:
            return kernel_int8.triton_row_product(x, values, scale, bias)
        if kernel_int8.suits(x, values):
            return kernel_int8.triton_rows_product(x, values, scale, bias)
    few_on_cpu = x.is_cpu and count <= _MOST_INT8_CPU_ROWS
    if few_on_cpu and x.dtype == torch.float16:  # The loops lack that type.
        wide = None if bias is None else bias.float()
        return _int8_linear(x.float(), values, scale.float(), wide).half()
    if few_on_cpu and loops_suit(x, scale, bias):
        from longreach.ops.linear.cpu import cpu_product

        return cpu_product(x, values, scale, bias)
    y, size = x.new_empty(count, height), _WIDENED["cpu" if x.is_cpu else "cuda"] // width
    size = max(1, size // 64) * 64
    for first in range(0, height, size):
        rows = slice(first, first + size)
        piece = dequantize(values[rows], scale[rows], None, x.dtype).T
        if bias is None:
            torch.mm(x, piece, out=y[:, rows])
        else:
            torch.addmm(bias[rows].to(x.dtype), x, piece, out=y[:, rows])
    return y
