"""Specs of self-attention, of cross-attention on a shared cache, and of dynamic mask attention."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from longreach.spec.layer import (
    Export,
    KeyValueExport,
    MemoryExport,
    MixerSpec,
    Page,
    Site,
    Slot,
    Storage,
    linear_count,
)
from longreach.spec.rope import Rope
from longreach.spec.schema import MisplacedError

Gating = Literal["multiplicative", "additive"]

GATE_CHANNELS = 8
"""Channels by which a key grows when it carries its additive gate."""


class QuerySpec(MixerSpec):
    """What every kind of attention owns: query heads and an output projection.

    `output_gate` multiplies each channel of the heads by a sigmoid of the layer's input. `scale`
    multiplies query-key products, in place of 1/√head_dim or µP's rule.
    """

    heads: PositiveInt
    bias: bool = False
    output_gate: bool = False
    scale: PositiveFloat | None = None

    def source(self, site: Site) -> KeyValueExport:
        """The keys and values that the queries read, and how."""
        raise NotImplementedError

    def check(self, site: Site) -> None:
        if self.heads % (kv_heads := self.source(site).heads):
            raise MisplacedError(
                ["heads"], f"{self.heads} query heads do not split over {kv_heads} key-value heads"
            )

    def parameter_count(self, site: Site) -> int:
        source = self.source(site)
        inner = self.heads * source.head_dim
        queries = linear_count(site.width, (1 + self.output_gate) * inner, self.bias)
        return queries + source.qk_norm * source.head_dim + inner * site.width

    def flops_per_token(self, site: Site, context: int) -> int:
        products = (2 + self.output_gate) * site.width + 2 * self._keys_seen(site, context)
        return 2 * self.heads * self.source(site).head_dim * products

    def _keys_seen(self, site: Site, context: int) -> int:
        return context


class SoftmaxSpec(QuerySpec):
    """Attention by one softmax map, or by the difference of two."""

    out_bias: bool = False
    differential: bool = False

    def check(self, site: Site) -> None:
        super().check(site)
        if self.differential and (kv_heads := self.source(site).heads) % 2:
            raise MisplacedError(
                ["differential"], f"pairs up heads, but there are {kv_heads} key-value heads"
            )

    def parameter_count(self, site: Site) -> int:
        differential = self.differential * 6 * self.source(site).head_dim
        return super().parameter_count(site) + self.out_bias * site.width + differential

    def flops_per_token(self, site: Site, context: int) -> int:
        wider_values = self.differential * 2 * self.heads * self.source(site).head_dim
        return super().flops_per_token(site, context) + wider_values * self._keys_seen(
            site, context
        )


class SelfAttentionSpec(QuerySpec):
    """Grouped queries on the layer's own keys: all of them, or the last `window`.

    A sequence's first `sinks` tokens stay in sight beside a window. `qk_norm` gives each head of
    the queries and keys an RMSNorm, before RoPE.
    """

    kv_heads: PositiveInt
    head_dim: PositiveInt
    window: PositiveInt | None = None
    sinks: NonNegativeInt = 0
    qk_norm: bool = False
    rope: Rope | None = None

    def source(self, site: Site) -> KeyValueExport:
        return KeyValueExport(self.kv_heads, self.head_dim, self.rope, self.qk_norm, self.scale)

    def check(self, site: Site) -> None:
        super().check(site)
        if self.rope:
            self.rope.check(self.head_dim)
        if self.sinks and not self._reach(site):
            raise MisplacedError(["sinks"], "stay in sight beside a window, but there is none")

    def parameter_count(self, site: Site) -> int:
        key_values = linear_count(site.width, 2 * self.kv_heads * self.head_dim, self.bias)
        return super().parameter_count(site) + key_values + self.qk_norm * self.head_dim

    def flops_per_token(self, site: Site, context: int) -> int:
        key_values = 4 * site.width * self.kv_heads * self.head_dim
        return super().flops_per_token(site, context) + key_values

    def _reach(self, site: Site) -> int | None:
        """The most keys that a query sees beside the sinks, if there is a limit."""
        return self.window and self.window + site.block_size - 1

    def _keys_seen(self, site: Site, context: int) -> int:
        return min(context, self.sinks + (self._reach(site) or context))

    def _held(self, *entry: int) -> Storage:
        return Slot((self.sinks + self.window, *entry)) if self.window else Page(entry)

    def _notes(self) -> list[str]:
        return [
            *[f"window {self.window}"] * bool(self.window),
            *[f"sinks {self.sinks}"] * bool(self.sinks),
            f"{self.heads}/{self.kv_heads} heads of {self.head_dim}",
            *["QK norm"] * self.qk_norm,
            *["RoPE"] * bool(self.rope),
            *["output gate"] * self.output_gate,
        ]


class Attention(SoftmaxSpec, SelfAttentionSpec):
    kind: Literal["attention"] = "attention"
    export_kv: str | None = None
    export_memory: str | None = None

    def check(self, site: Site) -> None:
        super().check(site)
        if self.export_kv and self.window:
            raise MisplacedError(["export_kv"], "only attention without a window can be shared")
        if self.export_kv and self.export_kv == self.export_memory:
            raise MisplacedError(["export_memory"], "needs another name than export_kv")

    def storage(self, site: Site) -> dict[str, Storage]:
        return dict.fromkeys(["keys", "values"], self._held(self.kv_heads, self.head_dim))

    def exports(self, site: Site) -> dict[str, Export]:
        exports: dict[str, Export] = {self.export_kv: self.source(site)} if self.export_kv else {}
        if self.export_memory:
            exports[self.export_memory] = MemoryExport(self.heads * self.head_dim)
        return exports

    def describe(self) -> str:
        notes = ["full"] * (not self.window) + self._notes() + ["differential"] * self.differential
        return f"attention ({', '.join(notes)})"


class CrossAttention(SoftmaxSpec):
    """Attention on the keys and values exported as `kv`, with their head size, RoPE and QK norm.

    `scale` is by default the exporter's too. A `head_dim`, if stated, is checked against theirs.
    """

    kind: Literal["cross-attention"] = "cross-attention"
    kv: str
    head_dim: PositiveInt | None = None

    def source(self, site: Site) -> KeyValueExport:
        export = site.key_values(self.kv)
        return replace(export, scale=self.scale or export.scale)

    def check(self, site: Site) -> None:
        super().check(site)
        if self.head_dim not in (None, size := self.source(site).head_dim):
            raise MisplacedError(
                ["head_dim"], f"is {self.head_dim}, but {self.kv!r} has heads of {size}"
            )

    def describe(self) -> str:
        return f"cross-attention on {self.kv!r}" + " (differential)" * self.differential


class DynamicMaskAttention(SelfAttentionSpec):
    """Self-attention in which each key has a learned gate, one per key-value or per query head.

    A `multiplicative` gate scales the key's attention weight and an `additive` one joins its logit.

    With `keep_window`, a query sees the sinks and that many keys: those with the largest gates so
    far. Its own key competes with the rest, unless `keep_own` gives it its whole block beside the
    best keys before that block. `keep_recent` of the places go to the latest keys, whatever their
    gates. `bias` is for every projection, unless `out_bias` is stated.
    """

    kind: Literal["dynamic-mask"] = "dynamic-mask"
    gate: Gating = "multiplicative"
    gate_per: Literal["kv", "query"] = "kv"
    keep_window: PositiveInt | None = None
    keep_own: bool = False
    keep_recent: NonNegativeInt = 0
    out_bias: bool | None = None
    rope: Rope | None = Rope()

    @property
    def gate_heads(self) -> int:
        return self.heads if self.gate_per == "query" else self.kv_heads

    @property
    def has_out_bias(self) -> bool:
        return self.bias if self.out_bias is None else self.out_bias

    def check(self, site: Site) -> None:
        super().check(site)
        if self.keep_recent and self.keep_recent >= (self.keep_window or 0):
            raise MisplacedError(["keep_recent"], "needs a larger keep_window, of which it is part")
        if self.keep_recent % site.block_size:
            raise MisplacedError(["keep_recent"], f"must be whole blocks of {site.block_size}")
        if not self.keep_window:
            return
        if self.gate != "additive":
            raise MisplacedError(["keep_window"], "needs the additive gate")
        if self.window:
            raise MisplacedError(
                ["keep_window"], "cannot choose within a sliding window; set one of the two"
            )
        if site.block_size > 1 and not self.keep_own:
            raise MisplacedError(["keep_own"], "must be true for a keep-window under diffusion")

    def parameter_count(self, site: Site) -> int:
        delta = linear_count(self.kv_heads * self.head_dim, self.gate_heads, self.bias)
        vectors = self.gate_heads + self.has_out_bias * site.width
        return super().parameter_count(site) + delta + vectors

    def flops_per_token(self, site: Site, context: int) -> int:
        delta = 2 * self.kv_heads * self.head_dim * self.gate_heads
        return super().flops_per_token(site, context) + delta

    def _reach(self, site: Site) -> int | None:
        kept = self.keep_window and self.keep_window + self.keep_own * site.block_size
        return kept or super()._reach(site)

    def storage(self, site: Site) -> dict[str, Storage]:
        heads, size = self.gate_heads, self.head_dim
        if self.keep_window:
            places = (heads, self.sinks + self.keep_window - self.keep_recent)
            recent: dict[str, Storage] = {
                "recent_keys": Slot((self.keep_recent, heads, size)),
                "recent_values": Slot((self.keep_recent, heads, size)),
                "recent_gates": Slot((self.keep_recent, heads), "precise"),
            }
            ranked: dict[str, Storage] = {
                "keys": Slot((*places, size)),
                "values": Slot((*places, size)),
                "gates": Slot(places, "precise"),
                "lives": Slot(places, "index"),
            }
            return ranked | recent if self.keep_recent else ranked
        carried = GATE_CHANNELS if self.gate == "additive" else 0
        return {"keys": self._held(heads, size + carried), "values": self._held(heads, size)}

    def describe(self) -> str:
        kept = [f"keeps {self.keep_window}"] * bool(self.keep_window)
        kept += [f"{self.keep_recent} of them recent"] * bool(self.keep_recent)
        return f"dynamic mask attention ({', '.join([self.gate, *kept, *self._notes()])})"
