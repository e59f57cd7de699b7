"""Falcon-H1: Mamba-2 and attention side by side in every layer.

Twelve of its fourteen multipliers sit beside a projection, and are folded into that as it loads.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from longreach.checkpoint.table import Table, Transform
from longreach.interop.family import SizeOrAuto, required_layer
from longreach.interop.keys import (
    MAMBA_KEYS,
    HybridFamily,
    RotaryFamily,
    StepLimits,
    mamba2_scan_table,
)
from longreach.spec import MLP, Attention, BlockSpec, Mamba2, ModelSpec, Parallel

if TYPE_CHECKING:
    from torch import Tensor

Factor = PositiveFloat


class FalconH1(HybridFamily, RotaryFamily, StepLimits):
    model_type = "falcon_h1"
    architecture = "FalconH1ForCausalLM"
    inert = """
        mamba_chunk_size mlp_expansion_factor expansion_factor time_step_min time_step_max
        time_step_floor time_step_rank
    """
    field_keys: ClassVar = {
        ModelSpec: {
            "norm_eps": "rms_norm_eps",
            "embedding_multiplier": "embedding_multiplier",
            "logit_multiplier": "lm_head_multiplier",
        },
        Mamba2: MAMBA_KEYS | {"heads": "mamba_n_heads", "groups": "mamba_n_groups"},
        Attention: {"bias": "attention_bias", "out_bias": "attention_bias"},
        MLP: {"hidden": "intermediate_size", "bias": "mlp_bias"},
    }

    vocab_size: int = 128_000
    max_position_embeddings: PositiveInt = 8192
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False
    mlp_bias: bool = False
    projectors_bias: bool = False
    attn_layer_indices: None = None
    mamba_use_mlp: Literal[True] | None = None
    mamba_d_ssm: PositiveInt | None = 1024
    mamba_n_heads: PositiveInt = 128
    mamba_d_head: SizeOrAuto = "auto"
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_rms_norm: bool = False
    mamba_norm_before_gate: bool = True
    embedding_multiplier: Factor = 1.0
    lm_head_multiplier: Factor = 1.0
    attention_in_multiplier: Factor = 1.0
    key_multiplier: Factor = 1.0
    attention_out_multiplier: Factor = 1.0
    ssm_in_multiplier: Factor = 1.0
    ssm_multipliers: tuple[Factor, Factor, Factor, Factor, Factor] | None = None
    ssm_out_multiplier: Factor = 1.0
    mlp_multipliers: tuple[Factor, Factor] | None = None

    @property
    def inner(self) -> int:
        return self.mamba_d_ssm or super().inner

    def table(self) -> Table:
        mamba, attention = "model.layers.{i}.mamba", "model.layers.{i}.self_attn"
        mlp, (gate, down) = "model.layers.{i}.feed_forward", self.mlp_multipliers or (1, 1)
        state = self.mamba_n_groups * self.mamba_d_state
        zxbcdt = [self.inner, self.inner, state, state, self.mamba_n_heads]
        into_mamba = _scaled(self.ssm_multipliers or [1] * 5, zxbcdt, self.ssm_in_multiplier)
        into_attention = _scaled(
            [1, self.key_multiplier, 1], self.qkv, self.attention_in_multiplier
        )
        out_of_mamba = _scaled([self.ssm_out_multiplier])
        out_of_attention = _scaled([self.attention_out_multiplier])
        return [
            ("model.embed_tokens.weight", "embedding.weight"),
            ("model.layers.{i}.input_layernorm.weight", "mixer_norm.weight"),
            (f"{mamba}.in_proj.*", "mixer.mixers.0.in_proj.*", into_mamba),
            *mamba2_scan_table(mamba, "mixer.mixers.0"),
            (f"{mamba}.out_proj.*", "mixer.mixers.0.out_proj.*", out_of_mamba),
            (f"{attention}.{{q,k,v}}_proj.*", "mixer.mixers.1.in_proj.*", self.qkv, into_attention),
            (f"{attention}.o_proj.*", "mixer.mixers.1.out_proj.*", out_of_attention),
            ("model.layers.{i}.pre_ff_layernorm.weight", "ffn_norm.weight"),
            (f"{mlp}.{{gate,up}}_proj.*", "ffn.in_proj.*", _scaled([gate, 1], [1, 1])),
            (f"{mlp}.down_proj.*", "ffn.out_proj.*", _scaled([down])),
            ("model.final_layernorm.weight", "norm.weight"),
            ("lm_head.weight", "head.weight"),
        ]

    def spec(self) -> ModelSpec:
        norm = "before_gate" if self.mamba_norm_before_gate else "after_gate"
        mamba = self.layer(
            Mamba2,
            head_dim=self.mamba_head_dim(self.mamba_n_heads, self.mamba_d_head),
            norm=norm if self.mamba_rms_norm else None,
            out_bias=None if self.projectors_bias == self.mamba_proj_bias else self.projectors_bias,
            **self.limit_fields,
        )
        mixer = Parallel(mixers=(mamba, self.layer(Attention, **self.heads, rope=self.rope)))
        return self.model_spec(
            [BlockSpec(mixer=mixer, ffn=self.layer(MLP))] * self.num_hidden_layers
        )

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        mamba, attention = required_layer(spec, Mamba2), required_layer(spec, Attention)
        return {
            **cls.head_keys(attention),
            **cls.rope_keys(attention.rope),
            **cls.limit_keys(mamba),
            "mamba_d_ssm": mamba.scan_width,
            "mamba_d_head": mamba.head_dim,
            "mamba_rms_norm": bool(mamba.norm),
            "mamba_norm_before_gate": mamba.norm == "before_gate",
            "projectors_bias": mamba.has_out_bias,
            "ssm_multipliers": [1.0] * 5,
            "mlp_multipliers": [1.0] * 2,
        }


def _scaled(factors: Sequence[float], shares: Sequence[int] = (1,), inputs: float = 1) -> Transform:
    """A projection's runs of rows, in the ratio `shares`, times their `factors`. The factor of its
    `inputs` reaches its weight, but not its bias."""

    def scale(tensor: "Tensor", power: int) -> "Tensor":
        scaled, unit = tensor.float().clone(), len(tensor) // sum(shares)
        for rows, factor in zip(scaled.split([unit * n for n in shares]), factors, strict=True):
            rows.mul_((factor * inputs if tensor.ndim == 2 else factor) ** power)
        return scaled

    return Transform(lambda tensor: scale(tensor, 1), lambda tensor: scale(tensor, -1))
