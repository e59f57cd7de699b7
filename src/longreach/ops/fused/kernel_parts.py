"""Functions that the fused kernels share."""

import triton
import triton.language as tl

from longreach.ops.gpu import sigmoid

# Triton would compile again whenever the alignment of one of these pointers changed.
LAYOUT = ["cu_seqlens", "slots", "keep"]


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
def silu(x):
    return x * sigmoid(x)


@triton.jit
def tail_taps(tail, weight, t, channels, live, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """What the inputs before the step add to the convolution at its token t."""
    total = 0.0
    for k in tl.static_range(TAPS - 1):
        before = load_float(tail + (t + k) * WIDTH + channels, live & (t + k < TAPS - 1))
        total += before * load_float(weight + channels * TAPS + k, live)
    return total


@triton.jit
def advance_tail(x, stride, tail, kept, channels, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """Shift `kept` rows of x into a tail. No other program may be using these (1, C) channels."""
    rows = tl.arange(0, triton.next_power_of_2(TAPS - 1))[:, None]
    live = (rows < TAPS - 1) & (channels < WIDTH)
    token = rows + kept - (TAPS - 1)
    old = tl.load(tail + (rows + kept) * WIDTH + channels, live & (token < 0))
    new = tl.load(x + token * stride + channels, live & (token >= 0))
    tl.debug_barrier()  # Every thread has read the tail before any writes it.
    tl.store(tail + rows * WIDTH + channels, tl.where(token < 0, old, new.to(old.dtype)), live)
