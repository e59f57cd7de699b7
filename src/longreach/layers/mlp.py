"""The dense feed-forward layer.

swiglu:  out = W_out (SiLU(g) ⊙ u)      (g, u) = W_in x, each (T, hidden)
relu2:   out = W_out ReLU(u)²           u = W_in x
"""

from collections.abc import Callable

from torch import Tensor, nn

from longreach.layers.base import Layer, implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear, is_plain
from longreach.ops.gate import swiglu, swiglu_mlp
from longreach.spec.layer import Site
from longreach.spec.mlp import MLP


def squared_relu(u: Tensor) -> Tensor:
    return u.relu().square()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"swiglu": swiglu, "relu2": squared_relu}


def _learns_plainly(module: nn.Module) -> bool:
    if not (isinstance(module, Linear) and is_plain(module)):
        return False
    return module.weight.requires_grad and module.bias is None


@implements(MLP)
class FeedForward(Layer):
    def __init__(self, spec: MLP, site: Site) -> None:
        super().__init__()
        self.hidden, self.export_memory = spec.hidden, spec.export_memory
        self.activation = ACTIVATIONS[spec.activation]
        self.in_proj = Linear(site.width, spec.projected_width, spec.bias)
        self.out_proj = Linear(spec.hidden, site.width, spec.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        fusable = x.requires_grad and self.activation is swiglu and not self.export_memory
        if fusable and _learns_plainly(self.in_proj) and _learns_plainly(self.out_proj):
            fused = swiglu_mlp(x, self.in_proj.weight, self.out_proj.weight)
            if fused is not None:
                return fused
        projected = self.in_proj(x)
        if self.export_memory:
            context.shared[self.export_memory] = projected[:, -self.hidden :]
        return self.out_proj(self.activation(projected))
