"""What a chunk of the delta rule can work out without its state: T, P, γ and ρ of `chunked`.

They are laid out by chunk and head, and padded with g = β = 0, so the walks read them with no masks
and no exponentials. A tile has Q rows, of which a chunk fills at most SPAN.
"""

import triton
import triton.language as tl

from longreach.ops.gpu import LOG2_E, find_chunk
from longreach.ops.scans.kernel_chunks import LEAST_LOG_DECAY, decay, load_tile


@triton.jit
def load_square(base, entry, Q: tl.constexpr):
    return tl.load(base + entry * Q * Q + tl.arange(0, Q)[:, None] * Q + tl.arange(0, Q)[None, :])


@triton.jit
def load_scales(scales, entry, Q: tl.constexpr):
    """A chunk's γ, ρ and β, and its whole decay."""
    own, i = scales + entry * 3 * Q, tl.arange(0, Q)
    return tl.load(own + i), tl.load(own + Q + i), tl.load(own + 2 * Q + i), tl.load(own + Q - 1)


@triton.jit
def step_log(g, PRECISION: tl.constexpr):
    """Log-decays to base 2, to be summed. In fp32, an fp32 sum would be the largest error."""
    log = g.to(tl.float32) * LOG2_E
    log = tl.where(log < LEAST_LOG_DECAY, LEAST_LOG_DECAY, log)
    if PRECISION == "tf32x3":
        log = log.to(tl.float64)
    return log


@triton.jit
def decays_between(log, seen):
    """Γ: the decay from each column's token to each row's, or zero where that is not `seen`."""
    return tl.exp2(tl.where(seen, (log[:, None] - log[None, :]).to(tl.float32), float("-inf")))


@triton.jit
def invert(L, Q: tl.constexpr, OPERAND: tl.constexpr):
    """(I + L)⁻¹ for a strictly triangular L, by substitution in blocks that double in size.

    If T inverts the diagonal blocks, and C is the part of L that couples them in pairs, T − TCT
    inverts the pairs. Every T is part of the answer, so none is large, unlike the powers of L in a
    series, which nearly equal keys blow up. Since T is block-diagonal, TC is TL with a mask.

    The entries are of order one, so beside bf16 they take fp16, which is as precise as tf32.
    """
    SOLVE: tl.constexpr = tl.float16 if OPERAND.is_bf16() else tl.float32
    apart = tl.arange(0, Q)[:, None] ^ tl.arange(0, Q)[None, :]
    T = tl.where(apart == 0, 1.0, tl.where(apart == 1, -L, 0.0))
    negated = (-L).to(SOLVE)
    for level in tl.static_range(1, 6):
        if (1 << level) < Q:
            blocks = T.to(SOLVE)
            coupled = tl.dot(blocks, negated, input_precision="tf32x3")
            coupled = tl.where(apart >> level == 1, coupled, 0.0).to(SOLVE)
            T = tl.dot(coupled, blocks, T, input_precision="tf32x3")
    return T


@triton.jit(do_not_specialize=["cu_seqlens", "count"])
def solve_chunks(
    q, k, g, beta, cu_seqlens, count, spans, inverses, scores, scales,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, Q: tl.constexpr, SPAN: tl.constexpr,
    SINGLE: tl.constexpr, TILE_K: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes T to `inverses`, P to `scores`, (γ, ρ, β) to `scales`, and each chunk's first token
    and length to `spans`. With `SINGLE`, every sequence is one chunk, and shares its number."""
    entry = tl.program_id(0).to(tl.int64)
    chunk, head = tl.program_id(0) // H, tl.program_id(0) % H
    if SINGLE:
        first, end = tl.load(cu_seqlens + chunk), tl.load(cu_seqlens + chunk + 1)
    else:
        _, _, end, first = find_chunk(cu_seqlens, count, chunk, SPAN)
    length = tl.minimum(end - first, SPAN)
    if head == 0:
        tl.store(spans + 2 * chunk, first)
        tl.store(spans + 2 * chunk + 1, length)
    if length > 0:
        token, i = first.to(tl.int64), tl.arange(0, Q)
        steps = tl.load(g + (token + i) * H + head, i < length, 0.0)
        strength = tl.load(beta + (token + i) * H + head, i < length, 0.0).to(tl.float32)
        group = head // (H // G) * K
        KK, QK = tl.zeros((Q, Q), tl.float32), tl.zeros((Q, Q), tl.float32)
        for part in range(0, K, TILE_K):
            n = part + tl.arange(0, TILE_K)
            keys = load_tile(k + token * K_STRIDE + group, i, n, length, K_STRIDE, K).to(OPERAND)
            queries = load_tile(q + token * Q_STRIDE + group, i, n, length, Q_STRIDE, K).to(OPERAND)
            KK = tl.dot(keys, tl.trans(keys), KK, input_precision=PRECISION)
            QK = tl.dot(queries, tl.trans(keys), QK, input_precision=PRECISION)

        log = tl.cumsum(step_log(steps, PRECISION), 0)
        last = tl.sum(tl.where(i == Q - 1, log, 0.0))
        tl.store(scales + entry * 3 * Q + i, decay(log))
        tl.store(scales + (entry * 3 + 1) * Q + i, decay(last - log))
        tl.store(scales + (entry * 3 + 2) * Q + i, strength)

        between = decays_between(log, i[:, None] >= i[None, :])
        square = entry * Q * Q + i[:, None] * Q + i[None, :]
        tl.store(scores + square, QK * between)
        L = tl.where(i[:, None] > i[None, :], KK * between * strength[:, None], 0.0)
        tl.store(inverses + square, invert(L, Q, OPERAND))
