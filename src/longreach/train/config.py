"""Everything that can be chosen about a run. `None` leaves a choice to `defaults`."""

from collections.abc import Iterable, Mapping
from math import cos, pi, sqrt
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from longreach.data.documents import PYTHON_DOCS, Reading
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
        """`learning_rate` for `optimizer.learning_rate` is too far off for the usual hint."""
        for key in data if isinstance(data, dict) else ():
            for name, field in cls.model_fields.items():
                if key not in cls.model_fields and key in getattr(
                    field.annotation, "model_fields", ()
                ):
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
        """A spec's defaults, such as its layers' kinds, belong even in a dump of given values."""
        return arch.model_dump(mode="json") if isinstance(arch, ModelSpec) else arch

    def overridden(self, overrides: Mapping[str, Any]) -> "TrainConfig":
        """A copy with the values of some dotted keys replaced."""
        return self.parse(_overlaid(self.model_dump(exclude_unset=True), overrides))

    def flat(self, given_only: bool = False) -> dict[str, Any]:
        """Values by dotted key: all of them, or those that were given."""
        values: dict[str, Any] = {}
        dump = self.model_dump(mode="json", exclude_unset=given_only)
        for key, value in dump.items():
            if isinstance(value, dict) and key != "arch":
                values |= {f"{key}.{inner}": item for inner, item in value.items()}
            else:
                values[key] = value
        return {key: v for key, v in values.items() if v is not None or not given_only}


def load_config(path: Path | None, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """A YAML file's config, or the default one, with the values of some dotted keys replaced."""
    document, overrides = read_document(path) if path else Section(), overrides or {}

    def where(place: Place) -> str:
        key = f"{dotted(place)}."
        overridden = any(key.startswith(f"{k}.") or k.startswith(key) for k in overrides)
        return dotted(place) if overridden or path is None else locate(path, document, place)

    return TrainConfig.parse(_overlaid(document, overrides), where)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` pairs, with values read as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key.strip() and equals):
            raise LongreachError(f"{assignment!r} is not key=value, as in batch.length=256")
        try:
            overrides[key.strip()] = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError):
            overrides[key.strip()] = text  # A glob such as *.txt is not YAML.
    return overrides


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
