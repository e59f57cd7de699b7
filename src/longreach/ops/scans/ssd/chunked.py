"""SSD as matrix products, in plain torch: attention inside chunks, a recurrence between them.

This serves float64, and a GPU without Triton.
"""

import torch
from torch import Tensor

from longreach.ops.carry import carry
from longreach.state.step import Sequences

_LEAST_LOG_DECAY = -80.0  # Below this exp gives subnormal numbers, on which CPUs crawl.


def chunked_ssd(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """Each sequence is padded to whole chunks with Δ = 0, which leaves its state as it is."""
    (tokens, heads, head_dim), (groups, state_dim) = x.shape, B.shape[1:]
    if tokens == 0:
        return x, state
    size = min(sequences.longest, 64 if head_dim * state_dim >= 4096 else 32)
    counts = (sequences.cu_seqlens.diff() + size - 1) // size
    chunks = Sequences.of_lengths(counts.tolist(), x.device)
    count = int(chunks.cu_seqlens[-1])
    owner, offset = sequences.locate(tokens)
    place = None if count * size == tokens else chunks.cu_seqlens[owner] * size + offset

    def chunked(t: Tensor) -> Tensor:
        """(T, groups × k, ...) as (chunks, groups, size, k, ...)."""
        if place is not None:
            t = t.new_zeros(count * size, *t.shape[1:]).index_copy(0, place, t)
        return t.reshape(count, size, groups, -1, *t.shape[2:]).transpose(1, 2)

    def decay(log: Tensor) -> Tensor:
        return log.to(x.dtype).clamp(min=_LEAST_LOG_DECAY).exp()

    u, B, C = chunked(x * dt[..., None]), chunked(B).squeeze(3), chunked(C).squeeze(3)
    # Differences of running sums lose small steps next to large ones unless the sums are float64.
    log = chunked((dt * A).clamp(min=_LEAST_LOG_DECAY)).double().cumsum(2)
    by_head = log.transpose(2, 3)
    between = decay((by_head[..., :, None] - by_head[..., None, :]).to(x.dtype).tril(-1))
    scores = (C @ B.mT).tril()[:, :, None] * between
    y = (scores @ u.transpose(2, 3)).transpose(2, 3)

    added = (u * decay(log[:, :, -1:] - log)[..., None]).flatten(3).mT @ B
    across = decay(log[:, :, -1]).reshape(count, heads)
    entering, state = carry(added.reshape(count, *state.shape[1:]), across, state, chunks)
    inherited = C @ entering.reshape(count, groups, -1, state_dim).mT
    y = torch.addcmul(y, inherited.reshape(u.shape), decay(log)[..., None])
    y = y.transpose(1, 2).reshape(count * size, heads, head_dim)
    return (y if place is None else y.index_select(0, place)), state
