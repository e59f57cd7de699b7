"""Mamba, in transformers' layout."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from longreach.checkpoint.table import SQUEEZE, Table
from longreach.interop.family import Family, SizeOrAuto, required_layer
from longreach.interop.keys import Taps
from longreach.spec import BlockSpec, Mamba, ModelSpec

MIXER_KEYS = {
    "state": "state_size",
    "conv": "conv_kernel",
    "bias": "use_bias",
    "conv_bias": "use_conv_bias",
}


class MambaFamily(Family):
    """The keys and tensor names that both generations share."""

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

    def table(self) -> Table:
        return [
            ("backbone.embeddings.weight", "embedding.weight"),
            ("backbone.embedding.weight", "embedding.weight"),
            ("backbone.layers.{i}.norm.weight", "mixer_norm.weight"),
            ("backbone.layers.{i}.mixer.in_proj.*", "mixer.in_proj.*"),
            ("backbone.layers.{i}.mixer.conv1d.weight", "mixer.scans.0.conv.weight", SQUEEZE),
            ("backbone.layers.{i}.mixer.conv1d.bias", "mixer.scans.0.conv.bias"),
            ("backbone.layers.{i}.mixer.x_proj.weight", "mamba.scans.0.x_proj.weight"),
            ("backbone.layers.{i}.mixer.dt_proj.weight", "mamba.scans.0.dt_proj.weight"),
            ("backbone.layers.{i}.mixer.dt_proj.bias", "mamba.scans.0.dt_bias"),
            ("backbone.layers.{i}.mixer.dt_bias", "mamba2.scans.0.dt_bias"),
            ("backbone.layers.{i}.mixer.A_log", "mixer.scans.0.A_log"),
            ("backbone.layers.{i}.mixer.D", "mixer.scans.0.D"),
            ("backbone.layers.{i}.mixer.norm.weight", "mamba2.scans.0.norm.weight"),
            ("backbone.layers.{i}.mixer.out_proj.*", "mixer.out_proj.*"),
            ("backbone.norm_f.weight", "norm.weight"),
            ("lm_head.weight", "head.weight"),
        ]


class Mamba1Family(MambaFamily):
    model_type = "mamba"
    architecture = "MambaForCausalLM"
    field_keys: ClassVar = {ModelSpec: {"norm_eps": "layer_norm_epsilon"}, Mamba: MIXER_KEYS}

    vocab_size: int = 50_280
    hidden_size: PositiveInt = 768
    state_size: PositiveInt = 16
    tie_word_embeddings: bool = True

    def mixer(self) -> Mamba:
        inner = self.intermediate_size or self.expand * self.hidden_size
        return self.layer(Mamba, inner=inner, rank=self.dt_rank(self.time_step_rank))

    def spec(self) -> ModelSpec:
        return self.model_spec([BlockSpec(mixer=self.mixer())] * self.num_hidden_layers)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        layer = required_layer(spec, Mamba)
        expand = max(1, round(layer.inner / spec.width))
        return {"expand": expand, "intermediate_size": layer.inner, "time_step_rank": layer.rank}
