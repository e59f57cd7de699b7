"""Granite 4: Mamba-2 or attention in each layer, four multipliers, and perhaps experts."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from longreach.checkpoint.table import Table, flatten
from longreach.interop.family import SizeOrAuto, first_layer
from longreach.interop.keys import (
    MAMBA_KEYS,
    NOMINAL_CONTEXT,
    HybridFamily,
    Mamba2Keys,
    RotaryFamily,
    expansion,
    mamba2_scan_table,
)
from longreach.spec import MLP, Attention, BlockSpec, Mamba2, ModelSpec, RoutedExperts

LayerTypes = list[Literal["mamba", "linear_attention", "attention", "full_attention"]]


class Granite(HybridFamily, RotaryFamily, Mamba2Keys):
    model_type = "granitemoehybrid"
    architecture = "GraniteMoeHybridForCausalLM"
    inert = "mamba_chunk_size init_method time_step_min time_step_max"
    field_keys: ClassVar = {
        ModelSpec: {
            "norm_eps": "rms_norm_eps",
            "embedding_multiplier": "embedding_multiplier",
            "residual_multiplier": "residual_multiplier",
        },
        Mamba2: MAMBA_KEYS | {"heads": "mamba_n_heads", "groups": "mamba_n_groups"},
        Attention: {"bias": "attention_bias", "out_bias": "attention_bias"},
        MLP: {"hidden": "shared_intermediate_size"},
        RoutedExperts: {
            "experts": "num_local_experts",
            "top_k": "num_experts_per_tok",
            "hidden": "intermediate_size",
        },
    }

    vocab_size: int = 32_000
    intermediate_size: PositiveInt = 11_008
    shared_intermediate_size: PositiveInt = 1024
    num_key_value_heads: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    normalization_function: Literal["rmsnorm"] | None = None
    layer_types: LayerTypes | None = None
    layers_block_type: LayerTypes | None = None
    attention_bias: bool = False
    position_embedding_type: Literal["rope", "nope"] | None = None
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    output_router_logits: bool = False
    router_aux_loss_coef: NonNegativeFloat = 0.001
    mamba_n_heads: PositiveInt = 128
    mamba_d_head: SizeOrAuto = "auto"
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    norm_per_group: bool = False

    def table(self) -> Table:
        moe, stack = "model.layers.{i}.block_sparse_moe", flatten(self.num_local_experts, -1)
        mlp = "routed.shared" if self.num_local_experts else "mlp"
        return [
            ("model.embed_tokens.weight", "embedding.weight"),
            ("model.layers.{i}.input_layernorm.weight", "mixer_norm.weight"),
            ("model.layers.{i}.self_attn.{q,k,v}_proj.*", "attention.in_proj.*", self.qkv),
            ("model.layers.{i}.self_attn.o_proj.*", "attention.out_proj.*"),
            ("model.layers.{i}.mamba.in_proj.*", "mamba2.in_proj.*"),
            *mamba2_scan_table("model.layers.{i}.mamba"),
            ("model.layers.{i}.mamba.out_proj.*", "mamba2.out_proj.*"),
            ("model.layers.{i}.post_attention_layernorm.weight", "ffn_norm.weight"),
            ("model.layers.{i}.shared_mlp.input_linear.weight", f"{mlp}.in_proj.weight"),
            ("model.layers.{i}.shared_mlp.output_linear.weight", f"{mlp}.out_proj.weight"),
            (f"{moe}.router.layer.weight", "routed.router.weight"),
            (f"{moe}.router.weight", "routed.router.weight"),
            (f"{moe}.input_linear.weight", "routed.in_proj.weight", stack),
            (f"{moe}.experts.gate_up_proj", "routed.in_proj.weight", stack),
            (f"{moe}.output_linear.weight", "routed.out_proj.weight", stack),
            (f"{moe}.experts.down_proj", "routed.out_proj.weight", stack),
            ("model.norm.weight", "norm.weight"),
            ("lm_head.weight", "head.weight"),
        ]

    def spec(self) -> ModelSpec:
        key = "layers_block_type" if self.layers_block_type else "layer_types"
        kinds = self.per_layer(key) if getattr(self, key) else ["mamba"] * self.num_hidden_layers
        ffn = self._experts() if self.num_local_experts else self.layer(MLP)
        mixers = [
            self._attention() if kind in ("attention", "full_attention") else self._mamba()
            for kind in kinds
        ]
        blocks = [BlockSpec(mixer=mixer, ffn=ffn) for mixer in mixers]
        return self.model_spec(blocks, logit_multiplier=1 / self.logits_scaling)

    def _attention(self) -> Attention:
        rope = self.rope if self.position_embedding_type == "rope" else None
        layer, scale = self.layer(Attention, **self.heads, rope=rope), self.attention_multiplier
        return layer if scale == layer.head_dim**-0.5 else layer.replace(scale=scale)

    def _mamba(self) -> Mamba2:
        head_dim = self.mamba_head_dim(self.mamba_n_heads, self.mamba_d_head)
        return self.layer(Mamba2, head_dim=head_dim, **self.scan_fields(self.mamba_n_groups))

    def _experts(self) -> RoutedExperts:
        shared, balance = self.shared_intermediate_size, self.router_aux_loss_coef
        return self.layer(
            RoutedExperts, normalize=True, shared=shared, shared_gate=False,
            balance=balance * self.output_router_logits,
        )  # fmt: skip

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        attends = [isinstance(block.mixer, Attention) for block in spec.blocks]
        keys: dict[str, Any] = {
            "layer_types": ["attention" if each else "mamba" for each in attends],
            "logits_scaling": 1 / spec.logit_multiplier,
            "position_embedding_type": "nope",
            "max_position_embeddings": NOMINAL_CONTEXT,
            "mamba_n_heads": 1,
        }
        if mamba := first_layer(spec, Mamba2):
            keys |= cls.scan_keys(mamba) | {"mamba_n_heads": mamba.heads}
            keys["mamba_d_head"] = mamba.head_dim
            keys["mamba_expand"] = expansion(mamba.scan_width, spec.width)
        if attention := first_layer(spec, Attention):
            keys |= cls.head_keys(attention)
            keys["attention_multiplier"] = attention.scale or attention.head_dim**-0.5
            if attention.rope:
                keys |= cls.rope_keys(attention.rope) | {"position_embedding_type": "rope"}
        if experts := first_layer(spec, RoutedExperts):
            return keys | {"shared_intermediate_size": experts.shared or 1}
        return keys | {"num_local_experts": 0, "num_experts_per_tok": 0}

    def caveat(self) -> str | None:
        return self.norm_caveat(self.mamba_n_groups)
