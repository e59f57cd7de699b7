"""A whole architecture as data, and the figures that follow from it."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from longreach.errors import LongreachError
from longreach.spec.layer import (
    AnyFeedForward,
    AnyMixer,
    Export,
    LayerSpec,
    Page,
    Site,
    Slot,
    Storage,
)
from longreach.spec.mup import Parameterization
from longreach.spec.rope import Rope
from longreach.spec.schema import MisplacedError, Place, Record

Objective = Literal["ar", "diffusion"]


class BlockSpec(Record):
    """A mixer, then optionally a feed-forward layer, each pre-normed and residual."""

    mixer: AnyMixer
    ffn: AnyFeedForward | None = None

    def layers(self) -> dict[str, LayerSpec]:
        return {"mixer": self.mixer} | ({"ffn": self.ffn} if self.ffn else {})


class ModelSpec(Record):
    """Everything that fixes a model's function, apart from its weights.

    Under diffusion the last id of the vocabulary is the mask token. Autoregression is block size 1.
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
    objective: Objective = "ar"
    block_size: PositiveInt = 1
    parameterization: Parameterization = Parameterization()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.objective == "ar" and self.block_size != 1:
            raise MisplacedError(["block_size"], "only the diffusion objective has blocks")
        for block, site in self.sites():
            names = set(site.shared)
            for role, layer in block.layers().items():
                try:
                    layer.check(site)
                    for name in layer.exports(site):
                        if name in names:
                            raise LongreachError(f"{name!r} is exported twice")
                        names.add(name)
                except LongreachError as error:
                    place: Place = ("blocks", site.index, role, *getattr(error, "place", ()))
                    raise MisplacedError(place, error) from None
        return self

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

        def stretched(layer: LayerSpec) -> LayerSpec:
            ropes = {key: value for key, value in layer if isinstance(value, Rope)}
            return layer.replace(
                **{k: rope.replace(ntk_factor=factor) for k, rope in ropes.items()}
            )

        mixers = [block.mixer for block in self.blocks]
        if factor != 1 and not any(isinstance(v, Rope) for mixer in mixers for _, v in mixer):
            raise LongreachError(f"{self.name} has no RoPE for an NTK factor to stretch")
        return self.replace(blocks=[b.replace(mixer=stretched(b.mixer)) for b in self.blocks])

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def mask_token_id(self) -> int | None:
        return self.vocab_size - 1 if self.objective == "diffusion" else None

    @property
    def output_vocab_size(self) -> int:
        """Ids below this can be predicted: all but diffusion's mask token."""
        return self.vocab_size - (self.objective == "diffusion")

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
        return [block.mixer.storage(site) for block, site in self.sites()]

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
