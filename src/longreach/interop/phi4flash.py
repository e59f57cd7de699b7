"""Phi-4-mini-flash: SambaY with Differential Attention, LayerNorm and attention biases."""

from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from longreach.errors import LongreachError
from longreach.interop.family import SizeOrAuto, required_layer
from longreach.interop.hybrid import HybridFamily
from longreach.interop.names import Names
from longreach.spec.attention import Attention, CrossAttention
from longreach.spec.gated_memory import GatedMemory
from longreach.spec.layer import MixerSpec
from longreach.spec.mamba import Mamba
from longreach.spec.mlp import MLP
from longreach.spec.model import BlockSpec, ModelSpec


class Phi4Flash(HybridFamily):
    model_type = "phi4flash"
    architecture = "Phi4FlashForCausalLM"
    names = Names(final_norm="final_layernorm", attention="attn", recurrent="attn", fused=True)
    # The model has no positions, so rope_theta is never read.
    inert = "embd_pdrop resid_pdrop rope_theta"

    vocab_size: int = 51_200
    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = 9216
    num_attention_heads: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 4
    tie_word_embeddings: bool = True
    layer_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | list[PositiveInt | None] | None = 2047
    """One size for every window, or, once the model's own code has saved it, one for each layer."""
    mb_per_layer: Literal[2] = 2
    mamba_dt_rank: SizeOrAuto = "auto"
    mamba_proj_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    lm_head_bias: Literal[False] = False

    def spec(self) -> ModelSpec:
        depth, windows = self.num_hidden_layers, self.sliding_window
        if depth % 4:
            raise LongreachError(f"num_hidden_layers must be a multiple of 4, not {depth}")
        if not isinstance(windows, list):
            windows = [windows] * depth
        if len(windows) != depth:
            raise LongreachError(f"sliding_window lists {len(windows)} layers, not {depth}")
        mamba = Mamba(inner=self.inner, rank=self.dt_rank(self.mamba_dt_rank), **self.mamba_fields)
        queries = {"bias": True, "out_bias": True, "differential": True}
        attention = Attention.parse(self.heads | queries)
        cross = CrossAttention.parse(queries | {"heads": attention.heads, "kv": "kv"})

        mixers: list[MixerSpec] = []
        for window in windows[1 : depth // 2 : 2]:
            mixers += [mamba, attention.replace(window=window)]
        mixers += [mamba.replace(export_memory="memory"), attention.replace(export_kv="kv")]
        mixers += [GatedMemory(memory="memory"), cross] * (depth // 4 - 1)
        mlp = MLP(hidden=self.intermediate_size)
        blocks = [BlockSpec(mixer=mixer, ffn=mlp) for mixer in mixers]
        return self.model_spec(blocks, self.layer_norm_eps, norm="layer")

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        mamba, attention = required_layer(spec, Mamba), required_layer(spec, Attention)
        return {
            **cls.mamba_keys(mamba, spec.width),
            **cls.head_keys(attention),
            "mamba_dt_rank": mamba.rank,
            "sliding_window": attention.window,
            "intermediate_size": required_layer(spec, MLP).hidden,
            "layer_norm_eps": spec.norm_eps,
        }

    def caveat(self) -> str | None:
        return "transformers has no phi4flash, and the model's own code is not exported"
