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

from longreach.ops.backend import compute_dtype, pick


def loops_suit(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the loops, which are fp32, can take these tensors. The compiler gets plain torch."""
    if not first.is_cpu or torch.compiler.is_compiling() or pick(first) != "portable":
        return False
    # A subclass, such as a fake or a distributed tensor, may have no memory of its own.
    return compute_dtype(first) == torch.float32 and all(
        tensor is None or (type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32)
        for tensor in (first, *others)
    )
