"""What every layer's spec declares: its cost, its storage, and what it shares."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from os.path import realpath
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, SerializeAsAny

from longreach.errors import LongreachError, unknown
from longreach.spec.mup import Parameterization
from longreach.spec.rope import Rope
from longreach.spec.schema import MisplacedError, Record

Precision = Literal["model", "precise", "index"]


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


class LayerSpec(Record):
    """A layer as data. A subclass with a default `kind` becomes known under that name."""

    kinds: ClassVar[dict[str, type["LayerSpec"]]]
    kind: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        kind = cls.model_fields["kind"].default
        if not isinstance(kind, str):
            return
        holder = cls.kinds.get(kind, cls)
        if _definition(holder) != _definition(cls):
            raise LongreachError(f"the kind {kind!r} already names {holder.__qualname__}")
        cls.kinds[kind] = cls

    @classmethod
    def from_tagged(cls, data: object) -> object:
        """Turn a mapping into the spec that its `kind` names."""
        if not isinstance(data, dict):
            return data
        kind = data.get("kind")
        if kind is None:
            raise MisplacedError([], f"needs a kind: one of {', '.join(sorted(cls.kinds))}")
        if not isinstance(kind, str) or kind not in cls.kinds:
            fault = unknown("kind", kind, cls.kinds)
            raise MisplacedError(["kind"], f"{fault} (a kind of your own needs its --plugin)")
        return cls.kinds[kind].model_validate(data)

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

    def storage(self, site: Site) -> dict[str, Storage]:
        """What the layer caches between steps, by name."""
        return {}


class FeedForwardSpec(LayerSpec):
    """A layer that treats each token alone."""

    kinds: ClassVar[dict[str, type[LayerSpec]]] = {}


class RecurrentSpec(MixerSpec):
    """A mixer that projects its input, scans it, and projects the result.

    Under block diffusion it may be `bidirectional`: a second scan, with weights of its own, runs
    backward through each block from an empty state, and the two results are summed.
    """

    bidirectional: bool = False
    export_memory: str | None = None

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def projected_width(self) -> int:
        """Channels that one direction's scan takes in."""
        raise NotImplementedError

    @property
    def scan_width(self) -> int:
        """Channels that one direction's scan puts out."""
        raise NotImplementedError

    def check(self, site: Site) -> None:
        if self.bidirectional and site.block_size == 1:
            raise MisplacedError(["bidirectional"], "needs diffusion with blocks of 2 or more")

    def exports(self, site: Site) -> dict[str, Export]:
        return {self.export_memory: MemoryExport(self.scan_width)} if self.export_memory else {}


def linear_count(inputs: int, outputs: int, bias: bool = False) -> int:
    """Weights of one linear map."""
    return (inputs + bias) * outputs


AnyMixer = Annotated[SerializeAsAny[MixerSpec], BeforeValidator(MixerSpec.from_tagged)]
AnyFeedForward = Annotated[
    SerializeAsAny[FeedForwardSpec], BeforeValidator(FeedForwardSpec.from_tagged)
]
