"""Runs loops that numba compiles for the CPU. It takes a second to import, so that waits."""

from collections.abc import Callable

import torch
from torch import Tensor

from longreach.ops.backend import compute_dtype, pick


def loops_suit(tensor: Tensor) -> bool:
    """Whether the loops of inference, which are fp32 and have no gradients, can take `tensor`."""
    plain = tensor.is_cpu and tensor.dtype == compute_dtype(tensor) == torch.float32
    return plain and not torch.is_grad_enabled() and pick(tensor) == "portable"


def run(loop: Callable[..., None], *arguments: Tensor | float) -> None:
    """Call a loop on as many threads as torch uses. Tensors that it writes must be contiguous."""
    import numba

    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    loop(*[a.contiguous().numpy(force=True) if isinstance(a, Tensor) else a for a in arguments])
