"""The convolution of a short step.

Tokens stay in their order in both directions. The forward taps reach back into the slot's tail; the
reverse ones reach ahead, as far as the end of the block.
"""

import triton
import triton.language as tl

from longreach.ops.fused.kernel_parts import (
    LAYOUT,
    advance_tail,
    load_float,
    of_direction,
    sequence_layout,
    silu,
    tail_taps,
)
from longreach.ops.gpu import await_inputs


@triton.jit(do_not_specialize=LAYOUT)
def convolve_step(
    x, out, weights, biases, tails, cu_seqlens, slots, keep, stride, direction_stride,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one sequence's tokens, for some channels of one direction."""
    direction = tl.program_id(2)
    reverse = direction == 1
    start, count, slot, kept = sequence_layout(cu_seqlens, slots, keep, tl.program_id(1))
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
