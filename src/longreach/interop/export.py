"""Writes a model for transformers: as a family that it has, or for Longreach's wrapper."""

from collections.abc import Sequence
from contextlib import suppress
from math import lcm, sqrt
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import split_state_dict_into_shards_factory as split_into_shards
from torch import Tensor

from longreach.checkpoint.folder import (
    CONFIG,
    CONTEXT,
    native_config,
    staged,
    write_json,
    write_tensors,
)
from longreach.checkpoint.table import look_up
from longreach.data.stored import require_vacant
from longreach.errors import LongreachError, unknown
from longreach.interop.families import FAMILIES
from longreach.interop.family import Family, first_layer, named_layers
from longreach.interop.keys import AttentionFamily
from longreach.network import Network
from longreach.source.folder import INDEX
from longreach.spec import Attention, DynamicMaskAttention, Mamba2, ModelSpec
from longreach.spec.attention import QuerySpec
from longreach.spec.experts import ExpertsSpec
from longreach.spec.layer import LayerSpec
from longreach.spec.mup import Parameterization
from longreach.text import Tokenizer

WRAPPER = "wrapper"
# With `trust_remote_code`, transformers runs this file, and so finds the installed package.
POINTER_MODULE = "modeling_longreach"
POINTER_SOURCE = "from longreach.hf import LongreachConfig, LongreachForCausalLM  # noqa: F401\n"
AUTO_MAP = {
    "AutoConfig": f"{POINTER_MODULE}.LongreachConfig",
    "AutoModelForCausalLM": f"{POINTER_MODULE}.LongreachForCausalLM",
}


class Plan(NamedTuple):
    """The config to write, or None for the wrapper, and anything that the user should know."""

    family: Family | None
    note: str | None = None

    @property
    def format(self) -> str:
        return self.family.model_type if self.family else WRAPPER


def plan_export(spec: ModelSpec, format: str = "auto") -> Plan:
    """`auto` takes a family only if transformers would then compute the same function."""
    if format == WRAPPER:
        return Plan(None)
    if format in FAMILIES:
        try:
            return _as_family(spec, FAMILIES[format])
        except LongreachError as error:
            raise LongreachError(f"the model is not a {format}: {error}") from None
    if format != "auto":
        raise unknown("format", format, ["auto", WRAPPER, *FAMILIES])
    for name, kind in sorted(FAMILIES.items(), key=lambda item: item[0] != spec.name):
        with suppress(LongreachError):
            plan = _as_family(spec, kind)
            if plan.family and (caveat := plan.family.caveat()):
                return Plan(None, f"{caveat}; the format {name} writes that layout all the same")
            return plan
    return Plan(None, "transformers has no family with this architecture")


def _as_family(spec: ModelSpec, kind: type[Family]) -> Plan:
    padded = _padded_spec(_plain_spec(spec)) if kind.padded else _plain_spec(spec)
    family = kind.for_spec(padded)
    added = padded.parameter_count() / spec.parameter_count() - 1
    note = f"transformers refuses this shape, so heads of zeros add {added:.0%} to the weights"
    return Plan(family, family.caveat() or (note if added else _cache_note(family, spec)))


def _cache_note(family: Family, spec: ModelSpec) -> str | None:
    attends = first_layer(spec, Attention) or first_layer(spec, DynamicMaskAttention)
    if attends or not isinstance(family, AttentionFamily):
        return None
    return (
        f"transformers' {family.model_type} has no cache without attention, so generate with "
        f"use_cache=False, or export the format {WRAPPER}"
    )


def export(
    network: Network, tokenizer: Tokenizer, folder: Path, plan: Plan, context: int | None = None,
    shard_bytes: int = 5 * 10**9,
) -> None:  # fmt: skip
    """Write the network as `plan` says, in files of at most `shard_bytes` or one tensor."""
    require_vacant(folder)
    common = {
        "dtype": str(network.dtype).removeprefix("torch."),
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": None,
    }
    with staged(folder) as stage:
        if plan.family is None:
            config = native_config(network.spec)
            config |= {"architectures": ["LongreachForCausalLM"], "auto_map": AUTO_MAP}
            tensors = dict(network.state_dict())
            (stage / f"{POINTER_MODULE}.py").write_text(POINTER_SOURCE)
        else:
            config = plan.family.config_json()
            tensors = _family_tensors(network, plan.family)
        if context and not config.get("rope_scaling"):  # A scaling is computed from that key.
            config[CONTEXT] = context
        write_json(stage / CONFIG, config | common)
        tokenizer.save(stage)
        _write_shards(stage, tensors, shard_bytes)


def _family_tensors(network: Network, family: Family) -> dict[str, Tensor]:
    spec, table = family.spec(), family.table()
    weights = _padded_weights(_plain_weights(network), _plain_spec(network.spec), spec)
    tensors: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        tensors |= look_up(table, spec, name)[0].export(tensor)
    return tensors


def _write_shards(folder: Path, tensors: dict[str, Tensor], limit: int) -> None:
    pattern = "model{suffix}.safetensors"
    split = split_into_shards(
        tensors, get_storage_size=lambda t: t.nbytes, filename_pattern=pattern, max_shard_size=limit
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(folder / file, {name: tensors[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / INDEX, index)


def _plain_spec(spec: ModelSpec) -> ModelSpec:
    """`spec` without µP's multipliers, and without settings that only training reads."""
    blocks = [
        block.replace(**{role: _plain_layer(layer) for role, layer in block.layers().items()})
        for block in spec.blocks
    ]
    plain = {"parameterization": Parameterization(), "mask_id": spec.mask_token_id}
    return spec.replace(blocks=blocks, **plain)


def _plain_weights(network: Network) -> dict[str, Tensor]:
    """The weights for `_plain_spec`, with the multipliers folded in, if a family can express it."""
    spec, weights = network.spec, dict(network.state_dict())
    rule = spec.parameterization

    def scale(module: str, factor: float, rows: int | None = None) -> None:
        for name in (f"{module}.weight", f"{module}.bias"):
            if factor != 1 and name in weights:
                weights[name] = weights[name].clone()
                weights[name][:rows] *= factor

    scale("norm", rule.width_multiplier(spec.width))
    for module in [name.removesuffix(".weight") for name in weights]:
        if module.endswith((".out_proj", ".ffn.up")):
            scale(module, rule.residual_multiplier(spec.depth))
    for block, site in spec.sites():
        for path, layer in named_layers(block).items():
            if isinstance(layer, QuerySpec) and (keys := layer.source(site)).scale is None:
                size, module = keys.head_dim, f"blocks.{site.index}.{path}"
                factor = rule.attention_scale(size) / Parameterization().attention_scale(size)
                if f"{module}.q_norm.weight" in weights:
                    scale(f"{module}.q_norm", factor)
                else:
                    scale(f"{module}.in_proj", factor, layer.heads * size)
    return weights


def _plain_layer(layer: LayerSpec) -> LayerSpec:
    if isinstance(layer, ExpertsSpec):
        return layer.replace(balance=0.0)
    if isinstance(layer, Mamba2) and layer.groups == 1:
        return layer.replace(norm_per_group=True)
    if isinstance(layer, Attention | DynamicMaskAttention) and layer.rope:
        base = layer.rope.stretched_base(layer.head_dim)
        return layer.replace(rope=layer.rope.replace(base=base, ntk_factor=1.0))
    return layer


def _padded_spec(spec: ModelSpec) -> ModelSpec:
    """`spec` with heads of zeros if it is a stack of one block that needs them, else as it is.

    transformers' Llama needs heads that divide the width, and its Mamba-2 a multiple of the width
    as inner channels. Going from n to n′ of those shrinks the gated norm's root mean square by
    c = √(n/n′), so ε becomes c²ε; the residual stream, whose norms share that ε, is scaled by c.
    """
    block, eps = spec.blocks[0], spec.norm_eps
    mixer = block.mixer
    if len(set(spec.blocks)) > 1:
        return spec
    if isinstance(mixer, Attention):
        group = mixer.heads // mixer.kv_heads
        fitting = (n for n in range(mixer.heads, 2 * mixer.heads, group) if spec.width % n == 0)
        heads = next(fitting, mixer.heads)
        wider = block.replace(mixer=mixer.replace(heads=heads, kv_heads=heads // group))
    elif isinstance(mixer, Mamba2) and mixer.groups == 1 and block.ffn is None:
        heads = mixer.heads + -mixer.heads % (lcm(spec.width, mixer.head_dim) // mixer.head_dim)
        wider, eps = block.replace(mixer=mixer.replace(heads=heads)), eps * (mixer.heads / heads)
    else:
        return spec
    return spec.replace(blocks=[wider] * spec.depth, norm_eps=eps)


def _padded_weights(
    weights: dict[str, Tensor], spec: ModelSpec, wider: ModelSpec
) -> dict[str, Tensor]:
    """The weights with which `wider`, a `_padded_spec`, computes the function of `spec`."""
    old, new, padded = spec.blocks[0].mixer, wider.blocks[0].mixer, dict(weights)
    if old == new:
        return weights
    assert isinstance(old, Attention | Mamba2) and isinstance(new, Attention | Mamba2)
    before, after, c = _sections(old), _sections(new), sqrt(wider.norm_eps / spec.norm_eps)
    for name, tensor in weights.items():
        module, _, kind = name.partition(".mixer.")[2].removeprefix("scans.0.").partition(".")
        if module in before and (module, kind) != ("out_proj", "bias"):
            axis = 1 if module == "out_proj" else 0
            padded[name] = _padded(tensor, axis, before[module], after[module])
        if module in ("norm", "out_proj") or name == "embedding.weight":
            padded[name] = padded[name] * c
    if spec.tie_embeddings:
        padded["norm.weight"] = padded["norm.weight"] / c
    return padded


def _sections(mixer: Attention | Mamba2) -> dict[str, list[int]]:
    """For each module that grows with the heads, the sizes of the runs of channels in it."""
    heads, inner = mixer.heads, mixer.heads * mixer.head_dim
    if isinstance(mixer, Attention):
        return {"in_proj": [inner, *[mixer.kv_heads * mixer.head_dim] * 2], "out_proj": [inner]}
    convolved = [inner, 2 * mixer.state]
    return {
        "in_proj": [inner, *convolved, heads],
        "conv": convolved,
        **{name: [heads] for name in ("dt_bias", "A_log", "D")},
        **{name: [inner] for name in ("norm", "out_proj")},
    }


def _padded(tensor: Tensor, axis: int, old: Sequence[int], new: Sequence[int]) -> Tensor:
    result = tensor.new_zeros(*tensor.shape[:axis], sum(new), *tensor.shape[axis + 1 :])
    for target, part in zip(result.split(new, axis), tensor.split(old, axis), strict=True):
        target.narrow(axis, 0, part.shape[axis]).copy_(part)
    return result
