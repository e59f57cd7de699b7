"""Launches the flash kernels, as a differentiable operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from longreach.ops.attention.kernel_flash_tiles import key_gradients, outputs, query_gradients
from longreach.ops.attention.schedule import TILE, Schedule
from longreach.ops.gpu import LOG2_E, card, launch, padded
from longreach.ops.operators import operator


class Tiles(NamedTuple):
    outer: int
    inner: int
    warps: int
    stages: int


# For heads of up to 128 half-precision channels, with the shared memory of an H100.
_ROOMY = {"outputs": Tiles(64, 64, 4, 3), "gradients": Tiles(64, 64, 4, 2)}
_ROOMY_MEMORY = 227 * 1024
# Otherwise by the most bytes in one head of a token.
_TIGHT = {256: Tiles(64, 32, 4, 2), 512: Tiles(32, 32, 4, 1)}
_LEAST = Tiles(16, 16, 4, 1)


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
    if q.itemsize == 2 and head_bytes <= 256 and card(q.device).shared_memory >= _ROOMY_MEMORY:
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


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> dict[str, int]:
    return {"GROUP": q.shape[1] // k.shape[1], "DIM": q.shape[2], "V_DIM": v.shape[2]}


def _described(t: Tensor, tokens: int) -> TensorDescriptor:
    """Reads `tokens` tokens of one head, from (T, heads, h) or from (heads, T)."""
    shape = t.shape
    if len(shape) == 2:
        return TensorDescriptor(t, list(shape), [shape[1], 1], [1, tokens])
    return TensorDescriptor(
        t, [shape[0], shape[1] * shape[2]], [t.stride(0), 1], [tokens, shape[2]]
    )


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
    tiles, shapes = _tiles("gradients", q, v), _shapes(q, k, v)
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
        [k, v, *_per_key(bias, expiry)], scale, **_shapes(q, k, v),
    )  # fmt: skip
    return out, log_mass
