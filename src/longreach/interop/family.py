"""A checkpoint family: its config.json as a record, and the way from that to a spec and back."""

import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, PositiveInt

from longreach.checkpoint.table import Table
from longreach.errors import LongreachError
from longreach.source import Source
from longreach.spec.layer import LayerSpec
from longreach.spec.model import BlockSpec, ModelSpec, Parallel
from longreach.spec.schema import Record

Depth = Annotated[int, Field(ge=1, le=10_000)]
SizeOrAuto = PositiveInt | Literal["auto"]
L = TypeVar("L", bound=LayerSpec)
FieldKeys = Mapping[type[Record], Mapping[str, str]]

# Keys of any family that change no logit: bookkeeping, initialisation, dropout, and generation
# settings, which `text` reads.
_INERT = """
    architectures auto_map model_type dtype torch_dtype transformers_version transformers.js_config
    id2label label2id problem_type return_dict output_attentions output_hidden_states use_cache
    attn_implementation chunk_size_feed_forward is_encoder_decoder gradient_checkpointing
    num_logits_to_keep initializer_range attention_dropout bos_token_id eos_token_id pad_token_id
    max_position_embeddings max_sequence_length unsloth_fixed unsloth_version
"""


class Family(Record):
    """Fields are config keys, with the defaults of the family's own code. A `Literal` field is a
    key of which we can honour only some values, and `inert` lists keys that change no logit.

    `field_keys` names, for the model's spec and each layer's, the key that holds a field as it is.
    It serves both ways, so `spec` and `keys_for` have only what must be computed. An export to a
    `padded` family adds heads of zeros where transformers would refuse the shape."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    field_keys: ClassVar[FieldKeys]
    inert: ClassVar[str] = ""
    padded: ClassVar[bool] = False

    vocab_size: int
    hidden_size: PositiveInt
    num_hidden_layers: Depth = 32
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"

    @classmethod
    def read(cls, config: Mapping[str, Any], source: Source) -> Self:
        """The keys of a config.json. Those of no known meaning get a warning."""
        for key in ("quantization_config", "quantization"):
            if config.get(key):
                raise LongreachError(f"{key}: quantised weights are not supported")
        known = {*cls.model_fields, *_INERT.split(), *cls.inert.split()}
        stated = (key for key, value in config.items() if value is not None and key[:1] != "_")
        if strange := ", ".join(key for key in stated if key not in known):
            warning = "%s: ignoring the config keys %s, which %s models do not have"
            logging.getLogger("longreach").warning(warning, source.label, strange, cls.model_type)
        return cls.parse({key: value for key, value in config.items() if key in cls.model_fields})

    def spec(self) -> ModelSpec:
        """The architecture that this config describes."""
        raise NotImplementedError

    def table(self) -> Table:
        """From the checkpoint's tensor names to ours."""
        raise NotImplementedError

    @classmethod
    def keys_for(cls, spec: ModelSpec) -> dict[str, Any]:
        """The keys that `field_keys` lacks, from the first layer of each kind in `spec`."""
        raise NotImplementedError

    @classmethod
    def for_spec(cls, spec: ModelSpec) -> Self:
        """The config that stands for exactly `spec`; a `LongreachError` says why there is none."""
        keys = {"vocab_size": spec.vocab_size, "tie_word_embeddings": spec.tie_embeddings}
        keys |= {"hidden_size": spec.width, "num_hidden_layers": spec.depth} | cls.keys_for(spec)
        for kind, fields in cls.field_keys.items():
            if record := first_layer(spec, kind) if issubclass(kind, LayerSpec) else spec:
                for field, key in fields.items():
                    keys.setdefault(key, getattr(record, field))
        config = cls.parse(keys)
        ours, theirs = (s.model_dump(exclude={"name"}) for s in (spec, config.spec()))
        if ours != theirs:
            raise LongreachError(f"it cannot express {_difference(ours, theirs).lstrip('.')}")
        return config

    def caveat(self) -> str | None:
        """Why transformers would not give this config's logits, if it would not."""
        return None

    def config_json(self) -> dict[str, Any]:
        """The contents of config.json."""
        keys = self.model_dump(exclude_none=True)
        return {"model_type": self.model_type, "architectures": [self.architecture], **keys}

    def layer(self, kind: type[L], **computed: Any) -> L:
        """A layer's spec, from its `field_keys` and the `computed` fields."""
        return kind.parse(self._fields(kind) | computed)

    def model_spec(self, blocks: Sequence[BlockSpec], **computed: Any) -> ModelSpec:
        """Likewise the model's, with the sizes that every family has."""
        fields = {"name": self.model_type, "blocks": blocks, "width": self.hidden_size}
        fields |= {"vocab_size": self.vocab_size, "tie_embeddings": self.tie_word_embeddings}
        return ModelSpec.parse(fields | self._fields(ModelSpec) | computed)

    def _fields(self, kind: type[Record]) -> dict[str, Any]:
        return {field: getattr(self, key) for field, key in self.field_keys.get(kind, {}).items()}

    def per_layer(self, key: str) -> list[Any]:
        """The value of a key that has an entry for each layer."""
        if len(entries := getattr(self, key)) != self.num_hidden_layers:
            raise LongreachError(
                f"{key} has {len(entries)} entries, but num_hidden_layers is "
                f"{self.num_hidden_layers}"
            )
        return list(entries)

    def dt_rank(self, given: SizeOrAuto) -> int:
        """The rank of Mamba-1's step-size projection."""
        return -(-self.hidden_size // 16) if given == "auto" else given


def named_layers(block: BlockSpec) -> dict[str, LayerSpec]:
    """A block's layers by their modules' paths, those inside a parallel mixer too."""
    inner = block.mixer.mixers if isinstance(block.mixer, Parallel) else ()
    return block.layers() | {f"mixer.mixers.{index}": mixer for index, mixer in enumerate(inner)}


def first_layer(spec: ModelSpec, kind: type[L]) -> L | None:
    """The first layer of that kind, or None."""
    layers = (layer for block in spec.blocks for layer in named_layers(block).values())
    return next((layer for layer in layers if type(layer) is kind), None)


def required_layer(spec: ModelSpec, kind: type[L]) -> L:
    layer = first_layer(spec, kind)
    if layer is None:
        raise LongreachError(f"the model has no {kind.model_fields['kind'].default} layer")
    return layer


def _difference(ours: Any, theirs: Any) -> str:
    """The first place at which two dumped specs differ, and our value there."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        return f".{key}{_difference(ours.get(key), theirs.get(key))}"
    if isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        index = next(index for index, item in enumerate(ours) if item != theirs[index])
        return f"[{index}]{_difference(ours[index], theirs[index])}"
    return f" = {ours}"
