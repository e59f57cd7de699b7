"""Cheems, Doge, and the Jamba that their paper measures them against.

The paper's shapes are not known to us. These keep its patterns and are matched by count.
"""

from math import ceil
from typing import Any, Literal, Self, cast

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from longreach.spec.attention import DynamicMaskAttention, Gating
from longreach.spec.layer import FeedForwardSpec
from longreach.spec.model import ModelSpec
from longreach.spec.presets.registry import Preset, register
from longreach.spec.presets.shape import Settings, Shape
from longreach.spec.schema import MisplacedError

FeedForward = Literal["cdmoe", "peer", "routed", "routed-shared", "mlp"]

_PERIOD = 8
_KEEP_WINDOW = 2048


class ExpertSettings(Settings):
    """The kind of expert layer, its experts, its picks for each head, and its balance loss."""

    ffn: FeedForward = "cdmoe"
    experts: PositiveInt | None = None
    top_k: PositiveInt | None = None
    balance: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        for name in ("experts", "top_k", "balance"):
            if self.ffn == "mlp" and getattr(self, name) is not None:
                raise MisplacedError([name], "needs an ffn with experts, such as ffn=cdmoe")
        return self


class JambaSettings(ExpertSettings):
    ffn: FeedForward = "routed"


class DogeSettings(ExpertSettings):
    ffn: FeedForward = "mlp"


class CheemsSettings(ExpertSettings):
    """`position` is the SSD layers' encoding. The additive `gate` brings Doge's keep-window."""

    position: Literal["rope", "conv", "none"] = "rope"
    gate: Gating = "multiplicative"


def cheems(s: Shape) -> ModelSpec:
    """Seven rotary SSD layers, then dynamic mask attention; cross-domain experts after each."""
    settings = cast(CheemsSettings, s.settings)
    ssd = {
        "rope": s.rotary_ssd(),
        "conv": s.rotary_ssd(rope=None, conv=4, skip=True),
        "none": s.rotary_ssd(rope=None),
    }[settings.position]
    attention = _additive(s) if settings.gate == "additive" else s.dynamic_mask()
    mixers = [*[ssd] * (_PERIOD - 1), attention] * (s.depth // _PERIOD)
    ffn = _feed_forward(s)
    return s.model([s.block(mixer, ffn) for mixer in mixers], learned_residual=True, norm_eps=1e-6)


def doge(s: Shape) -> ModelSpec:
    """Dynamic mask attention throughout, with the additive gate and its keep-window."""
    pairs = ceil(s.ungrouped_heads / 2)
    attention = _additive(s, heads=2 * pairs, kv_heads=pairs, qk_norm=True)
    blocks = [s.block(attention, _feed_forward(s))] * s.depth
    return s.model(blocks, learned_residual=True, norm_eps=1e-6)


def jamba(s: Shape) -> ModelSpec:
    """Attention without positions amid seven Mamba layers; routed experts in every other block."""
    mamba, dense, experts = s.mamba(inner_norms=True), s.mlp(2), _feed_forward(s)
    mixers = [*[mamba] * 4, s.attention(), *[mamba] * 3]
    period = [s.block(*pair) for pair in zip(mixers, [dense, experts] * 4, strict=True)]
    return s.model(period * (s.depth // _PERIOD), norm_eps=1e-6)


def _additive(s: Shape, **fields: Any) -> DynamicMaskAttention:
    return s.dynamic_mask(
        gate="additive",
        keep_window=s.settings.window or _KEEP_WINDOW,
        keep_own=s.settings.objective == "diffusion",
        **fields,
    )


def _feed_forward(s: Shape) -> FeedForwardSpec:
    settings = cast(ExpertSettings, s.settings)
    chosen = settings.model_dump(include={"experts", "top_k", "balance"}, exclude_none=True)
    if settings.ffn == "mlp":
        return s.mlp(2)
    if settings.ffn == "routed-shared":
        return s.routed_experts(shared=s.stretched(2), **chosen)
    draw = {"cdmoe": s.cross_domain_experts, "peer": s.peer, "routed": s.routed_experts}
    return draw[settings.ffn](**chosen)


register(
    Preset("cheems", cheems, period=_PERIOD, min_depth=_PERIOD, settings=CheemsSettings),
    Preset("doge", doge, settings=DogeSettings),
    Preset("jamba", jamba, period=_PERIOD, min_depth=_PERIOD, settings=JambaSettings),
)
