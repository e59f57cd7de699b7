"""Joins functions that fill tensors behind torch's back, as kernels do, to autograd and compiler.

    @operator("scale", shapes=lambda x, factor: x.new_empty(x.shape), backward=_gradients)
    def scale(x: Tensor, factor: float) -> Tensor:
        ...  # Allocates the output, and launches a kernel.

A gradient is described by two functions:

    saves(inputs, output)                   what the backward pass needs; by default the inputs
    backward(*saved, *output_gradients)     the gradients of the leading inputs

The saved values may be tensors or anything else. The gradient of an unused output is None, but that
of the first output is always a tensor. A gradient for an input that needs none is ignored.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import zip_longest
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

Function = TypeVar("Function", bound=Callable[..., Any])
Backward = Callable[..., Sequence[Tensor | None]]
Saves = Callable[[tuple[Any, ...], Any], Sequence[Any]]


def _inputs(inputs: tuple[Any, ...], output: object) -> tuple[Any, ...]:
    return inputs


def _unshared(outputs: Any) -> Any:
    """The compiler needs outputs that are not parts of one tensor."""
    if not isinstance(outputs, list):
        return outputs
    return [output if output._base is None else output.clone() for output in outputs]


def operator(
    name: str,
    shapes: Callable[..., Any],
    *,
    mutates: tuple[str, ...] = (),
    backward: Backward | None = None,
    saves: Saves = _inputs,
) -> Callable[[Function], Function]:
    """Registers a function as `longreach::name`, which `torch.compile` calls but does not enter.

    The function has type annotations and positional arguments, of which the first is a tensor.
    `shapes` takes the same arguments and only allocates the outputs. `mutates` names the arguments
    that are written to. The compiler does trace `backward`, so its kernels must be operators too.

    Eager calls go around torch's dispatcher, which would take longer than the launches.
    """

    def define(function: Function) -> Function:
        unshared = wraps(function)(lambda *inputs: _unshared(function(*inputs)))
        registered = torch.library.custom_op(f"longreach::{name}", unshared, mutates_args=mutates)
        registered.register_fake(shapes)
        eager = function
        if backward is not None:
            gradient = _Gradient(backward, saves)
            registered.register_autograd(gradient.backward, setup_context=gradient.save)
            eager = differentiable(backward, saves)(function)

        @wraps(function)
        def call(*inputs: Any) -> Any:
            # A backward pass is traced after `is_compiling` has ended, with subclasses of Tensor.
            traced = torch.compiler.is_compiling() or type(inputs[0]) not in (Tensor, nn.Parameter)
            return registered(*inputs) if traced else eager(*inputs)

        return cast(Function, call)

    return define


def differentiable(backward: Backward, saves: Saves = _inputs) -> Callable[[Function], Function]:
    """The gradient alone, for a pointwise kernel. The compiler gets its formula, to fuse it."""
    gradient = _Gradient(backward, saves)

    def define(function: Function) -> Function:
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            gradient.save(ctx, inputs, output)
            return output

        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(once_differentiable(gradient.backward)),
        }
        node: Any = type(function.__name__, (torch.autograd.Function,), methods)

        @wraps(function)
        def call(*inputs: Any) -> Any:
            return node.apply(*inputs) if torch.is_grad_enabled() else function(*inputs)

        return cast(Function, call)

    return define


class _Gradient:
    """A `backward` and its `saves`, in the form that autograd asks for."""

    def __init__(self, backward: Backward, saves: Saves) -> None:
        self._backward, self._saves = backward, saves

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = self._saves(inputs, output)
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in values])
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]
        first = output if isinstance(output, Tensor) else output[0]
        ctx.first_output = first.shape, first.dtype, first.device
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, first: Tensor | None, *rest: Tensor | None) -> tuple[Any, ...]:
        if first is None:
            shape, dtype, device = ctx.first_output
            first = torch.zeros(shape, dtype=dtype, device=device)
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        found = zip_longest(self._backward(*saved, first, *rest), ctx.needs_input_grad)
        return tuple(gradient if needed else None for gradient, needed in found)
