"""Joins the launches of a forward and a backward pass into one differentiable function."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

Launches = Callable[..., Sequence[Tensor]]


def kernel_operator(
    name: str,
    forward: Launches,
    backward: Launches,
    shapes: tuple[Launches, Launches],
    *,
    settings: int = 0,
    kept: int = 0,
) -> Launches:
    """`forward(*tensors, *settings)` returns its outputs, then `kept` tensors that only the
    backward pass needs. `backward(*tensors, *kept, *output_gradients, *settings)` returns the
    gradients of the leading tensors; an output gradient after the first may be None for zero.
    `shapes` has a function like each that only allocates.

    `torch.compile` sees the operators `longreach::name` and `longreach::name_backward`. Eager calls
    go around the dispatcher, which would take as long as the launches.
    """
    forward, backward = _on_own_device(forward), _on_own_device(backward)
    forward_op = torch.library.custom_op(f"longreach::{name}", forward, mutates_args=())
    backward_op = torch.library.custom_op(f"longreach::{name}_backward", backward, mutates_args=())

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.tensors, ctx.outputs = len(inputs) - settings, len(output) - kept
        ctx.settings = inputs[ctx.tensors :]
        ctx.save_for_backward(*inputs[: ctx.tensors], *output[ctx.outputs :])
        ctx.set_materialize_grads(False)

    def gradients(run: Launches, ctx: Any, first: Tensor | None, *rest: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        first = torch.zeros_like(saved[0]) if first is None else first
        found = run(*saved, first, *rest[: ctx.outputs - 1], *ctx.settings)
        given = [None if t is None else g for t, g in zip(saved, found, strict=False)]
        return *given, *[None] * (ctx.tensors + settings - len(given))

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Sequence[Tensor]:
            output = forward(*inputs)
            save(ctx, inputs, output)
            return output

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
            return gradients(backward, ctx, *incoming)

    forward_op.register_fake(shapes[0])
    backward_op.register_fake(shapes[1])
    forward_op.register_autograd(partial(gradients, backward_op), setup_context=save)
    return lambda *inputs: (forward_op if torch.compiler.is_compiling() else Eager.apply)(*inputs)


def _on_own_device(launches: Launches) -> Launches:
    """Triton launches on the current device, whichever one its tensors are on."""

    @wraps(launches)
    def guarded(*arguments: Any) -> Sequence[Tensor]:
        with torch.cuda.device_of(arguments[0]):
            return launches(*arguments)

    return guarded
