"""Flash attention with a bias and an expiry for each key, forward and backward.

A program owns OUTER queries (or keys) of one head and walks the opposite tiles INNER at a time, as
its row of the `Schedule` lists them: first those in which only expiry can hide a key, and then
those that need the queries' ranges. The backward pass is two kernels, one for the queries and one
for the keys, values and gates, so nothing is added atomically. A gate's gradient is the sum of its
column of score gradients. Scores are in units of log 2.

Tiles move through tensor descriptors, which fill with zeros past the last token. Per-token vectors
are padded to whole tiles and go the same way: by pointer, every warp would fetch its own copy.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from longreach.ops.gated_attention.schedule import TILE, Schedule
from longreach.ops.gpu import LOG2_E, await_inputs, card, launch, padded

# OUTER, INNER, warps and stages.
_LARGE_TILES = {
    "forward": (64, 64, 4, 3),
    "forward with expiry": (128, 128, 8, 3),
    "queries": (128, 64, 8, 3),
    "keys": (64, 64, 4, 2),
}
_MEDIUM_TILE = (64, 32, 4, 2)
_SMALL_TILE = (32, 32, 4, 1)

_TILE = tl.constexpr(TILE)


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
def _steps(plan, MASKED: tl.constexpr, INNER: tl.constexpr):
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
def _hide(scores, key, expiry, ranges, MASKED: tl.constexpr, EXPIRES: tl.constexpr):
    """`key` and `expiry` lie along one axis of `scores`, and the four `ranges` along the other."""
    first, last, start, end = ranges
    if MASKED:
        seen = (first <= key) & (key < last)
        if EXPIRES:
            seen &= last <= expiry
        scores = tl.where(seen | ((start <= key) & (key < end)), scores, -float("inf"))
    elif EXPIRES:
        scores = tl.where(last <= expiry, scores, -float("inf"))
    return scores


@triton.jit
def _own_queries(plan, plan_stride, ranges, queries, OUTER: tl.constexpr):
    """This program's first query, its row of the schedule, and its queries' ranges as columns."""
    own = (tl.num_programs(0) - 1 - tl.program_id(0)) * OUTER  # Late ones have most to do.
    at = ranges + own + tl.arange(0, OUTER)[:, None]
    seen = tl.load(at), tl.load(at + queries), tl.load(at + 2 * queries), tl.load(at + 3 * queries)
    return own, plan + (own // _TILE).to(tl.int64) * plan_stride, seen


@triton.jit
def _scores(
    q, k, Bias, Expiry, gate_head, at, seen, scale, MASKED: tl.constexpr, EXPIRES: tl.constexpr
):
    scores = dot(q, k.T) * (scale * LOG2_E) + Bias.load([gate_head, at])
    key = at + tl.arange(0, k.shape[0])[None, :]
    return _hide(scores, key, Expiry.load([gate_head, at]), seen, MASKED, EXPIRES)


@triton.jit(do_not_specialize=["queries", "plan_stride"])
def _forward(
    plan, ranges, log_mass, Q, Out, K, V, Bias, Expiry, scale, queries, plan_stride,
    GROUP: tl.constexpr, DIM: tl.constexpr, EXPIRES: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    own, plan, seen = _own_queries(plan, plan_stride, ranges, queries, OUTER)
    head, gate_head = tl.program_id(1), tl.program_id(1) // GROUP
    q = Q.load([own, head * DIM])
    peak, mass = tl.full((OUTER,), -1e30, tl.float32), tl.zeros((OUTER,), tl.float32)
    total = tl.zeros((OUTER, DIM), tl.float32)
    for masked in tl.static_range(2):
        steps, runs = _steps(plan, masked, INNER)
        for step in range(steps):
            at = _offset(plan, runs, step, masked, INNER)
            k, v = K.load([at, gate_head * DIM]), V.load([at, gate_head * DIM])
            scores = _scores(q, k, Bias, Expiry, gate_head, at, seen, scale, masked, EXPIRES)
            peak, mass, total = absorb(scores, v, peak, mass, total)
    mass = tl.maximum(mass, 1.0)  # Only a padding query has less.
    Out.store([own, head * DIM], (total * (1 / mass)[:, None]).to(q.dtype))
    # A padding query's block is empty. An infinite mass leaves it no weights in the backward pass.
    query = own + tl.arange(0, OUTER)
    real = tl.load(ranges + 3 * queries + query) > 0
    logarithm = tl.where(real, peak + tl.log2(mass), float("inf"))
    tl.store(log_mass + head.to(tl.int64) * queries + query, logarithm)


@triton.jit(do_not_specialize=["queries", "plan_stride"])
def _queries(
    plan, ranges, log_mass, means, Q, Out, Grad, GradQ, K, V, Bias, Expiry,
    scale, queries, plan_stride,
    GROUP: tl.constexpr, DIM: tl.constexpr, EXPIRES: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The queries' gradient, and `means`: each query's weighted mean of grad · v."""
    await_inputs(OVERLAP)
    own, plan, seen = _own_queries(plan, plan_stride, ranges, queries, OUTER)
    head, gate_head = tl.program_id(1), tl.program_id(1) // GROUP
    place = head.to(tl.int64) * queries + own + tl.arange(0, OUTER)
    q, grad = Q.load([own, head * DIM]), Grad.load([own, head * DIM])
    mean = tl.sum(grad.to(tl.float32) * Out.load([own, head * DIM]).to(tl.float32), 1)
    tl.store(means + place, mean)
    logarithm = tl.load(log_mass + place)
    total = tl.zeros((OUTER, DIM), tl.float32)
    for masked in tl.static_range(2):
        steps, runs = _steps(plan, masked, INNER)
        for step in range(steps):
            at = _offset(plan, runs, step, masked, INNER)
            k, v = K.load([at, gate_head * DIM]), V.load([at, gate_head * DIM])
            scores = _scores(q, k, Bias, Expiry, gate_head, at, seen, scale, masked, EXPIRES)
            weights = tl.exp2(scores - logarithm[:, None])
            total = dot(weights * (dot(grad, v.T) - mean[:, None]), k, total)
    GradQ.store([own, head * DIM], (total * scale).to(q.dtype))


@triton.jit(do_not_specialize=["keys", "plan_stride"])
def _keys(
    plan, bias, expiry, grad_gates, K, V, GradK, GradV, Q, Grad, Ranges, LogMass, Means,
    scale, keys, plan_stride,
    GROUP: tl.constexpr, DIM: tl.constexpr, EXPIRES: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Scores are computed as (keys, queries), so that no product's result is transposed."""
    await_inputs(OVERLAP)
    own, gate_head = tl.program_id(0) * OUTER, tl.program_id(1)
    plan += (own // _TILE).to(tl.int64) * plan_stride
    key = own + tl.arange(0, OUTER)[:, None]
    place = gate_head.to(tl.int64) * keys + key
    bias, expiry = tl.load(bias + place), tl.load(expiry + place)
    k, v = K.load([own, gate_head * DIM]), V.load([own, gate_head * DIM])
    grad_k, grad_v = tl.zeros((OUTER, DIM), tl.float32), tl.zeros((OUTER, DIM), tl.float32)
    grad_gate = tl.zeros((OUTER,), tl.float32)
    for masked in tl.static_range(2):
        steps, runs = _steps(plan, masked, INNER)
        for turn in range(steps * GROUP):
            at = _offset(plan, runs, turn // GROUP, masked, INNER)
            head = gate_head * GROUP + turn % GROUP
            q, grad = Q.load([at, head * DIM]), Grad.load([at, head * DIM])
            earlier = Ranges.load([0, at]), Ranges.load([1, at])
            seen = earlier + (Ranges.load([2, at]), Ranges.load([3, at]))
            scores = _hide(
                dot(k, q.T) * (scale * LOG2_E) + bias, key, expiry, seen, masked, EXPIRES
            )
            weights = tl.exp2(scores - LogMass.load([head, at]))
            grad_v = dot(weights, grad, grad_v)
            grad_scores = weights * (dot(v, grad.T) - Means.load([head, at]))
            grad_k = dot(grad_scores, q, grad_k)
            grad_gate += tl.sum(grad_scores, 1)
    GradK.store([own, gate_head * DIM], (grad_k * scale).to(k.dtype))
    GradV.store([own, gate_head * DIM], grad_v.to(k.dtype))
    tl.store(grad_gates + place, grad_gate[:, None])


def _constants(kernel: str, q: Tensor, k: Tensor, expiry: Tensor | None) -> dict[str, Any]:
    head_bytes = q.shape[2] * q.itemsize
    if head_bytes <= 256 and q.itemsize == 2 and _roomy(q.device):
        outer, inner, warps, stages = _LARGE_TILES[kernel]
    else:
        outer, inner, warps, stages = _MEDIUM_TILE if head_bytes <= 256 else _SMALL_TILE
    shapes = {"GROUP": q.shape[1] // k.shape[1], "DIM": q.shape[2], "EXPIRES": expiry is not None}
    return shapes | {"OUTER": outer, "INNER": inner, "num_warps": warps, "num_stages": stages}


def _roomy(device: torch.device) -> bool:
    """Whether a program may have the 227 KB of shared memory that the large tiles need."""
    return (9, 0) <= card(device).capability < (12, 0)


def _described(tokens: int, *tensors: Tensor) -> list[TensorDescriptor]:
    """Descriptors that read `tokens` tokens of one head, from (T, heads, h) or from (heads, T)."""
    return [
        TensorDescriptor(t, [len(t), t[0].numel()], [t.stride(0), 1], [tokens, t.shape[2]])
        if t.ndim == 3
        else TensorDescriptor(t, list(t.shape), [t.shape[1], 1], [1, tokens])
        for t in tensors
    ]


def _aligned(t: Tensor) -> Tensor:
    """`t`, copied unless it lies as a descriptor needs: heads side by side, rows on 16 bytes."""
    packed = t.stride()[1:] == (t.shape[2], 1) and t.stride(0) >= t[0].numel()
    if packed and t.data_ptr() % 16 == 0 and t.stride(0) * t.itemsize % 16 == 0:
        return t
    return t.new_empty(t.shape).copy_(t)


def _per_key(gates: Tensor, expiry: Tensor | None) -> tuple[Tensor, Tensor]:
    padding = (0, -gates.shape[1] % TILE)
    bias = F.pad(gates * LOG2_E.value, padding).contiguous()
    return bias, bias if expiry is None else F.pad(expiry, padding).contiguous()


@torch.library.custom_op("longreach::gated_attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, expiry: Tensor | None,
    ranges: Tensor, by_query: Tensor, by_key: Tensor, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q, k, v = map(_aligned, (q, k, v))
    (bias, ends), queries = _per_key(gates, expiry), ranges.shape[1]
    out, log_mass = q.new_empty(q.shape), bias.new_empty(q.shape[1], queries)
    tile = _constants("forward" if expiry is None else "forward with expiry", q, k, expiry)
    launch(
        _forward, (queries // tile["OUTER"], q.shape[1]), by_query, ranges, log_mass,
        *_described(tile["OUTER"], q, out), *_described(tile["INNER"], k, v, bias, ends),
        scale, queries, by_query.shape[1], **tile,
    )  # fmt: skip
    return out, log_mass


@torch.library.custom_op("longreach::gated_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, out: Tensor, log_mass: Tensor,
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, expiry: Tensor | None,
    ranges: Tensor, by_query: Tensor, by_key: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    grad, out, q, k, v = map(_aligned, (grad, out, q, k, v))
    (bias, ends), queries = _per_key(gates, expiry), ranges.shape[1]
    grad_q, grad_k, grad_v, grad_gates, means = (
        t.new_empty(t.shape) for t in (q, k, v, bias, log_mass)
    )
    tile = _constants("queries", q, k, expiry)
    launch(
        _queries, (queries // tile["OUTER"], q.shape[1]), by_query, ranges, log_mass, means,
        *_described(tile["OUTER"], q, out, grad, grad_q),
        *_described(tile["INNER"], k, v, bias, ends), scale, queries, by_query.shape[1], **tile,
    )  # fmt: skip
    tile = _constants("keys", q, k, expiry)
    launch(
        _keys, (bias.shape[1] // tile["OUTER"], k.shape[1]), by_key, bias, ends, grad_gates,
        *_described(tile["OUTER"], k, v, grad_k, grad_v),
        *_described(tile["INNER"], q, grad, ranges, log_mass, means),
        scale, bias.shape[1], by_key.shape[1], **tile,
    )  # fmt: skip
    return grad_q, grad_k, grad_v, gates.new_empty(gates.shape).copy_(grad_gates[:, : len(k)])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:-1])
    ctx.mark_non_differentiable(output[1])
    ctx.scale = inputs[-1]


_attention.register_fake(
    lambda q, k, v, gates, expiry, ranges, *_: (
        q.new_empty(q.shape),
        gates.new_empty(q.shape[1], ranges.shape[1]),
    )
)
_gradients.register_fake(
    lambda grad, out, log_mass, *inputs: tuple(t.new_empty(t.shape) for t in inputs[:4])
)
_attention.register_autograd(
    lambda ctx, grad, _: (*_gradients(grad, *ctx.saved_tensors, ctx.scale), *[None] * 5),
    setup_context=_save,
)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, expiry: Tensor | None, plan: Schedule,
    scale: float,
) -> Tensor:  # fmt: skip
    """k and v are (T, Hg, h); gates and expiry are (Hg, T)."""
    head_dim = q.shape[2]
    extra = padded(head_dim) - head_dim
    q, k, v = (F.pad(t, (0, extra)) if extra else t for t in (q, k, v))
    return _attention(q, k, v, gates, expiry, *plan, scale)[0][..., :head_dim]
