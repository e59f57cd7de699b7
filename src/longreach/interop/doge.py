"""Doge, in transformers' layout and in its authors'.

The authors' has other tensor names, a gate for each query head and no norm on queries and keys.
No config key says so, and the tensors decide.
"""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from longreach.checkpoint.layout import Layout
from longreach.errors import LongreachError
from longreach.interop.family import first_layer, required_layer
from longreach.interop.names import Names, layout_for
from longreach.interop.rope import RotaryFamily
from longreach.source import Source
from longreach.spec.dynamic_mask import DynamicMaskAttention
from longreach.spec.experts import CrossDomainExperts
from longreach.spec.layer import FeedForwardSpec
from longreach.spec.mlp import MLP
from longreach.spec.model import BlockSpec, ModelSpec

_AUTHORS = Names(
    embedding="word_embed",
    final_norm="final_layernorm",
    mixer_norm="pre_layernorm",
    ffn_norm="post_layernorm",
    mixer_residual="pre_residual.weight",
    ffn_residual="post_residual.weight",
    ffn="feed_forward",
)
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
        return keys.replace(**found)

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
        attention = {
            "gate": "additive",
            "gate_per": self.gate_per,
            "qk_norm": self.qk_norm,
            "keep_window": keep,
            "window": self.sliding_window,
            "bias": self.attention_bias,
            "rope": self.rope,
        }
        block = BlockSpec(mixer=DynamicMaskAttention.parse(self.heads | attention), ffn=self._ffn())
        return self.model_spec(
            [block] * self.num_hidden_layers, self.rms_norm_eps, learned_residual=True
        )

    def _ffn(self) -> FeedForwardSpec:
        if not self.is_moe:
            return MLP(hidden=self.intermediate_size, bias=self.mlp_bias)
        return CrossDomainExperts(
            hidden=self.intermediate_size,
            bias=self.mlp_bias,
            experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            heads=1,
            key_dim=None,
            balance=self.router_aux_loss_coef * self.output_router_logits,
        )

    def layout(self, spec: ModelSpec) -> Layout:
        return layout_for(spec, self.names, _AUTHORS)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        attention, experts = (
            required_layer(spec, DynamicMaskAttention),
            first_layer(spec, CrossDomainExperts),
        )
        ffn = experts or required_layer(spec, MLP)
        keys = {
            **cls.head_keys(attention),
            **cls.rope_keys(attention.rope),
            "gate_per": attention.gate_per,
            "qk_norm": attention.qk_norm,
            "attention_bias": attention.bias,
            "sliding_window": attention.window,
            "keep_window_size": attention.keep_window or attention.window,
            "intermediate_size": ffn.hidden,
            "mlp_bias": ffn.bias,
            "rms_norm_eps": spec.norm_eps,
        }
        if experts:
            keys |= {"is_moe": True, "num_experts": experts.experts}
            keys["num_experts_per_tok"] = experts.top_k
        return keys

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
