"""Llama, and the many models that are stored as one."""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from longreach.interop.family import required_layer
from longreach.interop.rope import RotaryFamily
from longreach.spec.attention import Attention
from longreach.spec.mlp import MLP
from longreach.spec.model import BlockSpec, ModelSpec


class Llama(RotaryFamily):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    inert = "pretraining_tp is_llama_config"

    vocab_size: int = 32_000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11_008
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_interleaved: Literal[False] | None = None
    sliding_window: None = None

    def spec(self) -> ModelSpec:
        biases = {"bias": self.attention_bias, "out_bias": self.attention_bias}
        block = BlockSpec(
            mixer=Attention.parse(self.heads | biases | {"rope": self.rope}),
            ffn=MLP(hidden=self.intermediate_size, bias=self.mlp_bias),
        )
        return self.model_spec([block] * self.num_hidden_layers, self.rms_norm_eps)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        attention, mlp = required_layer(spec, Attention), required_layer(spec, MLP)
        return {
            **cls.head_keys(attention),
            **cls.rope_keys(attention.rope),
            "attention_bias": attention.bias,
            "intermediate_size": mlp.hidden,
            "mlp_bias": mlp.bias,
            "rms_norm_eps": spec.norm_eps,
        }

    def caveat(self) -> str | None:
        if self.hidden_size % self.num_attention_heads:
            return "transformers' Llama needs a width that the number of heads divides"
        return None
