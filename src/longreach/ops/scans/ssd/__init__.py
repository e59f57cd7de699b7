"""Mamba-2's state-space dual scan over packed sequences, and its cached step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.conv import Convolution, convolve_in_place, taps
from longreach.ops.recurrence import Inputs, States, carry, slot_layout
from longreach.ops.scans import StateSpace
from longreach.ops.scans.reference import reference_ssd
from longreach.state.step import Sequences, Step

_LEAST_LOG_DECAY = -80.0  # Below this exp gives subnormal numbers, on which CPUs crawl.


class SSD(StateSpace):
    """x is (T, H, P), δ (T, H), B and C (T, G, N), A (H,), and a state is (H, P, N)."""

    def scan(
        self, inputs: Inputs, state: States, sequences: Sequences, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        if pick(x) != "triton" or not x.shape[0]:
            plain = reference_ssd if pick(x) == "reference" else chunked_ssd
            return self._without_triton(plain, inputs, state, sequences)
        from longreach.ops.scans.ssd.kernel import triton_ssd

        return triton_ssd(
            x, dt, self.A, B, C, self.D, self.dt_bias, state, sequences, self.softplus, final
        )


def mamba2_in_place(
    projected: Tensor, convolutions: Sequence[Convolution], directions: Sequence[Sequence[Tensor]],
    dt_limits: tuple[float, float], norm_groups: int, eps: float,
    tails: Tensor, states: Tensor, step: Step,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """All of a cached step between Mamba-2's projections, given each direction's dt_bias, A_log, D
    and gain. Returns the normalised output and the memory, each (T, directions, H × P)."""
    layout, size = slot_layout(step), step.block_size
    if pick(projected) == "triton":
        from longreach.ops.scans.ssd.kernel_cached import mamba2_step

        dt_biases, A_logs, Ds, gains = map(list, zip(*directions, strict=True))
        updates = waiting = None
        if step.history and (deferred := step.history.deferred):
            updates, waiting = deferred.updates.get(states), deferred.counts
        return mamba2_step(
            projected, gains, *taps(convolutions), tails, dt_biases, A_logs, Ds, states,
            updates, waiting, *dt_limits, norm_groups, eps, *layout, size, step.sequences.longest,
        )  # fmt: skip
    from longreach.ops.norm.cpu import rms_norm_into
    from longreach.ops.scans.cpu import advance, rates

    _, H, P, N = states.shape
    z, inputs, delta = projected.split([H * P, tails.shape[2], H], dim=2)
    convolved = convolve_in_place(inputs, convolutions, tails, step)
    x = convolved[..., : H * P].unflatten(2, (H, P))
    B, C = convolved[..., H * P :].unflatten(2, (2, -1, N)).unbind(2)
    out, memory = z.new_empty(z.shape), z.new_empty(z.shape)
    for d, (dt_bias, A_log, D, gain) in enumerate(directions):
        advance(
            x[:, d], delta[:, d], rates(A_log), B[:, d], C[:, d], D, dt_bias, True, dt_limits,
            memory.view(x.shape)[:, d], states, *layout, d * size,
        )  # fmt: skip
        rms_norm_into(memory[:, d], z[:, d], gain, eps, norm_groups, out[:, d])
    return out, memory


def chunked_ssd(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """In plain torch, for float64 and a GPU without Triton: attention inside chunks, and a carry
    between them. Sequences are padded to whole chunks with Δ = 0, which leaves a state as it is."""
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
