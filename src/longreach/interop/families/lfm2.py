"""LFM2 and LFM2.5: gated short convolutions and attention, with MLPs or with experts."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from longreach.checkpoint.table import SQUEEZE, Table, flatten
from longreach.interop.family import first_layer, required_layer
from longreach.interop.keys import RotaryFamily, Taps
from longreach.spec import (
    MLP,
    Attention,
    BlockSpec,
    FeedForwardSpec,
    GatedConvolution,
    ModelSpec,
    RoutedExperts,
)


class Lfm2Family(RotaryFamily):
    # The authors' names for sizes that other keys state too, and their initialisation.
    inert = """
        block_dim block_norm_eps conv_dim conv_dim_out num_heads theta
        block_mlp_init_scale block_out_init_scale block_use_xavier_init conv_use_xavier_init
    """
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "norm_eps"},
        GatedConvolution: {"conv": "conv_L_cache", "bias": "conv_bias"},
    }

    vocab_size: int = 65_536
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128_000
    rope_theta: PositiveFloat = 1e6
    norm_eps: PositiveFloat = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None
    conv_L_cache: Taps = 3
    conv_bias: bool = False
    layer_types: list[Literal["conv", "linear_attention", "full_attention"]] | None = None
    full_attn_idxs: list[NonNegativeInt] | None = None
    block_use_swiglu: Literal[True] | None = None
    use_pos_enc: Literal[True] | None = None

    def ffn(self, index: int) -> FeedForwardSpec:
        raise NotImplementedError

    def table(self) -> Table:
        return [
            ("model.embed_tokens.weight", "embedding.weight"),
            ("model.layers.{i}.operator_norm.weight", "mixer_norm.weight"),
            ("model.layers.{i}.self_attn.{q,k,v}_proj.*", "attention.in_proj.*", self.qkv),
            ("model.layers.{i}.self_attn.q_layernorm.weight", "attention.q_norm.weight"),
            ("model.layers.{i}.self_attn.k_layernorm.weight", "attention.k_norm.weight"),
            ("model.layers.{i}.self_attn.out_proj.*", "attention.out_proj.*"),
            ("model.layers.{i}.conv.in_proj.*", "gated-conv.in_proj.*"),
            ("model.layers.{i}.conv.conv.weight", "gated-conv.scans.0.conv.weight", SQUEEZE),
            ("model.layers.{i}.conv.conv.bias", "gated-conv.scans.0.conv.bias"),
            ("model.layers.{i}.conv.out_proj.*", "gated-conv.out_proj.*"),
            ("model.layers.{i}.ffn_norm.weight", "ffn_norm.weight"),
            ("model.layers.{i}.feed_forward.{w1,w3}.weight", "mlp.in_proj.weight"),
            ("model.layers.{i}.feed_forward.w2.weight", "mlp.out_proj.weight"),
            ("model.embedding_norm.weight", "norm.weight"),
            ("lm_head.weight", "head.weight"),
        ]

    def spec(self) -> ModelSpec:
        listed, layers = self.full_attn_idxs, range(self.num_hidden_layers)
        if self.layer_types is None:
            attends = [listed is None or index in listed for index in layers]
        else:
            attends = [kind == "full_attention" for kind in self.per_layer("layer_types")]
        attention = self.layer(Attention, **self.heads, rope=self.rope, qk_norm=True)
        conv = self.layer(GatedConvolution, inner=self.hidden_size)
        blocks = [
            BlockSpec(mixer=attention if attends[i] else conv, ffn=self.ffn(i)) for i in layers
        ]
        tied = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        return self.model_spec(blocks, tie_embeddings=tied)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        attends = [isinstance(block.mixer, Attention) for block in spec.blocks]
        keys: dict[str, Any] = {"layer_types": ["full_attention" if a else "conv" for a in attends]}
        if attention := first_layer(spec, Attention):
            keys |= cls.head_keys(attention) | cls.rope_keys(attention.rope)
        else:
            keys["head_dim"] = 2
        return keys | ({"intermediate_size": mlp.hidden} if (mlp := first_layer(spec, MLP)) else {})


class Lfm2(Lfm2Family):
    model_type = "lfm2"
    architecture = "Lfm2ForCausalLM"

    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = 12_288
    block_ff_dim: PositiveInt | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = Field(1.0, gt=0, le=1000)
    block_multiple_of: PositiveInt = 256

    def ffn(self, index: int) -> MLP:
        hidden = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            hidden = 2 * hidden // 3
            if self.block_ffn_dim_multiplier is not None:
                hidden = int(self.block_ffn_dim_multiplier * hidden)
                hidden += -hidden % self.block_multiple_of
        return self.layer(MLP, hidden=hidden)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        hidden = required_layer(spec, MLP).hidden
        return super().keys_for(spec) | {"block_ff_dim": hidden, "block_auto_adjust_ff_dim": False}


class Lfm2Moe(Lfm2Family):
    model_type = "lfm2_moe"
    architecture = "Lfm2MoeForCausalLM"
    field_keys: ClassVar = Lfm2Family.field_keys | {
        RoutedExperts: {
            "experts": "num_experts",
            "top_k": "num_experts_per_tok",
            "hidden": "moe_intermediate_size",
            "selection_bias": "use_expert_bias",
            "normalize": "norm_topk_prob",
            "scale": "routed_scaling_factor",
        }
    }

    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 7168
    num_dense_layers: NonNegativeInt = 2
    num_experts: PositiveInt = 32
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0

    def ffn(self, index: int) -> MLP | RoutedExperts:
        if index < self.num_dense_layers:
            return self.layer(MLP, hidden=self.intermediate_size)
        return self.layer(RoutedExperts, score="sigmoid", normalize_eps=1e-6)

    def table(self) -> Table:
        ffn, stack = "model.layers.{i}.feed_forward", flatten(self.num_experts, -1)
        return [
            *super().table(),
            (f"{ffn}.gate.weight", "routed.router.weight"),
            (f"{ffn}.expert_bias", "routed.selection_bias"),
            (f"{ffn}.experts.{{e}}.{{w1,w3}}.weight", "routed.in_proj.weight"),
            (f"{ffn}.experts.{{e}}.w2.weight", "routed.out_proj.weight"),
            (f"{ffn}.experts.gate_up_proj", "routed.in_proj.weight", stack),
            (f"{ffn}.experts.down_proj", "routed.out_proj.weight", stack),
        ]

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        dense = sum(isinstance(block.ffn, MLP) for block in spec.blocks)
        return super().keys_for(spec) | {"num_dense_layers": dense}
