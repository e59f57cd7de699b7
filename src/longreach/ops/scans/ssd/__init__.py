"""Mamba-2's state-space dual scan over packed sequences."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import pick, upcast
from longreach.ops.scans.ssd.chunked import chunked_ssd
from longreach.ops.scans.ssd.reference import reference_ssd
from longreach.state.step import Sequences


def packed_ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    sequences: Sequences,
    *,
    softplus: bool = False,
    final: bool = True,
) -> tuple[Tensor, Tensor]:
    """x (T, H, P), dt (T, H), B and C (T, G, N), state (S, H, P, N) or None for zeros.

    Returns y and the final state. Without `final`, the state returned may be empty.
    """
    backend = pick(x)
    if backend == "triton" and x.shape[0]:
        from longreach.ops.scans.ssd.kernel import triton_ssd

        return triton_ssd(x, dt, A, B, C, D, state, sequences, softplus, final)
    with torch.autocast(x.device.type, enabled=False):
        wide = upcast(x)
        dt, A, B, C = (tensor.to(wide.dtype) for tensor in (dt, A, B, C))
        D = None if D is None else D.to(wide.dtype)
        shape = sequences.count, *x.shape[1:], B.shape[-1]
        state = wide.new_zeros(shape) if state is None else state.to(wide.dtype)
        if backend == "portable" and wide.is_cpu and wide.dtype == torch.float32:
            from longreach.ops.scans.cpu import cpu_scan

            y, state = cpu_scan(wide, dt, A, B, C, D, None, state, sequences.cu_seqlens, softplus)
            return y.to(x.dtype), state
        scan = reference_ssd if backend == "reference" else chunked_ssd
        y, state = scan(wide, F.softplus(dt) if softplus else dt, A, B, C, state, sequences)
        return (y if D is None else torch.addcmul(y, wide, D[:, None])).to(x.dtype), state
