"""One-neuron experts by plain indexing, which builds two (T, K, width) tensors."""

from typing import Literal

from torch import Tensor
from torch.nn import functional as F

Activation = Literal["silu", "gelu"]


def reference_mix(
    x: Tensor, down: Tensor, up: Tensor, picks: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    dots = (down[picks].to(x.dtype) @ x[:, :, None])[:, :, 0]
    strengths = weights * getattr(F, activation)(dots)
    return (strengths.to(x.dtype)[:, None] @ up[picks].to(x.dtype))[:, 0]
