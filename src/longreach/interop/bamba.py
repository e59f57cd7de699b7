"""Bamba: Mamba-2, with attention and half-width RoPE in the listed layers."""

from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from longreach.errors import LongreachError
from longreach.interop.family import SizeOrAuto, first_layer, required_layer
from longreach.interop.hybrid import HybridFamily
from longreach.interop.mamba import Mamba2Keys
from longreach.interop.rope import RotaryFamily
from longreach.spec.attention import Attention
from longreach.spec.mamba import Mamba2
from longreach.spec.mlp import MLP
from longreach.spec.model import BlockSpec, ModelSpec


class Bamba(HybridFamily, RotaryFamily, Mamba2Keys):
    model_type = "bamba"
    architecture = "BambaForCausalLM"
    rotary_fraction = 0.5
    inert = "mamba_chunk_size mamba_dt_rank z_loss_coefficient attn_rotary_emb use_mamba_kernels"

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

    def spec(self) -> ModelSpec:
        head_dim, rest = divmod(self.inner, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", head_dim):
            raise LongreachError(
                "mamba_n_heads × mamba_d_head must equal mamba_expand × hidden_size"
            )
        fields = self.mamba_fields | self.scan_fields(self.mamba_n_groups)
        mamba = Mamba2.parse(fields | {"heads": self.mamba_n_heads, "head_dim": head_dim})
        biases = {"bias": self.attention_bias, "out_bias": self.attention_bias}
        mlp = MLP(hidden=self.intermediate_size, bias=self.mlp_bias)

        def block(index: int) -> BlockSpec:
            if index not in (self.attn_layer_indices or ()):
                return BlockSpec(mixer=mamba, ffn=mlp)
            attention = Attention.parse(self.heads | biases | {"rope": self.rope})
            return BlockSpec(mixer=attention, ffn=mlp)

        return self.model_spec([*map(block, range(self.num_hidden_layers))], self.rms_norm_eps)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        mamba, mlp, attention = (
            required_layer(spec, Mamba2),
            required_layer(spec, MLP),
            first_layer(spec, Attention),
        )
        keys = {
            **cls.mamba_keys(mamba, spec.width),
            **cls.scan_keys(mamba),
            "mamba_n_heads": mamba.heads,
            "mamba_d_head": mamba.head_dim,
            "mamba_n_groups": mamba.groups,
            "intermediate_size": mlp.hidden,
            "mlp_bias": mlp.bias,
            "rms_norm_eps": spec.norm_eps,
        }
        if attention:
            keys |= cls.head_keys(attention) | cls.rope_keys(attention.rope)
            keys["attention_bias"] = attention.bias
            keys["attn_layer_indices"] = [
                index for index, block in enumerate(spec.blocks) if block.mixer == attention
            ]
        return keys

    def caveat(self) -> str | None:
        return self.norm_caveat(self.mamba_n_groups)
