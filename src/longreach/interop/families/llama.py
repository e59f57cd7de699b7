"""Llama, and the many models that are stored as one."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from longreach.checkpoint.table import Shares, Table
from longreach.interop.family import required_layer
from longreach.interop.keys import RotaryFamily
from longreach.spec import MLP, Attention, BlockSpec, ModelSpec


def llama_table(qkv: Shares) -> Table:
    return [
        ("model.embed_tokens.weight", "embedding.weight"),
        ("model.layers.{i}.input_layernorm.weight", "mixer_norm.weight"),
        ("model.layers.{i}.self_attn.{q,k,v}_proj.*", "mixer.in_proj.*", qkv),
        ("model.layers.{i}.self_attn.o_proj.*", "mixer.out_proj.*"),
        ("model.layers.*.self_attn.rotary_emb.inv_freq", None),
        ("model.layers.{i}.post_attention_layernorm.weight", "ffn_norm.weight"),
        ("model.layers.{i}.mlp.{gate,up}_proj.*", "ffn.in_proj.*"),
        ("model.layers.{i}.mlp.down_proj.*", "ffn.out_proj.*"),
        ("model.norm.weight", "norm.weight"),
        ("lm_head.weight", "head.weight"),
    ]


class Llama(RotaryFamily):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    inert = "pretraining_tp is_llama_config"
    padded = True
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "rms_norm_eps"},
        Attention: {"bias": "attention_bias", "out_bias": "attention_bias"},
        MLP: {"hidden": "intermediate_size", "bias": "mlp_bias"},
    }

    vocab_size: int = 32_000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11_008
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_interleaved: Literal[False] | None = None
    sliding_window: None = None

    def table(self) -> Table:
        return llama_table(self.qkv)

    def spec(self) -> ModelSpec:
        attention = self.layer(Attention, **self.heads, rope=self.rope)
        block = BlockSpec(mixer=attention, ffn=self.layer(MLP))
        return self.model_spec([block] * self.num_hidden_layers)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        attention = required_layer(spec, Attention)
        return cls.head_keys(attention) | cls.rope_keys(attention.rope)

    def caveat(self) -> str | None:
        if self.hidden_size % self.num_attention_heads:
            return "transformers' Llama needs a width that the number of heads divides"
        return None
