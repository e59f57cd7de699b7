"""The dimensions that a preset is drawn at, and the standard layers at those dimensions."""

from dataclasses import dataclass
from math import ceil, isqrt, sqrt
from typing import Any, ClassVar

from pydantic import Field, PositiveInt

from longreach.spec.attention import Attention, CrossAttention, DynamicMaskAttention
from longreach.spec.experts import PEER, CrossDomainExperts, RoutedExperts
from longreach.spec.gated_deltanet import GatedDeltaNet
from longreach.spec.layer import FeedForwardSpec, MixerSpec
from longreach.spec.mamba import Mamba, Mamba2, RotarySSD
from longreach.spec.mlp import MLP
from longreach.spec.model import BlockSpec, ModelSpec, ObjectiveName
from longreach.spec.mup import Parameterization
from longreach.spec.rope import Rope
from longreach.spec.schema import Record

BYTE_VOCABULARY = 257
"""The default tokenizer's ids: 256 bytes and the end of a document."""


class Settings(Record):
    """What a user may choose about any preset. `None` leaves the choice to the preset."""

    vocab_size: int | None = Field(None, ge=2)
    objective: ObjectiveName = "ar"
    block_size: PositiveInt | None = None
    window: PositiveInt | None = None
    rope_base: float = Field(10_000.0, gt=1)
    ntk_factor: float = Field(1.0, ge=1)
    tie_embeddings: bool | None = None
    parameterization: Parameterization | None = None
    depth: PositiveInt | None = None
    width: PositiveInt | None = None


@dataclass(frozen=True)
class Shape:
    """A width and a depth. `fill` stretches hidden widths a little, to meet a count exactly."""

    name: str
    settings: Settings
    width: int
    depth: int
    fill: float = 1.0

    vocabulary: ClassVar[int] = BYTE_VOCABULARY

    @property
    def block_size(self) -> int:
        return self.settings.block_size or (32 if self.settings.objective == "diffusion" else 1)

    @property
    def head_dim(self) -> int:
        return next((size for size in (128, 64, 32) if self.width >= 6 * size), 16)

    @property
    def heads(self) -> int:
        return 4 * max(1, round(self.width / (4 * self.head_dim)))

    @property
    def kv_heads(self) -> int:
        return self.heads // (2 if self.heads % 8 else 4)

    @property
    def ungrouped_heads(self) -> int:
        """Heads of a layer in which each has its own keys. Together they span the width."""
        return max(1, round(self.width / self.head_dim))

    @property
    def rope(self) -> Rope:
        return Rope(base=self.settings.rope_base, ntk_factor=self.settings.ntk_factor)

    def stretched(self, ratio: float) -> int:
        """`ratio` × width × fill, at a multiple that suits matrix units."""
        unit = next((unit for unit in (64, 32, 16, 8) if self.width >= 8 * unit), 2)
        return unit * max(1, round(ratio * self.width * self.fill / unit))

    def attention(self, **fields: Any) -> Attention:
        heads = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        return Attention(**heads | fields)

    def sliding(self, window: int = 128, **fields: Any) -> Attention:
        return self.attention(window=self.settings.window or window, **fields)

    def cross_attention(self, kv: str, **fields: Any) -> CrossAttention:
        return CrossAttention(heads=self.heads, kv=kv, **fields)

    def mamba(self, inner: int | None = None, **fields: Any) -> Mamba:
        return Mamba(
            inner=inner or 2 * self.width,
            rank=ceil(self.width / 16),
            bidirectional=self.block_size > 1,
            **fields,
        )

    def mamba2(self, inner: int | None = None, **fields: Any) -> Mamba2:
        head_dim = next((size for size in (64, 32, 16) if self.width >= 4 * size), 4)
        sizes = {"head_dim": head_dim, "state": 2 * head_dim, "bidirectional": self.block_size > 1}
        heads = ceil((inner or 2 * self.width) / head_dim)
        return Mamba2(heads=heads, **sizes | fields)

    def rotary_ssd(self, **fields: Any) -> RotarySSD:
        sizes = {"heads": self.ungrouped_heads, "head_dim": self.head_dim, "state": self.head_dim}
        return RotarySSD(bidirectional=self.block_size > 1, **sizes | {"rope": self.rope} | fields)

    def gated_deltanet(self, **fields: Any) -> GatedDeltaNet:
        """Keys span three quarters of the width, and values twice as much."""
        key_heads = max(1, round(0.75 * self.width / self.head_dim))
        sizes = {"heads": 2 * key_heads, "key_heads": key_heads}
        sizes |= {"key_dim": self.head_dim, "value_dim": self.head_dim}
        return GatedDeltaNet(bidirectional=self.block_size > 1, **sizes | fields)

    def dynamic_mask(self, **fields: Any) -> DynamicMaskAttention:
        heads = {"heads": self.ungrouped_heads, "kv_heads": self.ungrouped_heads}
        return DynamicMaskAttention(head_dim=self.head_dim, rope=self.rope, **heads | fields)

    def mlp(self, ratio: float = 4.0, **fields: Any) -> MLP:
        return MLP(hidden=self.stretched(ratio), **fields)

    def cross_domain_experts(self, **fields: Any) -> CrossDomainExperts:
        unit = 8 if self.width >= 256 else 1
        side = unit * round(sqrt(6 * self.width * self.fill) / unit)
        grid = {"experts": side**2, "key_dim": min(64, self.head_dim)}
        return CrossDomainExperts(hidden=self.stretched(2), **grid | fields)

    def peer(self, **fields: Any) -> PEER:
        """More experts than `cross_domain_experts` has, to make up for its dense path."""
        side = isqrt(round(9 * self.width * self.fill))
        return PEER(**{"experts": side**2, "key_dim": min(64, self.head_dim)} | fields)

    def routed_experts(self, **fields: Any) -> RoutedExperts:
        return RoutedExperts(hidden=self.stretched(2), **{"experts": 16, "balance": 0.001} | fields)

    def block(self, mixer: MixerSpec, ffn: FeedForwardSpec | None = None) -> BlockSpec:
        """`mixer`, followed by `ffn` or the standard MLP."""
        return BlockSpec(mixer=mixer, ffn=ffn or self.mlp())

    def defaults(self) -> dict[str, Any]:
        """The spec's fields where neither the preset nor the user sets them."""
        vocab_size = self.vocabulary + (self.settings.objective == "diffusion")
        return {"vocab_size": vocab_size, "parameterization": Parameterization()}

    def fields(self, **preset_fields: Any) -> dict[str, Any]:
        """The spec's fields other than its blocks. The user's settings win over the preset's."""
        chosen = self.settings.model_dump(
            include={"vocab_size", "objective", "tie_embeddings"}, exclude_none=True
        )
        fixed = {"name": self.name, "width": self.width, "block_size": self.block_size}
        fields: dict[str, Any] = {**self.defaults(), **preset_fields, **chosen, **fixed}
        if self.settings.parameterization:
            changes = self.settings.parameterization.model_dump(exclude_unset=True)
            fields["parameterization"] = fields["parameterization"].replace(**changes)
        return fields

    def model(self, blocks: list[BlockSpec], **fields: Any) -> ModelSpec:
        """The spec of `blocks`."""
        return ModelSpec.parse(self.fields(**fields) | {"blocks": blocks})
