"""Launches kernels so that each starts while the one before it is still running.

A decoding step is hundreds of kernels of a few microseconds, and the gaps between them leave memory
idle. From Hopper on, a kernel may start early (programmatic dependent launch), fetch its weights,
and only then wait for its inputs.

A kernel started by `launch` takes `OVERLAP`, and every program calls `await_inputs` once. Before
that it writes nothing, and reads nothing that the previous kernel may write. It can rely on all
earlier ones, because a kernel lets its successor start only after its own wait.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

Launches = TypeVar("Launches", bound=Callable[..., Any])


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@cache
def overlaps(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its `first` argument."""
    overlap = overlaps(first.device)
    with torch.cuda.device_of(first):
        kernel[grid](first, *rest, **constants, OVERLAP=overlap, launch_pdl=overlap)


def inference_operator(
    name: str, shapes: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Launches], Launches]:
    """Shows launches that have no gradient to `torch.compile`, as `longreach::name`.

    `shapes` only allocates their outputs. Eager calls go around the dispatcher.
    """

    def define(launches: Launches) -> Launches:
        operator = torch.library.custom_op(f"longreach::{name}", launches, mutates_args=mutates)
        operator.register_fake(shapes)

        @wraps(launches)
        def call(*arguments: Any) -> Any:
            return (operator if torch.compiler.is_compiling() else launches)(*arguments)

        return cast(Launches, call)

    return define
