"""Cross-attention, which reads the keys and values of an earlier layer (YOCO).

    q = W_in x                               q: (R, heads, h)
    out = W_out softmax(scale · q kᵀ) v      k, v: the exporter's, (T, kv_heads, h)

The layer owns only its two projections and caches nothing, so one cache serves any number of them.
It sees the same tokens as the exporter does, and uses the exporter's head size and RoPE.
"""

from torch import Tensor

from longreach.layers.attention import QueryMixer
from longreach.layers.base import implements
from longreach.layers.context import Context
from longreach.spec.attention import CrossAttention
from longreach.spec.layer import Site


@implements(CrossAttention)
class CrossAttentionMixer(QueryMixer):
    def __init__(self, spec: CrossAttention, site: Site) -> None:
        export = site.key_values(spec.kv)
        super().__init__(spec, site, export.head_dim, kv_heads=0, rope=export.rope, window=None)
        self.source = spec.kv

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q = self.in_proj(context.wanted(x))
        return self.out_proj(self.read(q, context.shared[self.source], context))
