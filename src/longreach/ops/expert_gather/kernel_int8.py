"""The forward pass of `kernel`, for tables in int8. A program streams one token's picked rows."""

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.expert_gather.kernel import activate
from longreach.ops.gpu import await_inputs, launch, padded
from longreach.ops.gpu.kernel_parts import load_float
from longreach.ops.linear.kernel_int8 import STEP, widen

_ROWS = 4
_CHANNELS_PER_WARP = 512


@triton.jit
def _mix(
    x, down, down_scale, up, up_scale, picks, weights, out,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, GELU: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    own = load_float(x + token * WIDTH + channel, channel < WIDTH)
    total = tl.zeros_like(own)
    for first in range(0, K, ROWS):
        k = first + tl.arange(0, ROWS)[:, None]
        expert = tl.load(picks + token * K + k, k < K, 0).to(tl.int64)
        probes = tl.load(down + expert * WIDTH + channel, channel < WIDTH, 0)
        terms = tl.load(up + expert * WIDTH + channel, channel < WIDTH, 0)
        dot = tl.sum(own * widen(probes), 1, keep_dims=True)
        strength = activate(dot * load_float(down_scale + expert, k < K) * STEP, GELU)[0]
        weight = load_float(weights + token * K + k, k < K) * load_float(up_scale + expert, k < K)
        total += tl.sum(strength * weight * STEP * widen(terms), 0, keep_dims=True)
    tl.store(out + token * WIDTH + channel, total, channel < WIDTH)


def triton_mix(
    x: Tensor, tables: tuple[Tensor, ...], picks: Tensor, weights: Tensor, gelu: bool
) -> Tensor:
    """`tables` has the values and the scale of U, and then of V."""
    out, width = x.new_empty(x.shape), x.shape[1]
    launch(
        _mix, (len(x),), x.contiguous(), *tables, picks.contiguous(), weights.contiguous(), out,
        K=picks.shape[1], WIDTH=width, ROWS=_ROWS, GELU=gelu,
        num_warps=min(16, max(1, padded(width) // _CHANNELS_PER_WARP)),
    )  # fmt: skip
    return out
