"""Routed experts, as in Jamba, optionally beside a shared one.

    p = softmax(W_router x)                                     p: (T, E)
    out = Σ_{e among the k largest p} pₑ SwiGLUₑ(x)  [+ σ(w · x) SwiGLU_shared(x)]

The picks are sorted by expert, so that each projection is one grouped matrix product.
"""

from typing import Any

import torch
from torch import Tensor, nn

from longreach.layers.base import Layer, build_layer, implements
from longreach.layers.context import Context
from longreach.layers.expert_load import report_load
from longreach.layers.linear import Linear
from longreach.layers.ranked import Ranked
from longreach.ops.backend import upcast
from longreach.ops.gate import swiglu
from longreach.ops.grouped import group, grouped_linear
from longreach.spec.experts import RoutedExperts
from longreach.spec.layer import Site
from longreach.spec.mlp import MLP


@implements(RoutedExperts)
class Routed(Layer):
    """`in_proj` and `out_proj` hold the experts' matrices one below the other."""

    def __init__(self, spec: RoutedExperts, site: Site) -> None:
        super().__init__()
        self.spec = spec
        self.router = Linear(site.width, spec.experts, False)
        self.ranked = Ranked()
        self.in_proj = nn.Linear(site.width, spec.experts * 2 * spec.hidden, False)
        self.out_proj = nn.Linear(spec.hidden, spec.experts * site.width, False)
        self.shared = build_layer(MLP(hidden=spec.shared), site) if spec.shared else None
        if self.shared:
            self.shared_gate = nn.Linear(site.width, 1, False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        experts, top_k = self.spec.experts, self.spec.top_k
        logits = self.ranked(self.router(x))
        probabilities = upcast(logits).softmax(-1)
        weights, picks = probabilities.topk(top_k)
        report_load(context, self.spec, picks, lambda: probabilities.mean(0))

        order, offsets = group(picks, experts)
        back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        first, second = (
            p.weight.unflatten(0, (experts, -1)) for p in (self.in_proj, self.out_proj)
        )
        routes = order // top_k, back, top_k
        rows = _Dispatch.apply(x.to(logits.dtype), *routes)
        hidden = swiglu(grouped_linear(rows, first, offsets))
        hidden = hidden * weights.flatten().gather(0, order)[:, None].to(hidden.dtype)
        out = _Combine.apply(grouped_linear(hidden, second, offsets), *routes)
        if self.shared:
            out = out + self.shared_gate(x).sigmoid() * self.shared(x, context)
        return out


class _Dispatch(torch.autograd.Function):
    """A row of x for each sorted pick. `tokens` has its row, and `back` undoes the sorting.

    This and `_Combine` are each other's gradient, so neither needs an atomic scatter.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, back: Tensor, top_k: int) -> Tensor:
        ctx.save_for_backward(back)
        ctx.top_k = top_k
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _summed(grads[0], ctx.saved_tensors[0], ctx.top_k), None, None, None


class _Combine(torch.autograd.Function):
    """The sum of each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, back: Tensor, top_k: int) -> Tensor:
        ctx.save_for_backward(tokens)
        return _summed(rows, back, top_k)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return grads[0].index_select(0, ctx.saved_tensors[0]), None, None, None


def _summed(rows: Tensor, back: Tensor, top_k: int) -> Tensor:
    return rows.index_select(0, back).unflatten(0, (-1, top_k)).sum(1, dtype=rows.dtype)
