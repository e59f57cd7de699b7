"""SambaY and the other decoder-hybrid-decoders, for a depth d that is a multiple of 4.

    blocks 0 … d/2 − 1    self-decoder      Mamba, sliding window, Mamba, …
    block d/2                               Mamba, which exports its memory
    block d/2 + 1                           full attention, which exports its keys and values
    blocks d/2 + 2 …      cross-decoder     gated memory unit, cross-attention, …

That is SambaY. Each variant swaps some of the three pairs, and every mixer is followed by an MLP.
"""

from functools import partial
from math import ceil
from typing import Any

from longreach.spec.gated_deltanet import GatedDeltaNet
from longreach.spec.gated_memory import GatedMemory
from longreach.spec.layer import MixerSpec
from longreach.spec.model import BlockSpec, ModelSpec
from longreach.spec.presets.registry import Preset, register
from longreach.spec.presets.shape import Settings, Shape

GMU = GatedMemory(memory="memory")
NORMALIZED_GMU = GatedMemory(memory="memory", normalized=True)

Pair = tuple[MixerSpec | BlockSpec, MixerSpec | BlockSpec]


def sambay(
    s: Shape, lower: Pair | None = None, middle: Pair | None = None, upper: Pair | None = None
) -> ModelSpec:
    """Half the depth of `lower` pairs, the `middle` pair, and `upper` pairs to the top."""
    lower = lower or (s.mamba(), s.sliding())
    middle = middle or (s.mamba(export_memory="memory"), s.attention(export_kv="kv"))
    upper = upper or (GMU, s.cross_attention("kv"))
    items = lower * (s.depth // 4) + middle + upper * (s.depth // 4 - 1)
    return s.model([b if isinstance(b, BlockSpec) else s.block(b) for b in items])


def sambay_da(s: Shape, window: int = 128, **fields: Any) -> ModelSpec:
    """SambaY with Differential Attention in every attention layer."""
    fields["differential"] = True
    lower = s.mamba(), s.sliding(window, **fields)
    middle = s.mamba(export_memory="memory"), s.attention(export_kv="kv", **fields)
    return sambay(s, lower, middle, (GMU, s.cross_attention("kv", **fields)))


def sambay_2(s: Shape, second: MixerSpec | None = None) -> ModelSpec:
    """SambaY with Mamba-2, whose memory is normalised after the gate."""
    lower = s.mamba2(), second or s.sliding()
    middle = s.mamba2(export_memory="memory"), s.attention(export_kv="kv")
    return sambay(s, lower, middle, (NORMALIZED_GMU, s.cross_attention("kv")))


def sambay_mlp(s: Shape) -> ModelSpec:
    """SambaY whose memory is the linear branch of the full-attention block's MLP."""
    full = s.block(s.attention(export_kv="kv"), s.mlp(export_memory="memory"))
    return sambay(s, middle=(s.mamba(), full))


def sambay_a(s: Shape) -> ModelSpec:
    """SambaY whose memory is the full attention's output."""
    return sambay(s, middle=(s.mamba(), s.attention(export_kv="kv", export_memory="memory")))


def sambay_aa(s: Shape) -> ModelSpec:
    """SambaY-A with gated memory units in place of cross-attention too."""
    return sambay(s, middle=(s.mamba(), s.attention(export_memory="memory")), upper=(GMU, GMU))


def mambay(s: Shape) -> ModelSpec:
    """SambaY with Mamba-1 in place of the sliding windows."""
    return sambay(s, lower=(s.mamba(), s.mamba()))


def mambay_2(s: Shape) -> ModelSpec:
    """MambaY with Mamba-2."""
    return sambay_2(s, s.mamba2())


def _deltanet(s: Shape, **fields: Any) -> GatedDeltaNet:
    """The paper's form, with keys twice and values four times as wide as attention's."""
    heads, size = ceil(0.75 * s.width / (2 * s.head_dim)), s.head_dim
    sizes = {"heads": heads, "key_heads": heads, "key_dim": 2 * size, "value_dim": 4 * size}
    return s.gated_deltanet(**sizes, beta_max=2.0, gate_first=True, **fields)


def s_gdny(s: Shape, second: MixerSpec | None = None) -> ModelSpec:
    """SambaY with Gated DeltaNet, whose memory is normalised after the gate."""
    lower = _deltanet(s), second or s.sliding()
    middle = _deltanet(s, export_memory="memory"), s.attention(export_kv="kv")
    return sambay(s, lower, middle, (NORMALIZED_GMU, s.cross_attention("kv")))


def gdny(s: Shape) -> ModelSpec:
    """MambaY with Gated DeltaNet."""
    return s_gdny(s, _deltanet(s))


def samba_yoco(s: Shape) -> ModelSpec:
    """Samba below, cross-attention throughout above."""
    cross = s.cross_attention("kv")
    return sambay(s, middle=(s.mamba(), s.attention(export_kv="kv")), upper=(cross, cross))


def swa_yoco(s: Shape) -> ModelSpec:
    """Sliding windows below, cross-attention above, and RoPE everywhere."""
    local, cross = s.sliding(rope=s.rope), s.cross_attention("kv")
    full = s.attention(export_kv="kv", rope=s.rope)
    return sambay(s, (local, local), (local, full), (cross, cross))


def phi4_mini_flash(s: Shape) -> ModelSpec:
    """SambaY+DA with LayerNorm, biases in attention and a window of 512."""
    return sambay_da(s, 512, bias=True, out_bias=True).replace(norm="layer")


class _ReleasedShape(Shape):
    vocabulary = 200_064
    head_dim = 64
    heads = 40
    kv_heads = 20


def _released(name: str, settings: Settings) -> ModelSpec:
    """Phi-4-mini-flash-reasoning as Microsoft released it."""
    return phi4_mini_flash(_ReleasedShape(name, settings, width=2560, depth=32))


_PUBLISHED = {3_800_000_000: _released}
_preset = partial(Preset, period=4, min_depth=8)

register(
    _preset("sambay", sambay),
    _preset("sambay-da", sambay_da),
    _preset("sambay-2", sambay_2),
    _preset("sambay-mlp", sambay_mlp),
    _preset("sambay-a", sambay_a),
    _preset("sambay-aa", sambay_aa),
    _preset("mambay", mambay),
    _preset("mambay-2", mambay_2),
    _preset("s-gdny", s_gdny),
    _preset("gdny", gdny, aspect_ratio=120),  # MambaY's, though the narrower memory allows 122.
    _preset("samba-yoco", samba_yoco),
    _preset("swa-yoco", swa_yoco),
    _preset("phi4-mini-flash", phi4_mini_flash, published=_PUBLISHED, default_size="3.8b"),
)
