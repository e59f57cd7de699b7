"""Bamba: Mamba-2, with attention and half-width RoPE in the listed layers."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from longreach.checkpoint.table import Table
from longreach.interop.family import SizeOrAuto, first_layer, required_layer
from longreach.interop.keys import (
    MAMBA_KEYS,
    HybridFamily,
    Mamba2Keys,
    RotaryFamily,
    expansion,
    mamba2_scan_table,
)
from longreach.spec import MLP, Attention, BlockSpec, Mamba2, ModelSpec


class Bamba(HybridFamily, RotaryFamily, Mamba2Keys):
    model_type = "bamba"
    architecture = "BambaForCausalLM"
    rotary_fraction = 0.5
    inert = "mamba_chunk_size mamba_dt_rank z_loss_coefficient attn_rotary_emb use_mamba_kernels"
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "rms_norm_eps"},
        Mamba2: MAMBA_KEYS | {"heads": "mamba_n_heads", "groups": "mamba_n_groups"},
        Attention: {"bias": "attention_bias", "out_bias": "attention_bias"},
        MLP: {"hidden": "intermediate_size", "bias": "mlp_bias"},
    }

    vocab_size: int = 128_000
    max_position_embeddings: PositiveInt = 262_144
    rms_norm_eps: PositiveFloat = 1e-5
    attn_layer_indices: list[NonNegativeInt] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    mamba_n_heads: PositiveInt = 128
    mamba_d_head: SizeOrAuto = "auto"
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256

    def table(self) -> Table:
        return [
            ("model.embed_tokens.weight", "embedding.weight"),
            ("model.layers.{i}.input_layernorm.weight", "mixer_norm.weight"),
            ("model.layers.{i}.self_attn.{q,k,v}_proj.*", "attention.in_proj.*", self.qkv),
            ("model.layers.{i}.self_attn.o_proj.*", "attention.out_proj.*"),
            ("model.layers.*.self_attn.rotary_emb.inv_freq", None),
            ("model.layers.{i}.mamba.in_proj.*", "mamba2.in_proj.*"),
            *mamba2_scan_table("model.layers.{i}.mamba"),
            ("model.layers.{i}.mamba.out_proj.*", "mamba2.out_proj.*"),
            ("model.layers.{i}.pre_ff_layernorm.weight", "ffn_norm.weight"),
            ("model.layers.{i}.feed_forward.{gate,up}_proj.*", "ffn.in_proj.*"),
            ("model.layers.{i}.feed_forward.down_proj.*", "ffn.out_proj.*"),
            ("model.final_layernorm.weight", "norm.weight"),
            ("lm_head.weight", "head.weight"),
        ]

    def spec(self) -> ModelSpec:
        head_dim = self.mamba_head_dim(self.mamba_n_heads, self.mamba_d_head)
        mixers: list[Mamba2 | Attention] = [
            self.layer(Attention, **self.heads, rope=self.rope)
            if index in (self.attn_layer_indices or ())
            else self.layer(Mamba2, head_dim=head_dim, **self.scan_fields(self.mamba_n_groups))
            for index in range(self.num_hidden_layers)
        ]
        return self.model_spec([BlockSpec(mixer=mixer, ffn=self.layer(MLP)) for mixer in mixers])

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        mamba = required_layer(spec, Mamba2)
        keys = cls.scan_keys(mamba) | {"mamba_d_head": mamba.head_dim}
        keys["mamba_expand"] = expansion(mamba.scan_width, spec.width)
        if attention := first_layer(spec, Attention):
            keys |= cls.head_keys(attention) | cls.rope_keys(attention.rope)
            keys["attn_layer_indices"] = [
                index for index, block in enumerate(spec.blocks) if block.mixer == attention
            ]
        return keys

    def caveat(self) -> str | None:
        return self.norm_caveat(self.mamba_n_groups)
