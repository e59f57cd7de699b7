"""The architectures that the others are measured against."""

from longreach.spec.model import BlockSpec, ModelSpec
from longreach.spec.presets.registry import Preset, register
from longreach.spec.presets.shape import Shape


def transformer(s: Shape) -> ModelSpec:
    """Transformer++: full attention with RoPE and grouped queries, and SwiGLU."""
    return s.model([s.block(s.attention(rope=s.rope))] * s.depth)


def mamba(s: Shape) -> ModelSpec:
    """Mamba-1 layers and nothing else."""
    return s.model([BlockSpec(mixer=s.mamba(s.stretched(2)))] * s.depth)


def mamba2(s: Shape) -> ModelSpec:
    """Mamba-2 layers and nothing else."""
    return s.model([BlockSpec(mixer=s.mamba2(s.stretched(2)))] * s.depth)


register(
    Preset("transformer", transformer),
    Preset("mamba", mamba, deepen=2),
    Preset("mamba2", mamba2, deepen=2),
)
