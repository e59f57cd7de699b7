"""Launches every Triton kernel, if possible while the one before it is still running.

A decoding step is hundreds of kernels of a few microseconds, and the gaps between them leave memory
idle. From Hopper on, a kernel may start early (programmatic dependent launch), fetch its weights,
and only then wait for its inputs.

A kernel asks for that by taking `OVERLAP`, and each of its programs calls `await_inputs` once.
Before that it writes nothing, and reads only weights, cached state and the step's layout, since
several kernels before it may still be running. The exception is a kernel that follows one which
`HOLD`s it back until its own wait is over: it can rely on all but that one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from longreach.ops.gpu.cards import card


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, HOLD: tl.constexpr = False) -> None:
    if OVERLAP:
        if not HOLD:
            cuda.gdc_launch_dependents()
        cuda.gdc_wait()
        if HOLD:
            cuda.gdc_launch_dependents()


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, /, *rest: Any, **constants: Any
) -> None:
    """Run `kernel` on the device of its `first` argument."""
    device = first.device
    if "OVERLAP" in kernel.arg_names:
        constants["OVERLAP"] = constants["launch_pdl"] = card(device).capability >= (9, 0)
    if device.index is None or device.index == torch.cuda.current_device():
        kernel.run(first, *rest, grid=grid, warmup=False, **constants)
    else:  # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(device):
            kernel.run(first, *rest, grid=grid, warmup=False, **constants)
