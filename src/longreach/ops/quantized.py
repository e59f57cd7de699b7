"""Matrices in 8 bits. Each row keeps its largest magnitude, and its weights as shares of that.

    scale[r] = max |W[r]|        values[r] = round(127 W[r] / scale[r])
    W[r] ≈ scale[r] values[r] / 127

Only weights are rounded. Activations keep their type, and sums are fp32, so every path through a
quantised model still computes one function. A scale is itself a weight, and has the model's type.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.ops.backend import pick, upcast
from longreach.ops.compiled import loops_suit
from longreach.ops.operators import Function, operator

STEP = 1 / 127
# The weights that are widened at once to be quantised. Larger pieces would leave holes in a CPU's
# heap, between the matrices that stay, and double its peak.
_CPU_PIECE, _GPU_PIECE = 2**16, 2**22


@dataclass(frozen=True)
class Quantized:
    """int8 `values` (..., rows, columns) and their `scale` (..., rows), cut as a tensor is."""

    values: Tensor
    scale: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.scale.dtype

    def __getitem__(self, rows: int | slice) -> "Quantized":
        return Quantized(self.values[rows], self.scale[rows])

    def split(self, sizes: list[int]) -> list["Quantized"]:
        return list(map(Quantized, self.values.split(sizes), self.scale.split(sizes)))

    def unflatten(self, axis: int, sizes: Sequence[int]) -> "Quantized":
        return Quantized(self.values.unflatten(axis, sizes), self.scale.unflatten(axis, sizes))


Matrix = Tensor | Quantized


@torch.no_grad()
def quantize(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Quantized:
    """The same values on any device and for any `dtype`. A row that is not finite stays so."""
    values = torch.empty(weight.shape, dtype=torch.int8, device=device)
    scale = torch.empty(len(weight), dtype=dtype, device=device)
    size = max(1, (_CPU_PIECE if device.type == "cpu" else _GPU_PIECE) // weight.shape[1])
    for first in range(0, 0 if weight.is_meta else len(weight), size):
        rows = slice(first, first + size)
        piece = weight[rows].to(device).float()
        scale[rows] = largest = piece.abs().amax(1)
        values[rows] = (piece / largest[:, None]).nan_to_num_(0).mul_(127).round_()
    return Quantized(values, scale)


def dense(weight: Matrix) -> Tensor:
    """A matrix as floats."""
    if isinstance(weight, Tensor):
        return weight
    return dequantize(weight.values, weight.scale, None, weight.dtype)


def refuse_training(*_: object) -> NoReturn:
    raise LongreachError(
        "a quantised model cannot be trained, and has no gradients; train the original, and load "
        'the result with quantize="int8"'
    )


def inference(name: str, shapes: Callable[..., Any]) -> Callable[[Function], Function]:
    """An `operator` on quantised weights. It saves nothing, and its backward pass says why."""
    return operator(name, shapes, backward=refuse_training, saves=lambda *_: ())


def _floats(values: Tensor, scale: Tensor, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    return values.new_empty(len(values if rows is None else rows), values.shape[1], dtype=dtype)


@inference("dequantize", _floats)
def dequantize(values: Tensor, scale: Tensor, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A matrix, or those of its `rows` that a vector lists."""
    out = _floats(values, scale, rows, dtype)
    if pick(scale) == "triton" and len(out):
        from longreach.ops.linear.kernel_int8 import triton_dequantize

        return triton_dequantize(values, scale, rows, out)
    if rows is not None:
        values, scale = values.index_select(0, rows), scale.index_select(0, rows)
    if loops_suit(out, scale):
        from longreach.ops.linear.cpu import cpu_dequantize

        return cpu_dequantize(values, scale, out)
    wide = upcast(scale.to(torch.promote_types(scale.dtype, dtype)))
    return out.copy_(values * (wide * STEP)[:, None])
