"""SwiGLU: out = W_out (SiLU(g) ⊙ u), where (g, u) = W_in x, each (T, hidden)."""

from torch import Tensor

from longreach.layers.base import Layer, implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear
from longreach.ops.gate import swiglu
from longreach.spec.layer import Site
from longreach.spec.mlp import MLP


@implements(MLP)
class SwiGLU(Layer):
    def __init__(self, spec: MLP, site: Site) -> None:
        super().__init__()
        self.export_memory = spec.export_memory
        self.in_proj = Linear(site.width, 2 * spec.hidden, spec.bias)
        self.out_proj = Linear(spec.hidden, site.width, spec.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected = self.in_proj(x)
        if self.export_memory:
            context.shared[self.export_memory] = projected.chunk(2, dim=-1)[1]
        return self.out_proj(swiglu(projected))
