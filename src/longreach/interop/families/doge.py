"""Doge, in transformers' layout and in its authors'.

The authors' has other tensor names, a gate for each query head and no norm on queries and keys.
No config key says so, and the tensors decide.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from longreach.checkpoint.table import Table
from longreach.errors import LongreachError
from longreach.interop.family import first_layer, required_layer
from longreach.interop.keys import RotaryFamily
from longreach.source import Source
from longreach.spec import MLP, BlockSpec, CrossDomainExperts, DynamicMaskAttention, ModelSpec

_ATTENTION_KEYS = {"bias": "attention_bias", "window": "sliding_window"}
_MLP_KEYS = {"hidden": "intermediate_size", "bias": "mlp_bias"}
_FIRST_ATTENTION = "model.layers.0.self_attn"


class Doge(RotaryFamily):
    model_type = "doge"
    architecture = "DogeForCausalLM"
    # Weights that a softmax has just made already sum to one, so norm_topk_prob does nothing.
    inert = """
        hidden_dropout norm_topk_prob hidden_bias num_channels patch_size expert_retrieval_size
        num_cdmoe_experts num_cdmoe_heads num_cdmoe_experts_per_head
        num_cdmmoe_experts num_cdmmoe_heads num_cdmmoe_experts_per_head
    """
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "rms_norm_eps"},
        DynamicMaskAttention: _ATTENTION_KEYS | {"gate_per": "gate_per", "qk_norm": "qk_norm"},
        CrossDomainExperts: _MLP_KEYS | {"experts": "num_experts", "top_k": "num_experts_per_tok"},
        MLP: _MLP_KEYS,
    }

    vocab_size: int = 32_768
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 2048
    num_attention_heads: PositiveInt = 8
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    keep_window_size: PositiveInt | None = 2048
    dynamic_mask_ratio: NonNegativeFloat = Field(0.0, exclude=True)
    is_moe: bool = False
    num_experts: PositiveInt = 16_384
    num_experts_per_tok: PositiveInt = 64
    output_router_logits: bool = False
    router_aux_loss_coef: NonNegativeFloat = 0.001
    gate_per: Literal["kv", "query"] = Field("kv", exclude=True)
    qk_norm: bool = Field(True, exclude=True)

    @classmethod
    def read(cls, config: Mapping[str, Any], source: Source) -> Self:
        # The authors' configs have one `hidden_bias`, where transformers' have two keys.
        authors = "hidden_bias" in config and "attention_bias" not in config
        bias = config.get("hidden_bias", False)
        keys = super().read({"attention_bias": bias, "mlp_bias": bias, **config}, source)
        found: dict[str, Any] = {"gate_per": "query", "qk_norm": False} if authors else {}
        if source.has_weights and (gate := source.tensors.get(f"{_FIRST_ATTENTION}.A")):
            found["gate_per"] = "kv" if gate.shape == (keys.heads["kv_heads"],) else "query"
            found["qk_norm"] = f"{_FIRST_ATTENTION}.q_norm.weight" in source.tensors
        if authors and "dynamic_mask_ratio" in config:
            # The authors' code of that time drops keys only by the ratio.
            found["keep_window_size"] = None
        elif authors and "num_cdmmoe_experts" in config:
            raise LongreachError(
                "this is the first Doge, with num_cdmmoe_experts and no dynamic_mask_ratio; its "
                "gate is a threshold, which is not supported"
            )
        if keys.is_moe and "num_experts" not in config and "expert_retrieval_size" in config:
            raise LongreachError("is_moe: experts with expert_retrieval_size are not supported")
        return cls.parse({key: getattr(keys, key) for key in keys.model_fields_set} | found)

    def table(self) -> Table:
        return [
            ("model.embed_tokens.weight", "embedding.weight"),
            ("model.layers.{i}.input_layernorm.weight", "mixer_norm.weight"),
            ("model.layers.{i}.self_attn.{q,k,v}_proj.*", "mixer.in_proj.*", self.qkv),
            ("model.layers.{i}.self_attn.q_norm.weight", "mixer.q_norm.weight"),
            ("model.layers.{i}.self_attn.k_norm.weight", "mixer.k_norm.weight"),
            ("model.layers.{i}.self_attn.dt_proj.*", "mixer.dt_proj.*"),
            ("model.layers.{i}.self_attn.A", "mixer.A"),
            ("model.layers.{i}.self_attn.o_proj.*", "mixer.out_proj.*"),
            ("model.layers.*.self_attn.rotary_emb.inv_freq", None),
            ("model.layers.{i}.input_residual", "mixer_residual"),
            ("model.layers.{i}.post_attention_layernorm.weight", "ffn_norm.weight"),
            ("model.layers.{i}.mlp.{gate,up}_proj.*", "mlp.in_proj.*"),
            ("model.layers.{i}.mlp.down_proj.*", "mlp.out_proj.*"),
            ("model.layers.{i}.mlp.{gate,up}_proj.*", "cdmoe.dense.in_proj.*"),
            ("model.layers.{i}.mlp.down_proj.*", "cdmoe.dense.out_proj.*"),
            ("model.layers.{i}.mlp.router_gate.weight", "cdmoe.router.weight"),
            ("model.layers.{i}.mlp.down_embed.weight", "cdmoe.down.weight"),
            ("model.layers.{i}.mlp.up_embed.weight", "cdmoe.up.weight"),
            ("model.layers.{i}.post_attention_residual", "ffn_residual"),
            ("model.norm.weight", "norm.weight"),
            ("lm_head.weight", "head.weight"),
            # The authors' names, where they differ.
            ("model.word_embed.weight", "embedding.weight"),
            ("model.layers.{i}.pre_layernorm.weight", "mixer_norm.weight"),
            ("model.layers.{i}.pre_residual.weight", "mixer_residual"),
            ("model.layers.{i}.post_layernorm.weight", "ffn_norm.weight"),
            ("model.layers.{i}.feed_forward.{gate,up}_proj.*", "mlp.in_proj.*"),
            ("model.layers.{i}.feed_forward.down_proj.*", "mlp.out_proj.*"),
            ("model.layers.{i}.feed_forward.{gate,up}_proj.*", "cdmoe.dense.in_proj.*"),
            ("model.layers.{i}.feed_forward.down_proj.*", "cdmoe.dense.out_proj.*"),
            ("model.layers.{i}.feed_forward.router_gate.weight", "cdmoe.router.weight"),
            ("model.layers.{i}.feed_forward.down_embed.weight", "cdmoe.down.weight"),
            ("model.layers.{i}.feed_forward.up_embed.weight", "cdmoe.up.weight"),
            ("model.layers.{i}.post_residual.weight", "ffn_residual"),
            ("model.final_layernorm.weight", "norm.weight"),
        ]

    def spec(self) -> ModelSpec:
        if self.dynamic_mask_ratio:
            raise LongreachError(
                "dynamic_mask_ratio: only 0 is supported, since a ratio of the whole sequence "
                "lets tokens see the future"
            )
        keep = self.keep_window_size
        if keep and self.sliding_window:
            if keep < self.sliding_window:
                raise LongreachError("keep_window_size below sliding_window is not supported")
            keep = None
        attention = self.layer(
            DynamicMaskAttention, **self.heads, rope=self.rope, gate="additive", keep_window=keep
        )
        block = BlockSpec(mixer=attention, ffn=self._ffn())
        return self.model_spec([block] * self.num_hidden_layers, learned_residual=True)

    def _ffn(self) -> MLP | CrossDomainExperts:
        if not self.is_moe:
            return self.layer(MLP)
        balance = self.router_aux_loss_coef * self.output_router_logits
        return self.layer(CrossDomainExperts, heads=1, key_dim=None, balance=balance)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        attention = required_layer(spec, DynamicMaskAttention)
        keys = cls.head_keys(attention) | cls.rope_keys(attention.rope)
        keys["keep_window_size"] = attention.keep_window or attention.window
        return keys | {"is_moe": first_layer(spec, CrossDomainExperts) is not None}

    def caveat(self) -> str | None:
        if self.is_moe:
            return "transformers' Doge fails in the forward pass of its experts"
        if self.gate_per == "query" or not self.qk_norm or not self.keep_window_size:
            return "transformers' Doge lacks the attention of the authors' layout"
        return None

    def config_json(self) -> dict[str, Any]:
        # Under transformers' default attention, its Doge sees future tokens.
        return super().config_json() | {
            "keep_window_size": self.keep_window_size,
            "attn_implementation": "eager",
        }
