"""Block diffusion's three backbones: attention, bidirectional Mamba-2, and their hybrid."""

from collections.abc import Sequence
from functools import partial
from math import gcd
from typing import Any, Literal

from longreach.spec.attention import Attention
from longreach.spec.layer import MixerSpec
from longreach.spec.mamba import Mamba2
from longreach.spec.mlp import MLP
from longreach.spec.model import ModelSpec, ObjectiveName
from longreach.spec.presets.registry import Preset, register
from longreach.spec.presets.shape import Settings, Shape

Mixer = Literal["attention", "mamba"]


class DiffusionSettings(Settings):
    objective: ObjectiveName = "diffusion"


def _stack(pattern: Sequence[Mixer], s: Shape, mlp: MLP | None = None, **fields: Any) -> ModelSpec:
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
    blocks = [s.block(mixers[kind], mlp or s.mlp(3)) for kind in kinds]
    return s.model(blocks, tie_embeddings=False, **fields)


def _published(pattern: Sequence[Mixer], name: str, settings: Settings) -> ModelSpec:
    """The paper's 3B: these shapes reproduce its parameter and FLOP counts."""
    s = Shape(name, settings, width=2560, depth=28)
    return _stack(pattern, s, MLP(hidden=7680), vocab_size=126_464)


def _backbone(name: str, *pattern: Mixer) -> Preset:
    draw, published = partial(_stack, pattern), {3 * 10**9: partial(_published, pattern)}
    least = max(2, len(pattern))
    return Preset(name, draw, min_depth=least, settings=DiffusionSettings, published=published)


register(
    _backbone("diffusion-attention", "attention"),
    _backbone("diffusion-hybrid", "mamba", "mamba", "mamba", "mamba", "attention"),
    _backbone("diffusion-mamba", "mamba"),
)
