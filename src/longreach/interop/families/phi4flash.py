"""Phi-4-mini-flash: SambaY with Differential Attention, LayerNorm and attention biases."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from longreach.checkpoint.table import SQUEEZE, Table, unflatten
from longreach.errors import LongreachError
from longreach.interop.family import SizeOrAuto, required_layer
from longreach.interop.keys import MAMBA_KEYS, HybridFamily, expansion
from longreach.spec import MLP, Attention, BlockSpec, CrossAttention, GatedMemory, Mamba, ModelSpec
from longreach.spec.layer import MixerSpec


class Phi4Flash(HybridFamily):
    model_type = "phi4flash"
    architecture = "Phi4FlashForCausalLM"
    # The model has no positions, so rope_theta is never read.
    inert = "embd_pdrop resid_pdrop rope_theta"
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "layer_norm_eps"},
        Mamba: MAMBA_KEYS,
        MLP: {"hidden": "intermediate_size"},
    }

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

    def table(self) -> Table:
        differential = "model.layers.{i}.attn.inner_cross_attn."
        return [
            ("model.embed_tokens.weight", "embedding.weight"),
            ("model.layers.{i}.input_layernorm.*", "mixer_norm.*"),
            ("model.layers.{i}.attn.Wqkv.*", "attention.in_proj.*"),
            ("model.layers.{i}.attn.Wqkv.*", "cross-attention.in_proj.*"),
            (differential + "lambda_q{1,2}", "mixer.differential.lambda_q", unflatten(2, -1)),
            (differential + "lambda_k{1,2}", "mixer.differential.lambda_k", unflatten(2, -1)),
            (differential + "subln.*", "mixer.differential.norm.*"),
            ("model.layers.{i}.attn.in_proj.weight", "gmu.in_proj.weight"),
            ("model.layers.{i}.attn.in_proj.weight", "mamba.in_proj.weight"),
            ("model.layers.{i}.attn.conv1d.weight", "mamba.scans.0.conv.weight", SQUEEZE),
            ("model.layers.{i}.attn.conv1d.bias", "mamba.scans.0.conv.bias"),
            ("model.layers.{i}.attn.x_proj.weight", "mamba.scans.0.x_proj.weight"),
            ("model.layers.{i}.attn.dt_proj.weight", "mamba.scans.0.dt_proj.weight"),
            ("model.layers.{i}.attn.dt_proj.bias", "mamba.scans.0.dt_bias"),
            ("model.layers.{i}.attn.A_log", "mamba.scans.0.A_log"),
            ("model.layers.{i}.attn.D", "mamba.scans.0.D"),
            ("model.layers.{i}.attn.out_proj.*", "mixer.out_proj.*"),
            ("model.layers.{i}.post_attention_layernorm.*", "ffn_norm.*"),
            ("model.layers.{i}.mlp.fc1.weight", "ffn.in_proj.weight"),
            ("model.layers.{i}.mlp.fc2.weight", "ffn.out_proj.weight"),
            ("model.final_layernorm.*", "norm.*"),
            ("lm_head.weight", "head.weight"),
        ]

    def spec(self) -> ModelSpec:
        depth, windows = self.num_hidden_layers, self.sliding_window
        if depth % 4:
            raise LongreachError(f"num_hidden_layers must be a multiple of 4, not {depth}")
        if not isinstance(windows, list):
            windows = [windows] * depth
        if len(windows) != depth:
            raise LongreachError(f"sliding_window lists {len(windows)} layers, not {depth}")
        mamba = self.layer(Mamba, inner=self.inner, rank=self.dt_rank(self.mamba_dt_rank))
        queries = {"bias": True, "out_bias": True, "differential": True}
        attention = Attention.parse(self.heads | queries)
        cross = CrossAttention.parse(queries | {"heads": attention.heads, "kv": "kv"})

        mixers: list[MixerSpec] = []
        for window in windows[1 : depth // 2 : 2]:
            mixers += [mamba, attention.replace(window=window)]
        mixers += [mamba.replace(export_memory="memory"), attention.replace(export_kv="kv")]
        mixers += [GatedMemory(memory="memory"), cross] * (depth // 4 - 1)
        blocks = [BlockSpec(mixer=mixer, ffn=self.layer(MLP)) for mixer in mixers]
        return self.model_spec(blocks, norm="layer")

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        mamba, attention = required_layer(spec, Mamba), required_layer(spec, Attention)
        keys = {"mamba_expand": expansion(mamba.inner, spec.width), "mamba_dt_rank": mamba.rank}
        return keys | cls.head_keys(attention) | {"sliding_window": attention.window}

    def caveat(self) -> str | None:
        return "transformers has no phi4flash, and the model's own code is not exported"
