"""Loops that numba compiles for the CPU. Each operation keeps its own in a `cpu.py`.

    vectors     sixteen floats as one value, and their arithmetic
    arrays      how a loop reads and writes tensors and scratch memory
    maths       the exponential and its relatives, for vectors
    launching   compiles a loop, and spreads its tasks over threads
    recording   replays a decoding step without its Python
    memory      keeps freed memory for the next training step

numba takes a second to import, so a `cpu.py` is imported only when it is first used.
"""

import torch
from torch import Tensor, nn

from longreach.ops.backend import pick


def loops_suit(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the loops can take these tensors. The compiler gets plain torch.

    Loops compute in fp32. Those of gradients add into their tensors, so they take no bfloat16.
    """
    if not first.is_cpu or torch.compiler.is_compiling() or pick(first) != "portable":
        return False
    dtypes = (torch.float32,) if torch.is_grad_enabled() else (torch.float32, torch.bfloat16)
    # A subclass, such as a fake or a distributed tensor, may have no memory of its own.
    return not torch.is_autocast_enabled("cpu") and all(
        tensor is None or (type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in dtypes)
        for tensor in (first, *others)
    )
