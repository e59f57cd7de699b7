"""The architectures that the others are measured against."""

from longreach.spec.model import BlockSpec, ModelSpec
from longreach.spec.presets.registry import Preset, register
from longreach.spec.presets.shape import Shape


def transformer(s: Shape) -> ModelSpec:
    """Transformer++: full attention with RoPE and grouped queries, and SwiGLU."""
    return s.model([s.block(s.attention(rope=s.rope))] * s.depth)


def transformer_ls(s: Shape) -> ModelSpec:
    """Transformer++ with a sliding window in three layers of every four."""
    local, full = s.block(s.sliding(rope=s.rope)), s.block(s.attention(rope=s.rope))
    return s.model([local, local, local, full] * (s.depth // 4))


def samba(s: Shape) -> ModelSpec:
    """Mamba-1 takes turns with a sliding window of 2,048 tokens, with RoPE."""
    return s.model([s.block(s.mamba()), s.block(s.sliding(2048, rope=s.rope))] * (s.depth // 2))


def mamba(s: Shape) -> ModelSpec:
    """Mamba-1 layers and nothing else."""
    return s.model([BlockSpec(mixer=s.mamba(s.stretched(2)))] * s.depth)


def mamba2(s: Shape) -> ModelSpec:
    """Mamba-2 layers and nothing else."""
    return s.model([BlockSpec(mixer=s.mamba2(s.stretched(2)))] * s.depth)


register(
    Preset("transformer", transformer),
    Preset("transformer-ls", transformer_ls, period=4, min_depth=4),
    Preset("samba", samba, period=2),
    Preset("mamba", mamba, deepen=2),
    Preset("mamba2", mamba2, deepen=2),
)
