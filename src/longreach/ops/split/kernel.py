"""Lends kernels their columns of a split tensor's gradient, and copies in those of other parts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import launch, padded, tile_count, token_rows

_TILE = 2048
_RESHAPES = ("ViewBackward0", "ReshapeAliasBackward0")

Destination = Callable[[], Tensor]


def destination(x: Tensor) -> Destination:
    """What allocates the gradient of x, and does not keep x alive.

    Each token's values are contiguous there, but the stride between tokens may be larger.
    """
    node, index, shape = x.grad_fn, x.output_nr, x.shape
    while node is not None and node.name() in _RESHAPES:
        node, index = node.next_functions[0]
    fresh = partial(torch.empty, shape, dtype=x.dtype, device=x.device)
    whole = getattr(node, "whole_gradient", None)
    if whole is None or whole.tokens != shape[0]:
        return fresh
    return lambda: fresh() if (part := whole.lend(index)) is None else part.view(shape)


class _WholeGradient:
    """Exists from the first request for a part until all are joined."""

    def __init__(self, x: Tensor, sizes: list[int]) -> None:
        self.tokens, self._allocate, self._sizes = x.shape[0], destination(x), sizes
        self._held: tuple[Tensor, Sequence[Tensor]] | None = None
        self._lent: set[int] = set()

    def lend(self, index: int) -> Tensor | None:
        """Only once: autograd adds up the gradients of a part that was used twice."""
        if index in self._lent:
            return None
        self._lent.add(index)
        return self._whole_and_parts()[1][index]

    def join(self, gradients: tuple[Tensor | None, ...]) -> Tensor:
        (whole, parts), self._held, self._lent = self._whole_and_parts(), None, set()
        for part, found in zip(parts, gradients, strict=True):
            if found is None:
                part.zero_()
            elif (found.data_ptr(), found.stride(0)) != (part.data_ptr(), part.stride(0)):
                _copy_columns(found, part)
        return whole

    def _whole_and_parts(self) -> tuple[Tensor, Sequence[Tensor]]:
        if self._held is None:
            whole = self._allocate()
            self._held = whole, whole.split_with_sizes(self._sizes, 1)
        return self._held


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        ctx.whole_gradient = _WholeGradient(x, sizes)
        ctx.set_materialize_grads(False)
        return tuple(x.split_with_sizes(sizes, 1))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None]:
        return ctx.whole_gradient.join(gradients), None


@triton.jit(do_not_specialize=["tokens"])
def _copy(
    source, target, tokens, SOURCE_STRIDE: tl.constexpr, TARGET_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    values = tl.load(source + row * SOURCE_STRIDE + column, inside)
    tl.store(target + row * TARGET_STRIDE + column, values, inside)


def _copy_columns(source: Tensor, target: Tensor) -> None:
    """torch's own copy into columns moves one element a thread."""
    source, (tokens, width) = token_rows(source), source.shape
    columns = min(padded(width, 1), 256)
    rows = _TILE // columns
    launch(
        _copy, (tile_count(tokens, rows), tile_count(width, columns)),
        source, target, tokens, source.stride(0), target.stride(0), width, columns, rows,
    )  # fmt: skip
