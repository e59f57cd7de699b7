"""The config keys that several families share: attention's heads, RoPE, and Mamba's."""

import logging
from math import inf, log
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AllowInfNan,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from longreach.checkpoint.table import SQUEEZE, Shares, Table
from longreach.errors import LongreachError
from longreach.interop.family import Family, SizeOrAuto
from longreach.spec import Attention, DynamicMaskAttention, Mamba2
from longreach.spec.rope import BandScaling, DynamicScaling, Rope, YarnScaling
from longreach.spec.schema import Record, dotted

# A spec has no longest context. transformers only warns beyond it; other engines refuse.
NOMINAL_CONTEXT = 32_768
RopeType = Literal["default", "linear", "dynamic", "llama3", "yarn"]
Taps = Annotated[int, Field(ge=2, le=16)]
MAMBA_KEYS = {
    "state": "mamba_d_state",
    "conv": "mamba_d_conv",
    "conv_bias": "mamba_conv_bias",
    "bias": "mamba_proj_bias",
}


class AttentionFamily(Family):
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None

    @property
    def heads(self) -> dict[str, int]:
        """The fields of an attention spec that size its heads."""
        return {
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": self.head_dim or self.hidden_size // self.num_attention_heads,
        }

    @property
    def qkv(self) -> Shares:
        return Shares(self.heads[name] for name in ("heads", "kv_heads", "kv_heads"))

    @staticmethod
    def head_keys(layer: Attention | DynamicMaskAttention) -> dict[str, Any]:
        return {
            "num_attention_heads": layer.heads,
            "num_key_value_heads": layer.kv_heads,
            "head_dim": layer.head_dim,
        }


class RopeKeys(Record):
    """transformers' `rope_parameters`, formerly `rope_scaling`."""

    rope_type: RopeType
    rope_theta: PositiveFloat
    partial_rotary_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    beta_slow: PositiveFloat = 1.0
    beta_fast: PositiveFloat = 32.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float = Field(0.0, ge=0)
    mscale_all_dim: float = Field(0.0, ge=0)
    finetuned: bool = False
    """A note in YaRN's own checkpoints."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        llama3 = ("factor", "low_freq_factor", "high_freq_factor")
        required = {"linear": ("factor",), "dynamic": ("factor",), "llama3": llama3}
        for name in required.get(self.rope_type, ()):
            if getattr(self, name) is None:
                raise LongreachError(f"{self.rope_type} scaling needs {name}")
        return self

    def scaling(self, longest: int) -> dict[str, Any] | None:
        """The spec's `scaling`, where `longest` is max_position_embeddings."""
        trained = self.original_max_position_embeddings
        common = {"kind": self.rope_type, "factor": self.factor}
        match self.rope_type:
            case "default":
                return None
            case "linear":
                return common
            case "dynamic":
                return common | {"context": longest}
            case "llama3":
                turns = {"slow_turns": self.low_freq_factor, "fast_turns": self.high_freq_factor}
                return common | turns | {"context": trained}
            case "yarn":
                factor = self.factor or longest / trained
                return common | {
                    "factor": factor,
                    "context": trained,
                    "slow_turns": self.beta_slow,
                    "fast_turns": self.beta_fast,
                    "rounded": self.truncate,
                    "amplitude": self.attention_factor or self._yarn_amplitude(factor),
                }

    def _yarn_amplitude(self, factor: float) -> float:
        gain = 0.1 * log(max(factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + gain * self.mscale) / (1 + gain * self.mscale_all_dim)
        return 1 + gain


class RotaryFamily(AttentionFamily):
    """Reads both of transformers' spellings of RoPE, and writes both, for older readers."""

    rotary_fraction: ClassVar[float] = 1.0

    max_position_embeddings: PositiveInt = 2048
    original_max_position_embeddings: PositiveInt | None = None
    rope_theta: PositiveFloat = 10_000.0
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: PositiveFloat | None = None

    @property
    def rope(self) -> Rope:
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        given = {k: v for k, v in (getattr(self, key) or {}).items() if v is not None}
        given.setdefault("rope_type", given.get("type", "default"))
        given.pop("type", None)
        if self.original_max_position_embeddings:
            given["original_max_position_embeddings"] = self.original_max_position_embeddings
        defaults = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.rotary_fraction,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        if given["rope_type"] not in get_args(RopeType):
            raise LongreachError(f"{key}.rope_type: {given['rope_type']!r} is not supported")
        keys = RopeKeys.parse(defaults | given, lambda place: dotted((key, *place)))
        fraction = keys.partial_rotary_factor
        # transformers reads a fraction only inside rope_parameters, and only if the family has one.
        stray = self.partial_rotary_factor not in (None, self.rotary_fraction, fraction)
        if stray or self.rotary_fraction == 1 != fraction:
            raise LongreachError(
                f"partial_rotary_factor: {self.model_type} models turn {self.rotary_fraction:.0%} "
                "of each head"
            )
        stated = {
            "rope_theta": self.rope_theta if "rope_theta" in self.model_fields_set else None,
            "rope_parameters.rope_theta": (self.rope_parameters or {}).get("rope_theta"),
        }
        for place, base in stated.items():
            if base not in (None, keys.rope_theta):
                logging.getLogger("longreach").warning(
                    "ignoring %s = %s: as in transformers, %s decides RoPE's base, which is %s",
                    place, base, key, keys.rope_theta,
                )  # fmt: skip
        scaling = keys.scaling(self.max_position_embeddings)
        rope = {"base": keys.rope_theta, "fraction": fraction, "scaling": scaling}
        return Rope.parse(rope, lambda place: dotted((key, *place)))

    @classmethod
    def rope_keys(cls, rope: Rope | None) -> dict[str, Any]:
        if rope is None:
            raise LongreachError("the model's attention has no RoPE")
        scaling, longest = rope.scaling, NOMINAL_CONTEXT
        keys: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.base}
        if cls.rotary_fraction != 1:
            keys["partial_rotary_factor"] = rope.fraction
        if scaling:
            keys |= {"rope_type": scaling.kind, "factor": scaling.factor}
        if isinstance(scaling, DynamicScaling):
            longest = scaling.context
        if isinstance(scaling, BandScaling):
            longest = round(scaling.context * scaling.factor)
            keys["original_max_position_embeddings"] = scaling.context
            bands = scaling.slow_turns, scaling.fast_turns
            if isinstance(scaling, YarnScaling):
                keys |= {"attention_factor": scaling.amplitude, "truncate": scaling.rounded}
                keys["beta_slow"], keys["beta_fast"] = bands
            else:
                keys["low_freq_factor"], keys["high_freq_factor"] = bands
        return {
            "max_position_embeddings": longest,
            "rope_theta": rope.base,
            "rope_parameters": keys,
            "rope_scaling": keys if scaling else None,
        }


class HybridFamily(AttentionFamily):
    """A family that mixes Mamba, with the `MAMBA_KEYS`, and attention."""

    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 14_336
    num_key_value_heads: PositiveInt | None = 8
    mamba_d_state: PositiveInt = 16
    mamba_d_conv: Taps = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    @property
    def inner(self) -> int:
        return self.mamba_expand * self.hidden_size

    def mamba_head_dim(self, heads: int, stated: SizeOrAuto) -> int:
        head_dim, rest = divmod(self.inner, heads)
        if rest or stated not in ("auto", head_dim):
            raise LongreachError(
                f"mamba_n_heads × mamba_d_head must equal Mamba's {self.inner} inner channels"
            )
        return head_dim


class StepLimits(Record):
    """The bounds on Mamba-2's Δ."""

    time_step_limit: tuple[NonNegativeFloat, Annotated[float, AllowInfNan()] | None] | None = None

    @property
    def limit_fields(self) -> dict[str, Any]:
        low, high = self.time_step_limit or (0.0, None)
        return {"dt_min": low, "dt_max": None if high == inf else high}

    @staticmethod
    def limit_keys(layer: Mamba2) -> dict[str, Any]:
        limited = layer.dt_min or layer.dt_max
        return {"time_step_limit": (layer.dt_min, layer.dt_max or inf)} if limited else {}


class Mamba2Keys(StepLimits):
    """For a family whose gated norm transformers never groups. `norm_per_group` is our own key."""

    norm_per_group: bool = True

    def scan_fields(self, groups: int) -> dict[str, Any]:
        return {"norm_per_group": self.norm_per_group or groups == 1} | self.limit_fields

    @classmethod
    def scan_keys(cls, layer: Mamba2) -> dict[str, Any]:
        return {"norm_per_group": layer.norm_per_group} | cls.limit_keys(layer)

    def norm_caveat(self, groups: int) -> str | None:
        if self.norm_per_group and groups > 1:
            return "transformers' plain path normalises all channels, and this model each group"
        return None


def mamba2_scan_table(theirs: str, ours: str = "mamba2") -> Table:
    """The tensors between Mamba-2's projections, which all families call alike."""
    return [
        (f"{theirs}.conv1d.weight", f"{ours}.scans.0.conv.weight", SQUEEZE),
        (f"{theirs}.conv1d.bias", f"{ours}.scans.0.conv.bias"),
        (f"{theirs}.dt_bias", f"{ours}.scans.0.dt_bias"),
        (f"{theirs}.A_log", f"{ours}.scans.0.A_log"),
        (f"{theirs}.D", f"{ours}.scans.0.D"),
        (f"{theirs}.norm.weight", f"{ours}.scans.0.norm.weight"),
    ]


def expansion(inner: int, width: int) -> int:
    """transformers states the inner channels as a whole multiple of the width."""
    if inner % width:
        raise LongreachError(f"{inner} inner channels are no multiple of the width, {width}")
    return inner // width
