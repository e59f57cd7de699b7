"""Picks each token's k of E routed experts, and runs those of a decoding step.

s = softmax(logits) or σ(logits)                    s: (T, E)
picks = the k largest s + bias, in the open groups  a group's merit is its two largest, summed
w = scale · s[picks] [/ (Σ s[picks] + ε)]           picks, w: (T, k)
"""

import torch
from torch import Tensor

from longreach.ops.backend import fuses_by_hand, upcast
from longreach.ops.quantized import Matrix
from longreach.spec.experts import RoutedExperts

_MOST_EXPERTS = 1024  # One warp holds a token's scores.
_WIDEST_BYTES = 2**17  # A program holds whole rows of the weights in registers.


def route(logits: Tensor, bias: Tensor | None, spec: RoutedExperts) -> tuple[Tensor, Tensor]:
    """The picks, and their weights in at least fp32."""
    if _infers(logits) and spec.groups == 1 and spec.experts <= _MOST_EXPERTS:
        from longreach.ops.routed.kernel import triton_route

        return triton_route(logits.contiguous(), bias, spec)
    scores = _scores(logits, spec)
    merits = scores.detach() if bias is None else scores.detach() + bias
    if spec.groups > 1:
        merits = merits.unflatten(1, (spec.groups, -1))
        of_groups = merits.topk(2).values.sum(2)
        best = of_groups.topk(spec.top_groups).indices
        closed = torch.ones_like(of_groups, dtype=torch.bool).scatter(1, best, False)
        merits = merits.masked_fill(closed[..., None], -torch.inf).flatten(1)
    picks = merits.topk(spec.top_k).indices
    weights = scores.gather(1, picks)
    if spec.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + spec.normalize_eps)
    return picks, weights if spec.scale == 1 else weights * spec.scale


def probabilities(logits: Tensor, spec: RoutedExperts) -> Tensor:
    """Each expert's share of a token's scores."""
    scores = _scores(logits, spec)
    return scores if spec.score == "softmax" else scores / scores.sum(1, keepdim=True)


def are_few_picks(x: Tensor, weight: Matrix, spec: RoutedExperts) -> bool:
    """Whether `mix_few_picks` can take x, and few of its tokens are likely to share an expert."""
    widest = max(x.shape[1] * 2, spec.top_k * spec.hidden + (spec.shared or 0))
    fits = _infers(x) and x.dtype == weight.dtype and widest * x.itemsize <= _WIDEST_BYTES
    return fits and len(x) <= max(1, spec.experts // (2 * spec.top_k))


def mix_few_picks(
    x: Tensor, picks: Tensor, weights: Tensor, first: Matrix, second: Matrix, shared: list[Matrix]
) -> Tensor:
    """Σ weights · MLP(x) over the picks, in two launches that read no other expert.

    `second` is (E, width, hidden). `first` is (E, 2 hidden, width) for SwiGLU, and half as tall for
    a squared ReLU. `shared` is empty, or has an expert for every token: its two matrices, and
    perhaps the row (1, width) of its gate.
    """
    from longreach.ops.routed.kernel import triton_mix

    x, picks, weights = (tensor.contiguous() for tensor in (x, picks, weights))
    return triton_mix(x, picks, weights, first, second, *shared)


def _scores(logits: Tensor, spec: RoutedExperts) -> Tensor:
    return upcast(logits).softmax(1) if spec.score == "softmax" else upcast(logits).sigmoid()


def _infers(x: Tensor) -> bool:
    """The kernels have no gradients."""
    return not torch.is_grad_enabled() and fuses_by_hand(x)
