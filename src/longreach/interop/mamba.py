"""Mamba and Mamba-2, in transformers' layout."""

from dataclasses import replace
from math import inf
from typing import Annotated, Any, Literal

from pydantic import AllowInfNan, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from longreach.checkpoint.layout import Layout
from longreach.errors import LongreachError
from longreach.interop.family import Depth, Family, SizeOrAuto, required_layer
from longreach.interop.names import Names, layout_for
from longreach.spec.mamba import Mamba, Mamba2, MambaBase
from longreach.spec.model import BlockSpec, ModelSpec
from longreach.spec.schema import Record

Taps = Annotated[int, Field(ge=2, le=16)]


class Mamba2Keys(Record):
    """What Mamba-2 and Bamba spell alike. `norm_per_group` is our own key."""

    time_step_limit: tuple[NonNegativeFloat, Annotated[float, AllowInfNan()] | None] | None = None
    norm_per_group: bool = True

    def scan_fields(self, groups: int) -> dict[str, Any]:
        low, high = self.time_step_limit or (0.0, None)
        return {
            "groups": groups,
            "norm_per_group": self.norm_per_group or groups == 1,
            "dt_min": low,
            "dt_max": None if high == inf else high,
        }

    @staticmethod
    def scan_keys(layer: Mamba2) -> dict[str, Any]:
        limited = layer.dt_min or layer.dt_max
        return {
            "time_step_limit": (layer.dt_min, layer.dt_max or inf) if limited else None,
            "norm_per_group": layer.norm_per_group,
        }

    def norm_caveat(self, groups: int) -> str | None:
        if self.norm_per_group and groups > 1:
            return "transformers' plain path normalises all channels, and this model each group"
        return None


def expansion(inner: int, width: int) -> int:
    """transformers states the inner channels as a whole multiple of the width."""
    if inner % width:
        raise LongreachError(f"{inner} inner channels are no multiple of the width, {width}")
    return inner // width


class MambaFamily(Family):
    """The keys and tensor names that both generations share."""

    names = Names(
        root="backbone",
        embedding="embeddings",
        final_norm="norm_f",
        mixer_norm="norm",
        recurrent="mixer",
    )
    # From `d_model` on, these are left over from converting the authors' checkpoints.
    inert = """
        residual_in_fp32 rescale_prenorm_residual time_step_min time_step_max time_step_floor
        time_step_scale time_step_init_scheme use_mambapy use_associative_scan chunk_size
        d_model d_inner n_layer fused_add_norm pad_vocab_size_multiple ssm_cfg norm_before_gate
    """

    layer_norm_epsilon: PositiveFloat = 1e-5
    expand: PositiveInt = 2
    intermediate_size: PositiveInt | None = None
    state_size: PositiveInt
    conv_kernel: Taps = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_rank: SizeOrAuto = "auto"
    rms_norm: Literal[True] | None = None

    def stack(self, kind: type[MambaBase], **fields: Any) -> ModelSpec:
        fields |= {"state": self.state_size, "conv": self.conv_kernel}
        mixer = kind.parse(fields | {"bias": self.use_bias, "conv_bias": self.use_conv_bias})
        return self.model_spec(
            [BlockSpec(mixer=mixer)] * self.num_hidden_layers, self.layer_norm_epsilon
        )

    def layout(self, spec: ModelSpec) -> Layout:
        return layout_for(spec, self.names, replace(self.names, embedding="embedding"))

    @staticmethod
    def shared_keys(spec: ModelSpec, layer: Mamba | Mamba2) -> dict[str, Any]:
        return {
            "layer_norm_epsilon": spec.norm_eps,
            "state_size": layer.state,
            "conv_kernel": layer.conv,
            "use_bias": layer.bias,
            "use_conv_bias": layer.conv_bias,
        }


class Mamba1Family(MambaFamily):
    model_type = "mamba"
    architecture = "MambaForCausalLM"

    vocab_size: int = 50_280
    hidden_size: PositiveInt = 768
    state_size: PositiveInt = 16
    tie_word_embeddings: bool = True

    def spec(self) -> ModelSpec:
        inner = self.intermediate_size or self.expand * self.hidden_size
        return self.stack(Mamba, inner=inner, rank=self.dt_rank(self.time_step_rank))

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        layer = required_layer(spec, Mamba)
        return cls.shared_keys(spec, layer) | {
            "expand": max(1, round(layer.inner / spec.width)),
            "intermediate_size": layer.inner,
            "time_step_rank": layer.rank,
        }


class Mamba2Family(MambaFamily, Mamba2Keys):
    model_type = "mamba2"
    architecture = "Mamba2ForCausalLM"

    vocab_size: int = 32_768
    hidden_size: PositiveInt = 4096
    num_hidden_layers: Depth = 64
    state_size: PositiveInt = 128
    num_heads: PositiveInt = 128
    head_dim: PositiveInt = 64
    n_groups: PositiveInt = 8

    def spec(self) -> ModelSpec:
        if self.num_heads * self.head_dim != self.expand * self.hidden_size:
            raise LongreachError("num_heads × head_dim must equal expand × hidden_size")
        fields = self.scan_fields(self.n_groups)
        return self.stack(Mamba2, heads=self.num_heads, head_dim=self.head_dim, **fields)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        layer = required_layer(spec, Mamba2)
        return {
            **cls.shared_keys(spec, layer),
            **cls.scan_keys(layer),
            "expand": expansion(layer.scan_width, spec.width),
            "num_heads": layer.heads,
            "head_dim": layer.head_dim,
            "n_groups": layer.groups,
        }

    def caveat(self) -> str | None:
        return self.norm_caveat(self.n_groups)
