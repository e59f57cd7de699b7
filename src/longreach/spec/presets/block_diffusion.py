"""Block diffusion's three backbones: attention, bidirectional Mamba-2, and their hybrid."""

from functools import partial
from math import gcd
from typing import Any, Literal

from longreach.spec.attention import Attention
from longreach.spec.layer import MixerSpec
from longreach.spec.mamba import Mamba2
from longreach.spec.mlp import MLP
from longreach.spec.model import BlockSpec, ModelSpec, Objective
from longreach.spec.presets.registry import Preset, register
from longreach.spec.presets.shape import Settings, Shape

Pattern = tuple[Literal["attention", "mamba"], ...]


class DiffusionSettings(Settings):
    objective: Objective = "diffusion"


def _stack(s: Shape, pattern: Pattern, mlp: MLP, **fields: Any) -> ModelSpec:
    """`pattern` repeats up the depth. Both mixers are as wide as the model."""
    heads, head_dim = max(1, s.width // s.head_dim), gcd(s.width, 32 if s.width >= 256 else 16)
    mixers: dict[str, MixerSpec] = {
        "attention": Attention(heads=heads, kv_heads=heads, head_dim=s.head_dim, rope=s.rope),
        "mamba": Mamba2(
            heads=s.width // head_dim,
            head_dim=head_dim,
            state=2 * head_dim,
            bidirectional=s.block_size > 1,
        ),
    }
    kinds = (pattern[index % len(pattern)] for index in range(s.depth))
    blocks = [BlockSpec(mixer=mixers[kind], ffn=mlp) for kind in kinds]
    return s.model(blocks, tie_embeddings=False, **fields)


def _any_size(pattern: Pattern, s: Shape) -> ModelSpec:
    return _stack(s, pattern, s.mlp(3))


def _published(pattern: Pattern, name: str, settings: Settings) -> ModelSpec:
    """The paper's 3B: these shapes reproduce its parameter and FLOP counts."""
    s = Shape(name, settings, width=2560, depth=28)
    return _stack(s, pattern, MLP(hidden=7680), vocab_size=126_464)


def _backbone(name: str, pattern: Pattern) -> Preset:
    return Preset(
        name,
        partial(_any_size, pattern),
        min_depth=max(2, len(pattern)),
        settings=DiffusionSettings,
        published={3 * 10**9: partial(_published, pattern)},
    )


register(
    _backbone("diffusion-attention", ("attention",)),
    _backbone("diffusion-hybrid", ("mamba", "mamba", "mamba", "mamba", "attention")),
    _backbone("diffusion-mamba", ("mamba",)),
)
