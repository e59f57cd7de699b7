"""SambaY and the other decoder-hybrid-decoders, for a depth d that is a multiple of 4.

    blocks 0 … d/2 − 1    self-decoder      Mamba, sliding window, Mamba, …
    block d/2                               Mamba, which exports its memory
    block d/2 + 1                           full attention, which exports its keys and values
    blocks d/2 + 2 …      cross-decoder     gated memory unit, cross-attention, …

That is SambaY. Each variant swaps some of the three pairs, and every mixer is followed by an MLP.
"""

from functools import partial

from longreach.spec.gated_memory import GatedMemory
from longreach.spec.layer import MixerSpec
from longreach.spec.model import BlockSpec, ModelSpec
from longreach.spec.presets.registry import Preset, register
from longreach.spec.presets.shape import Settings, Shape

GMU = GatedMemory(memory="memory")
NORMALIZED_GMU = GatedMemory(memory="memory", normalized=True)

Pair = tuple[MixerSpec | BlockSpec, MixerSpec | BlockSpec]


def _stack(s: Shape, lower: Pair, middle: Pair, upper: Pair, **fields: object) -> ModelSpec:
    """Half the depth of `lower` pairs, the `middle` pair, and `upper` pairs to the top."""
    pairs = s.depth // 4
    items = lower * pairs + middle + upper * (pairs - 1)
    return s.model([b if isinstance(b, BlockSpec) else s.block(b) for b in items], **fields)


def sambay(s: Shape) -> ModelSpec:
    """Samba below; above, gated memory units take turns with cross-attention."""
    return _stack(
        s,
        (s.mamba(), s.sliding()),
        (s.mamba(export_memory="memory"), s.attention(export_kv="kv")),
        (GMU, s.cross_attention("kv")),
    )


def sambay_da(s: Shape) -> ModelSpec:
    """SambaY with Differential Attention in every attention layer."""
    return _stack(
        s,
        (s.mamba(), s.sliding(differential=True)),
        (s.mamba(export_memory="memory"), s.attention(export_kv="kv", differential=True)),
        (GMU, s.cross_attention("kv", differential=True)),
    )


def sambay_2(s: Shape) -> ModelSpec:
    """SambaY with Mamba-2, whose memory is normalised after the gate."""
    return _stack(
        s,
        (s.mamba2(), s.sliding()),
        (s.mamba2(export_memory="memory"), s.attention(export_kv="kv")),
        (NORMALIZED_GMU, s.cross_attention("kv")),
    )


def sambay_mlp(s: Shape) -> ModelSpec:
    """SambaY whose memory is the linear branch of the full-attention block's MLP."""
    return _stack(
        s,
        (s.mamba(), s.sliding()),
        (s.mamba(), s.block(s.attention(export_kv="kv"), s.mlp(export_memory="memory"))),
        (GMU, s.cross_attention("kv")),
    )


def sambay_a(s: Shape) -> ModelSpec:
    """SambaY whose memory is the full attention's output."""
    return _stack(
        s,
        (s.mamba(), s.sliding()),
        (s.mamba(), s.attention(export_kv="kv", export_memory="memory")),
        (GMU, s.cross_attention("kv")),
    )


def sambay_aa(s: Shape) -> ModelSpec:
    """SambaY-A with gated memory units in place of cross-attention too."""
    return _stack(
        s,
        (s.mamba(), s.sliding()),
        (s.mamba(), s.attention(export_memory="memory")),
        (GMU, GMU),
    )


def mambay(s: Shape) -> ModelSpec:
    """SambaY with Mamba-1 in place of the sliding windows."""
    return _stack(
        s,
        (s.mamba(), s.mamba()),
        (s.mamba(export_memory="memory"), s.attention(export_kv="kv")),
        (GMU, s.cross_attention("kv")),
    )


def mambay_2(s: Shape) -> ModelSpec:
    """MambaY with Mamba-2."""
    return _stack(
        s,
        (s.mamba2(), s.mamba2()),
        (s.mamba2(export_memory="memory"), s.attention(export_kv="kv")),
        (NORMALIZED_GMU, s.cross_attention("kv")),
    )


def samba_yoco(s: Shape) -> ModelSpec:
    """Samba below, cross-attention throughout above."""
    return _stack(
        s,
        (s.mamba(), s.sliding()),
        (s.mamba(), s.attention(export_kv="kv")),
        (s.cross_attention("kv"), s.cross_attention("kv")),
    )


def swa_yoco(s: Shape) -> ModelSpec:
    """Sliding windows below, cross-attention above, and RoPE everywhere."""
    local = s.sliding(rope=s.rope)
    return _stack(
        s,
        (local, local),
        (local, s.attention(export_kv="kv", rope=s.rope)),
        (s.cross_attention("kv"), s.cross_attention("kv")),
    )


def phi4_mini_flash(s: Shape) -> ModelSpec:
    """SambaY+DA with LayerNorm, biases in attention and a window of 512."""
    heads = {"differential": True, "bias": True, "out_bias": True}
    return _stack(
        s,
        (s.mamba(), s.sliding(512, **heads)),
        (s.mamba(export_memory="memory"), s.attention(export_kv="kv", **heads)),
        (GMU, s.cross_attention("kv", **heads)),
        norm="layer",
    )


class _ReleasedShape(Shape):
    vocabulary = 200_064
    head_dim = 64
    heads = 40
    kv_heads = 20


def _released(name: str, settings: Settings) -> ModelSpec:
    """Phi-4-mini-flash-reasoning as Microsoft released it."""
    return phi4_mini_flash(_ReleasedShape(name, settings, width=2560, depth=32))


_decoder_hybrid_decoder = partial(Preset, period=4, min_depth=8)

register(
    _decoder_hybrid_decoder("sambay", sambay),
    _decoder_hybrid_decoder("sambay-da", sambay_da),
    _decoder_hybrid_decoder("sambay-2", sambay_2),
    _decoder_hybrid_decoder("sambay-mlp", sambay_mlp),
    _decoder_hybrid_decoder("sambay-a", sambay_a),
    _decoder_hybrid_decoder("sambay-aa", sambay_aa),
    _decoder_hybrid_decoder("mambay", mambay),
    _decoder_hybrid_decoder("mambay-2", mambay_2),
    _decoder_hybrid_decoder("samba-yoco", samba_yoco),
    _decoder_hybrid_decoder("swa-yoco", swa_yoco),
    _decoder_hybrid_decoder(
        "phi4-mini-flash",
        phi4_mini_flash,
        published={3_800_000_000: _released},
        default_size="3.8b",
    ),
)
