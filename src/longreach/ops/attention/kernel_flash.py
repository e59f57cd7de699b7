"""Flash attention's three kernels, for any mask of two or three ranges of keys for each query.

A program owns OUTER queries (or keys) of one head and walks the opposite tiles INNER at a time, as
its row of the `Schedule` lists them: first those that need no mask, and then those that need the
queries' ranges. The backward pass is two kernels, one for the queries and one for the keys and
values, so nothing is added atomically. Scores are in units of log 2.

Dynamic mask attention gives each key a `Bias` and perhaps an `Expiry`; otherwise both are None.
A bias's gradient is the sum of its column of score gradients.

Tiles move through tensor descriptors, which fill with zeros past the last token. Per-token vectors
are padded to whole tiles and go the same way: by pointer, every warp would fetch its own copy.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.attention.visibility import TILE, Schedule
from longreach.ops.gpu import LOG2_E, card, launch, padded
from longreach.ops.gpu.cards import HOPPER_MEMORY
from longreach.ops.gpu.descriptors import Descriptor
from longreach.ops.operators import operator

_TILE = tl.constexpr(TILE)


class Tiles(NamedTuple):
    outer: int
    inner: int
    warps: int
    stages: int


# For heads of up to 128 half-precision channels, with the shared memory of an H100.
_ROOMY = {"outputs": Tiles(64, 64, 4, 3), "gradients": Tiles(64, 64, 4, 2)}
# Otherwise by the most bytes in one head of a token.
_TIGHT = {256: Tiles(64, 32, 4, 2), 512: Tiles(32, 32, 4, 1)}
_LEAST = Tiles(16, 16, 4, 1)


@triton.jit
def dot(a, b, total=None):
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3")


@triton.jit
def absorb(scores, v, peak, mass, total):
    """Add a tile of keys to a running softmax."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - higher[:, None])
    shrink = tl.exp2(peak - higher)
    return higher, mass * shrink + tl.sum(weights, 1), dot(weights, v, total * shrink[:, None])


@triton.jit
def _program(HEADS: tl.constexpr, LATE_FIRST: tl.constexpr):
    """This program's tile and head. Neighbours take the heads of one tile, which lie together."""
    turn = tl.num_programs(0) - 1 - tl.program_id(0) if LATE_FIRST else tl.program_id(0)
    return turn // HEADS, turn % HEADS


@triton.jit
def _steps(plan, MASKED: tl.constexpr, INNER: tl.constexpr):
    """How many stretches of INNER a phase has, and the runs that need no mask."""
    tiles = tl.load(plan + 4) if MASKED else tl.load(plan + 1) + tl.load(plan + 3)
    return tiles * (_TILE // INNER), (tl.load(plan), tl.load(plan + 1), tl.load(plan + 2))


@triton.jit
def _offset(plan, runs, step, MASKED: tl.constexpr, INNER: tl.constexpr):
    """The first token of the `step`-th stretch of INNER."""
    entry = step // (_TILE // INNER)
    if MASKED:
        tile = tl.load(plan + 5 + entry)
    else:
        tile = entry + tl.where(entry < runs[1], runs[0], runs[2] - runs[1])
    return (tile - entry) * _TILE + step * INNER


@triton.jit
def _finish(products, scale, bias, key, expiry, ranges, MASKED: tl.constexpr):
    """Scores from q · k. `bias`, `key` and `expiry` lie along one axis, `ranges` the other."""
    first, last, start, end = ranges[:4]
    scores = products * (scale * LOG2_E)
    if bias is not None:
        scores += bias
    if MASKED:
        seen = (first <= key) & (key < last)
        if expiry is not None:
            seen &= last <= expiry
        if len(ranges) > 4:
            seen |= (ranges[4] <= key) & (key < ranges[5])
        scores = tl.where(seen | ((start <= key) & (key < end)), scores, -float("inf"))
    elif expiry is not None:
        scores = tl.where(last <= expiry, scores, -float("inf"))
    return scores


@triton.jit
def _columns(ranges, own, queries, OUTER: tl.constexpr, SINKS: tl.constexpr):
    """The ranges of the queries from `own` on."""
    at = ranges + own + tl.arange(0, OUTER)[:, None]
    seen = tl.load(at), tl.load(at + queries), tl.load(at + 2 * queries), tl.load(at + 3 * queries)
    return seen + (tl.load(at + 4 * queries), tl.load(at + 5 * queries)) if SINKS else seen


@triton.jit
def _scores(q, k, Bias, Expiry, key_head, at, seen, scale, MASKED: tl.constexpr):
    bias = None if Bias is None else Bias.load([key_head, at])
    expiry = None if Expiry is None else Expiry.load([key_head, at])
    key = at + tl.arange(0, k.shape[0])[None, :]
    return _finish(dot(q, k.T), scale, bias, key, expiry, seen, MASKED)


@triton.jit(do_not_specialize=["queries", "plan_stride"])
def outputs(
    plan, ranges, log_mass, Q, Out, K, V, Bias, Expiry, scale, queries, plan_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SINKS: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    tile, head = _program(HEADS, LATE_FIRST=True)
    own, key_head = tile * OUTER, head // GROUP
    plan += (own // _TILE).to(tl.int64) * plan_stride
    seen, q = _columns(ranges, own, queries, OUTER, SINKS), Q.load([own, head * DIM])
    peak, mass = tl.full((OUTER,), -1e30, tl.float32), tl.zeros((OUTER,), tl.float32)
    total = tl.zeros((OUTER, V_DIM), tl.float32)
    for masked in tl.static_range(2):
        steps, runs = _steps(plan, masked, INNER)
        for step in range(steps):
            at = _offset(plan, runs, step, masked, INNER)
            k, v = K.load([at, key_head * DIM]), V.load([at, key_head * V_DIM])
            scores = _scores(q, k, Bias, Expiry, key_head, at, seen, scale, masked)
            peak, mass, total = absorb(scores, v, peak, mass, total)
    mass = tl.maximum(mass, 1.0)  # Only a padding query has less.
    Out.store([own, head * V_DIM], (total * (1 / mass)[:, None]).to(q.dtype))
    # A padding query's block is empty. An infinite mass leaves it no weights in the backward pass.
    query = own + tl.arange(0, OUTER)
    real = tl.load(ranges + 3 * queries + query) > 0
    logarithm = tl.where(real, peak + tl.log2(mass), float("inf"))
    tl.store(log_mass + head.to(tl.int64) * queries + query, logarithm)


@triton.jit(do_not_specialize=["queries", "plan_stride"])
def query_gradients(
    plan, ranges, log_mass, means, Q, Out, Grad, GradQ, K, V, Bias, Expiry,
    scale, queries, plan_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SINKS: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """Also writes `means`: each query's weighted mean of grad · v."""
    tile, head = _program(HEADS, LATE_FIRST=True)
    own, key_head = tile * OUTER, head // GROUP
    plan += (own // _TILE).to(tl.int64) * plan_stride
    place = head.to(tl.int64) * queries + own + tl.arange(0, OUTER)
    seen, q = _columns(ranges, own, queries, OUTER, SINKS), Q.load([own, head * DIM])
    grad = Grad.load([own, head * V_DIM])
    mean = tl.sum(grad.to(tl.float32) * Out.load([own, head * V_DIM]).to(tl.float32), 1)
    tl.store(means + place, mean)
    logarithm = tl.load(log_mass + place)
    total = tl.zeros((OUTER, DIM), tl.float32)
    for masked in tl.static_range(2):
        steps, runs = _steps(plan, masked, INNER)
        for step in range(steps):
            at = _offset(plan, runs, step, masked, INNER)
            k, v = K.load([at, key_head * DIM]), V.load([at, key_head * V_DIM])
            scores = _scores(q, k, Bias, Expiry, key_head, at, seen, scale, masked)
            weights = tl.exp2(scores - logarithm[:, None])
            total = dot(weights * (dot(grad, v.T) - mean[:, None]), k, total)
    GradQ.store([own, head * DIM], (total * scale).to(q.dtype))


@triton.jit(do_not_specialize=["keys", "plan_stride"])
def key_gradients(
    plan, biases, expiries, grad_biases, K, V, GradK, GradV, Q, Grad, Ranges, LogMass, Means,
    scale, keys, plan_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SINKS: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """Scores are computed as (keys, queries), so that no product's result is transposed."""
    tile, key_head = _program(HEADS, LATE_FIRST=False)
    own = tile * OUTER
    plan += (own // _TILE).to(tl.int64) * plan_stride
    key = own + tl.arange(0, OUTER)[:, None]
    place = key_head.to(tl.int64) * keys + key
    bias = None if biases is None else tl.load(biases + place)
    expiry = None if expiries is None else tl.load(expiries + place)
    k, v = K.load([own, key_head * DIM]), V.load([own, key_head * V_DIM])
    grad_k, grad_v = tl.zeros((OUTER, DIM), tl.float32), tl.zeros((OUTER, V_DIM), tl.float32)
    grad_bias = tl.zeros((OUTER,), tl.float32)
    for masked in tl.static_range(2):
        steps, runs = _steps(plan, masked, INNER)
        for turn in range(steps * GROUP):
            at = _offset(plan, runs, turn // GROUP, masked, INNER)
            head = key_head * GROUP + turn % GROUP
            q, grad = Q.load([at, head * DIM]), Grad.load([at, head * V_DIM])
            earlier = Ranges.load([0, at]), Ranges.load([1, at])
            seen = earlier + (Ranges.load([2, at]), Ranges.load([3, at]))
            if SINKS and masked:
                seen = seen + (Ranges.load([4, at]), Ranges.load([5, at]))  # type: ignore
            scores = _finish(dot(k, q.T), scale, bias, key, expiry, seen, masked)
            weights = tl.exp2(scores - LogMass.load([head, at]))
            grad_v = dot(weights, grad, grad_v)
            grad_scores = weights * (dot(v, grad.T) - Means.load([head, at]))
            grad_k = dot(grad_scores, q, grad_k)
            if biases is not None:
                grad_bias += tl.sum(grad_scores, 1)
    GradK.store([own, key_head * DIM], (grad_k * scale).to(k.dtype))
    GradV.store([own, key_head * V_DIM], grad_v.to(k.dtype))
    if biases is not None:
        tl.store(grad_biases + place, grad_bias[:, None])


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, plan: Schedule, scale: float,
    bias: Tensor | None = None, expiry: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`bias` and `expiry` are (Hk, T). Query i sees earlier key j only if last[i] ≤ expiry[j]."""
    value_dim = v.shape[2]
    if v.shape[1] != k.shape[1]:
        v = v.repeat_interleave(k.shape[1] // v.shape[1], dim=1)
    q, k, v = map(_widened, (q, k, v))
    out = _attention(q, k, v, bias, expiry, *plan, scale)[0]
    return out if out.shape[2] == value_dim else out[..., :value_dim]


def _widened(t: Tensor) -> Tensor:
    extra = padded(t.shape[2]) - t.shape[2]
    return F.pad(t, (0, extra)) if extra else t


def _tiles(kernel: str, q: Tensor, v: Tensor) -> Tiles:
    head_bytes = max(q.shape[2], v.shape[2]) * q.itemsize
    if q.itemsize == 2 and head_bytes <= 256 and card(q.device).shared_memory >= HOPPER_MEMORY:
        return _ROOMY[kernel]
    return next((tiles for most, tiles in _TIGHT.items() if head_bytes <= most), _LEAST)


def _walk(
    kernel: Any, tiles: Tiles, plan: Tensor,
    vectors: list[Tensor | None], own: list[Tensor], opposite: list[Tensor | None],
    scale: float, **shapes: int,
) -> None:  # fmt: skip
    """One program for each head and tile of the `own` tensors."""
    tokens, heads = TILE * len(plan), own[0].shape[1]
    launch(
        kernel, (tokens // tiles.outer * heads,), plan, *vectors,
        *(_described(t, tiles.outer) for t in own),
        *(None if t is None else _described(t, tiles.inner) for t in opposite),
        scale, tokens, plan.shape[1], HEADS=heads, **shapes,
        OUTER=tiles.outer, INNER=tiles.inner, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _shapes(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor) -> dict[str, int]:
    widths = {"DIM": q.shape[2], "V_DIM": v.shape[2]}
    return {"GROUP": q.shape[1] // k.shape[1], **widths, "SINKS": len(ranges) > 4}


def _described(t: Tensor, tokens: int) -> Descriptor:
    """Reads `tokens` tokens of one head, from (T, heads, h) or from (heads, T)."""
    shape = t.shape
    if len(shape) == 2:
        return Descriptor(t, shape, (shape[1], 1), (1, tokens))
    return Descriptor(t, (shape[0], shape[1] * shape[2]), (t.stride(0), 1), (tokens, shape[2]))


def _aligned(t: Tensor) -> Tensor:
    """`t`, copied unless it lies as a descriptor needs: heads side by side, rows on 16 bytes."""
    (_, heads, width), (stride, *inner) = t.shape, t.stride()
    packed = inner == [width, 1] and stride >= heads * width
    if packed and t.data_ptr() % 16 == 0 and stride * t.itemsize % 16 == 0:
        return t
    return t.new_empty(t.shape).copy_(t)


def _per_key(bias: Tensor | None, expiry: Tensor | None) -> list[Tensor | None]:
    """The two vectors as the kernels read them: in units of log 2, and padded to whole tiles."""
    vectors = None if bias is None else bias * LOG2_E.value, expiry
    return [None if t is None else F.pad(t, (0, -t.shape[1] % TILE)).contiguous() for t in vectors]


def _gradient_shapes(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_bias = q.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), grad_bias


@operator("flash_attention_backward", _gradient_shapes)
def _gradients(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, expiry: Tensor | None,
    ranges: Tensor, by_query: Tensor, by_key: Tensor, scale: float,
    out: Tensor, log_mass: Tensor, grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    q, k, v, out, grad = map(_aligned, (q, k, v, out, grad))
    grad_q, grad_k, grad_v, grad_bias = _gradient_shapes(q, k, v, bias)
    per_key, means = _per_key(bias, expiry), torch.empty_like(log_mass)
    tiles, shapes = _tiles("gradients", q, v), _shapes(q, k, v, ranges)
    _walk(
        query_gradients, tiles, by_query, [ranges, log_mass, means], [q, out, grad, grad_q],
        [k, v, *per_key], scale, **shapes,
    )  # fmt: skip
    sums = None if bias is None else bias.new_empty(len(bias), TILE * len(by_key))
    _walk(
        key_gradients, tiles, by_key, [*per_key, sums], [k, v, grad_k, grad_v],
        [q, grad, ranges, log_mass, means], scale, **shapes,
    )  # fmt: skip
    return grad_q, grad_k, grad_v, grad_bias if sums is None else grad_bias.copy_(sums[:, : len(k)])


def _output_shapes(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, expiry: Tensor | None, ranges: Tensor,
    *_: object,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    log_mass = q.new_empty(q.shape[1], ranges.shape[1], dtype=torch.float32)
    return q.new_empty(*q.shape[:2], v.shape[2]), log_mass


@operator(
    "flash_attention",
    _output_shapes,
    saves=lambda inputs, output: (*inputs, *output),
    backward=lambda *arguments: _gradients(*arguments[:-1]),  # `log_mass` has no gradient.
)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, expiry: Tensor | None,
    ranges: Tensor, by_query: Tensor, by_key: Tensor, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q, k, v = map(_aligned, (q, k, v))
    out, log_mass = _output_shapes(q, k, v, bias, expiry, ranges)
    _walk(
        outputs, _tiles("outputs", q, v), by_query, [ranges, log_mass], [q, out],
        [k, v, *_per_key(bias, expiry)], scale, **_shapes(q, k, v, ranges),
    )  # fmt: skip
    return out, log_mass
