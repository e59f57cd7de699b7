"""Qwen3.5, with or without experts, and Qwen3-Next: Gated DeltaNet between gated attention layers.

A multimodal Qwen3.5 nests its text model's settings in `text_config`, and its tensors under
`model.language_model`. An export is always the text model alone.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, product
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from longreach.checkpoint.table import SQUEEZE, Shares, Table, Transform, flatten
from longreach.errors import LongreachError
from longreach.interop.family import Depth, first_layer, required_layer
from longreach.interop.keys import RotaryFamily, Taps
from longreach.source import Source
from longreach.spec import MLP, Attention, BlockSpec, GatedDeltaNet, ModelSpec, RoutedExperts

# Their norms multiply by 1 + w, but for the one inside Gated DeltaNet.
PLUS_ONE = Transform(lambda w: w.double() + 1, lambda gain: gain.double() - 1)


def ungroup(groups: int, *runs: Sequence[int]) -> Transform:
    """Each run of their rows has parts of these sizes for one group after another. Ours has each
    part for all groups. Any later rows stay where they are."""

    def order(count: int) -> list[int]:
        rows: list[int] = []
        for sizes in runs:
            for first, size in zip(accumulate(sizes, initial=len(rows)), sizes, strict=False):
                rows += (first + g * sum(sizes) + n for g in range(groups) for n in range(size))
        return [*rows, *range(len(rows), count)]

    return Transform(
        lambda t: t[order(len(t))],
        lambda t: t[sorted(range(len(t)), key=order(len(t)).__getitem__)],
    )


class QwenHybrid(RotaryFamily):
    text_type: ClassVar[str]
    rotary_fraction = 0.25
    inert = """mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings vision_config
        image_token_id video_token_id vision_start_token_id vision_end_token_id language_model_only
    """
    field_keys: ClassVar = {
        ModelSpec: {"norm_eps": "rms_norm_eps"},
        GatedDeltaNet: {
            "heads": "linear_num_value_heads",
            "key_heads": "linear_num_key_heads",
            "key_dim": "linear_key_head_dim",
            "value_dim": "linear_value_head_dim",
            "conv": "linear_conv_kernel_dim",
        },
        Attention: {"bias": "attention_bias", "out_bias": "attention_bias"},
        MLP: {"hidden": "intermediate_size"},
    }

    vocab_size: int = 248_320
    max_position_embeddings: PositiveInt = 32_768
    rms_norm_eps: PositiveFloat = 1e-6
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    num_attention_heads: PositiveInt = 16
    head_dim: PositiveInt = 256
    attention_bias: bool = False
    linear_num_value_heads: PositiveInt = 32
    linear_num_key_heads: PositiveInt = 16
    linear_key_head_dim: int = Field(128, ge=1, le=256)
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: Taps = 4
    attn_output_gate: Literal[True] | None = None
    output_gate_type: Literal["silu", "swish"] | None = None
    use_sliding_window: Literal[False] | None = None

    @classmethod
    def read(cls, config: Mapping[str, Any], source: Source) -> Self:
        outer = dict(config)
        if not isinstance(text := outer.pop("text_config", None) or {}, dict):
            raise LongreachError("text_config: must be a mapping")
        keys = text | outer
        fraction = keys.pop("partial_rotary_factor", None) or cls.rotary_fraction
        key = "rope_scaling" if keys.get("rope_scaling") else "rope_parameters"
        if isinstance(rope := keys.get(key) or {}, dict):
            # In text, the three axes of multimodal RoPE all have the same position.
            plain = {name: value for name, value in rope.items() if not name.startswith("mrope_")}
            keys[key] = {"partial_rotary_factor": fraction} | plain
            # transformers also saves the default out here, whatever the model uses.
            if fraction not in (cls.rotary_fraction, used := keys[key]["partial_rotary_factor"]):
                raise LongreachError(f"partial_rotary_factor is {fraction}, but {used} in {key}")
        return super().read(keys, source)

    def ffn(self, index: int) -> MLP | RoutedExperts:
        return self.layer(MLP)

    def table(self) -> Table:
        rows = product(["model.", "model.language_model."], self.text_rows())
        return [
            *((prefix + row[0], *row[1:]) for prefix, row in rows),
            ("lm_head.weight", "head.weight"),
            ("model.visual.*", None, "the vision encoder"),
            ("mtp.*", None, "the multi-token drafter"),
        ]

    def text_rows(self) -> Table:
        G, K, V = self.linear_num_key_heads, self.linear_key_head_dim, self.linear_value_head_dim
        r, scan = self.linear_num_value_heads // G, "gated-deltanet.scans.0."
        heads, kv_heads, size = self.heads.values()
        gated = Shares([2 * heads, kv_heads, kv_heads]), ungroup(heads, [size, size])
        separate = (
            "layers.{i}.linear_attn.in_proj_{qkv,z,b,a}.weight", "gated-deltanet.in_proj.weight",
            Shares([2 * K + r * V, r * V, r, r]),
        )  # fmt: skip
        fused = (
            "layers.{i}.linear_attn.in_proj_{qkvz,ba}.weight", "gated-deltanet.in_proj.weight",
            Shares([K + r * V, r]), ungroup(G, [K, K, r * V, r * V], [r, r]),
        )  # fmt: skip
        return [
            ("embed_tokens.weight", "embedding.weight"),
            ("layers.{i}.input_layernorm.weight", "mixer_norm.weight", PLUS_ONE),
            fused if self.model_type == "qwen3_next" else separate,
            ("layers.{i}.linear_attn.conv1d.weight", scan + "conv.weight", SQUEEZE),
            ("layers.{i}.linear_attn.dt_bias", scan + "dt_bias"),
            ("layers.{i}.linear_attn.A_log", scan + "A_log"),
            ("layers.{i}.linear_attn.norm.weight", scan + "norm.weight"),
            ("layers.{i}.linear_attn.out_proj.weight", "gated-deltanet.out_proj.weight"),
            ("layers.{i}.self_attn.{q,k,v}_proj.*", "attention.in_proj.*", *gated),
            ("layers.{i}.self_attn.q_norm.weight", "attention.q_norm.weight", PLUS_ONE),
            ("layers.{i}.self_attn.k_norm.weight", "attention.k_norm.weight", PLUS_ONE),
            ("layers.{i}.self_attn.o_proj.*", "attention.out_proj.*"),
            ("layers.{i}.post_attention_layernorm.weight", "ffn_norm.weight", PLUS_ONE),
            ("layers.{i}.mlp.{gate,up}_proj.*", "mlp.in_proj.*"),
            ("layers.{i}.mlp.down_proj.*", "mlp.out_proj.*"),
            ("norm.weight", "norm.weight", PLUS_ONE),
        ]

    def spec(self) -> ModelSpec:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise LongreachError("linear_num_key_heads must divide linear_num_value_heads")
        if self.layer_types is None:
            period = self.full_attention_interval
            full = [(index + 1) % period == 0 for index in range(self.num_hidden_layers)]
        else:
            full = [kind == "full_attention" for kind in self.per_layer("layer_types")]
        delta = self.layer(GatedDeltaNet)
        gated = self.layer(Attention, **self.heads, rope=self.rope, qk_norm=True, output_gate=True)
        blocks = [
            BlockSpec(mixer=gated if f else delta, ffn=self.ffn(i)) for i, f in enumerate(full)
        ]
        return self.model_spec(blocks, name=self.model_type.removesuffix("_text"))

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        delta = required_layer(spec, GatedDeltaNet)
        types = ["linear_attention" if b.mixer == delta else "full_attention" for b in spec.blocks]
        keys: dict[str, Any] = {"layer_types": types}
        if attention := first_layer(spec, Attention):
            keys |= cls.head_keys(attention) | cls.rope_keys(attention.rope)
        return keys

    def config_json(self) -> dict[str, Any]:
        keys = super().config_json()
        del keys["full_attention_interval"]
        return keys | {"model_type": self.text_type}


class Qwen35(QwenHybrid):
    model_type, text_type = "qwen3_5", "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    inert = QwenHybrid.inert + "mlp_only_layers"

    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 12_288
    num_key_value_heads: PositiveInt = 4


class QwenExperts(QwenHybrid):
    field_keys: ClassVar = QwenHybrid.field_keys | {
        RoutedExperts: {
            "experts": "num_experts",
            "top_k": "num_experts_per_tok",
            "hidden": "moe_intermediate_size",
            "shared": "shared_expert_intermediate_size",
            "normalize": "norm_topk_prob",
        }
    }

    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 5632
    num_key_value_heads: PositiveInt = 2
    num_experts: NonNegativeInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    output_router_logits: bool = False
    router_aux_loss_coef: NonNegativeFloat = 0.001

    def ffn(self, index: int) -> MLP | RoutedExperts:
        balance = self.router_aux_loss_coef * self.output_router_logits
        return self.layer(RoutedExperts, balance=balance)

    def text_rows(self) -> Table:
        stack = flatten(self.num_experts, -1)
        return [
            *super().text_rows(),
            ("layers.{i}.mlp.gate.*", "routed.router.*"),
            ("layers.{i}.mlp.experts.{e}.{gate,up}_proj.*", "routed.in_proj.*"),
            ("layers.{i}.mlp.experts.{e}.down_proj.*", "routed.out_proj.*"),
            ("layers.{i}.mlp.experts.gate_up_proj", "routed.in_proj.weight", stack),
            ("layers.{i}.mlp.experts.down_proj", "routed.out_proj.weight", stack),
            ("layers.{i}.mlp.shared_expert.{gate,up}_proj.*", "routed.shared.in_proj.*"),
            ("layers.{i}.mlp.shared_expert.down_proj.*", "routed.shared.out_proj.*"),
            ("layers.{i}.mlp.shared_expert_gate.*", "routed.shared_gate.*"),
        ]


class Qwen35Moe(QwenExperts):
    model_type, text_type = "qwen3_5_moe", "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"

    num_hidden_layers: Depth = 40
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] | None = None
    mlp_only_layers: list[int] | None = Field(None, max_length=0)


class Qwen35Text(Qwen35):
    model_type = "qwen3_5_text"


class Qwen35MoeText(Qwen35Moe):
    model_type = "qwen3_5_moe_text"


class Qwen3Next(QwenExperts):
    model_type = text_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"

    vocab_size: int = 151_936
    num_hidden_layers: Depth = 48
    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] | None = None

    def ffn(self, index: int) -> MLP | RoutedExperts:
        dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        return self.layer(MLP) if dense or not self.num_experts else super().ffn(index)

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        dense = [index for index, block in enumerate(spec.blocks) if isinstance(block.ffn, MLP)]
        return super().keys_for(spec) | {"mlp_only_layers": dense}


QWEN_HYBRIDS = Qwen35, Qwen35Text, Qwen35Moe, Qwen35MoeText, Qwen3Next
