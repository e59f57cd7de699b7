"""Everything that can be chosen about a run. `None` leaves a choice to `defaults`."""

from collections.abc import Mapping
from math import cos, pi, sqrt
from os.path import abspath, expanduser
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from longreach.data.documents import PYTHON_DOCS, Reading, is_named_source
from longreach.errors import LongreachError
from longreach.spec.document import Section, locate, read_document
from longreach.spec.model import ModelSpec, Objective
from longreach.spec.schema import MisplacedError, Place, Record, dotted

Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Data(Reading):
    path: str = PYTHON_DOCS
    validation: str | None = None
    held_out: float = Field(0.05, ge=0, le=0.5)
    max_tokens: PositiveInt | None = None


class BatchShape(Record):
    """A step takes `rows` × `length` tokens over all ranks, `micro_rows` at once on each."""

    rows: PositiveInt | None = None
    length: PositiveInt | None = None
    micro_rows: PositiveInt | None = None


class Budget(NamedTuple):
    """A run takes `steps` steps, each of `rows` rows of `length` tokens."""

    steps: int
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.steps * self.rows * self.length


class Optimizer(Record):
    learning_rate: PositiveFloat | None = None
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip: NonNegativeFloat = 1.0


class Schedule(Record):
    """A linear rise over `warmup` of the steps, and a fall to `floor` over the last `decay`."""

    warmup: Fraction | None = None
    decay: Fraction = 1.0
    shape: Literal["linear", "cosine", "sqrt"] = "linear"
    floor: Fraction = 0.0

    def factor(self, step: int, steps: int) -> float:
        """The share of the peak rate for the step that follows `step` finished ones."""
        warmup = round((self.warmup or 0) * steps)
        if step < warmup:
            return (step + 1) / warmup
        start = max(warmup, steps - round(self.decay * steps))
        x = max(step - start, 0) / max(steps - start, 1)
        left = {"linear": 1 - x, "cosine": (1 + cos(pi * x)) / 2, "sqrt": 1 - sqrt(x)}[self.shape]
        return self.floor + (1 - self.floor) * left


class Diffusion(Record):
    form: Literal["all-blocks", "single-frontier"] = "all-blocks"
    mask_rates: tuple[Fraction, Fraction] = (0.0, 1.0)


class Validation(Record):
    every: PositiveInt | None = None
    tokens: PositiveInt | None = None
    final_tokens: PositiveInt | None = None


class Checkpoint(Record):
    every: PositiveInt | None = None
    minutes: PositiveFloat = 15.0
    keep: PositiveInt = 2


class System(Record):
    """How the run is computed. Nothing here changes it beyond rounding."""

    device: str = "auto"
    precision: Literal["fp32", "bf16"] | None = None
    compile: bool | None = None
    graphs: bool | None = None
    recompute: bool = False
    parallel: Literal["ddp", "fsdp"] = "ddp"
    deterministic: bool = False


class TrainConfig(Record):
    """One run. `model` holds the settings of the preset or architecture file `arch`."""

    arch: str | ModelSpec | None = None
    size: str | int | None = None
    depth: PositiveInt | None = None
    objective: Objective | None = None
    model: dict[str, Any] = Field(default_factory=dict)
    init: str | None = None
    tokenizer: str | None = None
    seed: int = Field(0, ge=0, lt=2**63)
    steps: PositiveInt | None = None
    data: Data = Data()
    batch: BatchShape = BatchShape()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    diffusion: Diffusion = Diffusion()
    validation: Validation = Validation()
    checkpoint: Checkpoint = Checkpoint()
    system: System = System()
    tensorboard: bool = False

    @model_validator(mode="before")
    @classmethod
    def _point_into_sections(cls, data: Any) -> Any:
        """Suggest `optimizer.learning_rate` for `learning_rate`, which the usual hint misses."""
        for key in data.keys() - cls.model_fields if isinstance(data, dict) else ():
            for name, field in cls.model_fields.items():
                if key in getattr(field.annotation, "model_fields", ()):
                    raise MisplacedError([key], f"unknown key; did you mean '{name}.{key}'?")
        return data

    @field_validator("arch", mode="before")
    @classmethod
    def _inline_spec(cls, arch: Any) -> Any:
        return ModelSpec.parse(arch) if isinstance(arch, dict) else arch

    @field_validator("data", mode="before")
    @classmethod
    def _path_alone(cls, data: Any) -> Any:
        return {"path": data} if isinstance(data, str) else data

    @field_serializer("arch")
    def _whole_spec(self, arch: str | ModelSpec | None) -> Any:
        """Dump a spec whole even with `exclude_unset`, which would drop its layers' kinds."""
        return arch.model_dump(mode="json") if isinstance(arch, ModelSpec) else arch

    def overridden(self, overrides: Mapping[str, Any]) -> "TrainConfig":
        """A copy with the values of some dotted keys replaced."""
        return self.parse(_overlaid(self.model_dump(exclude_unset=True), overrides))

    def flat(self) -> dict[str, Any]:
        """All values, by dotted key."""
        return dotted_keys(self.model_dump(mode="json"))

    def given(self) -> dict[str, Any]:
        """The values that were set rather than left to a default, by dotted key."""
        values = dotted_keys(self.model_dump(mode="json", exclude_unset=True))
        return {key: value for key, value in values.items() if value is not None}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "TrainConfig":
        """A copy in which those of the dotted keys that were open have these values."""
        values = self.flat()
        return self.overridden({k: value for k, value in defaults.items() if values[k] is None})

    def with_absolute_paths(self) -> "TrainConfig":
        """A copy whose data is found from any working directory."""
        given = self.given()
        paths = {key: given[key] for key in ("data.path", "data.validation") if key in given}
        return self.overridden(
            {k: abspath(expanduser(path)) for k, path in paths.items() if not is_named_source(path)}
        )

    @property
    def budget(self) -> Budget:
        """Known once the defaults are filled in."""
        steps, rows, length = self.steps, self.batch.rows, self.batch.length
        if not (steps and rows and length):
            raise LongreachError("the config lacks steps, batch.rows or batch.length")
        return Budget(steps, rows, length)


def load_config(
    path: str | Path | None = None, overrides: Mapping[str, Any] | None = None
) -> TrainConfig:
    """A YAML file's config, or the default one, with the values of some dotted keys replaced."""
    file = None if path is None else Path(path).expanduser()
    document, overrides = read_document(file) if file else Section(), overrides or {}

    def where(place: Place) -> str:
        key = f"{dotted(place)}."
        overridden = any(key.startswith(f"{k}.") or k.startswith(key) for k in overrides)
        return dotted(place) if overridden or file is None else locate(file, document, place)

    return TrainConfig.parse(_overlaid(document, overrides), where)


def dotted_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config's sections as dotted keys, so that overriding one entry keeps the others."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key != "arch" and "." not in str(key):
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            flat["data.path" if key == "data" else str(key)] = value
    return flat


def _overlaid(data: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(data)
    for key, value in overrides.items():
        head, dot, rest = key.partition(".")
        if dot:
            inner = merged.get(head) or {}
            inner = {"path": inner} if head == "data" and isinstance(inner, str) else inner
            if not isinstance(inner, Mapping):
                raise LongreachError(f"cannot set {key}: {head} is {inner!r}, which has no keys")
            value = _overlaid(inner, {rest: value})
        merged[head] = value
    return merged
