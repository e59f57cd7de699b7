"""Mamba-1's selective scan over packed sequences."""

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import pick, upcast
from longreach.ops.scans.selective.reference import reference_selective_scan
from longreach.state.step import Sequences


def packed_selective_scan(
    u: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    sequences: Sequences,
    *,
    dt_bias: Tensor | None = None,
    softplus: bool = False,
    final: bool = True,
) -> tuple[Tensor, Tensor]:
    """u and dt (T, D), A (D, N), B and C (T, N), state (S, D, N) or None for zeros.

    `dt_bias` is added to dt in fp32, before the softplus. Returns y and the final state. Without
    `final`, the state returned may be empty.
    """
    backend = pick(u)
    if backend == "triton" and u.shape[0]:
        from longreach.ops.scans.selective.kernel import triton_selective_scan

        return triton_selective_scan(u, dt, A, B, C, D, dt_bias, state, sequences, softplus, final)
    with torch.autocast(u.device.type, enabled=False):
        wide = upcast(u)
        dt, A, B, C = (tensor.to(wide.dtype) for tensor in (dt, A, B, C))
        D, dt_bias = (None if t is None else t.to(wide.dtype) for t in (D, dt_bias))
        state = wide.new_zeros(sequences.count, *A.shape) if state is None else state.to(wide.dtype)
        if backend == "portable" and wide.is_cpu and wide.dtype == torch.float32:
            from longreach.ops.scans.cpu import cpu_scan

            y, state = cpu_scan(
                wide, dt, A, B, C, D, dt_bias, state, sequences.cu_seqlens, softplus
            )
            return y.to(u.dtype), state
        dt = dt if dt_bias is None else dt + dt_bias
        dt = F.softplus(dt) if softplus else dt
        y, state = reference_selective_scan(wide, dt, A, B, C, state, sequences)
        return (y if D is None else torch.addcmul(y, wide, D)).to(u.dtype), state
