"""Self-attention, cross-attention, and the differential form of either.

    (q, z, k, v) = W_in x                    q, z: (R, H, h); k, v: (T, G, h)
    q, k ← RoPE(RMSNorm(q)), RoPE(RMSNorm(k))
    out = W_out (σ(z) ⊙ softmax(scale · q kᵀ) v)

The norms, RoPE and the output gate z are optional. Of a step's T tokens, only R may be wanted. The
others then get keys and values, but no query.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from longreach.layers.base import Layer, implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear, is_plain, stored_matrix
from longreach.layers.norm import RMSNorm
from longreach.ops import attention
from longreach.ops.attention import KeyValues
from longreach.ops.gate import sigmoid_gate
from longreach.ops.linear import linear
from longreach.ops.norm import normed_difference
from longreach.ops.rope import Rotary
from longreach.ops.split import halves, split
from longreach.spec.attention import Attention, CrossAttention, QuerySpec, SoftmaxSpec
from longreach.spec.layer import Site
from longreach.state.step import Rows, Step

_DIFFERENTIAL_EPS = 1e-5  # The paper's, whatever the model's other norms use.


class AttentionLayer(Layer):
    """What every kind of attention does before and after its softmax. The layer makes `kv_heads`
    heads of keys and of values itself."""

    out_proj: nn.Module

    def __init__(self, spec: QuerySpec, site: Site, kv_heads: int) -> None:
        super().__init__()
        keys = spec.source(site)
        size = self.head_dim = keys.head_dim
        self.scale = keys.scale or site.parameterization.attention_scale(size)
        self.rotary = Rotary(keys.rope, size) if keys.rope else None
        self.output_gate = spec.output_gate
        self.widths = [(1 + spec.output_gate) * spec.heads * size, kv_heads * size, kv_heads * size]
        self.in_proj = Linear(site.width, sum(self.widths), spec.bias)
        self.q_norm = RMSNorm(size, site.norm_eps) if keys.qk_norm else None
        self.k_norm = RMSNorm(size, site.norm_eps) if keys.qk_norm and kv_heads else None

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        if self.rotary:
            self.rotary.table(step, like.dtype)

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """q and z of the wanted rows, and k and v of all."""
        if context.rows is None or len(context.rows.index) == len(x) or not is_plain(self.in_proj):
            qz, k, v = split(self.in_proj(x), self.widths)
            qz = context.wanted(qz)
        else:
            sizes, bias = [self.widths[0], sum(self.widths[1:])], self.in_proj.bias
            biases = (None, None) if bias is None else bias.split(sizes)
            weights = stored_matrix(self.in_proj, x).split(sizes)
            qz, kv = map(linear, (context.wanted(x), x), weights, biases)
            k, v = halves(kv)
        k = self._heads(k, self.k_norm, context.step, None)
        return *self.queries(qz, context), k, v.unflatten(-1, (-1, self.head_dim))

    def queries(self, qz: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        q, z = halves(qz) if self.output_gate else (qz, None)
        return self._heads(q, self.q_norm, context.step, context.rows), z

    def output(self, heads: Tensor, z: Tensor | None) -> Tensor:
        return self.out_proj(heads if z is None else sigmoid_gate(heads, z))

    def _heads(self, x: Tensor, norm: RMSNorm | None, step: Step, rows: Rows | None) -> Tensor:
        x = x.unflatten(-1, (-1, self.head_dim))
        x = x if norm is None else norm(x)
        return self.rotary(x, step, rows) if self.rotary else x


class SoftmaxAttention(AttentionLayer):
    """The base of self- and cross-attention: one softmax map, or the difference of two."""

    window: int | None = None
    sinks = 0

    def __init__(self, spec: SoftmaxSpec, site: Site, kv_heads: int) -> None:
        super().__init__(spec, site, kv_heads)
        self.differential = Differential(self.head_dim, site.index) if spec.differential else None
        self.out_proj = Linear(spec.heads * self.head_dim, site.width, spec.out_bias)

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        attention.prepare(like, step, rows, self.window, self.sinks)
        super().prepare(like, step, rows)

    def read(self, q: Tensor, source: KeyValues, context: Context) -> Tensor:
        """Attend, and return the heads side by side."""

        def attend(q: Tensor, source: KeyValues) -> Tensor:
            return attention.attend(q, source, context.step, context.rows, self.scale)

        heads = self.differential(q, source, attend) if self.differential else attend(q, source)
        return heads.flatten(1)


@implements(Attention)
class SelfAttention(SoftmaxAttention):
    """Over the whole sequence or a sliding window. Its memory is the heads before their gate."""

    def __init__(self, spec: Attention, site: Site) -> None:
        super().__init__(spec, site, spec.kv_heads)
        self.window, self.sinks = spec.window, spec.sinks
        self.export_kv, self.export_memory = spec.export_kv, spec.export_memory

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, z, k, v = self.project(x, context)
        held = context.storage.get("keys"), context.storage.get("values")
        source = KeyValues(k, v, self.window, *held, self.sinks)
        heads = self.read(q, source, context)
        attention.commit(source, context.step)
        if self.export_kv:
            context.shared[self.export_kv] = source
        if self.export_memory:
            context.shared[self.export_memory] = heads
        return self.output(heads, z)


@implements(CrossAttention)
class CrossAttentionMixer(SoftmaxAttention):
    """Reads the keys and values of an earlier layer (YOCO), and sees the same tokens as that does.

    It caches nothing, so one cache serves any number of such layers.
    """

    def __init__(self, spec: CrossAttention, site: Site) -> None:
        super().__init__(spec, site, kv_heads=0)
        self.source = spec.kv

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, z = self.queries(self.in_proj(context.wanted(x)), context)
        return self.output(self.read(q, context.shared[self.source], context), z)


class Differential(nn.Module):
    """Differential Attention: the difference of two attention maps.

        P_s = softmax(scale · q[2j+s] k[2g+s]ᵀ), s ∈ {0, 1}
        V = concat(v[2g], v[2g+1])                               V: (T, 2h)
        λ = exp(λq1 · λk1) − exp(λq2 · λk2) + λ₀                 λq1, λk1, λq2, λk2: (h,)
        out_j = (1 − λ₀) RMSNorm((P₀ − λ P₁) V)                  out: (R, H/2, 2h)

    Adjacent heads pair up, and query pair j reads key-value pair g = ⌊j / (H/G)⌋. In block i of the
    stack, counted from 0, λ₀ = 0.8 − 0.6 exp(−0.3 i).

    With the queries ordered by the key head that they read, both maps are one grouped attention
    call on G key heads and G/2 value heads of twice the width.
    """

    def __init__(self, head_dim: int, index: int) -> None:
        super().__init__()
        self.lambda_init = 0.8 - 0.6 * math.exp(-0.3 * index)
        self.lambda_q = nn.Parameter(0.1 * torch.randn(2, head_dim))
        self.lambda_k = nn.Parameter(0.1 * torch.randn(2, head_dim))
        self.norm = RMSNorm(2 * head_dim, _DIFFERENTIAL_EPS)

    def forward(
        self, q: Tensor, source: KeyValues, attend: Callable[[Tensor, KeyValues], Tensor]
    ) -> Tensor:
        pairs = source.keys.shape[1] // 2
        by_key_head = q.unflatten(1, (pairs, -1, 2)).transpose(2, 3).flatten(1, 3)
        values = source.values.unflatten(1, (pairs, 2)).flatten(2)
        maps = attend(by_key_head, replace(source, values=values)).unflatten(1, (pairs, 2, -1))
        return normed_difference(
            maps, self.lambda_q, self.lambda_k, self.lambda_init, self.norm.weight, self.norm.eps
        )
