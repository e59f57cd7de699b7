"""Matrix products in which each run of rows has a matrix of its own."""

from collections.abc import Iterable

import torch
from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.compiled import loops_suit
from longreach.ops.linear import linear
from longreach.ops.quantized import Matrix, Quantized, inference


def group(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the flattened `keys`, which are below `count`, and their offsets.

    Key e fills the places `offsets[e]:offsets[e + 1]` of that order.
    """
    narrow = torch.int16 if count < 2**15 else torch.int32  # A radix sort takes a pass a byte.
    ordered, order = keys.flatten().to(narrow).sort(stable=True)
    edges = torch.arange(count + 1, dtype=narrow, device=keys.device)
    return order, torch.searchsorted(ordered, edges)


def grouped_linear(x: Tensor, weights: Matrix, offsets: Tensor) -> Tensor:
    """Rows `offsets[e]:offsets[e + 1]` of x (R, in), each through `weights[e]` (out, in)."""
    if isinstance(weights, Quantized):
        return _int8_grouped_linear(x, weights.values, weights.scale, offsets)
    if pick(x) == "triton":
        from longreach.ops.grouped.kernel import triton_grouped_linear

        return triton_grouped_linear(x, weights.to(x.dtype), offsets)
    if _are_few_rows(x, weights, weights):
        return _row_by_row(x, weights, None, offsets)
    return _run_by_run(x, weights.unbind(), offsets)


@inference("int8_grouped_linear", lambda x, values, *_: x.new_empty(x.shape[0], values.shape[1]))
def _int8_grouped_linear(x: Tensor, values: Tensor, scale: Tensor, offsets: Tensor) -> Tensor:
    if pick(x) == "triton" and len(x):
        from longreach.ops.linear.kernel_int8 import triton_rows_product

        return triton_rows_product(x.contiguous(), values, scale, None, offsets)
    if _are_few_rows(x, values, scale):
        return _row_by_row(x, values, scale, offsets)
    return _run_by_run(x, map(Quantized, values, scale), offsets)


def _are_few_rows(x: Tensor, weights: Tensor, floats: Tensor) -> bool:
    """Whether a CPU's loop can take the rows, and few of them are likely to share a matrix."""
    plain = not torch.is_grad_enabled() and weights.is_contiguous()
    return plain and loops_suit(x, floats) and len(x) <= len(weights)


def _row_by_row(x: Tensor, weights: Tensor, scale: Tensor | None, offsets: Tensor) -> Tensor:
    from longreach.ops.linear.cpu import cpu_chosen_product

    rows = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
    chosen = torch.bucketize(rows, offsets[1:], right=True, out_int32=True)
    return cpu_chosen_product(x, weights, scale, chosen)


def _run_by_run(x: Tensor, weights: Iterable[Matrix], offsets: Tensor) -> Tensor:
    runs = zip(x.split(offsets.diff().tolist()), weights, strict=True)
    return torch.cat([linear(run, weight) for run, weight in runs if len(run) or not len(x)])
