"""Decoder-hybrid-decoder models: a self-decoder, then a cross-decoder that reads from it."""

from longreach.spec.layer import MixerSpec
from longreach.spec.memory import GatedMemory
from longreach.spec.model import ModelSpec
from longreach.spec.presets.registry import Preset, register
from longreach.spec.presets.shape import Shape


def _stack(
    s: Shape, lower: list[MixerSpec], middle: list[MixerSpec], upper: list[MixerSpec]
) -> ModelSpec:
    """Half the depth of `lower` pairs, the `middle` pair, and `upper` pairs to the top."""
    pairs = s.depth // 4
    return s.model([s.block(mixer) for mixer in lower * pairs + middle + upper * (pairs - 1)])


def sambay(s: Shape) -> ModelSpec:
    """Samba below; above, gated memory units take turns with cross-attention."""
    return _stack(
        s,
        [s.mamba(), s.sliding()],
        [s.mamba(export_memory="memory"), s.attention(export_kv="kv")],
        [GatedMemory(memory="memory"), s.cross_attention("kv")],
    )


def samba_yoco(s: Shape) -> ModelSpec:
    """Samba below, cross-attention throughout above."""
    return _stack(
        s,
        [s.mamba(), s.sliding()],
        [s.mamba(), s.attention(export_kv="kv")],
        [s.cross_attention("kv"), s.cross_attention("kv")],
    )


register(
    Preset("sambay", sambay, period=4, min_depth=8),
    Preset("samba-yoco", samba_yoco, period=4, min_depth=8),
)
