"""The gated memory unit (GMU).

    GMU(x, m)  = W₂ (m ⊙ SiLU(W₁ x))             x: (T, width); m: (T, memory width)
    nGMU(x, m) = W₂ RMSNorm(m ⊙ SiLU(W₁ x))

m is the memory that an earlier layer exported for the same token. The unit reuses that layer's
mixing of tokens for the cost of two matrix products, and caches nothing.
"""

from torch import Tensor

from longreach.layers.base import Layer, implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear
from longreach.layers.norm import RMSNorm
from longreach.ops.gate import silu_gate
from longreach.spec.gated_memory import GatedMemory
from longreach.spec.layer import Site


@implements(GatedMemory)
class GatedMemoryUnit(Layer):
    def __init__(self, spec: GatedMemory, site: Site) -> None:
        super().__init__()
        self.source = spec.memory
        inner = site.memory(spec.memory).width
        self.in_proj = Linear(site.width, inner, bias=False)
        self.norm = RMSNorm(inner, site.norm_eps) if spec.normalized else None
        self.out_proj = Linear(inner, site.width, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        memory, gate = context.wanted(context.shared[self.source]), self.in_proj(x)
        return self.out_proj(self.norm(memory, gate) if self.norm else silu_gate(memory, gate))
