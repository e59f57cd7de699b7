"""Spec of dynamic mask attention."""

from typing import Literal

from pydantic import PositiveInt

from longreach.spec.layer import MixerSpec, Page, Site, Slot, Storage, linear_count
from longreach.spec.rope import Rope
from longreach.spec.schema import MisplacedError

Gating = Literal["multiplicative", "additive"]

GATE_CHANNELS = 8
"""Channels by which a key grows when it carries its additive gate."""


class DynamicMaskAttention(MixerSpec):
    """Self-attention in which each key has a learned gate, one per key-value or per query head.

    A `multiplicative` gate scales the key's attention weight and an `additive` one joins its logit.

    With `keep_window`, a query sees only that many keys: those with the largest gates so far. Its
    own key competes with the rest, unless `keep_own` gives it its whole block beside the best keys
    before that block. `window` is the ordinary sliding window. `bias` is for every projection.
    """

    kind: Literal["dynamic-mask"] = "dynamic-mask"
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    gate: Gating = "multiplicative"
    gate_per: Literal["kv", "query"] = "kv"
    keep_window: PositiveInt | None = None
    keep_own: bool = False
    window: PositiveInt | None = None
    qk_norm: bool = False
    bias: bool = False
    rope: Rope | None = Rope()

    @property
    def gate_heads(self) -> int:
        return self.heads if self.gate_per == "query" else self.kv_heads

    def check(self, site: Site) -> None:
        if self.heads % self.kv_heads:
            raise MisplacedError(
                ["kv_heads"], f"{self.kv_heads} is not a divisor of the {self.heads} query heads"
            )
        if self.rope:
            self.rope.check(self.head_dim)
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

    def _projections(self, site: Site) -> list[tuple[int, int]]:
        queries, values = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return [
            (site.width, queries + 2 * values),
            (values, self.gate_heads),
            (queries, site.width),
        ]

    def parameter_count(self, site: Site) -> int:
        matrices = sum(linear_count(*shape, self.bias) for shape in self._projections(site))
        return matrices + self.gate_heads + self.qk_norm * 2 * self.head_dim

    def flops_per_token(self, site: Site, context: int) -> int:
        keys = context
        if self.keep_window:
            keys = min(keys, self.keep_window + self.keep_own * site.block_size)
        if self.window:
            keys = min(keys, self.window + site.block_size - 1)
        products = sum(inputs * outputs for inputs, outputs in self._projections(site))
        return 2 * products + 4 * self.heads * self.head_dim * keys

    def storage(self, site: Site) -> dict[str, Storage]:
        if self.keep_window:
            places = (self.gate_heads, self.keep_window)
            return {
                "keys": Slot((*places, self.head_dim)),
                "values": Slot((*places, self.head_dim)),
                "gates": Slot(places, "precise"),
                "lives": Slot(places, "index"),
            }

        def held(channels: int) -> Storage:
            entry = (self.gate_heads, channels)
            return Slot((self.window, *entry)) if self.window else Page(entry)

        carried = GATE_CHANNELS if self.gate == "additive" else 0
        return {"keys": held(self.head_dim + carried), "values": held(self.head_dim)}

    def describe(self) -> str:
        notes = [
            self.gate,
            *[f"keeps {self.keep_window}"] * bool(self.keep_window),
            *[f"window {self.window}"] * bool(self.window),
            f"{self.heads}/{self.kv_heads} heads of {self.head_dim}",
            *["RoPE"] * bool(self.rope),
        ]
        return f"dynamic mask attention ({', '.join(notes)})"
