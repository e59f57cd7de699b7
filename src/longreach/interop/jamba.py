"""Jamba: Mamba-1 with attention at one period, and routed experts at another."""

from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from longreach.errors import LongreachError
from longreach.interop.family import SizeOrAuto, first_layer, required_layer
from longreach.interop.hybrid import HybridFamily
from longreach.spec.attention import Attention
from longreach.spec.experts import RoutedExperts
from longreach.spec.layer import LayerSpec
from longreach.spec.mamba import Mamba
from longreach.spec.mlp import MLP
from longreach.spec.model import BlockSpec, ModelSpec


class Jamba(HybridFamily):
    model_type = "jamba"
    architecture = "JambaForCausalLM"
    inert = "use_mamba_kernels use_mambapy use_associative_scan n_ctx"

    vocab_size: int = 65_536
    rms_norm_eps: PositiveFloat = 1e-6
    mamba_dt_rank: SizeOrAuto = "auto"
    attn_layer_period: PositiveInt = 8
    attn_layer_offset: NonNegativeInt = 4
    expert_layer_period: PositiveInt = 2
    expert_layer_offset: NonNegativeInt = 1
    num_experts: PositiveInt = 16
    num_experts_per_tok: PositiveInt = 2
    output_router_logits: bool = False
    router_aux_loss_coef: NonNegativeFloat = 0.001
    sliding_window: None = None

    def spec(self) -> ModelSpec:
        for name in ("attn", "expert"):
            if getattr(self, f"{name}_layer_offset") >= getattr(self, f"{name}_layer_period"):
                raise LongreachError(f"{name}_layer_offset must be below {name}_layer_period")
        attention = Attention.parse(self.heads)
        rank = self.dt_rank(self.mamba_dt_rank)
        mamba = Mamba(inner=self.inner, rank=rank, inner_norms=True, **self.mamba_fields)
        dense = MLP(hidden=self.intermediate_size)
        experts = RoutedExperts(
            experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            hidden=self.intermediate_size,
            balance=self.router_aux_loss_coef * self.output_router_logits,
        )

        def block(index: int) -> BlockSpec:
            attends = index % self.attn_layer_period == self.attn_layer_offset
            routes = index % self.expert_layer_period == self.expert_layer_offset
            return BlockSpec(
                mixer=attention if attends else mamba,
                ffn=experts if routes and self.num_experts > 1 else dense,
            )

        return self.model_spec([*map(block, range(self.num_hidden_layers))], self.rms_norm_eps)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        mamba = required_layer(spec, Mamba)
        attention, experts = first_layer(spec, Attention), first_layer(spec, RoutedExperts)
        return {
            **cls.mamba_keys(mamba, spec.width),
            **(cls.head_keys(attention) if attention else {"head_dim": 1}),
            **_period(spec, Attention, "attn"),
            **_period(spec, RoutedExperts, "expert"),
            "mamba_dt_rank": mamba.rank,
            "intermediate_size": (experts or required_layer(spec, MLP)).hidden,
            "num_experts": experts.experts if experts else 1,
            "num_experts_per_tok": experts.top_k if experts else 1,
            "rms_norm_eps": spec.norm_eps,
        }


def _period(spec: ModelSpec, kind: type[LayerSpec], name: str) -> dict[str, int]:
    """Keys that place the first two layers of `kind`; a place past the end stands for none."""
    places = [
        i for i, block in enumerate(spec.blocks) if kind in map(type, block.layers().values())
    ]
    offset = places[0] if places else spec.depth
    period = places[1] - offset if len(places) > 1 else max(spec.depth, offset + 1)
    return {f"{name}_layer_offset": offset, f"{name}_layer_period": period}
