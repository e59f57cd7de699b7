"""What checkpoints call each tensor of our layers. Most names are the same in every family."""

from dataclasses import dataclass
from functools import singledispatch

from longreach.checkpoint.layout import Layout, Parts
from longreach.spec.attention import Attention, CrossAttention
from longreach.spec.dynamic_mask import DynamicMaskAttention
from longreach.spec.experts import CrossDomainExperts, RoutedExperts
from longreach.spec.gated_memory import GatedMemory
from longreach.spec.layer import LayerSpec, Site
from longreach.spec.mamba import Mamba, Mamba2
from longreach.spec.mlp import MLP
from longreach.spec.model import ModelSpec


@dataclass(frozen=True)
class Names:
    """The modules that families name differently. The defaults are Llama's."""

    root: str = "model"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    mixer_norm: str = "input_layernorm"
    ffn_norm: str = "post_attention_layernorm"
    mixer_residual: str = "input_residual"
    ffn_residual: str = "post_attention_residual"
    attention: str = "self_attn"
    recurrent: str = "mamba"
    ffn: str = "mlp"
    fused: bool = False
    """Whether q, k and v are one matrix, and an MLP's two branches another."""


@dataclass(frozen=True)
class Scope:
    """One of our modules and theirs. Naming a bias that the network lacks does no harm."""

    layout: Layout
    ours: str
    theirs: str

    def inside(self, ours: str, theirs: str) -> "Scope":
        return Scope(self.layout, self.ours + ours, self.theirs + theirs)

    def tensor(self, ours: str, theirs: str | Parts | None = None) -> None:
        parts: Parts = theirs if isinstance(theirs, dict) else {theirs or ours: None}
        self.layout.add(self.ours + ours, {self.theirs + n: shape for n, shape in parts.items()})

    def module(self, ours: str, theirs: str | None = None) -> None:
        for name in ("weight", "bias"):
            self.tensor(f"{ours}.{name}", f"{theirs or ours}.{name}")

    def stacked(self, ours: str, rows: dict[str, int], width: int) -> None:
        """Our linear map is theirs, of so many `rows` each, one below the other."""
        self.tensor(f"{ours}.weight", {f"{name}.weight": (n, width) for name, n in rows.items()})
        self.tensor(f"{ours}.bias", {f"{name}.bias": (n,) for name, n in rows.items()})


def layout_for(spec: ModelSpec, *spellings: Names) -> Layout:
    """The layout of `spec` under any of the `spellings`."""
    layout = Layout()
    for names in spellings:
        root = Scope(layout, "", f"{names.root}.")
        root.module("embedding", names.embedding)
        root.module("norm", names.final_norm)
        for block, site in spec.sites():
            scope = root.inside(f"blocks.{site.index}.", f"layers.{site.index}.")
            attends = isinstance(block.mixer, Attention | CrossAttention | DynamicMaskAttention)
            mixer = scope.inside("mixer.", f"{names.attention if attends else names.recurrent}.")
            scope.module("mixer_norm", names.mixer_norm)
            scope.module("ffn_norm", names.ffn_norm)
            scope.tensor("mixer_residual", names.mixer_residual)
            scope.tensor("ffn_residual", names.ffn_residual)
            _name(block.mixer, mixer, site, names)
            if block.ffn:
                _name(block.ffn, scope.inside("ffn.", f"{names.ffn}."), site, names)
            layout.derived.add(f"{mixer.theirs}rotary_emb.inv_freq")
    layout.add("embedding.weight" if spec.tie_embeddings else "head.weight", "lm_head.weight")
    return layout


@singledispatch
def _name(layer: LayerSpec, scope: Scope, site: Site, names: Names) -> None:
    raise NotImplementedError(f"no family has {layer.kind} layers")


def _projections(layer: Attention | DynamicMaskAttention, scope: Scope, site: Site) -> None:
    heads = {"q_proj": layer.heads, "k_proj": layer.kv_heads, "v_proj": layer.kv_heads}
    scope.stacked("in_proj", {name: n * layer.head_dim for name, n in heads.items()}, site.width)
    scope.module("out_proj", "o_proj")


@_name.register
def _attention(layer: Attention | CrossAttention, scope: Scope, site: Site, names: Names) -> None:
    if isinstance(layer, Attention) and not names.fused:
        _projections(layer, scope, site)
        return
    scope.module("in_proj", "Wqkv")
    scope.module("out_proj")
    size = (layer if isinstance(layer, Attention) else site.key_values(layer.kv)).head_dim
    pair = scope.inside("differential.", "inner_cross_attn.")
    pair.module("norm", "subln")
    for name in ("lambda_q", "lambda_k"):
        pair.tensor(name, {f"{name}1": (size,), f"{name}2": (size,)})


@_name.register
def _dynamic_mask(layer: DynamicMaskAttention, scope: Scope, site: Site, names: Names) -> None:
    _projections(layer, scope, site)
    scope.tensor("A")
    for name in ("dt_proj", "q_norm", "k_norm"):
        scope.module(name)


def _scan(scope: Scope, channels: int, taps: int) -> Scope:
    """What both Mambas have; returns the scope of the scan's own weights."""
    scope.module("in_proj")
    scope.module("out_proj")
    scan = scope.inside("scans.0.", "")
    scan.tensor("conv.weight", {"conv1d.weight": (channels, 1, taps)})
    scan.tensor("conv.bias", "conv1d.bias")
    scan.tensor("A_log")
    scan.tensor("D")
    return scan


@_name.register
def _mamba(layer: Mamba, scope: Scope, site: Site, names: Names) -> None:
    scan = _scan(scope, layer.inner, layer.conv)
    scan.module("x_proj")
    scan.tensor("dt_proj.weight")
    scan.tensor("dt_bias", "dt_proj.bias")
    for index, name in enumerate(("dt", "b", "c")):
        scan.module(f"norms.{index}", f"{name}_layernorm")


@_name.register
def _mamba2(layer: Mamba2, scope: Scope, site: Site, names: Names) -> None:
    scan = _scan(scope, layer.conv_width, layer.conv)
    scan.tensor("dt_bias")
    scan.module("norm")


@_name.register
def _gated_memory(layer: GatedMemory, scope: Scope, site: Site, names: Names) -> None:
    scope.module("in_proj")
    scope.module("out_proj")


@_name.register
def _mlp(layer: MLP, scope: Scope, site: Site, names: Names) -> None:
    if names.fused:
        scope.module("in_proj", "fc1")
        scope.module("out_proj", "fc2")
    else:
        scope.stacked("in_proj", {"gate_proj": layer.hidden, "up_proj": layer.hidden}, site.width)
        scope.module("out_proj", "down_proj")


@_name.register
def _routed(layer: RoutedExperts, scope: Scope, site: Site, names: Names) -> None:
    """Checkpoints have a tensor for each expert, or transformers' stacks of them."""
    count, hidden, width = layer.experts, layer.hidden, site.width
    scope.module("router")
    branches = [f"experts.{e}.{b}_proj" for e in range(count) for b in ("gate", "up")]
    scope.stacked("in_proj", dict.fromkeys(branches, hidden), width)
    scope.stacked("out_proj", {f"experts.{e}.down_proj": width for e in range(count)}, hidden)
    scope.tensor("in_proj.weight", {"experts.gate_up_proj": (count, 2 * hidden, width)})
    scope.tensor("out_proj.weight", {"experts.down_proj": (count, width, hidden)})


@_name.register
def _cross_domain(layer: CrossDomainExperts, scope: Scope, site: Site, names: Names) -> None:
    _mlp(layer.dense, scope.inside("dense.", ""), site, names)
    scope.module("router", "router_gate")
    scope.module("down", "down_embed")
    scope.module("up", "up_embed")
