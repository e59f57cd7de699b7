"""One-neuron experts, read straight from their tables.

    out[t] = Σₖ weights[t, k] · activation(x[t] · U[e]) · V[e],    e = picks[t, k]

Two gathers do it, and neither builds a (T, K, width) tensor: `_dots` takes a token's products with
its picked rows, and `_sums` adds those rows up with weights. Each is the other's gradient. A
table's gradient is the second again, over the picks sorted by expert: no atomics, so a seeded run
repeats bit for bit.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from longreach.ops.backend import pick, precise
from longreach.ops.expert_gather import portable
from longreach.ops.expert_gather.reference import reference_mix
from longreach.ops.grouped import group


def mix_experts(
    x: Tensor,
    down: Tensor,
    up: Tensor,
    picks: Tensor,
    weights: Tensor,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    """x (T, width); the tables U = `down` and V = `up` (E, width); picks and weights (T, K)."""
    if pick(x) == "reference":
        return reference_mix(x, down, up, picks, weights, activation)
    return _sums(weights * activation(_dots(x, down, picks)), up, picks, x.dtype)


def _gathers(like: Tensor) -> ModuleType:
    if pick(like) == "triton":
        from longreach.ops.expert_gather import kernel

        return kernel
    return portable


@torch.library.custom_op("longreach::expert_dots", mutates_args=())
def _dots(x: Tensor, table: Tensor, picks: Tensor) -> Tensor:
    """x[t] · table[picks[t, k]], as (T, K) in at least fp32."""
    return _gathers(x).row_dots(x, table, picks)


@torch.library.custom_op("longreach::expert_sums", mutates_args=())
def _sums(weights: Tensor, table: Tensor, picks: Tensor, dtype: torch.dtype) -> Tensor:
    """Σₖ weights[t, k] · table[picks[t, k]], as (T, width)."""
    bounds = torch.arange(0, picks.numel() + 1, picks.shape[1], device=picks.device)
    return _gathers(table).bag_sums(table, picks.flatten(), weights.flatten(), bounds, dtype)


@torch.library.custom_op("longreach::expert_table_gradient", mutates_args=())
def _spread(weights: Tensor, x: Tensor, picks: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    """For each expert, Σ weights[t, k] · x[t] over its picks, as (E, width)."""
    order, bounds = group(picks, experts)
    tokens = order // picks.shape[1]
    return _gathers(x).bag_sums(x, tokens, weights.flatten()[order], bounds, dtype)


_dots.register_fake(lambda x, table, picks: precise(x.new_empty(picks.shape)))
_sums.register_fake(
    lambda weights, table, picks, dtype: table.new_empty(
        picks.shape[0], table.shape[1], dtype=dtype
    )
)
_spread.register_fake(
    lambda weights, x, picks, experts, dtype: x.new_empty(experts, x.shape[1], dtype=dtype)
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _dots_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, table, picks = ctx.saved_tensors
    return (
        _sums(grad, table, picks, x.dtype),
        _spread(grad, x, picks, len(table), table.dtype),
        None,
    )


def _sums_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weights, table, picks = ctx.saved_tensors
    table_grad = _spread(weights, grad, picks, len(table), table.dtype)
    return _dots(grad, table, picks), table_grad, None, None


_dots.register_autograd(_dots_backward, setup_context=_save)
_sums.register_autograd(_sums_backward, setup_context=_save)
