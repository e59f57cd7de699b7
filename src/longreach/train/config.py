"""Everything that can be chosen about a run, and the defaults for what is left as `None`."""

from collections.abc import Callable, Mapping
from math import ceil, cos, pi, sqrt
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from longreach.data.settings import Data, absolute
from longreach.errors import LongreachError
from longreach.spec import architecture, default_learning_rate
from longreach.spec.document import Section, locate, read_document
from longreach.spec.layer import MixerSpec
from longreach.spec.model import ModelSpec, ObjectiveName
from longreach.spec.rope import AnyScaling, Rope
from longreach.spec.schema import MisplacedError, Place, Record, dotted

Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]

DEFAULT_ARCH = "sambay"
_CONVERT = "; for another architecture or objective, use `longreach convert`"

# On a CPU the default run is one that a tiny model finishes in two minutes on two cores.
_CPU_BATCH, _CPU_TOKENS = (4, 128), 204_800
# On a GPU: rows and length by parameter count, and 20 tokens a parameter or four epochs.
_GPU_BATCHES = {4e6: (16, 256), 6e7: (32, 512), float("inf"): (32, 2048)}
_TOKENS_PER_PARAMETER, _EPOCHS, _FEWEST_STEPS = 20, 4, 100
_MICRO_TOKENS = {"cpu": 4096, "cuda": 16384}
# Compiling takes about a minute, which only a run of some minutes wins back.
_COMPILE_FLOPS = 1e17
# A smaller micro-batch takes longer to launch than to run. A larger one needs the graphs' memory.
_GRAPH_FLOPS = 1e13
# After a shorter rise, small attention models stall at the loss of letter frequencies.
_WARMUP_STEPS = 150
_FINE_TUNING_RATE, _LORA_RATE = 0.1, 0.3
# LoRA on a model this large is chosen to save memory, most of which the activations then take.
_FRUGAL_PARAMETERS = 1e9


class BatchShape(Record):
    """A step takes `rows` × `length` tokens over all ranks, `micro_rows` at once on each."""

    rows: PositiveInt | None = None
    length: PositiveInt | None = None
    micro_rows: PositiveInt | None = None


class TokenBudget(NamedTuple):
    """A run takes `steps` steps, each of `rows` rows of `length` tokens."""

    steps: int
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.steps * self.rows * self.length


class Optimizer(Record):
    """`rate_scales` multiplies the rates of the weights whose names match a pattern; 0 freezes."""

    kind: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat | None = None
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip: NonNegativeFloat = 1.0
    momentum: Beta = 0.95
    rate_scales: dict[str, NonNegativeFloat] = Field(default_factory=dict)


class Lora(Record):
    """Adapters on the linear maps whose paths match `targets`, if there is a `rank`.

    Of the other weights, only those that match `also_train` learn.
    """

    rank: PositiveInt | None = None
    alpha: PositiveFloat = 32.0
    targets: tuple[str, ...] = Field(("blocks.*",), min_length=1)
    also_train: tuple[str, ...] = ()

    @field_validator("targets", "also_train", mode="before")
    @classmethod
    def _one_pattern(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank or 1)


class Teacher(Record):
    """A frozen `model` to learn from: its `logits`, or what each of its `mixers` adds.

    `share` weighs the divergence from its logits against the loss on the text's own tokens.
    """

    model: str | None = None
    match: Literal["logits", "mixers"] = "logits"
    share: float = Field(1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _no_idle_setting(self) -> Self:
        if self.match == "mixers" and self.share != 1:
            raise MisplacedError(["share"], "has no effect when mixers are matched")
        return self


class Extension(Record):
    """The settings that may change under `init`, since the weights still fit."""

    window: PositiveInt | None = None
    rope_base: float = Field(10_000.0, gt=1)
    ntk_factor: float = Field(1.0, ge=1)
    rope_scaling: AnyScaling | None = None

    def applied(self, spec: ModelSpec) -> ModelSpec:
        """`spec` with those that were set, in every layer that has a RoPE or a window."""
        given, used = {key: getattr(self, key) for key in self.model_fields_set}, set()
        for_rope = {key.removeprefix("rope_"): v for key, v in given.items() if key != "window"}

        def extended(mixer: MixerSpec) -> MixerSpec:
            changes: dict[str, Any] = {}
            for key, value in mixer:
                if isinstance(value, Rope):
                    changes[key] = value.replace(**for_rope)
                    used.update(given.keys() - {"window"})
                elif key in ("window", "keep_window") and value and "window" in given:
                    changes[key] = self.window
                    used.add("window")
            return mixer.replace(**changes)

        blocks = [block.map_mixers(extended) for block in spec.blocks]
        if unused := given.keys() - used:
            part = "window" if min(unused) == "window" else "RoPE"
            raise LongreachError(
                f"the initial model has no {part} for model.{min(unused)}{_CONVERT}"
            )
        return spec.replace(blocks=blocks)


class RateSchedule(Record):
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
    recompute: bool | None = None
    parallel: Literal["ddp", "fsdp"] = "ddp"
    deterministic: bool = False
    timeout_minutes: PositiveFloat = 15.0


class TrainConfig(Record):
    """One run. `model` holds the settings of the preset or architecture file `arch`."""

    arch: str | ModelSpec | None = None
    size: str | int | None = None
    depth: PositiveInt | None = None
    objective: ObjectiveName | None = None
    model: dict[str, Any] = Field(default_factory=dict)
    init: str | None = None
    tokenizer: str | None = None
    seed: int = Field(0, ge=0, lt=2**63)
    steps: PositiveInt | None = None
    data: Data = Data()
    batch: BatchShape = BatchShape()
    optimizer: Optimizer = Optimizer()
    schedule: RateSchedule = RateSchedule()
    diffusion: Diffusion = Diffusion()
    validation: Validation = Validation()
    checkpoint: Checkpoint = Checkpoint()
    system: System = System()
    tensorboard: bool = False
    wandb: bool | str = False
    lora: Lora = Lora()
    teacher: Teacher = Teacher()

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
        return {"path": data} if isinstance(data, str | list | tuple) else data

    @field_serializer("arch")
    def _whole_spec(self, arch: str | ModelSpec | None) -> Any:
        """Dump a spec whole even with `exclude_unset`, which would drop its layers' kinds."""
        return arch.model_dump(mode="json") if isinstance(arch, ModelSpec) else arch

    @classmethod
    def read(cls, path: str | Path | None, overrides: Mapping[str, Any]) -> Self:
        file = None if path is None else Path(path).expanduser()
        document = read_document(file) if file else Section()

        def where(place: Place) -> str:
            key = f"{dotted(place)}."
            overridden = any(key.startswith(f"{k}.") or k.startswith(key) for k in overrides)
            return dotted(place) if overridden or file is None else locate(file, document, place)

        return cls.parse(_overlaid(document, overrides), where)

    def overridden(self, overrides: Mapping[str, Any]) -> Self:
        """A copy with the values of some dotted keys replaced."""
        return self.parse(_overlaid(self.model_dump(exclude_unset=True), overrides))

    def flat(self) -> dict[str, Any]:
        """All values, by dotted key."""
        return dotted_keys(self.model_dump(mode="json"))

    def given(self) -> dict[str, Any]:
        """The values that were set rather than left to a default, by dotted key."""
        values = dotted_keys(self.model_dump(mode="json", exclude_unset=True))
        return {key: value for key, value in values.items() if value is not None}

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which those of the dotted keys that were open have these values."""
        values = self.flat()
        return self.overridden({k: value for k, value in defaults.items() if values[k] is None})

    def with_absolute_paths(self) -> Self:
        """A copy whose data and teacher are found from any working directory."""
        given = self.given()
        paths = given.keys() & {"data.path", "data.validation"}
        if self.teacher.model and Path(self.teacher.model).expanduser().is_dir():
            paths.add("teacher.model")
        return self.overridden({key: absolute(given[key]) for key in paths})

    @property
    def budget(self) -> TokenBudget:
        """Known once the defaults are filled in."""
        steps, rows, length = self.steps, self.batch.rows, self.batch.length
        if not (steps and rows and length):
            raise LongreachError("the config lacks steps, batch.rows or batch.length")
        return TokenBudget(steps, rows, length)


def load_config(
    path: str | Path | None = None, overrides: Mapping[str, Any] | None = None
) -> TrainConfig:
    """A YAML file's config, or the default one, with the values of some dotted keys replaced."""
    return TrainConfig.read(path, overrides or {})


def is_incidental(key: str) -> bool:
    """Whether a dotted key says how a run is computed, saved or watched, and not what it learns."""
    sections = ("system.", "checkpoint.")
    return key.startswith(sections) or key in ("batch.micro_rows", "tensorboard", "wandb")


def refuse_changes(
    folder: Path,
    saved: TrainConfig,
    given: Mapping[str, Any],
    may_change: Callable[[str], bool],
    remedy: str = "choose another --out",
) -> None:
    """Work that resumes in `folder` keeps its settings, but incidental ones and `may_change`."""
    before = saved.flat()
    for key, value in given.items():
        if value != before.get(key) and not (is_incidental(key) or may_change(key)):
            raise LongreachError(
                f"{folder} was started with {key} {before.get(key)!r:.80}, and cannot resume with "
                f"{value!r:.80}; leave it out, or {remedy}"
            )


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
            inner = {"path": inner} if head == "data" and isinstance(inner, str | list) else inner
            if not isinstance(inner, Mapping):
                raise LongreachError(f"cannot set {key}: {head} is {inner!r}, which has no keys")
            value = _overlaid(inner, {rest: value})
        merged[head] = value
    return merged


def model_spec(config: TrainConfig, tokens: int, initial: ModelSpec | None = None) -> ModelSpec:
    """The run's architecture, for a tokenizer with `tokens` ids."""
    settings = {"depth": config.depth, "objective": config.objective}
    settings = config.model | {key: value for key, value in settings.items() if value is not None}
    if initial and (
        changes := {k: settings.pop(k) for k in Extension.model_fields if k in settings}
    ):
        initial = Extension.parse(changes, lambda at: dotted(("model", *at))).applied(initial)
    spec = initial or config.arch
    if isinstance(spec, ModelSpec):
        if settings.get("objective") == spec.objective:
            del settings["objective"]
        fixed = {"arch": initial and config.arch, "size": config.size} | settings
        if clash := next((key for key, value in fixed.items() if value is not None), None):
            source = "the initial model" if initial else "a whole spec as arch"
            message = f"{source} fixes the architecture, so {clash} cannot be set"
            allowed = f"; of model.*, only {', '.join(Extension.model_fields)} can"
            raise LongreachError(message + (allowed + _CONVERT if initial else ""))
    else:
        name = spec or DEFAULT_ARCH
        spec = architecture(name, config.size, **{"vocab_size": tokens} | settings)
        if spec.output_vocab_size < spec.vocab_size:  # Diffusion's mask takes one more id.
            spec = architecture(name, config.size, **{"vocab_size": tokens + 1} | settings)
    # A published model's mask is its tokenizer's last token.
    if spec.output_vocab_size + bool(spec.mask_id) < tokens:
        raise LongreachError(
            f"a vocabulary of {spec.vocab_size:,} is too small for the tokenizer's {tokens:,} ids"
            + (" and the mask" if spec.output_vocab_size < spec.vocab_size else "")
        )
    return spec


def resolved(
    config: TrainConfig, spec: ModelSpec, device: str, corpus_tokens: int | None = None
) -> TrainConfig:
    """`config` with every open choice made, for a `device` that is cpu or cuda."""
    parameters = spec.parameter_count()
    on_gpu, pretrained = device == "cuda", config.init is not None
    shape = next(shape for most, shape in _GPU_BATCHES.items() if parameters < most)
    rows, length = shape if on_gpu else _CPU_BATCH
    usual_tokens = rows * length
    length = config.batch.length or ceil(length / spec.block_size) * spec.block_size
    rows = config.batch.rows or max(1, usual_tokens // length)
    if length % spec.block_size:
        raise LongreachError(
            f"batch.length is {length}, which is not whole blocks of {spec.block_size} tokens"
        )

    budget = _TOKENS_PER_PARAMETER * parameters if on_gpu else _CPU_TOKENS
    if on_gpu and corpus_tokens:
        budget = min(budget, _EPOCHS * corpus_tokens)
    if not config.lora.rank and config.lora != Lora():
        raise LongreachError("the settings under lora need a lora.rank")
    if not config.teacher.model and config.teacher != Teacher():
        raise LongreachError("the settings under teacher need a teacher.model")
    if config.optimizer.kind != "muon" and config.optimizer.momentum != Optimizer().momentum:
        raise LongreachError("optimizer.momentum is Muon's; AdamW's is the first of its betas")
    frugal = on_gpu and bool(config.lora.rank) and parameters > _FRUGAL_PARAMETERS
    micro_tokens = _MICRO_TOKENS[device] // (2 if frugal else 1)
    steps = config.steps or max(_FEWEST_STEPS, budget // (rows * length))
    micro_rows = config.batch.micro_rows or min(rows, max(1, micro_tokens // length))
    run_tokens = steps * rows * length
    share = _LORA_RATE if config.lora.rank else _FINE_TUNING_RATE if pretrained else 1
    rate = share * default_learning_rate(spec, rows * length)

    chosen: dict[str, Any] = {
        "arch": None if pretrained else DEFAULT_ARCH,
        "objective": spec.objective,
        "steps": steps,
        "batch.rows": rows,
        "batch.length": length,
        "batch.micro_rows": micro_rows,
        "optimizer.learning_rate": float(f"{rate:.3g}"),
        "schedule.warmup": round(min(max(_WARMUP_STEPS / steps, 0.02), 0.3), 3),
        # Validation takes about a tenth of a short run, and far less of a long one.
        "validation.every": min(max(ceil(steps / 5), 20), 1000),
        "validation.tokens": min(max(run_tokens // 32, 2 * length), 1 << 20),
        "validation.final_tokens": max(run_tokens // 4, 8 * length),
        "system.precision": "bf16" if on_gpu else "fp32",
        "system.recompute": frugal,
        "system.compile": on_gpu and 6 * parameters * run_tokens > _COMPILE_FLOPS,
        "system.graphs": on_gpu and 6 * parameters * micro_rows * length < _GRAPH_FLOPS,
    }
    return config.with_defaults(chosen)
