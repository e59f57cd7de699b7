"""Cuts a scan that is too long, or whose state is too wide, into pieces that suit its kernel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.ops.backend import upcast

SHORTEST_SEGMENT = 512


class Segments(NamedTuple):
    """Bounds of the segments among tokens, and of the sequences among segments."""

    cu_seqlens: Tensor
    by_sequence: Tensor


def segment_length(tokens: int, longest: int, parallel: int, finer: int = 1) -> int:
    """The length to cut at, so that about `parallel` segments share the work; 0 for no cuts.

    A kernel walks each sequence in order, so a few long ones leave most of the card idle. Cutting
    costs a first pass for the state at each cut, and pays once it halves the longest walk.
    Further cuts then cost nothing, so a kernel that gains from more programs can have `finer` ones.
    """

    def share(segments: int) -> int:
        return -(-tokens // (segments * SHORTEST_SEGMENT)) * SHORTEST_SEGMENT

    return share(finer * parallel) if 0 < 2 * share(parallel) <= longest else 0


def segment_count(tokens: int, sequences: int, length: int) -> int:
    return sequences + (tokens - 1) // length


def cut(cu_seqlens: Tensor, tokens: int, length: int) -> Segments:
    """Cut at every multiple of `length` as well as at `cu_seqlens`. Some segments may be empty."""
    cuts = torch.arange(length, tokens, length, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    sequences = torch.arange(len(cu_seqlens), dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    by_sequence = sequences + (cu_seqlens // length).clamp_(max=len(cuts))
    return Segments(torch.cat([cu_seqlens, cuts]).sort().values, by_sequence)


def over_state_slices(
    scan: Callable[..., Sequence[Tensor]], skip: Tensor | None, widest: int, *wide: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`scan(skip, *wide)` on slices of the last axis of `wide`, which is that of the state.

    The slices evolve apart and their outputs add, so only the first gets the skip.
    """
    state_dim = next(tensor.shape[-1] for tensor in wide if tensor is not None)
    if state_dim <= widest:
        output, state, *_ = scan(skip, *wide)
        return output, state
    parts = [
        scan(None if n else skip, *(None if t is None else t[..., n : n + widest] for t in wide))
        for n in range(0, state_dim, widest)
    ]
    outputs, states, *_ = zip(*parts, strict=True)
    return upcast(torch.stack(outputs)).sum(0).to(outputs[0].dtype), torch.cat(states, dim=-1)
