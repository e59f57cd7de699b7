"""What each target makes of a teacher's attention. A layout is a conversion's `model` section.

Where a setting is a share or a count of layers, measurement later replaces it by a list of them.
Until then they are evenly spaced, which gives the same parameters and cache.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from longreach.errors import LongreachError
from longreach.spec import (
    Attention,
    CrossAttention,
    DynamicMaskAttention,
    GatedDeltaNet,
    GatedMemory,
    MixerSpec,
    ModelSpec,
    Parallel,
    RotarySSD,
)
from longreach.spec.attention import QuerySpec, SelfAttentionSpec
from longreach.spec.layer import Page, ScanSpec
from longreach.spec.schema import MisplacedError, Record
from longreach.train.config import Fraction

Layers = tuple[NonNegativeInt, ...]
Q = TypeVar("Q", bound=QuerySpec)

_SINKS = 4


class Layout(Record):
    """Keeps every layer. `block_size` is for diffusion."""

    name: ClassVar[str] = ""
    learning_rate: ClassVar[float] = 5e-4

    block_size: int = Field(4, ge=2)

    def mixers(self, teacher: ModelSpec) -> dict[int, MixerSpec]:
        """The blocks that get another mixer."""
        return {}

    def unmeasured(self, teacher: ModelSpec) -> set[str]:
        """The settings that still await their lists of layers."""
        return set()

    def student(self, teacher: ModelSpec) -> ModelSpec:
        """The autoregressive student."""
        mixers = self.mixers(teacher)
        blocks = [b.replace(mixer=mixers.get(i, b.mixer)) for i, b in enumerate(teacher.blocks)]
        name = "-".join(filter(None, [teacher.name, self.name]))
        return teacher.replace(name=name, blocks=blocks)

    def denoiser(self, student: ModelSpec) -> ModelSpec:
        """`student` under diffusion, with an id for the mask, and scans in both directions."""

        def in_blocks(mixer: MixerSpec) -> MixerSpec:
            if isinstance(mixer, DynamicMaskAttention) and mixer.keep_window:
                recent = mixer.keep_recent - mixer.keep_recent % self.block_size
                return mixer.replace(keep_own=True, keep_recent=recent)
            return mixer.replace(bidirectional=True) if isinstance(mixer, ScanSpec) else mixer

        return student.replace(
            name=f"{student.name}-diffusion",
            blocks=[block.map_mixers(in_blocks) for block in student.blocks],
            vocab_size=student.vocab_size + 1,
            objective="diffusion",
            block_size=self.block_size,
        )


class Hybrid(Layout):
    """Recurrent layers, but for those that keep `attention`. Each may have a `window` beside it."""

    name: ClassVar[str] = "hybrid"

    attention: Fraction | Layers = 0.25
    recurrence: Literal["rotary-ssd", "gated-deltanet"] = "rotary-ssd"
    window: PositiveInt | None = None
    sinks: NonNegativeInt = _SINKS

    def restorable(self, teacher: ModelSpec) -> dict[int, MixerSpec]:
        """The layers among which `attention` chooses, each with the mixer that it would keep."""
        return dict(attention_layers(teacher))

    def kept(self, teacher: ModelSpec) -> list[int]:
        return _chosen(self.attention, list(self.restorable(teacher)), "attention")

    def unmeasured(self, teacher: ModelSpec) -> set[str]:
        open_choice = 0 < len(self.kept(teacher)) < len(self.restorable(teacher))
        return {"attention"} if open_choice and not isinstance(self.attention, tuple) else set()

    def mixers(self, teacher: ModelSpec) -> dict[int, MixerSpec]:
        if self.sinks != _SINKS and not self.window:
            raise LongreachError("model.sinks stay in sight beside a model.window; there is none")
        kept, layers = self.kept(teacher), attention_layers(teacher).items()
        make = self.side_by_side if self.window else self.recurrent
        return {index: make(layer) for index, layer in layers if index not in kept}

    def recurrent(self, layer: SelfAttentionSpec, **fields: Any) -> MixerSpec:
        """Every head has its own keys, since each reads its state with another query."""
        heads, size = layer.heads, layer.head_dim
        if self.recurrence == "gated-deltanet":
            sizes = {"heads": heads, "key_heads": heads, "key_dim": size, "value_dim": size}
            return GatedDeltaNet.parse(sizes | fields)
        return RotarySSD(
            heads=heads, head_dim=size, state=size, rope=layer.rope, conv=4, conv_activation=None,
            skip=True, qk_norm=True, output_gate=True, **fields,
        )  # fmt: skip

    def windowed(self, layer: SelfAttentionSpec) -> Attention:
        window = min(filter(None, [self.window, layer.window]))
        return like(layer, Attention, window=window, sinks=self.sinks)

    def side_by_side(self, layer: SelfAttentionSpec, **fields: Any) -> MixerSpec:
        return Parallel(mixers=(self.windowed(layer), self.recurrent(layer, **fields)))


class SambaY(Hybrid):
    """`caches` are the layers whose keys and values are shared. The lowest makes them all.

    Below it, layers are recurrent or keep `attention` in a window, and the last has both, and
    exports its memory. Above it, `readers` attend to the nearest cache; the rest gate that memory.
    """

    name: ClassVar[str] = "sambay"
    learning_rate: ClassVar[float] = 7e-4

    attention: Fraction | Layers = 0.5
    window: PositiveInt = 512
    caches: PositiveInt | Annotated[Layers, Field(min_length=1)] | None = None
    readers: Fraction | Layers = 0.5

    @model_validator(mode="after")
    def _lists_need_an_exporter(self) -> Self:
        for key in ("attention", "readers"):
            if isinstance(getattr(self, key), tuple) and not isinstance(self.caches, tuple):
                raise MisplacedError([key], "can list layers only if model.caches lists its own")
        return self

    def unmeasured(self, teacher: ModelSpec) -> set[str]:
        placed = {key for key in ("caches", "readers") if not isinstance(getattr(self, key), tuple)}
        return placed | super().unmeasured(teacher)

    def cache_count(self, teacher: ModelSpec) -> int:
        listed = self.caches
        return len(listed) if isinstance(listed, tuple) else listed or max(teacher.depth // 10, 1)

    def exporters(self, teacher: ModelSpec) -> range:
        """Where measurement may put the lowest cache: with room for both kinds of layer above."""
        lowest = max(teacher.depth // 3, 1)
        return range(lowest, max(teacher.depth - max(self.cache_count(teacher), 2), lowest + 1))

    def owners(self, teacher: ModelSpec) -> list[int]:
        if isinstance(self.caches, tuple):
            return _chosen(self.caches, range(1, teacher.depth), "caches")
        count, room = self.cache_count(teacher), self.exporters(teacher)
        if count > (most := teacher.depth - room[0]):
            raise LongreachError(f"model.caches: this teacher has room for {most}, not {count}")
        first = room[len(room) // 2]
        return list(range(first, first + count))

    def reading(self, teacher: ModelSpec) -> list[int]:
        """A layer whose cache is shared always reads it, and counts toward the share."""
        exporter, *others = self.owners(teacher)
        upper = range(exporter + 1, teacher.depth)
        listed = _chosen(self.readers, upper, "readers")
        if isinstance(self.readers, tuple):
            return sorted({*listed, *others})
        return [*others, *(i for i in listed if i not in others)][: max(len(listed), len(others))]

    def restorable(self, teacher: ModelSpec) -> dict[int, MixerSpec]:
        layers = attention_layers(teacher)
        return {i: self.windowed(layers[i]) for i in range(self.owners(teacher)[0] - 1)}

    def mixers(self, teacher: ModelSpec) -> dict[int, MixerSpec]:
        layers = attention_layers(teacher)
        if teacher.depth < 3 or len(layers) < teacher.depth:
            raise LongreachError(
                "a SambaY needs a teacher with attention in every block, and at least 3 of them; "
                f"this one has it in {len(layers)} of {teacher.depth}"
            )
        if len({like(layer, Attention, window=None, sinks=0) for layer in layers.values()}) > 1:
            raise LongreachError("a SambaY's layers share keys, but the teacher's differ in shape")
        owners, kept, readers = self.owners(teacher), self.kept(teacher), self.reading(teacher)
        exporter = owners[0]
        whole = like(layers[exporter], Attention, window=None, sinks=0)
        # Only the first of these has queries that matter, so the others get the fewest.
        caches = [
            whole.replace(export_kv=cache_name(i), heads=whole.kv_heads if n else whole.heads)
            for n, i in enumerate(owners)
        ]

        def mixer(index: int, layer: SelfAttentionSpec) -> MixerSpec:
            if index < exporter - 1:
                return self.windowed(layer) if index in kept else self.recurrent(layer)
            if index < exporter:
                return self.side_by_side(layer, export_memory="memory")
            if index == exporter:
                return Parallel(mixers=tuple(caches)) if caches[1:] else caches[0]
            if index in readers:
                nearest = max(owner for owner in owners if owner <= index)
                return like(whole, CrossAttention, kv=cache_name(nearest))
            return GatedMemory(memory="memory", normalized=self.recurrence == "gated-deltanet")

        return {index: mixer(index, layer) for index, layer in layers.items()}


class Doge(Layout):
    """Dynamic mask attention. A share of each `keep_window` goes to the most `recent` keys."""

    name: ClassVar[str] = "doge"
    learning_rate: ClassVar[float] = 1e-4

    keep_window: PositiveInt = 256
    recent: float = Field(0.75, ge=0, lt=1)
    sinks: NonNegativeInt = _SINKS

    @property
    def keep_recent(self) -> int:
        return int(self.recent * self.keep_window)

    def mixers(self, teacher: ModelSpec) -> dict[int, MixerSpec]:
        layers = attention_layers(teacher)
        if any(isinstance(layer, DynamicMaskAttention) for layer in layers.values()):
            raise LongreachError(
                "the teacher is a Doge already; train --init changes its window with model.window"
            )
        kept = {"keep_window": self.keep_window, "keep_recent": self.keep_recent}
        return {
            index: like(
                layer, DynamicMaskAttention, gate="additive", window=None, sinks=self.sinks, **kept
            )
            for index, layer in layers.items()
            if not layer.window or layer.window > self.keep_window
        }


LAYOUTS: dict[str | None, type[Layout]] = {
    None: Layout,
    "hybrid": Hybrid,
    "sambay": SambaY,
    "doge": Doge,
}


def attention_layers(teacher: ModelSpec) -> dict[int, SelfAttentionSpec]:
    """The blocks that can be converted, which must include all whose cache grows."""
    layers: dict[int, SelfAttentionSpec] = {}
    for block, site in teacher.sites():
        if (mixer := block.mixer) is None:
            continue
        plain = not (getattr(mixer, "differential", False) or mixer.exports(site))
        if isinstance(mixer, SelfAttentionSpec) and plain:
            layers[site.index] = mixer
        elif any(isinstance(entry, Page) for entry in mixer.storage(site).values()):
            raise LongreachError(
                f"the teacher's block {site.index} is {mixer.describe()}; only plain attention "
                "that has a block to itself, and shares nothing, can be converted"
            )
    if not layers:
        raise LongreachError("the teacher has no attention layer to convert")
    return layers


def cache_name(owner: int) -> str:
    return f"kv{owner}"


def like(layer: SelfAttentionSpec, kind: type[Q], **changes: Any) -> Q:
    """Attention of another `kind`, with the settings that both kinds have."""
    shared = {key: value for key, value in layer if key in kind.model_fields and key != "kind"}
    out_bias = getattr(layer, "has_out_bias", shared.get("out_bias"))
    return kind.parse(shared | {"out_bias": out_bias} | changes)


def _chosen(setting: float | Layers, among: Sequence[int], key: str) -> list[int]:
    if isinstance(setting, tuple):
        for index in setting:
            if index not in among or setting.count(index) > 1:
                choices = ", ".join(map(str, among)) or "none"
                fault = "is listed twice" if index in among else f"is not among {choices}"
                raise LongreachError(f"model.{key}: layer {index} {fault}")
        return sorted(setting)
    count = min(max(int(setting * len(among) + 0.5), setting > 0), len(among))
    return [among[(2 * n + 1) * len(among) // (2 * count)] for n in range(count)]
