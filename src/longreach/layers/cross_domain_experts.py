"""Cheems's cross-domain mixture of experts (CDMoE).

    CDMoE(x) = SwiGLU(x) + Σ_heads Σ_picks wₑ SiLU(x · Uₑ) Vₑ      x: (T, width); U, V: (E, width)

Every token takes the dense path, and the few one-neuron experts that `product_keys` picks for it.
"""

from torch import Tensor

from longreach.layers.base import build_layer, implements
from longreach.layers.context import Context
from longreach.layers.product_keys import ProductKeyExperts
from longreach.spec.experts import CrossDomainExperts
from longreach.spec.layer import Site


@implements(CrossDomainExperts)
class CrossDomain(ProductKeyExperts):
    activation = "silu"

    def __init__(self, spec: CrossDomainExperts, site: Site) -> None:
        super().__init__(spec, site)
        self.dense = build_layer(spec.dense, site)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.dense(x, context) + super().forward(x, context)
