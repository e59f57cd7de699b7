"""One-neuron experts by plain indexing, which builds two (T, K, width) tensors."""

from collections.abc import Callable

from torch import Tensor


def reference_mix(
    x: Tensor,
    down: Tensor,
    up: Tensor,
    picks: Tensor,
    weights: Tensor,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    strengths = weights * activation((down[picks].to(x.dtype) @ x[:, :, None])[:, :, 0])
    return (strengths.to(x.dtype)[:, None] @ up[picks].to(x.dtype))[:, 0]
