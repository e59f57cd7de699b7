"""Self-attention, over the whole sequence or a sliding window.

    (q, k, v) = W_in x                       q: (R, heads, h); k, v: (T, kv_heads, h)
    out = W_out softmax(scale · q kᵀ) v

Of a step's T tokens, only R may be wanted. The others then get keys and values, but no query.
"""

from torch import Tensor

from longreach.layers.base import Layer, implements
from longreach.layers.context import Context
from longreach.layers.differential_attention import Differential
from longreach.layers.linear import Linear
from longreach.ops import attention
from longreach.ops.attention import KeyValues
from longreach.ops.linear import linear
from longreach.ops.rope import Rotary
from longreach.spec.attention import Attention, QuerySpec
from longreach.spec.layer import Site
from longreach.spec.rope import Rope
from longreach.state.step import Rows, Step


class QueryMixer(Layer):
    """The base of self- and cross-attention. The rows of `in_proj` begin with the queries."""

    def __init__(
        self,
        spec: QuerySpec,
        site: Site,
        head_dim: int,
        kv_heads: int,
        rope: Rope | None,
        window: int | None,
    ) -> None:
        super().__init__()
        self.head_dim, self.query_width, self.window = head_dim, spec.heads * head_dim, window
        self.scale = site.parameterization.attention_scale(head_dim)
        self.rotary = Rotary(rope, head_dim) if rope else None
        self.in_proj = Linear(site.width, (spec.heads + 2 * kv_heads) * head_dim, spec.bias)
        self.differential = Differential(head_dim, site.index) if spec.differential else None
        self.out_proj = Linear(self.query_width, site.width, spec.out_bias)

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        attention.prepare(like, step, rows, self.window)
        if self.rotary:
            self.rotary.table(step, like.dtype)

    def read(self, q: Tensor, source: KeyValues, context: Context) -> Tensor:
        """Attend with q (R, heads × h), and return the heads side by side."""
        step, rows = context.step, context.rows
        q = q.unflatten(-1, (-1, self.head_dim))
        if self.rotary:
            q = self.rotary(q, step, rows)

        def attend(q: Tensor, source: KeyValues) -> Tensor:
            return attention.attend(q, source, step, rows, self.scale)

        heads = self.differential(q, source, attend) if self.differential else attend(q, source)
        return heads.flatten(1)


@implements(Attention)
class SelfAttention(QueryMixer):
    def __init__(self, spec: Attention, site: Site) -> None:
        super().__init__(spec, site, spec.head_dim, spec.kv_heads, spec.rope, spec.window)
        self.export_kv, self.export_memory = spec.export_kv, spec.export_memory

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, kv = self._project(x, context.wanted(x))
        k, v = kv.unflatten(-1, (2, -1, self.head_dim)).unbind(1)
        if self.rotary:
            k = self.rotary(k, context.step)
        storage = context.storage
        source = KeyValues(k, v, self.window, storage.get("keys"), storage.get("values"))
        heads = self.read(q, source, context)
        attention.commit(source, context.step)
        if self.export_kv:
            context.shared[self.export_kv] = source
        if self.export_memory:
            context.shared[self.export_memory] = heads
        return self.out_proj(heads)

    def _project(self, x: Tensor, wanted: Tensor) -> tuple[Tensor, ...]:
        """Queries of the `wanted` rows, and keys and values of all."""
        sizes = [self.query_width, self.in_proj.out_features - self.query_width]
        if wanted is x:
            return self.in_proj(x).split(sizes, dim=-1)
        weights = self.in_proj.weight.split(sizes)
        biases = (None, None) if self.in_proj.bias is None else self.in_proj.bias.split(sizes)
        return tuple(map(linear, (wanted, x), weights, biases))
