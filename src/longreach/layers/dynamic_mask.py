"""Dynamic mask attention: each key has a gate, learned from its token's values.

    gⱼ = exp(A ⊙ softplus(W_Δ vⱼ))                 vⱼ: all value heads side by side; g: (T, Hg)
    multiplicative:  oᵢ = Σⱼ softmaxⱼ(scale · qᵢ kⱼ) gⱼ vⱼ
    additive:        oᵢ = Σⱼ softmaxⱼ(scale · qᵢ kⱼ + gⱼ) vⱼ

A gate depends on its own token alone. So the first form is ordinary attention on the values g v,
and in the second a keep-window never needs a dropped key again (`ops.gated_attention`).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longreach.layers.base import Layer, implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear
from longreach.layers.norm import RMSNorm
from longreach.ops import gated_attention
from longreach.ops.backend import upcast
from longreach.ops.gated_attention import Masking
from longreach.ops.rope import Rotary
from longreach.spec.dynamic_mask import DynamicMaskAttention
from longreach.spec.layer import Site
from longreach.state.step import Rows, Step


@implements(DynamicMaskAttention)
class DynamicMask(Layer):
    def __init__(self, spec: DynamicMaskAttention, site: Site) -> None:
        super().__init__()
        self.head_dim, self.heads = spec.head_dim, [spec.heads, spec.kv_heads, spec.kv_heads]
        self.masking = Masking(spec.gate, spec.window, spec.keep_window, spec.keep_own)
        self.scale = site.parameterization.attention_scale(spec.head_dim)
        self.rotary = Rotary(spec.rope, spec.head_dim) if spec.rope else None
        self.gates_in_float64 = bool(spec.keep_window) and site.index == 0
        self.in_proj = Linear(site.width, sum(self.heads) * spec.head_dim, spec.bias)
        self.q_norm, self.k_norm = (
            RMSNorm(spec.head_dim, site.norm_eps) if spec.qk_norm else None for _ in range(2)
        )
        self.dt_proj = Linear(spec.kv_heads * spec.head_dim, spec.gate_heads, spec.bias)
        self.A = nn.Parameter(torch.zeros(spec.gate_heads))
        self.out_proj = Linear(spec.heads * spec.head_dim, site.width, spec.bias)

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        gated_attention.prepare(like, step, rows, self.masking)
        if self.rotary:
            self.rotary.table(step, like.dtype)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        step, rows = context.step, context.rows
        q, k, v = self.in_proj(x).unflatten(-1, (-1, self.head_dim)).split(self.heads, dim=1)
        q = self._norm_and_rotate(context.wanted(q), self.q_norm, step, rows)
        k = self._norm_and_rotate(k, self.k_norm, step, None)
        delta = self._exact_delta(x) if self.gates_in_float64 else self.dt_proj(v.flatten(1))
        gates = torch.exp(self.A * F.softplus(upcast(delta)))
        gates = gates.to(torch.promote_types(v.dtype, torch.float32))
        heads = gated_attention.attend(
            q, k, v, gates, self.masking, context.storage, step, rows, self.scale
        )
        return self.out_proj(heads.flatten(1))

    def _norm_and_rotate(
        self, x: Tensor, norm: RMSNorm | None, step: Step, rows: Rows | None
    ) -> Tensor:
        if norm:
            x = norm(x.flatten(0, 1)).view(x.shape)
        return self.rotary(x, step, rows) if self.rotary else x

    def _exact_delta(self, x: Tensor) -> Tensor:
        """W_Δ v in float64, straight from the layer's input.

        In the first block a token has the same gate wherever it stands, so repeated tokens tie.
        A product in lower precision rounds differently for one row than for many, and would break
        those ties one way in a prefill and another in decoding.
        """
        first = self.in_proj.out_features - self.dt_proj.in_features
        to_delta = self.dt_proj.weight.double()
        delta = F.linear(x.double(), to_delta @ self.in_proj.weight[first:].double())
        if self.dt_proj.bias is None:
            return delta
        return delta + to_delta @ self.in_proj.bias[first:].double() + self.dt_proj.bias
