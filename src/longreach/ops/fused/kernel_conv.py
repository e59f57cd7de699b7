"""The convolution of a short step, and what the fused scans share with it.

Tokens stay in their order in both directions. The forward taps reach back into the slot's tail; the
reverse ones reach ahead, as far as the end of the block.
"""

import triton
import triton.language as tl

from longreach.ops.gpu import await_inputs, sigmoid

LAYOUT = ["bounds", "slots", "keep"]


@triton.jit
def of_direction(pointers, reverse):
    pointer = pointers[0]
    if len(pointers) == 2:
        if reverse:
            pointer = pointers[1]
    return pointer


@triton.jit
def sequence_layout(bounds, slots, keep, sequence):
    """A sequence's first token, number of tokens, slot, and number of tokens to keep."""
    start = tl.load(bounds + sequence)
    count = tl.load(bounds + sequence + 1) - start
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


@triton.jit(do_not_specialize=LAYOUT)
def convolve_step(
    x, out, weights, biases, tails, bounds, slots, keep, stride, direction_stride,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one sequence's tokens, for some channels of one direction."""
    direction = tl.program_id(2)
    reverse = direction == 1
    start, count, slot, kept = sequence_layout(bounds, slots, keep, tl.program_id(1))
    t = tl.arange(0, TOKENS)[:, None]
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    live = channels < WIDTH
    weight, tail = of_direction(weights, reverse), tails + slot * (TAPS - 1) * WIDTH
    total = tail_taps(tail, weight, t, channels, live & (direction == 0), WIDTH, TAPS)
    if biases is not None:
        total += load_float(of_direction(biases, reverse) + channels, live)

    await_inputs(OVERLAP)
    x += start * stride + direction * direction_stride
    end = tl.minimum(count, (t // BLOCK + 1) * BLOCK)
    for k in tl.static_range(TAPS):
        token = t + tl.where(reverse, TAPS - 1 - k, k + 1 - TAPS)
        tap = load_float(x + token * stride + channels, live & (token >= 0) & (token < end))
        total += tap * load_float(weight + channels * TAPS + k, live)
    out += ((start + t) * len(weights) + direction) * WIDTH
    tl.store(out + channels, silu(total), live & (t < count))
    if (direction == 0) & (kept > 0):
        advance_tail(x, stride, tail, kept, channels, WIDTH, TAPS)
