"""Functions that several kernels call."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Triton would compile again whenever the alignment of one of these pointers changed.
LAYOUT = ["cu_seqlens", "slots", "keep"]


@triton.jit
def find_chunk(cu_seqlens, count, chunk, SIZE: tl.constexpr):
    """The sequence of a chunk, that sequence's start and end, and the chunk's start.

    `chunk_capacity` says how chunks are numbered.
    """
    low = chunk * 0
    high = low + count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(cu_seqlens + middle) // SIZE + middle <= chunk
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start = tl.load(cu_seqlens + low)
    return low, start, tl.load(cu_seqlens + low + 1), start + (chunk - start // SIZE - low) * SIZE


@triton.jit
def softplus(x):
    """max(x, 0) + log1p(e), e = exp(−|x|), with a polynomial that keeps tiny results accurate."""
    e = tl.exp2(-LOG2_E * tl.abs(x))
    p = 0.078232234 + e * (-0.0294716824 + e * 0.00521729617)
    p = -0.248472283 + e * (0.191146135 + e * (-0.13670959 + e * p))
    return tl.maximum(x, 0.0) + e * (1.0 + e * (-0.49999596 + e * (0.333201048 + e * p)))


@triton.jit
def sigmoid(x):
    """By the fast reciprocal square root: a division costs several times as much."""
    root = tl.rsqrt(1.0 + tl.exp2(-LOG2_E * x))
    return root * root


@triton.jit
def nonzero(x):
    """A factor that a gradient can divide out again. Two such leave fp32 and bf16 ample range."""
    return tl.where(tl.abs(x) < 1e-15, 1e-15, x)


@triton.jit
def of_direction(pointers, reverse):
    pointer = pointers[0]
    if len(pointers) == 2:
        if reverse:
            pointer = pointers[1]
    return pointer


@triton.jit
def sequence_layout(cu_seqlens, slots, keep, sequence):
    """A sequence's first token, number of tokens, slot, and number of tokens to keep."""
    start = tl.load(cu_seqlens + sequence)
    count = tl.load(cu_seqlens + sequence + 1) - start
    slot = tl.load(slots + sequence).to(tl.int64)
    return start.to(tl.int64), count, slot, tl.load(keep + sequence)


@triton.jit
def load_float(pointer, live):
    return tl.load(pointer, live, 0.0).to(tl.float32)


@triton.jit
def prefetch(pointers):
    """Ask for the cache lines that hold `pointers` to be brought into L2, and do not wait."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers.to(tl.int64)],
        dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def silu(x):
    return x * sigmoid(x)
