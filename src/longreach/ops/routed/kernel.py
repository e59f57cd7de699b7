"""Routed experts for the few tokens of a decoding step: pick, project inward, project outward.

A token's picks and its shared expert make one wide MLP, of k × hidden + shared channels. Both
products find a channel's weights through the picks, and otherwise work as `linear.kernel` does: a
program holds a few whole rows. The outward one knows the picks from two kernels back, so it streams
its weights while the inward one still runs. The inward one starts with the shared expert, whose
weights it can ask for while the picks are being made.

Matrices in int8 come with `scales` and `shared_scales`, which are otherwise None.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import await_inputs, dense, launch, sigmoid, tile_count
from longreach.ops.gpu.kernel_parts import load_float, prefetch, silu
from longreach.ops.linear.kernel import row_tile
from longreach.ops.linear.kernel_int8 import STEP, widen
from longreach.ops.quantized import Matrix, Quantized
from longreach.spec.experts import RoutedExperts


@triton.jit
def _route(
    logits, bias, picks, weights, scale, eps,
    EXPERTS: tl.constexpr, K: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one token. Its picks stay in range even if its logits are NaN."""
    token = tl.program_id(0).to(tl.int64)
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    merits = tl.where(e < EXPERTS, 0.0, float("-inf"))
    if bias is not None:
        merits += load_float(bias + e, e < EXPERTS)
    await_inputs(OVERLAP)
    scores = tl.load(logits + token * EXPERTS + e, e < EXPERTS, float("-inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merits += scores
    ranks = tl.full(e.shape, K, tl.int32)
    for rank in range(K):
        pick = tl.min(tl.where((merits == tl.max(merits)) & (e < EXPERTS), e, EXPERTS - 1))
        tl.store(picks + token * K + rank, pick)
        ranks = tl.where(e == pick, rank, ranks)
        merits = tl.where(e == pick, float("-inf"), merits)
    if NORMALIZE:
        scores /= tl.sum(tl.where(ranks < K, scores, 0.0)) + eps
    tl.store(weights + token * K + ranks, scale * scores, ranks < K)


@triton.jit
def _products(x, rows, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """x times each of the rows that start at the pointers `rows`, (n, 1)."""
    total = tl.zeros((rows.shape[0], COLUMNS), tl.float32)
    for first in tl.static_range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(rows + columns, columns < WIDTH, 0.0, eviction_policy="evict_first")
        total += widen(tile) * load_float(x + columns, columns < WIDTH)
    return tl.sum(total, 1)


@triton.jit
def _inward(
    x, picks, weights, experts, scales, shared, shared_scales, shared_gate, out,
    WIDTH: tl.constexpr, K: tl.constexpr, HIDDEN: tl.constexpr, SHARED: tl.constexpr,
    GATED: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes two rows: a channel's gate and value, or without gates two channels."""
    CHANNELS: tl.constexpr = K * HIDDEN + SHARED
    token, pair = tl.program_id(1), tl.arange(0, 2)
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    if GATED:
        channels, half = program + 0 * pair, pair
    else:
        channels, half = tl.minimum(2 * program + pair, CHANNELS - 1), 0 * pair
    routed, place = channels < K * HIDDEN, token * K + channels // HIDDEN
    x += token * WIDTH
    if shared is not None:
        own = shared + (half * SHARED + channels - K * HIDDEN).to(tl.int64) * WIDTH
        if OVERLAP and tl.min(channels) >= K * HIDDEN:
            LINE: tl.constexpr = 1024 // shared.dtype.element_ty.primitive_bitwidth
            lines = LINE * tl.arange(0, triton.next_power_of_2((WIDTH + LINE - 1) // LINE))
            prefetch(own[:, None] + tl.minimum(lines, WIDTH - 1)[None, :])

    await_inputs(OVERLAP, HOLD=True)  # `_outward` reads the picks early.
    expert = tl.load(picks + place, routed, 0).to(tl.int64)
    weight = tl.load(weights + place, routed, 1.0)
    row = (expert * (1 + GATED) + half) * HIDDEN + channels % HIDDEN
    rows = experts + row * WIDTH
    if shared is not None:
        rows = tl.where(routed, rows, own)
    if scales is not None:
        scales += row
        if shared is not None:
            scales = tl.where(routed, scales, shared_scales + half * SHARED + channels - K * HIDDEN)
        scale = tl.load(scales)
    u = _products(x, rows[:, None], WIDTH, COLUMNS)
    if scales is not None:
        u *= scale.to(tl.float32) * STEP
    if shared_gate is not None and tl.max(channels) >= K * HIDDEN:
        opening = _products(x, shared_gate + tl.zeros((1, 1), tl.int32), WIDTH, COLUMNS)
        weight = tl.where(routed, weight, sigmoid(opening))
    if GATED:
        u = silu(tl.sum(tl.where(pair == 0, u, 0.0))) * u
    else:
        u = tl.maximum(u, 0.0) * u
    tl.store(out + token * CHANNELS + channels, weight * u, half == GATED)


@triton.jit
def _step_of(steps, channels, FIRST: tl.constexpr, COLUMNS: tl.constexpr, HIDDEN: tl.constexpr):
    """The step of each of the `channels` from FIRST on, which is that of its expert."""
    LOW: tl.constexpr = min(FIRST // HIDDEN, len(steps) - 1)
    step = tl.broadcast_to(steps[LOW], steps[LOW].shape[0], COLUMNS)
    for rank in tl.static_range(LOW + 1, min(len(steps), (FIRST + COLUMNS - 1) // HIDDEN + 1)):
        step = tl.where(channels >= rank * HIDDEN, steps[rank], step)
    return step


@triton.jit
def _outward(
    hidden, picks, experts, scales, shared, shared_scales, out,
    WIDTH: tl.constexpr, K: tl.constexpr, HIDDEN: tl.constexpr, SHARED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = K * HIDDEN + SHARED
    token, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = tl.minimum(rows, WIDTH - 1).to(tl.int64)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    tiles = ()
    for first in tl.static_range(0, CHANNELS, COLUMNS):
        channels = first + columns
        # A gather of the picks would take a trip through shared memory.
        expert = tl.zeros((1, COLUMNS), tl.int64)
        for rank in tl.static_range(first // HIDDEN, min(K, (first + COLUMNS - 1) // HIDDEN + 1)):
            expert = tl.where(channels >= rank * HIDDEN, tl.load(picks + token * K + rank), expert)
        cells = experts + (expert * WIDTH + inside) * HIDDEN + channels % HIDDEN
        if shared is not None:
            own = shared + inside * SHARED + (channels - K * HIDDEN)
            cells = tl.where(channels < K * HIDDEN, cells, own)
        tile = tl.load(cells, channels < CHANNELS, 0.0, eviction_policy="evict_first")
        tiles = tiles + (tile,)  # type: ignore[assignment]
    steps = ()  # For each pick, and then for the shared expert.
    if scales is not None:
        for rank in tl.static_range(K):
            scale = tl.load(scales + tl.load(picks + token * K + rank) * WIDTH + inside)
            steps = steps + (scale.to(tl.float32) * STEP,)  # type: ignore[assignment]
        if shared is not None:
            scale = tl.load(shared_scales + inside)
            steps = steps + (scale.to(tl.float32) * STEP,)  # type: ignore[assignment]

    await_inputs(OVERLAP)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(len(tiles)):
        at = index * COLUMNS + columns
        part = load_float(hidden + token * CHANNELS + at, at < CHANNELS)
        if scales is not None:
            part *= _step_of(steps, at, index * COLUMNS, COLUMNS, HIDDEN)
        total += widen(tiles[index]) * part
    tl.store(out + token * WIDTH + rows, tl.sum(total, 1), rows < WIDTH)


def triton_route(logits: Tensor, bias: Tensor | None, spec: RoutedExperts) -> tuple[Tensor, Tensor]:
    picks = logits.new_empty(len(logits), spec.top_k, dtype=torch.int32)
    weights = torch.empty_like(picks, dtype=torch.float32)
    launch(
        _route, (len(logits),), logits, bias, picks, weights, spec.scale, spec.normalize_eps,
        EXPERTS=spec.experts, K=spec.top_k, SOFTMAX=spec.score == "softmax",
        NORMALIZE=spec.normalize, num_warps=1,
    )  # fmt: skip
    return picks, weights


def _with_scale(weight: Matrix | None) -> tuple[Tensor | None, Tensor | None]:
    return (weight.values, weight.scale) if isinstance(weight, Quantized) else (dense(weight), None)


def triton_mix(
    x: Tensor, picks: Tensor, weights: Tensor, first: Matrix, second: Matrix,
    shared_first: Matrix | None = None, shared_second: Matrix | None = None,
    shared_gate: Matrix | None = None,
) -> Tensor:  # fmt: skip
    (tokens, k), (_, width, hidden) = picks.shape, second.shape
    shared, gated = 0 if shared_second is None else shared_second.shape[1], first.shape[1] > hidden
    sizes = {"WIDTH": width, "K": k, "HIDDEN": hidden, "SHARED": shared}
    channels = k * hidden + shared
    inner, out = x.new_empty(tokens, channels), torch.empty_like(x)
    _, columns, warps = row_tile(width, 1 if isinstance(first, Quantized) else x.itemsize)
    launch(
        _inward, (channels if gated else tile_count(channels, 2), tokens), x, picks, weights,
        *_with_scale(first), *_with_scale(shared_first), shared_gate, inner, **sizes,
        GATED=int(gated), COLUMNS=columns, num_warps=warps,
    )  # fmt: skip
    rows, columns, warps = row_tile(channels, 1 if isinstance(second, Quantized) else x.itemsize)
    launch(
        _outward, (tile_count(width, rows), tokens), inner, picks, *_with_scale(second),
        *_with_scale(shared_second), out, **sizes, ROWS=rows, COLUMNS=columns, num_warps=warps,
    )  # fmt: skip
    return out
