"""A whole architecture as data, and the figures that follow from it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from longreach.errors import LongreachError
from longreach.spec.layer import (
    AnyFeedForward,
    AnyMixer,
    Export,
    LayerSpec,
    MixerSpec,
    Page,
    RecurrentSpec,
    Site,
    Slot,
    Storage,
)
from longreach.spec.mup import Parameterization
from longreach.spec.rope import Rope
from longreach.spec.schema import MisplacedError, Place, Record

ObjectiveName = Literal["ar", "diffusion"]


class Parallel(MixerSpec):
    """Mixers that read one input, and whose outputs are summed."""

    kind: Literal["parallel"] = "parallel"
    mixers: tuple[AnyMixer, ...] = Field(min_length=2)

    def check(self, site: Site) -> None:
        _check_layers({("mixers", index): mixer for index, mixer in enumerate(self.mixers)}, site)

    def parameter_count(self, site: Site) -> int:
        return sum(mixer.parameter_count(site) for mixer in self.mixers)

    def flops_per_token(self, site: Site, context: int) -> int:
        return sum(mixer.flops_per_token(site, context) for mixer in self.mixers)

    def storage(self, site: Site) -> dict[str, Storage]:
        return {
            f"{index}.{name}": entry
            for index, mixer in enumerate(self.mixers)
            for name, entry in mixer.storage(site).items()
        }

    def exports(self, site: Site) -> dict[str, Export]:
        return {name: kind for mixer in self.mixers for name, kind in mixer.exports(site).items()}

    def describe(self) -> str:
        return " + ".join(mixer.describe() for mixer in self.mixers)


class BlockSpec(Record):
    """A mixer and then a feed-forward layer, each pre-normed and residual. One may be absent."""

    mixer: AnyMixer | None = None
    ffn: AnyFeedForward | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.layers():
            raise MisplacedError(["mixer"], "a block needs a mixer, an ffn or both")
        return self

    def layers(self) -> dict[str, LayerSpec]:
        return {role: layer for role, layer in self if layer}

    def map_mixers(self, change: Callable[[MixerSpec], MixerSpec]) -> Self:
        """The block with each of its mixers, parallel ones too, passed through `change`."""

        def changed(mixer: MixerSpec) -> MixerSpec:
            if isinstance(mixer, Parallel):
                return mixer.replace(mixers=[changed(inner) for inner in mixer.mixers])
            return change(mixer)

        return self.replace(mixer=self.mixer and changed(self.mixer))


def _check_layers(layers: Mapping[Place, LayerSpec], site: Site) -> None:
    names = set(site.shared)
    for place, layer in layers.items():
        try:
            layer.check(site)
            for name in layer.exports(site):
                if name in names:
                    raise LongreachError(f"{name!r} is exported twice")
                names.add(name)
        except LongreachError as error:
            raise MisplacedError((*place, *getattr(error, "place", ())), error) from None


class ModelSpec(Record):
    """Everything that fixes a model's function, apart from its weights.

    Under diffusion the last id of the vocabulary is the mask token, unless `mask_id` names a token
    of the tokenizer's, after which all ids are padding. Autoregression is block size 1.
    The multipliers scale the embeddings, each layer's update and the logits, as µP's factors do.
    """

    version: Literal[1] = 1
    name: str = "custom"
    vocab_size: int = Field(ge=2)
    width: PositiveInt
    blocks: tuple[BlockSpec, ...] = Field(min_length=1)
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: PositiveFloat = 1e-5
    tie_embeddings: bool = True
    learned_residual: bool = False
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logit_multiplier: PositiveFloat = 1.0
    objective: ObjectiveName = "ar"
    block_size: PositiveInt = 1
    mask_id: PositiveInt | None = None
    parameterization: Parameterization = Parameterization()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.objective == "ar" and self.block_size != 1:
            raise MisplacedError(["block_size"], "only the diffusion objective has blocks")
        if self.mask_id and (self.objective == "ar" or self.mask_id >= self.vocab_size):
            raise MisplacedError(["mask_id"], "needs diffusion, and an id in the vocabulary")
        for block, site in self.sites():
            layers = block.layers().items()
            _check_layers({("blocks", site.index, role): layer for role, layer in layers}, site)
        return self

    def __repr_args__(self) -> Iterator[tuple[str | None, object]]:
        kinds = Counter(layer.kind for block in self.blocks for layer in block.layers().values())
        yield None, self.name
        yield from {"parameters": self.parameter_count(), "width": self.width}.items()
        yield from {"depth": self.depth, "objective": self.objective, "layers": dict(kinds)}.items()

    def sites(self) -> Iterator[tuple[BlockSpec, Site]]:
        """Each block with its place in the model."""
        shared: dict[str, Export] = {}
        for index, block in enumerate(self.blocks):
            site = Site(
                self.width, index, self.block_size, self.norm_eps, self.parameterization, shared
            )
            yield block, site
            for layer in block.layers().values():
                shared = shared | layer.exports(site)

    def with_ntk_factor(self, factor: float) -> Self:
        """The same model with every RoPE stretched `factor` times. Its weights still fit."""

        def stretched(mixer: MixerSpec) -> MixerSpec:
            ropes = {key: value for key, value in mixer if isinstance(value, Rope)}
            found.extend(ropes)
            return mixer.replace(**{k: r.replace(ntk_factor=factor) for k, r in ropes.items()})

        found: list[str] = []
        spec = self.replace(blocks=[block.map_mixers(stretched) for block in self.blocks])
        if factor != 1 and not found:
            raise LongreachError(f"{self.name} has no RoPE for an NTK factor to stretch")
        return spec

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def mask_token_id(self) -> int | None:
        return (self.mask_id or self.vocab_size - 1) if self.objective == "diffusion" else None

    @property
    def output_vocab_size(self) -> int:
        """Ids below this can be predicted: under diffusion, those before the mask token."""
        return self.mask_token_id or self.vocab_size

    @property
    def embedding_count(self) -> int:
        """Weights of the embedding and the head."""
        return self.vocab_size * self.width * (1 if self.tie_embeddings else 2)

    @property
    def _norm_count(self) -> int:
        return self.width * (2 if self.norm == "layer" else 1)

    def block_parameter_count(self, block: BlockSpec, site: Site) -> int:
        around = self._norm_count + self.learned_residual * self.width
        return sum(layer.parameter_count(site) + around for layer in block.layers().values())

    def parameter_count(self) -> int:
        blocks = sum(self.block_parameter_count(block, site) for block, site in self.sites())
        return self.embedding_count + blocks + self._norm_count

    def flops_per_token(self, context: int) -> int:
        """Forward operations for one token that follows `context` others, the head included."""
        return 2 * self.vocab_size * self.width + sum(
            layer.flops_per_token(site, context)
            for block, site in self.sites()
            for layer in block.layers().values()
        )

    def storage(self) -> list[dict[str, Storage]]:
        """What each block caches."""
        return [block.mixer.storage(site) if block.mixer else {} for block, site in self.sites()]

    def slot_bytes(self, itemsize: int = 2) -> int:
        """Cache bytes of a sequence that do not depend on its length."""
        return self._storage_bytes(Slot, itemsize)

    def token_bytes(self, itemsize: int = 2) -> int:
        """Cache bytes that each token adds."""
        return self._storage_bytes(Page, itemsize)

    def state_bytes(self, context: int, itemsize: int = 2) -> int:
        """Cache bytes of one sequence of `context` tokens, with weights of `itemsize` bytes."""
        return self.slot_bytes(itemsize) + context * self.token_bytes(itemsize)

    def _storage_bytes(self, kind: type[Storage], itemsize: int) -> int:
        entries = (entry for block in self.storage() for entry in block.values())
        return sum(entry.nbytes(itemsize) for entry in entries if isinstance(entry, kind))


def warn_if_one_way(spec: ModelSpec) -> None:
    """Log each kind of mixer that recurs through a diffusion block only forward."""
    remedies = {}

    def inspect(site: Site, mixer: MixerSpec) -> MixerSpec:
        held = mixer.storage(site)
        if held and "keys" not in held and not getattr(mixer, "bidirectional", False):
            remedies[mixer.kind] = (
                "train a new model with bidirectional: true"
                if isinstance(mixer, RecurrentSpec)
                else "derive its spec from RecurrentSpec, and call context.reverse"
            )
        return mixer

    for block, site in spec.sites() if spec.block_size > 1 else ():
        block.map_mixers(partial(inspect, site))
    for kind, remedy in remedies.items():
        logging.getLogger("longreach").warning(
            f"{kind} is one-way: in it no token sees the later ones of its diffusion block; "
            f"for both directions, {remedy}"
        )
