"""A mixer of your own with storage for each token: attention whose heads pass through a gate.

    (q, k, v, g) = W_in x;  out = W_out (sigmoid(g) ⊙ softmax(q kᵀ / √h) v)

`context.attend` caches the keys and values, and masks for packing and for diffusion's blocks.
"""

from typing import Literal

from torch import nn

from longreach.extend import Layer, MixerSpec, Page, Slot, implements


class OutputGate(MixerSpec):
    kind: Literal["output-gate"] = "output-gate"
    heads: int = 2
    head_dim: int = 32
    window: int | None = None

    def parameter_count(self, site):
        return 5 * site.width * self.heads * self.head_dim

    def storage(self, site):
        entry = (self.heads, self.head_dim)
        held = Slot((self.window, *entry)) if self.window else Page(entry)
        return {"keys": held, "values": held}


@implements(OutputGate)
class OutputGateMixer(Layer):
    def __init__(self, spec, site):
        super().__init__()
        self.heads = spec.heads
        self.in_proj = nn.Linear(site.width, 4 * spec.heads * spec.head_dim, bias=False)
        self.out_proj = nn.Linear(spec.heads * spec.head_dim, site.width, bias=False)

    def forward(self, x, context):
        q, k, v, g = self.in_proj(x).unflatten(-1, (4, self.heads, -1)).unbind(1)
        return self.out_proj((g.sigmoid() * context.attend(q, k, v)).flatten(1))
