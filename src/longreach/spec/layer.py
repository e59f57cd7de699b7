"""What every layer's spec declares: its cost, its storage, and what it shares."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from os.path import realpath
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, SerializeAsAny, model_serializer

from longreach.errors import LongreachError, unknown
from longreach.spec.mup import Parameterization
from longreach.spec.rope import Rope
from longreach.spec.schema import MisplacedError, Record

Precision = Literal["model", "precise", "index"]
_FIRST_KINDS = {"attention", "cross-attention", "dynamic-mask", "gmu", "mamba", "mamba2"}
_FIRST_KINDS |= {"rotary-ssd", "cdmoe", "mlp", "peer", "routed"}


@dataclass(frozen=True)
class Storage:
    """One cached tensor. `dtype` is the model's, at least fp32 (`precise`), or int32 (`index`)."""

    shape: tuple[int, ...]
    dtype: Precision = "model"

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or self.dtype not in get_args(Precision):
            raise LongreachError(
                f"{self} needs a tuple for its shape, and a dtype among {get_args(Precision)}"
            )

    def nbytes(self, itemsize: int) -> int:
        """Bytes of one entry in a model whose weights take `itemsize` bytes each."""
        sizes = {"model": itemsize, "precise": max(itemsize, 4), "index": 4}
        return prod(self.shape) * sizes[self.dtype]


class Slot(Storage):
    """Storage per sequence, zero at its start, such as a recurrent state or a window's keys."""


class Page(Storage):
    """Storage per token: keys and values."""


@dataclass(frozen=True)
class MemoryExport:
    """One vector per token, which lives for one step."""

    width: int


@dataclass(frozen=True)
class KeyValueExport:
    """An attention layer's keys and values, cached ones included, and how to read them."""

    heads: int
    head_dim: int
    rope: Rope | None
    qk_norm: bool = False
    scale: float | None = None


Export = MemoryExport | KeyValueExport


@dataclass(frozen=True)
class Site:
    """A layer's place in its model: `index` counts blocks from 0, and `shared` holds the exports
    of the blocks before it."""

    width: int
    index: int
    block_size: int
    norm_eps: float
    parameterization: Parameterization
    shared: Mapping[str, Export]

    def memory(self, name: str) -> MemoryExport:
        """The memory that an earlier block exports as `name`."""
        export = self.shared.get(name)
        if not isinstance(export, MemoryExport):
            raise MisplacedError(["memory"], f"no earlier block has export_memory: {name}")
        return export

    def key_values(self, name: str) -> KeyValueExport:
        """The keys and values that an earlier block exports as `name`."""
        export = self.shared.get(name)
        if not isinstance(export, KeyValueExport):
            raise MisplacedError(["kv"], f"no earlier block has export_kv: {name}")
        return export


def _definition(spec: type) -> tuple[str, str]:
    """Where a class is written. One file may run twice, as a plugin and by an import."""
    file = getattr(sys.modules.get(spec.__module__), "__file__", None)
    return realpath(file) if file else spec.__module__, spec.__qualname__


def _is_later(kind: object) -> bool:
    return str(kind) in (MixerSpec.kinds | FeedForwardSpec.kinds).keys() - _FIRST_KINDS


def _is_marked(layer: Mapping[str, Any]) -> bool:
    return isinstance(layer.get("builtin"), bool) and _is_later(layer.get("kind"))


class LayerSpec(Record):
    """A layer as data. A subclass with a default `kind` becomes known under that name.

    The kinds of the first release are reserved. Any later one may already be some plug-in's, so
    there the bare name means the plug-in, and the built-in layer is stored with `builtin: true`.
    """

    kinds: ClassVar[dict[str, type["LayerSpec"]]]
    plugin_kinds: ClassVar[dict[str, type["LayerSpec"]]]
    kind: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        kind = cls.model_fields["kind"].default
        if not isinstance(kind, str):
            return
        table = cls.kinds if cls.__module__.startswith("longreach.") else cls.plugin_kinds
        holder, builtin = table.get(kind, cls), cls.kinds.get(kind)
        if builtin and (kind in _FIRST_KINDS or issubclass(cls, builtin)):
            holder = builtin
        if _definition(holder) != _definition(cls):
            raise LongreachError(f"the kind {kind!r} already names {holder.__qualname__}")
        table[kind] = cls

    @classmethod
    def named_by(cls, data: Mapping[str, Any]) -> type["LayerSpec"] | None:
        """The class that a mapping's `kind` and `builtin` name, if there is one."""
        kind = str(data.get("kind"))
        plugin, builtin = cls.plugin_kinds.get(kind), cls.kinds.get(kind)
        if _is_marked(data):
            return builtin if data["builtin"] else plugin
        return plugin or builtin

    @classmethod
    def from_tagged(cls, data: object) -> object:
        """Turn a mapping into the spec that it names."""
        if not isinstance(data, dict):
            return data
        kind, known, spec = data.get("kind"), cls.kinds | cls.plugin_kinds, cls.named_by(data)
        if kind is None:
            raise MisplacedError([], f"needs a kind: one of {', '.join(sorted(known))}")
        if spec is None:
            shadowed = f"this {kind!r} is a plug-in's layer, not the built-in one of that name"
            fault = shadowed if str(kind) in known else unknown("kind", kind, known)
            raise MisplacedError(["kind"], f"{fault} (a kind of your own needs its --plugin)")
        if _is_marked(data):
            data = {key: value for key, value in data.items() if key != "builtin"}
        return spec.model_validate(data)

    @model_serializer(mode="wrap")
    def _mark_builtin(self, dump: Any) -> Any:
        later = self.kinds.get(self.kind) is type(self) and _is_later(self.kind)
        return dump(self) | {"builtin": True} if later else dump(self)

    def check(self, site: Site) -> None:
        """Raise `LongreachError` if the layer cannot stand at `site`."""

    def parameter_count(self, site: Site) -> int:
        """The exact number of weights."""
        raise LongreachError(f"{type(self).__name__} must define parameter_count")

    def flops_per_token(self, site: Site, context: int) -> int:
        """Forward operations for one token that follows `context` others."""
        return 2 * self.parameter_count(site)

    def exports(self, site: Site) -> dict[str, Export]:
        """What later blocks may read, by name."""
        return {}

    def describe(self) -> str:
        """A few words for `inspect`."""
        return self.kind


class MixerSpec(LayerSpec):
    """A layer that moves information between tokens."""

    kinds: ClassVar[dict[str, type[LayerSpec]]] = {}
    plugin_kinds: ClassVar[dict[str, type[LayerSpec]]] = {}

    def storage(self, site: Site) -> dict[str, Storage]:
        """What the layer caches between steps, by name."""
        return {}


class FeedForwardSpec(LayerSpec):
    """A layer that treats each token alone."""

    kinds: ClassVar[dict[str, type[LayerSpec]]] = {}
    plugin_kinds: ClassVar[dict[str, type[LayerSpec]]] = {}


class RecurrentSpec(MixerSpec):
    """A mixer that scans. Under block diffusion it may be `bidirectional`: a second scan, with
    weights of its own, runs backward through each block from an empty state."""

    bidirectional: bool = False

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def check(self, site: Site) -> None:
        if self.bidirectional and site.block_size == 1:
            raise MisplacedError(["bidirectional"], "needs diffusion with blocks of 2 or more")


class ScanSpec(RecurrentSpec):
    """A mixer that projects its input, scans it in each direction, and projects the results."""

    export_memory: str | None = None

    @property
    def projected_width(self) -> int:
        """Channels that one direction's scan takes in."""
        raise NotImplementedError

    @property
    def scan_width(self) -> int:
        """Channels that one direction's scan puts out."""
        raise NotImplementedError

    def projection_count(self, site: Site, bias: bool = False) -> int:
        inward = linear_count(site.width, self.directions * self.projected_width, bias)
        return inward + linear_count(self.directions * self.scan_width, site.width, bias)

    def exports(self, site: Site) -> dict[str, Export]:
        return {self.export_memory: MemoryExport(self.scan_width)} if self.export_memory else {}


def as_stored(data: Any) -> Any:
    """A dumped `ModelSpec`, made to say that its unmarked layers are not later built-in ones.

    Otherwise a plug-in's model, opened without the plug-in, could get another layer of that name.
    """
    if isinstance(data, list):
        return [as_stored(item) for item in data]
    if not isinstance(data, dict):
        return data
    if _is_later(data.get("kind")) and data.get("builtin") is not True:
        return {"builtin": False} | data
    return {key: as_stored(value) for key, value in data.items()}


def linear_count(inputs: int, outputs: int, bias: bool = False) -> int:
    """Weights of one linear map."""
    return (inputs + bias) * outputs


AnyMixer = Annotated[SerializeAsAny[MixerSpec], BeforeValidator(MixerSpec.from_tagged)]
AnyFeedForward = Annotated[
    SerializeAsAny[FeedForwardSpec], BeforeValidator(FeedForwardSpec.from_tagged)
]
