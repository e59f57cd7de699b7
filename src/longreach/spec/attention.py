"""Specs of self-attention and of cross-attention on shared keys and values."""

from typing import Literal

from pydantic import PositiveInt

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


class QuerySpec(MixerSpec):
    """What both kinds of attention own: query heads and an output projection."""

    heads: PositiveInt
    bias: bool = False
    out_bias: bool = False
    differential: bool = False

    def _check_heads(self, kv_heads: int) -> None:
        if self.heads % kv_heads:
            raise MisplacedError(
                ["heads"], f"{self.heads} query heads do not split over {kv_heads} key-value heads"
            )
        if self.differential and kv_heads % 2:
            raise MisplacedError(
                ["differential"], f"pairs up heads, but there are {kv_heads} key-value heads"
            )

    def _query_count(self, site: Site, head_dim: int) -> int:
        inner = self.heads * head_dim
        return (
            linear_count(site.width, inner, self.bias)
            + linear_count(inner, site.width, self.out_bias)
            + self.differential * 6 * head_dim
        )

    def _query_flops(self, site: Site, head_dim: int, keys: int) -> int:
        per_key = 6 if self.differential else 4
        return self.heads * head_dim * (4 * site.width + per_key * keys)


class Attention(QuerySpec):
    """Self-attention with grouped queries, over everything or the last `window` tokens."""

    kind: Literal["attention"] = "attention"
    kv_heads: PositiveInt
    head_dim: PositiveInt
    window: PositiveInt | None = None
    rope: Rope | None = None
    export_kv: str | None = None
    export_memory: str | None = None

    def check(self, site: Site) -> None:
        self._check_heads(self.kv_heads)
        if self.rope:
            self.rope.check(self.head_dim)
        if self.export_kv and self.window:
            raise MisplacedError(["export_kv"], "only attention without a window can be shared")
        if self.export_kv and self.export_kv == self.export_memory:
            raise MisplacedError(["export_memory"], "needs another name than export_kv")

    def parameter_count(self, site: Site) -> int:
        key_values = linear_count(site.width, 2 * self.kv_heads * self.head_dim, self.bias)
        return self._query_count(site, self.head_dim) + key_values

    def flops_per_token(self, site: Site, context: int) -> int:
        keys = min(context, self.window + site.block_size - 1) if self.window else context
        key_values = 4 * site.width * self.kv_heads * self.head_dim
        return self._query_flops(site, self.head_dim, keys) + key_values

    def storage(self, site: Site) -> dict[str, Storage]:
        entry = (self.kv_heads, self.head_dim)
        held = Slot((self.window, *entry)) if self.window else Page(entry)
        return {"keys": held, "values": held}

    def exports(self, site: Site) -> dict[str, Export]:
        exports: dict[str, Export] = {}
        if self.export_kv:
            exports[self.export_kv] = KeyValueExport(self.kv_heads, self.head_dim, self.rope)
        if self.export_memory:
            exports[self.export_memory] = MemoryExport(self.heads * self.head_dim)
        return exports

    def describe(self) -> str:
        notes = [
            f"window {self.window}" if self.window else "full",
            f"{self.heads}/{self.kv_heads} heads of {self.head_dim}",
            *["RoPE"] * bool(self.rope),
            *["differential"] * self.differential,
        ]
        return f"attention ({', '.join(notes)})"


class CrossAttention(QuerySpec):
    """Attention on the keys and values exported as `kv`, with their head size and RoPE.

    A `head_dim`, if stated, is checked against theirs.
    """

    kind: Literal["cross-attention"] = "cross-attention"
    kv: str
    head_dim: PositiveInt | None = None

    def check(self, site: Site) -> None:
        source = site.key_values(self.kv)
        self._check_heads(source.heads)
        if self.head_dim not in (None, source.head_dim):
            raise MisplacedError(
                ["head_dim"], f"is {self.head_dim}, but {self.kv!r} has heads of {source.head_dim}"
            )

    def parameter_count(self, site: Site) -> int:
        return self._query_count(site, site.key_values(self.kv).head_dim)

    def flops_per_token(self, site: Site, context: int) -> int:
        return self._query_flops(site, site.key_values(self.kv).head_dim, context)

    def describe(self) -> str:
        return f"cross-attention on {self.kv!r}" + " (differential)" * self.differential
