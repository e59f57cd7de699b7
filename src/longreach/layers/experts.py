"""Mixtures of experts. x is (T, width), and each token picks k of E experts.

Experts of one neuron each, found by product keys (PEER), and Cheems's cross-domain mixture:

    (α, β) = router(x)                                  each (T, heads, n), for E = n² experts
    picks = the k largest α[a] + β[c];  e = a n + c     (T, heads, k)
    w = softmax of those k sums
    PEER(x)  = Σ_heads Σ_picks wₑ GELU(x · Uₑ) Vₑ       U, V: (E, width)
    CDMoE(x) = Σ_heads Σ_picks wₑ SiLU(x · Uₑ) Vₑ + SwiGLU(x)

The k largest sums lie among the k largest α and the k largest β, so 2n scores search all E experts.

Routed experts, as in Jamba, optionally beside a shared one:

    p = softmax(W_router x)                             p: (T, E)
    out = Σ_{e among the k largest p} pₑ SwiGLUₑ(x)  [+ σ(w · x) SwiGLU_shared(x)]

The picks are sorted by expert, so that each projection is one grouped matrix product.

All experts' weights lie one below the other in `nn.Linear` maps, of which a token uses a few rows.
So they are initialised, trained and adapted like other matrices.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from longreach.layers.base import Layer, build_layer, implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear, matrix
from longreach.ops.backend import upcast
from longreach.ops.expert_gather import mix_experts
from longreach.ops.expert_gather.reference import Activation
from longreach.ops.gate import swiglu
from longreach.ops.grouped import group, grouped_linear
from longreach.ops.product_keys import retrieve
from longreach.spec.experts import (
    PEER,
    CrossDomainExperts,
    ExpertsSpec,
    ProductKeySpec,
    RoutedExperts,
)
from longreach.spec.layer import Site
from longreach.spec.mlp import MLP


class Experts(Layer):
    """Picks the experts with the highest `scores`."""

    spec: ExpertsSpec

    def scores(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def report_load(
        self, context: Context, picks: Tensor, mean_probabilities: Callable[[], Tensor]
    ) -> None:
        """In training, report the share of experts in use, the evenness of their load, and a loss.

        F (E,) is each expert's share of the picks, and p (E,) its mean probability. Evenness is
        exp(entropy of F) / E: the share of experts that an equally even load would use. The loss is
        `balance` times E Σₑ Fₑ pₑ, which is 1 for an even load, and E when one expert has all.
        """
        if not torch.is_grad_enabled() or picks.numel() == 0:
            return
        spec, picks = self.spec, picks.flatten()
        counts = picks.new_zeros(spec.experts).scatter_add_(0, picks, torch.ones_like(picks))
        shares = counts / len(picks)
        context.reports["expert_usage"] = shares.ceil().mean()
        context.reports["expert_evenness"] = torch.special.entr(shares).sum().exp() / spec.experts
        if spec.balance:
            overlap = (shares * mean_probabilities()).sum()
            context.reports["balance_loss"] = spec.balance * spec.experts * overlap


class ProductKeyExperts(Experts):
    """`keys`, `down` (U) and `up` (V) have a row for each key or expert."""

    spec: ProductKeySpec
    activation: Activation

    def __init__(self, spec: ProductKeySpec, site: Site) -> None:
        super().__init__()
        self.spec, self.mix = spec, mix_experts
        self.router = Linear(site.width, spec.heads * (spec.key_dim or 2 * spec.side), False)
        self.keys = (
            nn.Linear(spec.key_dim // 2, 2 * spec.heads * spec.side, False)
            if spec.key_dim
            else None
        )
        self.down = nn.Linear(site.width, spec.experts, False)
        self.up = nn.Linear(site.width, spec.experts, False)

    def scores(self, x: Tensor) -> Tensor:
        """α and β, as (T, heads, 2, n)."""
        halves = self.router(x).unflatten(-1, (2 * self.spec.heads, -1))
        if self.keys:
            keys = matrix(self.keys, halves).unflatten(0, (2 * self.spec.heads, -1))
            halves = (halves.transpose(0, 1) @ keys.mT).transpose(0, 1)
        return halves.unflatten(1, (-1, 2))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        scores = self.scores(x)
        sums, picks = retrieve(scores, self.spec.top_k)
        self.report_load(context, picks, lambda: _mean_probabilities(scores))
        weights = sums.softmax(-1).flatten(1)
        tables = matrix(self.down, x), matrix(self.up, x)
        return self.mix(x.to(scores.dtype), *tables, picks.flatten(1), weights, self.activation)


def _mean_probabilities(scores: Tensor) -> Tensor:
    """The softmax over all n² sums is the outer product of the softmaxes of α and of β."""
    rows, columns = upcast(scores).softmax(-1).flatten(0, 1).unbind(1)
    with torch.autocast(scores.device.type, enabled=False):
        return (rows.T @ columns).flatten() / len(rows)


@implements(PEER)
class Peer(ProductKeyExperts):
    activation = "gelu"


@implements(CrossDomainExperts)
class CrossDomain(ProductKeyExperts):
    activation = "silu"

    def __init__(self, spec: CrossDomainExperts, site: Site) -> None:
        super().__init__(spec, site)
        self.dense = build_layer(spec.dense, site)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.dense(x, context) + super().forward(x, context)


@implements(RoutedExperts)
class Routed(Experts):
    def __init__(self, spec: RoutedExperts, site: Site) -> None:
        super().__init__()
        self.spec = spec
        self.router = Linear(site.width, spec.experts, False)
        self.in_proj = nn.Linear(site.width, spec.experts * 2 * spec.hidden, False)
        self.out_proj = nn.Linear(spec.hidden, spec.experts * site.width, False)
        self.shared = build_layer(MLP(hidden=spec.shared), site) if spec.shared else None
        if self.shared:
            self.shared_gate = nn.Linear(site.width, 1, False)

    def scores(self, x: Tensor) -> Tensor:
        return self.router(x)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        experts, top_k = self.spec.experts, self.spec.top_k
        logits = self.scores(x)
        probabilities = upcast(logits).softmax(-1)
        weights, picks = probabilities.topk(top_k)
        self.report_load(context, picks, lambda: probabilities.mean(0))

        order, offsets = group(picks, experts)
        back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        routes = order // top_k, back, top_k
        rows = _Dispatch.apply(x.to(logits.dtype), *routes)
        first = matrix(self.in_proj, rows).unflatten(0, (experts, -1))
        hidden = swiglu(grouped_linear(rows, first, offsets))
        hidden = hidden * weights.flatten().gather(0, order)[:, None].to(hidden.dtype)
        second = matrix(self.out_proj, hidden).unflatten(0, (experts, -1))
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
