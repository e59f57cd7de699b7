"""A conversion's settings: those of `train`, with a target, stages, text and a report."""

from math import ceil
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longreach.convert.layouts import LAYOUTS, Hybrid, Layout
from longreach.errors import LongreachError
from longreach.objectives.distillation import new_mixers
from longreach.spec.model import ModelSpec
from longreach.spec.schema import MisplacedError, Record, dotted
from longreach.train.config import Fraction, TrainConfig

Stage = Literal["align", "distil", "denoise"]

NOT_FOR_CONVERSION = {
    **dict.fromkeys(["arch", "size", "depth", "init", "tokenizer"], "the teacher fixes it"),
    "lora": "new mixers must learn whole",
    "validation": "the report scores held-out text",
    "teacher.match": "each stage has its own",
    "data.loss_on": "the teacher's prediction is learnt at every token",
    "diffusion.form": "an autoregressive teacher needs all-blocks",
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cuda": {
        "steps": 1500,
        "batch.rows": 8,
        "batch.length": 2048,
        "report.tokens": 65_536,
        "report.passkey_lengths": (512, 2048, 8192),
        "report.passkeys": 40,
        "report.context": 32_768,
    },
    "cpu": {
        "steps": 200,
        "batch.rows": 1,
        "batch.length": 512,
        "report.tokens": 2048,
        "report.passkey_lengths": (512,),
        "report.passkeys": 5,
        "report.context": 2048,
    },
}
_PASSES_OVER_WRITTEN_TEXT, _FEWEST_WRITTEN_ROWS = 6, 8
_TUNED_WIDTH = 576  # Rates fall in proportion to a greater width.
_OLD_WEIGHTS = 0.4  # Their share of the new mixers' rate.
_WARMUP_STEPS = 20
_GRAPHED_PARAMETERS = 1e9


class Align(Record):
    """The first stage of a hybrid or a SambaY takes this `share` of the steps."""

    share: Fraction = 0.15
    learning_rate: PositiveFloat | None = None


class Text(Record):
    """The teacher writes `tokens`, which fill a `share` of the rows; `data` fills the rest.

    A share of all rows, `recall`, has facts and passages planted twice.
    """

    tokens: PositiveInt | None = None
    temperature: float = Field(0.8, gt=0, le=2)
    share: Fraction | None = None
    recall: Fraction = 0.375


class Reporting(Record):
    """Held-out `tokens` of each text, `passkeys` at each length, and the `context` for speed."""

    tokens: PositiveInt | None = None
    passkey_lengths: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    passkeys: PositiveInt | None = None
    context: PositiveInt | None = None


class ConvertConfig(TrainConfig):
    """`steps` counts all stages. `model` holds the settings of the target's layout."""

    to: Literal["hybrid", "sambay", "doge"] | None = None
    steps: NonNegativeInt | None = None
    align: Align = Align()
    text: Text = Text()
    report: Reporting = Reporting()

    @model_validator(mode="after")
    def _no_idle_setting(self) -> Self:
        idle = dict(NOT_FOR_CONVERSION)
        if (self.to and not isinstance(self.layout, Hybrid)) or (not self.to and self.objective):
            idle["align"] = "only a hybrid or a SambaY is aligned"
        if self.objective != "diffusion":
            idle |= dict.fromkeys(
                ["diffusion", "model.block_size"], "it needs --objective diffusion"
            )
        if self.text.share == 0:
            idle |= dict.fromkeys(["text.tokens", "text.temperature"], "text.share is 0")
        for key in self.given():
            if reason := idle.get(key) or idle.get(key.partition(".")[0]):
                raise MisplacedError(key.split("."), f"does not apply to this conversion: {reason}")
        return self

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.to].parse(self.model, lambda place: dotted(("model", *place[:1])))

    @property
    def has_data(self) -> bool:
        return "path" in self.data.model_fields_set

    def resolved(self, device: str) -> Self:
        """With the choices made that all stages share, for a `device` that is cpu or cuda."""
        if not (self.to or self.objective == "diffusion"):
            raise LongreachError("choose --to hybrid, sambay or doge, or --objective diffusion")
        if not self.has_data and (self.data.model_fields_set or self.text.share not in (None, 1)):
            raise LongreachError("text.share and the settings under data need --data")
        if self.has_data and self.text.share == 1:
            raise LongreachError("text.share is 1, which leaves no rows for --data")
        config = self.with_defaults(_DEFAULTS[device])
        config = config.with_defaults({"text.share": 0.5 if self.has_data else 1.0})
        rows, length = config.shape
        if self.objective == "diffusion" and length % (size := self.layout.block_size):
            raise LongreachError(f"batch.length is {length}, which is not whole blocks of {size}")
        written_rows = (config.text.share or 0) * (config.steps or 0) * rows
        tokens = length * max(ceil(written_rows / _PASSES_OVER_WRITTEN_TEXT), _FEWEST_WRITTEN_ROWS)
        return config.with_defaults({"text.tokens": tokens} if config.text.share else {})

    @property
    def shape(self) -> tuple[int, int]:
        """The rows of a step, and their length."""
        assert self.batch.rows and self.batch.length
        return self.batch.rows, self.batch.length

    def stages(self, teacher: ModelSpec) -> dict[Stage, int]:
        """The steps of each. With no steps, a stage still makes its first weights."""
        layout, steps, stages = self.layout, self.steps or 0, dict[Stage, int]()
        if isinstance(layout, Hybrid) and layout.mixers(teacher):
            stages["align"] = round(self.align.share * steps)
        left = steps - sum(stages.values())
        if self.to:
            stages["distil"] = left // 3 if self.objective == "diffusion" else left
        if self.objective == "diffusion":
            stages["denoise"] = steps - sum(stages.values())
        return stages

    def stage(self, stage: Stage, student: ModelSpec, teacher: ModelSpec) -> TrainConfig:
        """The run of one stage. What the user set wins over the recipe."""
        steps, aligning = self.stages(teacher)[stage], stage == "align"
        peak = {"align": 2e-3, "distil": self.layout.learning_rate}.get(stage, Layout.learning_rate)
        peak *= min(1, _TUNED_WIDTH / student.width)
        rate = self.align.learning_rate if aligning else self.optimizer.learning_rate
        scales: dict[str, float] = {}
        if stage == "distil" and isinstance(self.layout, Hybrid):
            new = (f"blocks.{index}.mixer.*" for index in new_mixers(student, teacher))
            scales = {"*": _OLD_WEIGHTS} | dict.fromkeys(new, 1.0)
        frozen = ["embedding.*", *["head.*"] * (not student.tie_embeddings)]
        if self.to == "doge" and new_mixers(student, teacher):
            # Gates choose keys by rank, which has no gradient. They keep their fit.
            frozen += ["*.mixer.A", "*.mixer.dt_proj.*"]
        recipe = {
            "optimizer.weight_decay": 0.0,
            "schedule.warmup": min(_WARMUP_STEPS / max(steps, 1), 0.3),
            "schedule.decay": 0.5,
            "system.graphs": student.parameter_count() < _GRAPHED_PARAMETERS,
            "system.recompute": student.parameter_count() >= _GRAPHED_PARAMETERS,
            "system.compile": False,
        }
        own = {
            "model",
            "objective",
            "data",
            *ConvertConfig.model_fields.keys() - TrainConfig.model_fields,
        }
        given = {k: value for k, value in self.given().items() if k.partition(".")[0] not in own}
        fixed = {
            "steps": max(steps, 1),
            "optimizer.learning_rate": rate or peak,
            "optimizer.rate_scales": scales | dict.fromkeys(frozen, 0) | self.optimizer.rate_scales,
            "teacher.match": "mixers" if aligning else "logits",
            "teacher.share": 1.0 if aligning else self.teacher.share,
        }
        return TrainConfig().overridden(recipe | given | fixed)
