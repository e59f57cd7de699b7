"""Experts of one neuron each, found by product keys (PEER).

    (α, β) = router(x)                                  each (T, heads, n), for E = n² experts
    picks = the k largest α[a] + β[c];  e = a n + c     (T, heads, k)
    w = softmax of those k sums
    PEER(x) = Σ_heads Σ_picks wₑ GELU(x · Uₑ) Vₑ        U, V: (E, width)

The k largest sums lie among the k largest α and the k largest β, so 2n scores search all E experts.
"""

import torch
from torch import Tensor, nn

from longreach.layers.base import Layer, implements
from longreach.layers.context import Context
from longreach.layers.expert_load import report_load
from longreach.layers.linear import Linear
from longreach.layers.ranked import Ranked
from longreach.ops.backend import upcast
from longreach.ops.expert_gather import mix_experts
from longreach.ops.expert_gather.reference import Activation
from longreach.ops.product_keys import retrieve
from longreach.spec.experts import PEER, ProductKeySpec
from longreach.spec.layer import Site


class ProductKeyExperts(Layer):
    """`keys`, `down` (U) and `up` (V) are tables with a row for each key or expert.

    They are `nn.Linear` maps only so that they are initialised and trained like other matrices.
    """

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
        self.ranked = Ranked()
        self.down = nn.Linear(site.width, spec.experts, False)
        self.up = nn.Linear(site.width, spec.experts, False)

    def scores(self, x: Tensor) -> Tensor:
        """α and β, as (T, heads, 2, n)."""
        halves = self.router(x).unflatten(-1, (2 * self.spec.heads, -1))
        if self.keys:
            keys = self.keys.weight.unflatten(0, (2 * self.spec.heads, -1))
            halves = (halves.transpose(0, 1) @ keys.mT).transpose(0, 1)
        return halves.unflatten(1, (-1, 2))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        scores = self.ranked(self.scores(x))
        sums, picks = retrieve(scores, self.spec.top_k)
        report_load(context, self.spec, picks, lambda: _mean_probabilities(scores))
        weights = sums.softmax(-1).flatten(1)
        tables = self.down.weight, self.up.weight
        return self.mix(x.to(scores.dtype), *tables, picks.flatten(1), weights, self.activation)


def _mean_probabilities(scores: Tensor) -> Tensor:
    """The softmax over all n² sums is the outer product of the softmaxes of α and of β."""
    rows, columns = upcast(scores).softmax(-1).flatten(0, 1).unbind(1)
    with torch.autocast(scores.device.type, enabled=False):
        return (rows.T @ columns).flatten() / len(rows)


@implements(PEER)
class Peer(ProductKeyExperts):
    activation = "gelu"
