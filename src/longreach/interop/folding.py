"""The same function in plainer terms: µP's multipliers become part of the weights."""

from torch import Tensor

from longreach.network import Network
from longreach.spec.attention import Attention, CrossAttention
from longreach.spec.dynamic_mask import DynamicMaskAttention
from longreach.spec.experts import CrossDomainExperts, ExpertsSpec
from longreach.spec.layer import LayerSpec
from longreach.spec.mamba import Mamba2
from longreach.spec.model import BlockSpec, ModelSpec
from longreach.spec.mup import Parameterization


def plain_spec(spec: ModelSpec) -> ModelSpec:
    """`spec` without multipliers, and without settings that only training reads."""
    blocks = [
        BlockSpec.parse({role: _plain_layer(layer) for role, layer in block.layers().items()})
        for block in spec.blocks
    ]
    return spec.replace(blocks=blocks, parameterization=Parameterization())


def plain_weights(network: Network) -> dict[str, Tensor]:
    """The weights with which `plain_spec` computes the network's function, for a network that some
    family can express."""
    spec, weights = network.spec, dict(network.state_dict())
    rule = spec.parameterization

    def scale(module: str, factor: float, rows: int | None = None) -> None:
        for name in (f"{module}.weight", f"{module}.bias"):
            if factor != 1 and name in weights:
                weights[name] = weights[name].clone()
                weights[name][:rows] *= factor

    scale("norm", rule.width_multiplier(spec.width))
    for block, site in spec.sites():
        for role, layer in block.layers().items():
            path = f"blocks.{site.index}.{role}"
            two_branches = isinstance(layer, CrossDomainExperts)
            for output in ("dense.out_proj", "up") if two_branches else ("out_proj",):
                scale(f"{path}.{output}", rule.residual_multiplier(spec.depth))
            if isinstance(layer, Attention | CrossAttention | DynamicMaskAttention):
                keys = site.key_values(layer.kv) if isinstance(layer, CrossAttention) else layer
                size = keys.head_dim
                factor = rule.attention_scale(size) / Parameterization().attention_scale(size)
                if f"{path}.q_norm.weight" in weights:
                    scale(f"{path}.q_norm", factor)
                else:
                    scale(f"{path}.in_proj", factor, layer.heads * size)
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
