"""What to compare, and on which terms."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from longreach.data.stored import read_record
from longreach.errors import LongreachError
from longreach.evals.tasks import Task, task_named
from longreach.ops.placement import resolve_device
from longreach.spec.document import locate, read_document
from longreach.spec.schema import MisplacedError, Record
from longreach.train import TrainConfig
from longreach.train.config import dotted_keys, is_incidental

PLAN = "plan.json"

Match = Literal["parameters", "flops"]


class TaskPlan(Record):
    """A generated task that takes the place of text, and the test that follows training.

    Training examples have between `shortest` and `batch.length` tokens. A `curriculum` puts each
    of its lengths in the place of `batch.length`, for an equal share of the steps; a list of them
    takes turns in its share. `haystack` is a path.
    """

    name: str
    settings: dict[str, Any] = Field(default_factory=dict)
    haystack: str | None = None
    shortest: PositiveInt | None = None
    curriculum: tuple[int | tuple[int, ...], ...] = ()
    lengths: tuple[PositiveInt, ...] = ()
    depths: tuple[float, ...] = ()
    samples: PositiveInt = 100

    @field_validator("curriculum", mode="before")
    @classmethod
    def _lengths(cls, stages: Any) -> Any:
        for stage in stages if isinstance(stages, list | tuple) else ():
            lengths = stage if stage and isinstance(stage, list | tuple) else [stage]
            if not all(type(length) is int and length > 0 for length in lengths):
                raise LongreachError(f"a stage is a positive length or a list of them, not {stage}")
        return stages

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.task().has_haystack and self.haystack is not None:
            raise MisplacedError(["haystack"], f"{self.name} has no haystack")
        return self

    def task(self) -> Task:
        return task_named(self.name, self.settings)

    def terms(self) -> dict[str, Any]:
        """As a trial records them. Equal tasks have equal terms, whichever release ran them."""
        return self.model_dump(exclude=set() if self.curriculum else {"curriculum"})


class Plan(Record):
    """Every arm is trained at every size under every seed.

    `train` has the run config's keys that all share, and an arm has its own. An arm is the
    architecture of its name, unless either gives `arch` or `init`. An arm's search adds up to
    `widen` rates to `learning_rates`, until its best has a worse one on either side.
    """

    format: Literal["longreach-plan"] = "longreach-plan"
    version: Literal[1, 2] = 2
    title: str = "Comparison"
    train: dict[str, Any] = Field(default_factory=dict)
    arms: dict[str, dict[str, Any] | None] = Field(min_length=1)
    sizes: tuple[str | int, ...] = ()
    tokens_per_parameter: PositiveFloat | None = None
    match: Match = "parameters"
    seeds: int = Field(3, ge=1, le=1000)
    learning_rates: tuple[PositiveFloat, ...] = ()
    widen: int = Field(4, ge=0, le=20)
    search_seeds: int = Field(1, ge=1, le=1000)
    task: TaskPlan | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, data: Any) -> Any:
        """Its searches never widened."""
        old = isinstance(data, dict) and data.get("version") == 1
        return {"widen": 0, **data, "version": 2} if old else data

    @field_validator("arms", mode="before")
    @classmethod
    def _names_alone(cls, arms: Any) -> Any:
        listed = isinstance(arms, list) and all(isinstance(name, str) for name in arms)
        if listed and len(set(arms)) < len(arms):
            raise LongreachError("an entry is given twice")
        return dict.fromkeys(arms) if listed else arms

    @field_validator("sizes", "learning_rates", mode="before")
    @classmethod
    def _one_alone(cls, entries: Any) -> Any:
        return [entries] if isinstance(entries, str | int | float) else entries

    @field_validator("task", mode="before")
    @classmethod
    def _name_alone(cls, task: Any) -> Any:
        return {"name": task} if isinstance(task, str) else task

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("sizes", "learning_rates"):
            if len(set(getattr(self, name))) < len(getattr(self, name)):
                raise MisplacedError([name], "an entry is given twice")
        _check_settings(["train"], self.train)
        decided_by = {
            "seed": "seeds",
            "size": self.sizes and "sizes",
            "steps": self.tokens_per_parameter and "tokens_per_parameter",
            "optimizer.learning_rate": self.learning_rates and "learning_rates",
            "data.path": self.task and "task (its haystack takes text)",
        }
        for arm, own in self.arms.items():
            _check_settings(["arms", arm], own or {})
            for key in self.config(arm).given():
                if owner := decided_by.get(key):
                    raise LongreachError(f"{key} cannot be set: the plan's {owner} decides it")
        return self

    def config(self, arm: str) -> TrainConfig:
        """What the plan says of an arm's runs, whatever their size and seed."""
        given = dotted_keys(self.train) | dotted_keys(self.arms[arm] or {})
        return TrainConfig().overridden(({} if "init" in given else {"arch": arm}) | given)

    @property
    def device(self) -> str:
        """The first arm's kind of device, which decides the defaults."""
        return resolve_device(self.config(next(iter(self.arms))).system.device).type

    def changed(self, changes: Mapping[str, Any], train: Mapping[str, Any]) -> "Plan":
        """A copy with new values for some of its keys, and for some of those of `train`."""
        return self.replace(**changes, train=dotted_keys(self.train) | dotted_keys(train))

    def check_continues(self, saved: "Plan", out: Path) -> None:
        """A comparison may gain seeds, arms, sizes and a wider search, and nothing else."""

        def terms(plan: Plan) -> dict[str, object]:
            """What `plan` says of the seeds, arms and sizes that the saved one has."""
            found = plan.model_dump(exclude={"version", "title", "train", "arms"})
            found["sizes"] = plan.sizes[: len(saved.sizes) or None]
            found["seeds"] = min(plan.seeds, saved.seeds)
            found["widen"] = min(plan.widen, saved.widen)
            for arm in saved.arms:
                found[f"the arm {arm}"] = "present" if arm in plan.arms else "missing"
                given = plan.config(arm).given() if arm in plan.arms else {}
                found |= {f"{k} of {arm}": v for k, v in given.items() if not is_incidental(k)}
            return found

        before, after = terms(saved), terms(self)
        for key in before | after:
            if before.get(key) != after.get(key):
                raise LongreachError(
                    f"{out} holds another comparison: {key} was {before.get(key)} and is now "
                    f"{after.get(key)}; choose another --out, or continue that one with --resume"
                )


def load_plan(path: Path | None, changes: Mapping[str, Any], train: Mapping[str, Any]) -> Plan:
    """The plan in a YAML file, if any, changed as by `Plan.changed`."""
    if path is None:
        return Plan.parse({**changes, "train": dotted_keys(train)})
    document = read_document(path)
    return Plan.parse(document, partial(locate, path, document)).changed(changes, train)


def saved_plan(out: Path) -> Plan:
    if not (out / PLAN).is_file():
        raise LongreachError(f"{out} holds no comparison to resume")
    return read_record(Plan, out / PLAN)


def _check_settings(place: list[str], settings: Mapping[str, Any]) -> None:
    try:
        TrainConfig().overridden(dotted_keys(settings))
    except LongreachError as error:
        raise MisplacedError(place, error) from None
