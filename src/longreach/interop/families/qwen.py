"""Qwen2, which Qwen2.5 is stored as too, and Qwen3: Llamas with a few changes to attention."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from longreach.checkpoint.table import Table
from longreach.errors import LongreachError
from longreach.interop.families.llama import llama_table
from longreach.interop.family import required_layer
from longreach.interop.keys import RotaryFamily
from longreach.spec import MLP, Attention, BlockSpec, ModelSpec


class QwenFamily(RotaryFamily):
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "rms_norm_eps"},
        MLP: {"hidden": "intermediate_size"},
    }

    vocab_size: int = 151_936
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22_016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32_768
    rms_norm_eps: PositiveFloat = 1e-6
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    use_mrope: Literal[False] | None = None

    def attention(self) -> Attention:
        raise NotImplementedError

    def table(self) -> Table:
        return [
            *llama_table(self.qkv),
            ("model.layers.{i}.self_attn.q_norm.weight", "mixer.q_norm.weight"),
            ("model.layers.{i}.self_attn.k_norm.weight", "mixer.k_norm.weight"),
        ]

    def spec(self) -> ModelSpec:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is None:
            sliding = [i >= self.max_window_layers for i in range(self.num_hidden_layers)]
        else:
            sliding = [kind == "sliding_attention" for kind in self.per_layer("layer_types")]
            if any(sliding) and not window:
                raise LongreachError(
                    "layer_types: sliding_attention needs use_sliding_window and a sliding_window"
                )
        full, ffn = self.attention(), self.layer(MLP)
        mixers = [full.replace(window=window) if slides else full for slides in sliding]
        return self.model_spec([BlockSpec(mixer=mixer, ffn=ffn) for mixer in mixers])

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        attention = required_layer(spec, Attention)
        windows = [getattr(block.mixer, "window", None) for block in spec.blocks]
        return {
            **cls.head_keys(attention),
            **cls.rope_keys(attention.rope),
            "use_sliding_window": any(windows),
            "sliding_window": next(filter(None, windows), None),
            "max_window_layers": next((i for i, w in enumerate(windows) if w), spec.depth),
            "layer_types": ["sliding_attention" if w else "full_attention" for w in windows],
        }


class Qwen2(QwenFamily):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def attention(self) -> Attention:
        return self.layer(Attention, **self.heads, rope=self.rope, bias=True)


class Qwen3(QwenFamily):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    field_keys: ClassVar = QwenFamily.field_keys | {
        Attention: {"bias": "attention_bias", "out_bias": "attention_bias"}
    }

    head_dim: PositiveInt = 128
    attention_bias: bool = False

    def attention(self) -> Attention:
        return self.layer(Attention, **self.heads, rope=self.rope, qk_norm=True)
