"""The authors' own Mamba and Mamba-2 checkpoints, such as state-spaces/mamba-130m.

Their config.json has no model_type. It is read into that of the family with the same tensors.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AllowInfNan, Field, NonNegativeFloat, PositiveInt

from longreach.errors import LongreachError
from longreach.interop.families.mamba import Mamba1Family
from longreach.interop.families.mamba2 import Mamba2Family
from longreach.interop.family import Depth, Family, SizeOrAuto
from longreach.interop.keys import Taps
from longreach.spec.schema import Record, dotted

MAMBA_TOKENIZER = "EleutherAI/gpt-neox-20b"
# Initialisation, and the choice of kernels.
_INERT = """
    dt_min dt_max dt_init dt_scale dt_init_floor conv_init A_init_range
    use_fast_path use_mem_eff_path chunk_size sequence_parallel
"""


class _Mixer(Record):
    d_conv: Taps = 4
    expand: PositiveInt = 2
    conv_bias: bool = True
    bias: bool = False


class _Mamba1(_Mixer):
    layer: Literal["Mamba1"] = "Mamba1"
    d_state: PositiveInt = 16
    dt_rank: SizeOrAuto = "auto"


class _Mamba2(_Mixer):
    layer: Literal["Mamba2"]
    d_state: PositiveInt = 128
    headdim: PositiveInt = 64
    ngroups: PositiveInt = 1
    dt_limit: tuple[NonNegativeFloat, Annotated[float, AllowInfNan()] | None] | None = None
    d_ssm: None = None
    D_has_hdim: Literal[False] = False
    rmsnorm: Literal[True] = True
    norm_before_gate: Literal[False] = False


class MambaSsm(Record):
    """mamba-ssm's `MambaConfig`, which refuses unknown keys too."""

    d_model: PositiveInt
    n_layer: Depth
    vocab_size: PositiveInt = 50_277
    pad_vocab_size_multiple: PositiveInt = 8
    tie_embeddings: bool = True
    ssm_cfg: dict[str, Any] | None = None
    d_intermediate: Literal[0] = 0
    attn_layer_idx: list[int] | None = Field(None, max_length=0)
    attn_cfg: dict[str, Any] | None = None
    rms_norm: Literal[True] = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True

    @staticmethod
    def describes(config: Mapping[str, Any]) -> bool:
        return config.get("model_type") is None and {"d_model", "n_layer"} <= config.keys()

    def family(self) -> Family:
        given = {k: v for k, v in (self.ssm_cfg or {}).items() if k not in _INERT.split()}
        kind = _Mamba2 if given.get("layer") == "Mamba2" else _Mamba1
        mixer = kind.parse(given, lambda place: dotted(("ssm_cfg", *place)))
        keys = {
            "vocab_size": self.vocab_size + -self.vocab_size % self.pad_vocab_size_multiple,
            "hidden_size": self.d_model,
            "num_hidden_layers": self.n_layer,
            "tie_word_embeddings": self.tie_embeddings,
            "state_size": mixer.d_state,
            "conv_kernel": mixer.d_conv,
            "expand": mixer.expand,
            "use_conv_bias": mixer.conv_bias,
            "use_bias": mixer.bias,
        }
        if isinstance(mixer, _Mamba1):
            return Mamba1Family.parse(keys | {"time_step_rank": mixer.dt_rank})
        heads, rest = divmod(mixer.expand * self.d_model, mixer.headdim)
        if rest:
            raise LongreachError("ssm_cfg.headdim must divide expand × d_model")
        sizes = {"num_heads": heads, "head_dim": mixer.headdim, "n_groups": mixer.ngroups}
        return Mamba2Family.parse(keys | sizes | {"time_step_limit": mixer.dt_limit})
