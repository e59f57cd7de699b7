"""The fused step on a CPU, in fp32: the recurrence itself, a direction at a time.

A task walks a sequence's tokens with sixteen value channels of one head's state, which stay in the
first-level cache as tiles: `S[n, j]` holds the row of key channel 16n + j, or zeros past the last.
"""

import math

from torch import Tensor

from longreach.ops.compiled.arrays import Floats, Ints, Tiles, new_tile
from longreach.ops.compiled.launching import called, loop
from longreach.ops.compiled.maths import exp, sigmoid, softplus
from longreach.ops.compiled.vectors import LANES, Vector, splat, total, vectors_in

_SUMS = 4  # Running sums that do not wait for each other.


def cpu_step(
    qkv: Tensor, a: Tensor, b: Tensor, A_log: list[Tensor], dt_bias: list[Tensor],
    beta_max: float, states: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int, eps: float,
) -> Tensor:  # fmt: skip
    _, H, K, V = states.shape
    q, k = qkv[..., : -H * V].unflatten(2, (2, -1, K)).unbind(2)
    v = qkv[..., -H * V :].unflatten(2, (H, V))
    o = v.new_empty(v.shape)
    for d in range(len(A_log)):
        _walk(
            (len(slots), H * vectors_in(V)), q[:, d], k[:, d], v[:, d], a[:, d], b[:, d],
            A_log[d], dt_bias[d], beta_max, eps, o[:, d],
            states, cu_seqlens, slots, keep, d * block_size, vectors_in(K),
        )  # fmt: skip
    return o.flatten(2)


@called
def _advance(
    S: Tiles, q: Floats, k: Floats, v: Vector, decay: Vector, beta: Vector, eps: float
) -> Vector:
    """Moves the state on by a token whose q and k are not yet normalised, and returns o."""
    sums, held = new_tile(), new_tile()
    for r in range(2 * _SUMS):
        sums[r] = 0
    qq, kk = splat(0), splat(0)
    for n in range(0, len(k), LANES):
        held[0], held[1] = q[n:], k[n:]
        qq += held[0] * held[0]
        kk += held[1] * held[1]
        for j in range(LANES):
            sums[j % _SUMS] += S[n // LANES, j] * held[1, j]
    key_scale = 1 / math.sqrt(total(kk) + eps)
    recalled = (sums[0] + sums[1] + sums[2] + sums[3]) * decay * key_scale
    written = beta * (v - recalled) * key_scale
    for n in range(0, len(k), LANES):
        held[0], held[1] = q[n:], k[n:]
        for j in range(LANES):
            row = decay * S[n // LANES, j] + held[1, j] * written
            S[n // LANES, j] = row
            sums[_SUMS + j % _SUMS] += row * held[0, j]
    return (sums[4] + sums[5] + sums[6] + sums[7]) / math.sqrt(len(q) * (total(qq) + eps))


@loop
def _walk(
    s: int, part: int, q: Floats, k: Floats, v: Floats, a: Floats, b: Floats,
    A_log: Floats, dt_bias: Floats, beta_max: float, eps: float, o: Floats,
    states: Floats, cu_seqlens: Ints, slots: Ints, keep: Ints, reverse_block: int, S: Tiles,
) -> None:  # fmt: skip
    """Starts from the sequence's slot, and leaves there the state reached at `keep`.

    With a `reverse_block`, each block of that length is instead scanned backwards from zeros.
    """
    parts, key_dim = -(-v.shape[2] // LANES), k.shape[2]
    head, first = part // parts, part % parts * LANES
    group, length = head // (v.shape[1] // k.shape[1]), cu_seqlens[s + 1] - cu_seqlens[s]
    state, rate = states[slots[s], head, ...], -exp(splat(A_log[head]))
    for done in range(length):
        offset = length - 1 - done if reverse_block else done
        if done == 0 or (reverse_block and (offset + 1) % reverse_block == 0):
            for n in range(-(-key_dim // LANES) * LANES):
                stored = n < key_dim and not reverse_block
                S[n // LANES, n % LANES] = state[n, first:] if stored else splat(0)
        t = cu_seqlens[s] + offset
        decay = exp(rate * softplus(splat(a[t, head] + dt_bias[head])))
        beta = beta_max * sigmoid(splat(b[t, head]))
        o[t, head, first:] = _advance(
            S, q[t, group, ...], k[t, group, ...], v[t, head, first:], decay, beta, eps
        )
        if done + 1 == keep[s] and not reverse_block:
            for n in range(key_dim):
                state[n, first:] = S[n // LANES, n % LANES]
