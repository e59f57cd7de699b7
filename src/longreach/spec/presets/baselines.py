"""The architectures that the others are measured against, and the SambaY paper's scaling family.

In that family the depth d fixes every other dimension. The width is α·d. There are d query heads
and d/4 key-value heads of 128 channels. Transformer++ has α = 128, and any other architecture the
least even α that gives it as many parameters.
"""

from bisect import bisect_left
from math import ceil
from typing import Any

from longreach.errors import LongreachError
from longreach.spec.mamba import Mamba2
from longreach.spec.model import BlockSpec, ModelSpec
from longreach.spec.mup import Parameterization
from longreach.spec.presets.registry import Drawing, Preset, register
from longreach.spec.presets.shape import Settings, Shape

PAPER_DEVIATIONS: dict[str, Any] = {"deviation": 0.02, "untied_deviation": 1e-4}

_HEAD_DIM = 128
_BASE_DEPTH = 16
# The paper's count treats the two decoders as equal halves, which they are in a very deep stack.
_VERY_DEEP = 256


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


def gated_deltanet(s: Shape) -> ModelSpec:
    """Qwen3.5's stack: three Gated DeltaNet layers, then gated attention with a quarter of RoPE."""
    attention = s.attention(qk_norm=True, output_gate=True, rope=s.rope.replace(fraction=0.25))
    return s.model([*[s.block(s.gated_deltanet())] * 3, s.block(attention)] * (s.depth // 4))


register(
    Preset("transformer", transformer),
    Preset("transformer-ls", transformer_ls, period=4, min_depth=4),
    Preset("samba", samba, period=2),
    Preset("mamba", mamba, deepen=2),
    Preset("mamba2", mamba2, deepen=2),
    Preset("gated-deltanet", gated_deltanet, period=4, min_depth=4),
)


class FamilyShape(Shape):
    vocabulary = 32_000
    head_dim = _HEAD_DIM

    @property
    def heads(self) -> int:
        return self.depth

    @property
    def kv_heads(self) -> int:
        return self.depth // 4

    def stretched(self, ratio: float) -> int:
        return round(ratio * self.width)

    def mamba2(self, inner: int | None = None, **fields: Any) -> Mamba2:
        return super().mamba2(512 * ceil((inner or 2 * self.width) / 512), **fields)

    def defaults(self) -> dict[str, Any]:
        scaling = Parameterization(
            kind="mup++",
            base_width=self.width // self.depth * _BASE_DEPTH,
            base_depth=_BASE_DEPTH,
            base_learning_rate=4e-4,
            **PAPER_DEVIATIONS,
        )
        return super().defaults() | {"tie_embeddings": False, "parameterization": scaling}


def aspect_ratio(preset: Preset, settings: Settings) -> int:
    """The iso-parameter α, from the specs' own counts of parameters outside the embeddings."""

    def count(draw: Drawing, ratio: int) -> int:
        spec = draw(FamilyShape(preset.name, settings, ratio * _VERY_DEEP, _VERY_DEEP))
        return spec.parameter_count() - spec.embedding_count

    ratios = range(16, 512, 2)
    target = count(transformer, _HEAD_DIM)
    return ratios[bisect_left(ratios, target, key=lambda ratio: count(preset.draw, ratio))]


def family_member(preset: Preset, settings: Settings, depth: int) -> ModelSpec:
    if depth % 4:
        raise LongreachError(
            f"the paper's family has depth/4 key-value heads, so its depth is a multiple of 4, "
            f"not {depth}; set a width as well for a shape outside the family"
        )
    width = (preset.aspect_ratio or aspect_ratio(preset, settings)) * depth
    return preset.draw(FamilyShape(preset.name, settings, width, depth))
