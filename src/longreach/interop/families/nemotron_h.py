"""Nemotron-H, Nano 2 and Nemotron 3. A layer is Mamba-2, attention, an MLP or experts, alone."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from longreach.checkpoint.table import Table, flatten
from longreach.interop.family import first_layer
from longreach.interop.keys import (
    NOMINAL_CONTEXT,
    AttentionFamily,
    StepLimits,
    Taps,
    mamba2_scan_table,
)
from longreach.source import Source
from longreach.spec import MLP, Attention, BlockSpec, Mamba2, ModelSpec, RoutedExperts

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
_OTHER_SPELLINGS = {
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
# transformers floors Δ at `time_step_min`, and takes its logarithm.
_NO_FLOOR = 1e-30
LayerType = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]


class NemotronH(AttentionFamily, StepLimits):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    # From `expand` on, neither the authors' layers nor transformers' depend on these.
    inert = """
        use_mamba_kernels chunk_size mamba_chunk_size residual_in_fp32 rescale_prenorm_residual
        hidden_dropout mamba_ssm_cache_dtype moe_shared_expert_overlap num_nextn_predict_layers
        mtp_layers_block_type mtp_hybrid_override_pattern time_step_min time_step_max
        time_step_floor time_step_rank mamba_dt_min mamba_dt_max mamba_dt_init_floor
        expand mamba_expand mamba_proj_bias norm_eps rms_norm_eps rope_theta partial_rotary_factor
    """
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "layer_norm_epsilon"},
        Mamba2: {
            "heads": "mamba_num_heads",
            "head_dim": "mamba_head_dim",
            "state": "ssm_state_size",
            "groups": "n_groups",
            "conv": "conv_kernel",
            "conv_bias": "use_conv_bias",
            "bias": "use_bias",
        },
        Attention: {"bias": "attention_bias", "out_bias": "attention_bias"},
        MLP: {"hidden": "intermediate_size", "bias": "mlp_bias"},
        RoutedExperts: {
            "experts": "n_routed_experts",
            "top_k": "num_experts_per_tok",
            "hidden": "moe_intermediate_size",
            "shared": "moe_shared_expert_intermediate_size",
            "latent": "moe_latent_size",
            "bias": "mlp_bias",
            "normalize": "norm_topk_prob",
            "scale": "routed_scaling_factor",
            "groups": "n_group",
            "top_groups": "topk_group",
        },
    }

    vocab_size: int = 131_072
    hidden_size: PositiveInt = 4096
    hybrid_override_pattern: str | None = Field(None, pattern=r"^[M*E-]+$", max_length=10_000)
    layers_block_type: list[LayerType] | None = Field(None, max_length=10_000)
    layer_norm_epsilon: PositiveFloat = 1e-5
    hidden_act: Literal["silu", "swish", "relu2"] | None = None  # type: ignore[assignment]
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mlp_hidden_act: Literal["relu2"] = "relu2"
    intermediate_size: PositiveInt = 21_504
    mlp_bias: bool = False
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False
    sliding_window: None = None
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = 8
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    n_routed_experts: PositiveInt = 8
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1

    @classmethod
    def read(cls, config: Mapping[str, Any], source: Source) -> Self:
        keys = {key: value for key, value in config.items() if key not in _OTHER_SPELLINGS}
        keys |= {ours: config[key] for key, ours in _OTHER_SPELLINGS.items() if key in config}
        if (size := keys.pop("attention_head_dim", None)) and not keys.get("head_dim"):
            keys["head_dim"] = size
        # The authors' attention has the biases that this key asks for, and transformers' never.
        if keys.get("attention_bias") is True and source.has_weights:
            keys["attention_bias"] = any(name.endswith("q_proj.bias") for name in source.tensors)
        return super().read(keys, source)

    def table(self) -> Table:
        mixer, stack = "backbone.layers.{i}.mixer", flatten(self.n_routed_experts, -1)
        rows: Table = [
            ("backbone.embeddings.weight", "embedding.weight"),
            ("backbone.embedding.weight", "embedding.weight"),
            ("backbone.layers.{i}.norm.weight", "mixer_norm.weight"),
            ("backbone.layers.{i}.norm.weight", "ffn_norm.weight"),
            (f"{mixer}.{{q,k,v}}_proj.*", "attention.in_proj.*", self.qkv),
            (f"{mixer}.o_proj.*", "attention.out_proj.*"),
            (f"{mixer}.in_proj.*", "mamba2.in_proj.*"),
            *mamba2_scan_table(mixer),
            (f"{mixer}.out_proj.*", "mamba2.out_proj.*"),
            (f"{mixer}.up_proj.*", "mlp.in_proj.*"),
            (f"{mixer}.down_proj.*", "mlp.out_proj.*"),
            (f"{mixer}.gate.weight", "routed.router.weight"),
            (f"{mixer}.gate.e_score_correction_bias", "routed.selection_bias"),
            (f"{mixer}.experts.{{e}}.up_proj.weight", "routed.in_proj.weight"),
            (f"{mixer}.experts.{{e}}.down_proj.weight", "routed.out_proj.weight"),
            (f"{mixer}.experts.up_proj", "routed.in_proj.weight", stack),
            (f"{mixer}.experts.down_proj", "routed.out_proj.weight", stack),
            (f"{mixer}.shared_experts.up_proj.*", "routed.shared.in_proj.*"),
            (f"{mixer}.shared_experts.down_proj.*", "routed.shared.out_proj.*"),
            (f"{mixer}.fc1_latent_proj.*", "routed.to_latent.*"),
            (f"{mixer}.fc2_latent_proj.*", "routed.from_latent.*"),
            ("backbone.norm_f.weight", "norm.weight"),
        ]
        return [
            *rows,
            *((row[0].replace("backbone", "model"), row[1], *row[2:]) for row in rows),
            ("lm_head.weight", "head.weight"),
            ("mtp.*", None, "the multi-token drafter"),
        ]

    def spec(self) -> ModelSpec:
        """As in transformers, the pattern fixes the depth."""
        letters = [_LETTERS[kind] for kind in self.layers_block_type or ()]
        pattern = "".join(letters) or self.hybrid_override_pattern or "ME*-"
        return self.model_spec([*map(self._block, pattern)])

    def _block(self, letter: str) -> BlockSpec:
        match letter:
            case "M":
                return BlockSpec(mixer=self.layer(Mamba2, **self.limit_fields))
            case "*":
                return BlockSpec(mixer=self.layer(Attention, **self.heads))
            case "-":
                return BlockSpec(ffn=self.layer(MLP, activation="relu2"))
        rule = {"score": "sigmoid", "selection_bias": True, "shared_gate": False}
        return BlockSpec(ffn=self.layer(RoutedExperts, activation="relu2", **rule))

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        letters: dict[type, str] = {Mamba2: "M", Attention: "*", RoutedExperts: "E"}
        layers = (block.mixer or block.ffn for block in spec.blocks)
        keys = {"hybrid_override_pattern": "".join(letters.get(type(x), "-") for x in layers)}
        attention, mamba = first_layer(spec, Attention), first_layer(spec, Mamba2)
        keys |= cls.head_keys(attention) if attention else {}
        return keys | (cls.limit_keys(mamba) if mamba else {})

    def caveat(self) -> str | None:
        if self.tie_word_embeddings:
            return "transformers' Nemotron-H never ties its head to the embedding"
        if self.attention_bias:
            return "transformers' Nemotron-H has no biases in attention"
        if self.limit_fields["dt_max"]:
            return "transformers' Nemotron-H has no upper limit on Δ"
        return None

    def config_json(self) -> dict[str, Any]:
        return super().config_json() | {
            "time_step_min": self.limit_fields["dt_min"] or _NO_FLOOR,
            "max_position_embeddings": NOMINAL_CONTEXT,
        }
