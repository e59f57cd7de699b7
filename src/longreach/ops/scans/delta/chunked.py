"""The gated delta rule as matrix products, in plain torch, for CPUs and for float64.

In a chunk that the state S enters, let γᵢ be the decay from the chunk's start through token i, ρᵢ
that from after token i to the end, and Γᵢⱼ that from after j through i, or 0 for j > i. A vector
before a matrix scales its rows, and `low` keeps what lies below the diagonal.

    T = (I + low(β KKᵀ ⊙ Γ))⁻¹          P = QKᵀ ⊙ Γ
    N = T β (V − γ KS)
    O = γ QS + PN                        S ← γ_last S + Kᵀ ρN

T and P need no state, so all chunks find theirs at once. Once a chunk has its N, the state after
any token i is γᵢ S + Kᵀ Γᵢ N, so its diffusion blocks find theirs at once too.
"""

import torch
from torch import Tensor

from longreach.state.step import Sequences

_LEAST_LOG_DECAY = -50.0  # Smaller decays count as zero: CPUs crawl on subnormal products.


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor,
    sequences: Sequences, block_size: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each sequence is padded to whole chunks with g = β = 0, which leaves its state as it is.

    Round c of the walk takes chunk c of every sequence that has one. Sequences are ranked longest
    first and chunks are laid out round by round, so each round's tensors are one slice.
    """
    size = min(sequences.longest, 64 if block_size or k.shape[2] * v.shape[2] >= 4096 else 32)
    size += -size % (block_size or 1)
    counts = (sequences.cu_seqlens.diff().long() + size - 1) // size
    ranking = counts.argsort(descending=True, stable=True)
    rank = ranking.argsort()
    widths = len(counts) - counts.bincount().cumsum(0)[:-1]
    owner, offset = sequences.locate(len(v))
    chunk, row = (widths.cumsum(0) - widths)[offset // size] + rank[owner], offset % size
    rounds, place = widths.tolist(), chunk * size + row

    def chunked(t: Tensor) -> Tensor:
        """(T, H, C) as (chunks, H, size, C)."""
        t = t.new_zeros(sum(rounds) * size, *t.shape[1:]).index_copy_(0, place, t)
        return t.unflatten(0, (-1, size)).transpose(1, 2).contiguous()

    *factors, between = _factors(*map(chunked, (q, k, v, g[..., None], beta[..., None])))
    S, outputs, starts, writes, finished = state.index_select(0, ranking), [], [], [], []
    for Q, K, V, T, P, read, write in zip(*(t.split(rounds) for t in factors), strict=True):
        if len(Q) < len(S):
            S, done = S.split([len(Q), len(S) - len(Q)])
            finished.append(done)
        N = T @ torch.addcmul(V, read, K @ S, value=-1)
        outputs.append(torch.addcmul(P @ N, read, Q @ S).transpose(1, 2))
        if block_size:
            starts.append(S)
            writes.append(N)
        S = torch.addcmul(K.mT @ (write * N), read[:, :, -1:], S)
    o = torch.cat(outputs).flatten(0, 1).index_select(0, place)
    final = torch.cat([S, *reversed(finished)]).index_select(0, rank)
    if not block_size:
        return o, final, final[:0]

    (_, K, *_, read, _), ends = factors, slice(block_size - 1, -1, block_size)
    S, keys = torch.cat(starts)[:, :, None], K.mT[:, :, None] * between[:, :, ends, None]
    added = (keys.flatten(2, 3) @ torch.cat(writes)).unflatten(2, keys.shape[2:4])
    entering = torch.cat([S, torch.addcmul(added, read[:, :, ends, None], S)], dim=2)
    return o, final, entering[chunk[::block_size], :, row[::block_size] // block_size]


def _factors(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    """Q, K, V, Tβ, P, γ, ρ and Γ, for every chunk."""

    def decay(log: Tensor) -> Tensor:
        log = log.to(v.dtype)
        return log.clamp(min=_LEAST_LOG_DECAY).exp() * (log > _LEAST_LOG_DECAY)

    # Differences of running sums lose small steps next to large ones unless the sums are float64.
    log = g.clamp(min=2 * _LEAST_LOG_DECAY).double().cumsum(2)
    between = decay((log - log.mT).tril(-1)).tril()
    identity = torch.eye(v.shape[2], dtype=v.dtype, device=v.device)
    # This is forward substitution, and reads nothing on or above the diagonal.
    T = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * between, identity, upper=False, unitriangular=True
    )
    T = torch.where(between > 0, T, 0) * beta.mT
    return q, k, v, T, (q @ k.mT) * between, decay(log), decay(log[:, :, -1:] - log), between
