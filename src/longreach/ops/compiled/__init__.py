"""Runs loops that numba compiles for the CPU. It takes a second to import, so that waits."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from longreach.ops.backend import compute_dtype, pick
from longreach.ops.compiled import recording


def loops_suit(tensor: Tensor) -> bool:
    """Whether the loops of inference, which are fp32 and have no gradients, can take `tensor`."""
    if not tensor.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    plain = tensor.dtype == compute_dtype(tensor) == torch.float32
    return plain and pick(tensor) == "portable"


def run(loop: Callable[..., None], *arguments: Tensor | float | None) -> None:
    """Call a loop on as many threads as torch uses. Tensors that it writes must be contiguous."""
    import numba

    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    dense = [a.contiguous() if isinstance(a, Tensor) else a for a in arguments]
    with torch._C.DisableTorchFunction():  # A recording follows these arrays, unlike others.
        call = partial(loop, *[_array(a) if isinstance(a, Tensor) else a for a in dense])
    call()
    if (recorded := recording.current.get()) is not None:
        recorded.calls.append(call)


def _array(tensor: Tensor) -> np.ndarray:
    """`numpy()` pins a storage for good, and FSDP must be able to free a weight's."""
    if isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter):
        return np.from_dlpack(tensor.detach())
    return tensor.numpy(force=True)
