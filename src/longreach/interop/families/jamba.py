"""Jamba: Mamba-1 with attention at one period, and routed experts at another."""

from typing import Any, ClassVar

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from longreach.checkpoint.table import SQUEEZE, Table, flatten
from longreach.errors import LongreachError
from longreach.interop.family import SizeOrAuto, first_layer, required_layer
from longreach.interop.keys import MAMBA_KEYS, HybridFamily, expansion
from longreach.spec import MLP, Attention, BlockSpec, Mamba, ModelSpec, RoutedExperts
from longreach.spec.layer import LayerSpec


class Jamba(HybridFamily):
    model_type = "jamba"
    architecture = "JambaForCausalLM"
    inert = "use_mamba_kernels use_mambapy use_associative_scan n_ctx"
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "rms_norm_eps"},
        Mamba: MAMBA_KEYS,
        MLP: {"hidden": "intermediate_size"},
        RoutedExperts: {"hidden": "intermediate_size", "top_k": "num_experts_per_tok"},
    }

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

    def table(self) -> Table:
        stack = flatten(self.num_experts, -1)
        return [
            ("model.embed_tokens.weight", "embedding.weight"),
            ("model.layers.{i}.input_layernorm.weight", "mixer_norm.weight"),
            ("model.layers.{i}.self_attn.{q,k,v}_proj.*", "attention.in_proj.*", self.qkv),
            ("model.layers.{i}.self_attn.o_proj.*", "attention.out_proj.*"),
            ("model.layers.{i}.mamba.in_proj.*", "mamba.in_proj.*"),
            ("model.layers.{i}.mamba.conv1d.weight", "mamba.scans.0.conv.weight", SQUEEZE),
            ("model.layers.{i}.mamba.conv1d.bias", "mamba.scans.0.conv.bias"),
            ("model.layers.{i}.mamba.x_proj.weight", "mamba.scans.0.x_proj.weight"),
            ("model.layers.{i}.mamba.dt_layernorm.weight", "mamba.scans.0.norms.0.weight"),
            ("model.layers.{i}.mamba.b_layernorm.weight", "mamba.scans.0.norms.1.weight"),
            ("model.layers.{i}.mamba.c_layernorm.weight", "mamba.scans.0.norms.2.weight"),
            ("model.layers.{i}.mamba.dt_proj.weight", "mamba.scans.0.dt_proj.weight"),
            ("model.layers.{i}.mamba.dt_proj.bias", "mamba.scans.0.dt_bias"),
            ("model.layers.{i}.mamba.A_log", "mamba.scans.0.A_log"),
            ("model.layers.{i}.mamba.D", "mamba.scans.0.D"),
            ("model.layers.{i}.mamba.out_proj.*", "mamba.out_proj.*"),
            ("model.layers.{i}.pre_ff_layernorm.weight", "ffn_norm.weight"),
            ("model.layers.{i}.feed_forward.{gate,up}_proj.*", "mlp.in_proj.*"),
            ("model.layers.{i}.feed_forward.down_proj.*", "mlp.out_proj.*"),
            ("model.layers.{i}.feed_forward.router.*", "routed.router.*"),
            ("model.layers.{i}.feed_forward.experts.{e}.{gate,up}_proj.*", "routed.in_proj.*"),
            ("model.layers.{i}.feed_forward.experts.{e}.down_proj.*", "routed.out_proj.*"),
            ("model.layers.{i}.feed_forward.experts.gate_up_proj", "routed.in_proj.weight", stack),
            ("model.layers.{i}.feed_forward.experts.down_proj", "routed.out_proj.weight", stack),
            ("model.final_layernorm.weight", "norm.weight"),
            ("lm_head.weight", "head.weight"),
        ]

    def spec(self) -> ModelSpec:
        for name in ("attn", "expert"):
            if getattr(self, f"{name}_layer_offset") >= getattr(self, f"{name}_layer_period"):
                raise LongreachError(f"{name}_layer_offset must be below {name}_layer_period")
        attention, dense = self.layer(Attention, **self.heads), self.layer(MLP)
        rank = self.dt_rank(self.mamba_dt_rank)
        mamba = self.layer(Mamba, inner=self.inner, rank=rank, inner_norms=True)
        balance = self.router_aux_loss_coef * self.output_router_logits
        experts = self.layer(RoutedExperts, experts=self.num_experts, balance=balance)

        def block(index: int) -> BlockSpec:
            attends = index % self.attn_layer_period == self.attn_layer_offset
            routes = index % self.expert_layer_period == self.expert_layer_offset
            return BlockSpec(
                mixer=attention if attends else mamba,
                ffn=experts if routes and self.num_experts > 1 else dense,
            )

        return self.model_spec([*map(block, range(self.num_hidden_layers))])

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        mamba = required_layer(spec, Mamba)
        attention, experts = first_layer(spec, Attention), first_layer(spec, RoutedExperts)
        return {
            **(cls.head_keys(attention) if attention else {"head_dim": 1}),
            **_period(spec, Attention, "attn"),
            **_period(spec, RoutedExperts, "expert"),
            "mamba_dt_rank": mamba.rank,
            "mamba_expand": expansion(mamba.inner, spec.width),
            "num_experts": experts.experts if experts else 1,
            "num_experts_per_tok": experts.top_k if experts else 1,
        }


def _period(spec: ModelSpec, kind: type[LayerSpec], name: str) -> dict[str, int]:
    """Keys that place the first two layers of `kind`; a place past the end stands for none."""
    places = [
        i for i, block in enumerate(spec.blocks) if kind in map(type, block.layers().values())
    ]
    offset = places[0] if places else spec.depth
    period = places[1] - offset if len(places) > 1 else max(spec.depth, offset + 1)
    return {f"{name}_layer_offset": offset, f"{name}_layer_period": period}
