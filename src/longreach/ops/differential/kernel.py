"""λ, the difference of the maps and its norm in one pass. A program takes a few heads."""

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, launch, tile_count
from longreach.ops.operators import operator

_HEADS = 4


@triton.jit(do_not_specialize=["count"])
def _difference(
    maps, lambda_q, lambda_k, gain, out, count, lambda_init, eps,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))
    live = channels < WIDTH
    scale = tl.load(gain + channels, live, 0.0).to(tl.float32) * (1 - lambda_init)
    # The two vectors of each of λq and λk lie end to end, and are as long as a map is wide.
    products = tl.load(lambda_q + channels, live, 0.0).to(tl.float32)
    products *= tl.load(lambda_k + channels, live, 0.0).to(tl.float32)
    added = tl.exp(tl.sum(tl.where(channels < WIDTH // 2, products, 0.0)))
    removed = tl.exp(tl.sum(tl.where(channels < WIDTH // 2, 0.0, products)))

    await_inputs(OVERLAP)
    heads = tl.program_id(0).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    inside = (heads < count) & live[None, :]
    cells = maps + (heads + heads // GROUP * GROUP) * WIDTH + channels[None, :]
    first = tl.load(cells, inside, 0.0).to(tl.float32)
    second = tl.load(cells + GROUP * WIDTH, inside, 0.0).to(tl.float32)
    x = first - (added - removed + lambda_init) * second
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * scale[None, :]
    tl.store(out + heads * WIDTH + channels[None, :], x, inside)


def _output(maps: Tensor, *_: object) -> Tensor:
    rows, groups, _two, group, width = maps.shape
    return maps.new_empty(rows, groups * group, width)


@operator("normed_difference", _output)
def triton_difference(
    maps: Tensor, lambda_q: Tensor, lambda_k: Tensor, lambda_init: float, gain: Tensor, eps: float
) -> Tensor:
    out = _output(maps)
    count = out.shape[0] * out.shape[1]
    launch(
        _difference, (tile_count(count, _HEADS),), maps, lambda_q, lambda_k, gain, out, count,
        lambda_init, eps, GROUP=maps.shape[3], WIDTH=maps.shape[4], HEADS=_HEADS, num_warps=1,
    )  # fmt: skip
    return out
