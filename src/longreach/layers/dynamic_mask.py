"""Dynamic mask attention: each key has a gate, learned from its token's values.

    gⱼ = exp(A ⊙ softplus(W_Δ vⱼ))                 vⱼ: all value heads side by side; g: (T, Hg)
    multiplicative:  oᵢ = Σⱼ softmaxⱼ(scale · qᵢ kⱼ) gⱼ vⱼ
    additive:        oᵢ = Σⱼ softmaxⱼ(scale · qᵢ kⱼ + gⱼ) vⱼ

A gate depends on its own token alone. So the first form is ordinary attention on the values g v,
and in the second a keep-window never needs a dropped key again (`ops.gated_attention`).
The projections, norms, RoPE and output gate are those of `layers.attention`, and while A is zero,
so is the function.
"""

from dataclasses import fields

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from longreach.layers.attention import AttentionLayer
from longreach.layers.base import implements
from longreach.layers.context import Context
from longreach.layers.linear import Linear, is_plain, matrix
from longreach.ops import gated_attention
from longreach.ops.backend import upcast
from longreach.ops.gated_attention import Masking
from longreach.spec.attention import DynamicMaskAttention
from longreach.spec.layer import Site
from longreach.state.step import Rows, Step


@implements(DynamicMaskAttention)
class DynamicMask(AttentionLayer):
    def __init__(self, spec: DynamicMaskAttention, site: Site) -> None:
        super().__init__(spec, site, spec.kv_heads)
        self.masking = Masking(**{f.name: getattr(spec, f.name) for f in fields(Masking)})
        self.gates_in_float64 = bool(spec.keep_window) and site.index == 0
        self.dt_proj = Linear(spec.kv_heads * spec.head_dim, spec.gate_heads, spec.bias)
        self.A = nn.Parameter(torch.zeros(spec.gate_heads))
        self.out_proj = Linear(spec.heads * spec.head_dim, site.width, spec.has_out_bias)

    def prepare(self, like: Tensor, step: Step, rows: Rows | None) -> None:
        gated_attention.prepare(like, step, rows, self.masking)
        super().prepare(like, step, rows)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        exact = self._exact_delta(x) if self.gates_in_float64 else None
        q, z, k, v = self.project(x, context)
        delta = self.dt_proj(v.flatten(1)) if exact is None else exact
        gates = torch.exp(self.A * F.softplus(upcast(delta)))
        gates = gates.to(torch.promote_types(v.dtype, torch.float32))
        heads = gated_attention.attend(
            q, k, v, gates, self.masking, context.storage, context.step, context.rows, self.scale
        )
        return self.output(heads.flatten(1), z)

    def _exact_delta(self, x: Tensor) -> Tensor:
        """W_Δ v in float64, straight from the layer's input.

        In the first block a token has the same gate wherever it stands, so repeated tokens tie.
        A product in lower precision rounds differently for one row than for many, and would break
        those ties one way in a prefill and another in decoding.
        """
        values = self.widths[-1]
        to_values, value_bias = _affine(self.in_proj, x, slice(-values, None))
        to_delta, bias = _affine(self.dt_proj, x.new_empty(0, values), slice(None))
        delta = F.linear(x.double(), to_delta @ to_values, bias)
        return delta if value_bias is None else delta + to_delta @ value_bias


def _affine(module: nn.Linear, like: Tensor, outputs: slice) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of some `outputs` of a projection, in float64.

    A wrapped one is called on the same rows in every step, so it always rounds alike.
    """
    weight = matrix(module, like)[outputs].double()
    if is_plain(module):
        return weight, None if module.bias is None else module.bias[outputs].double()
    bias = module(like.new_zeros(1, like.shape[-1]))[0, outputs].double()
    return weight - bias[:, None], bias
