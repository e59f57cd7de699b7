"""Mixtures of experts. x is (T, width), and each token picks k of E experts.

Experts of one neuron each, found by product keys (PEER), and Cheems's cross-domain mixture:

    (α, β) = router(x)                                  each (T, heads, n), for E = n² experts
    picks = the k largest α[a] + β[c];  e = a n + c     (T, heads, k)
    w = softmax of those k sums
    PEER(x)  = Σ_heads Σ_picks wₑ GELU(x · Uₑ) Vₑ       U, V: (E, width)
    CDMoE(x) = Σ_heads Σ_picks wₑ SiLU(x · Uₑ) Vₑ + SwiGLU(x)

The k largest sums lie among the k largest α and the k largest β, so 2n scores search all E experts.

Routed experts, as in Jamba, Qwen, Granite, Nemotron and LFM2, optionally beside a shared one:

    picks, w = route(W_router x)                        each (T, k); `ops.routed` has the rule
    out = Σ_picks wₑ MLPₑ(x)  [+ [σ(g · x)] MLP_shared(x)]

The picks are sorted by expert, so that each projection is one grouped matrix product. The few
tokens of a decoding step go straight to their experts' rows.

All experts' weights lie one below the other in `nn.Linear` maps, of which a token uses a few rows.
So they are initialised, trained and adapted like other matrices.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from longreach.layers.base import Layer, build_layer, implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear, is_plain, matrix, stored_matrix
from longreach.layers.mlp import ACTIVATIONS, FeedForward
from longreach.ops.backend import upcast
from longreach.ops.expert_gather import mix_experts
from longreach.ops.expert_gather.reference import Activation
from longreach.ops.grouped import group, grouped_linear
from longreach.ops.product_keys import retrieve
from longreach.ops.quantized import Matrix
from longreach.ops.routed import are_few_picks, mix_few_picks, probabilities, route
from longreach.spec.experts import (
    PEER,
    CrossDomainExperts,
    ExpertsSpec,
    ProductKeySpec,
    RoutedExperts,
)
from longreach.spec.layer import Site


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
    mix: Callable[..., Tensor]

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
        tables = stored_matrix(self.down, x), stored_matrix(self.up, x)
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
    spec: RoutedExperts
    selection_bias: Tensor | None

    def __init__(self, spec: RoutedExperts, site: Site) -> None:
        super().__init__()
        self.spec, width, shared = spec, spec.latent or site.width, spec.shared_expert
        self.router = Linear(site.width, spec.experts, False)
        self.in_proj = nn.Linear(width, spec.experts * spec.expert.projected_width, False)
        self.out_proj = nn.Linear(spec.hidden, spec.experts * width, False)
        self.shared = cast(FeedForward, build_layer(shared, site)) if shared else None
        self.shared_gate = nn.Linear(site.width, 1, False) if shared and spec.shared_gate else None
        self.to_latent = Linear(site.width, width, spec.bias) if spec.latent else None
        self.from_latent = Linear(width, site.width, spec.bias) if spec.latent else None
        bias = torch.zeros(spec.experts) if spec.selection_bias else None
        self.register_buffer("selection_bias", bias)

    def scores(self, x: Tensor) -> Tensor:
        return self.router(x)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        spec, logits = self.spec, self.scores(x)
        picks, weights = route(logits, self.selection_bias, spec)
        self.report_load(context, picks, lambda: probabilities(logits, spec).mean(0))

        rows = (x if self.to_latent is None else self.to_latent(x)).to(logits.dtype)
        first = stored_matrix(self.in_proj, rows).unflatten(0, (spec.experts, -1))
        second = stored_matrix(self.out_proj, rows.new_empty(0, spec.hidden))
        second = second.unflatten(0, (spec.experts, -1))
        joined = []
        if are_few_picks(rows, first, spec):
            joined = self._shared_weights(rows, first, second)
            out = mix_few_picks(rows, picks, weights, first, second, joined)
        else:
            out = self._mix_grouped(rows, picks, weights, first, second)
        if self.from_latent is not None:
            out = self.from_latent(out)
        if self.shared is None or joined:
            return out
        shared = self.shared(x, context)
        if self.shared_gate is not None:
            shared = self.shared_gate(x).sigmoid() * shared
        return out + shared

    def _shared_weights(self, x: Tensor, *routed: Matrix) -> list[Matrix]:
        """The shared expert's matrices and its gate's, if it can run as one more pick."""
        if self.shared is None or self.spec.latent or self.spec.bias:
            return []
        maps = [self.shared.in_proj, self.shared.out_proj, *filter(None, [self.shared_gate])]
        if not all(map(is_plain, maps)):
            return []
        own = [stored_matrix(module, x) for module in maps]
        alike = len({isinstance(weight, Tensor) for weight in (*routed, *own[:2])}) == 1
        return own if alike else []

    def _mix_grouped(
        self, x: Tensor, picks: Tensor, weights: Tensor, first: Matrix, second: Matrix
    ) -> Tensor:
        order, offsets = group(picks, self.spec.experts)
        back = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        routes = order // self.spec.top_k, back, self.spec.top_k
        projected = grouped_linear(_Dispatch.apply(x, *routes), first, offsets)
        hidden = ACTIVATIONS[self.spec.activation](projected)
        hidden = hidden * weights.flatten().gather(0, order)[:, None].to(hidden.dtype)
        return _Combine.apply(grouped_linear(hidden, second, offsets), *routes)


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
