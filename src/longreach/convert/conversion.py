"""One conversion: its text, its stages, each of which is an ordinary run, and its folder.

conversion.json     format, version, the teacher's checksum, and the layers that were chosen
config.yaml         the settings
written/, corpus/   the tokens of the teacher's text, and of the user's
stages/NAME/        each stage's run, which keeps only its metrics in the end
model/              the student
report.html, report.json

Every part appears whole or not at all, so resuming is doing those that are missing.
"""

import shutil
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, cast

import torch
import yaml
from pydantic import Field

from longreach.api import Model, load
from longreach.bench.timing import release_memory
from longreach.checkpoint import write_model
from longreach.checkpoint.adapters import address, weights_checksum
from longreach.checkpoint.weights import StoredWeights
from longreach.convert.config import ConvertConfig, Stage
from longreach.convert.outline import Outline, outline
from longreach.convert.report import OWN_TEXT, Report, measure_report, write_report
from longreach.convert.students import Students
from longreach.convert.text import Rows, write_text
from longreach.data import Corpus
from longreach.data.mixture import Mixture
from longreach.data.packing import Split, split
from longreach.data.stored import locked, new_folder, read_record, write_atomically, write_record
from longreach.engine import Sampling
from longreach.errors import LongreachError
from longreach.interop.loading import open_model
from longreach.objectives import objective_for
from longreach.spec.schema import Record
from longreach.text import Tokenizer
from longreach.train import Observer, train
from longreach.train.config import refuse_changes
from longreach.train.initial import without_memory
from longreach.train.learner import replays
from longreach.train.run import RunFolder
from longreach.train.sources import open_sources, prepare_sources
from longreach.train.teacher import teacher_dtype
from longreach.train.trackers import require_trackers
from longreach.train.world import World, default_precision, joined, reseed

_CPU = torch.device("cpu")
_IDENTITY = "conversion.json"


class Identity(Record):
    """`chosen` has the settings of the layout that measurement has made into lists of layers."""

    format: Literal["longreach-conversion"] = "longreach-conversion"
    version: Literal[1] = 1
    teacher: str
    teacher_checksum: str
    data_fingerprint: str | None = None
    validation_fingerprint: str | None = None
    chosen: dict[str, tuple[int, ...]] = Field(default_factory=dict)


class ConversionObserver(Observer):
    def outlined(self, config: ConvertConfig, outline: Outline) -> None:
        """Every check has passed, and the work is about to begin."""


def convert(
    config: ConvertConfig,
    out: Path,
    *,
    resume: bool = False,
    observer: ConversionObserver | None = None,
) -> Report:
    """Convert `config.teacher.model` in the folder `out`. With `resume`, continue one there."""
    out, config = out.expanduser(), config.with_absolute_paths()
    if begun := (out / _IDENTITY).exists():
        if not resume:
            raise LongreachError(
                f"{out} already holds a conversion; continue it with --resume, or choose "
                "another --out"
            )
        config = _reconciled(out, config)
    require_trackers(config)
    with ExitStack() as stack:
        world = stack.enter_context(joined(config.system))
        stack.enter_context(world.watchdog.paused())  # Each stage has a watchdog of its own.
        config = config.with_defaults({"system.precision": default_precision(world.device)})
        config = config.resolved(world.device.type)
        watcher = ConversionObserver() if world.rank or observer is None else observer

        if config.teacher.model is None:
            raise LongreachError("name the MODEL to convert")
        teacher, tokenizer = open_model(config.teacher.model)

        def claim() -> None:
            planned = outline(config, teacher, tokenizer, world)
            if not begun:
                _begin(config, out, teacher, tokenizer, watcher)
            stack.enter_context(locked(out / ".conversion.lock", "converting"))
            if begun:
                _require_same_teacher(config, out, teacher)
            watcher.outlined(config, planned)

        world.first(claim)
        conversion = Conversion(config, out, teacher, tokenizer, world, watcher)
        if not world.first(conversion.model.exists):
            conversion.run_stages()
        return world.first(conversion.report)


def _reconciled(out: Path, config: ConvertConfig) -> ConvertConfig:
    saved, given = ConvertConfig.read(out / "config.yaml", {}), config.given()
    # The teacher may have moved, since its checksum identifies it.
    refuse_changes(out, saved, given, lambda key: key.startswith(("teacher.model", "report.")))
    return saved.overridden(given)


def _require_same_teacher(config: ConvertConfig, out: Path, teacher: StoredWeights) -> None:
    identity = read_record(Identity, out / _IDENTITY)
    if weights_checksum(teacher.source) != identity.teacher_checksum:
        raise LongreachError(
            f"{out} was started with other weights than {config.teacher.model} has; name the place "
            f"of those that were at {identity.teacher}"
        )


def _begin(
    config: ConvertConfig,
    out: Path,
    teacher: StoredWeights,
    tokenizer: Tokenizer,
    observer: Observer,
) -> None:
    with new_folder(out) as unfinished:
        trained = tested = None
        if config.has_data:
            _, trained, tested = prepare_sources(
                config.data,
                RunFolder(unfinished),
                tokenizer,
                config.shape[1],
                observer.preparing,
            )
        identity = Identity(
            teacher=address(teacher.source),
            teacher_checksum=weights_checksum(teacher.source),
            data_fingerprint=trained,
            validation_fingerprint=tested,
        )
        settings = config.model_dump(mode="json", exclude_unset=True)
        write_atomically(unfinished / "config.yaml", yaml.safe_dump(settings, sort_keys=False))
        write_record(unfinished / _IDENTITY, identity)


class Conversion:
    """All ranks run the stages. The first alone does what lies between them."""

    def __init__(
        self, config: ConvertConfig, out: Path, teacher: StoredWeights, tokenizer: Tokenizer,
        world: World, observer: Observer,
    ) -> None:  # fmt: skip
        self._config, self._out, self._world, self._observer = config, out, world, observer
        self._source, self._tokenizer = str(config.teacher.model), tokenizer
        self._teacher, self._context = teacher.spec, teacher.context
        self.model, self._stages = out / "model", out / "stages"

    def run_stages(self) -> None:
        world, latest = self._world, self._source
        world.first(self._write_text)
        for stage, steps in self._config.stages(self._teacher).items():
            start, run = self._stages / f"{stage}-start", RunFolder(self._stages / stage)
            world.first(partial(self._start, stage, latest, start))
            if steps and not world.first(run.result.exists):
                self._train(stage, start, run)
            latest = str(run.model if steps else start)
        world.first(lambda: Path(latest).replace(self.model))

    def report(self) -> Report:
        for pattern in ("*-start", "*/checkpoints", "*/model"):
            for spent in list(self._stages.glob(pattern)):
                shutil.rmtree(spent)
        self._observer.note("measuring the student beside its teacher")
        held_out = {name: text.held_out for name, text in self._texts.items()}
        student, teacher = self._on_device(self.model), self._on_device(self._source)
        report = measure_report(student, teacher, self._config, held_out, self._identity().chosen)
        write_report(report, self._out)
        return report

    def _start(self, stage: Stage, latest: str, folder: Path) -> None:
        if folder.exists():
            return
        identity = self._identity()
        students = Students(
            self._config, self._teacher, identity.chosen, self._rows, self._on_device
        )
        reseed(_CPU, self._config.seed)
        spec, weights = getattr(students, f"to_{stage}")(latest)
        write_record(self._out / _IDENTITY, identity.replace(chosen=students.chosen))
        for key in sorted(students.chosen.keys() - identity.chosen):
            self._observer.note(f"measured: model.{key}={list(students.chosen[key])}")
        reseed(_CPU, self._config.seed)  # Weights are drawn as they are written.
        with new_folder(folder) as unfinished:
            layout = without_memory(spec).state_dict()
            write_model(unfinished, spec, layout, self._tokenizer, weights, context=self._context)

    def _train(self, stage: Stage, start: Path, run: RunFolder) -> None:
        student = open_model(start)[0].spec
        settings = self._config.stage(stage, student, self._teacher)
        if self._config.system.graphs is None:  # The run warns of graphs that it cannot use.
            settings = settings.overridden({"system.graphs": replays(settings.system, self._world)})
        if not (resume := self._world.first(run.checkpoints.exists)):
            self._world.first(lambda: shutil.rmtree(run.path, ignore_errors=True))
            settings = settings.overridden({"init": str(start.absolute())})
        length = self._config.shape[1] + objective_for(student).overlap
        batches = partial(self._rows.batch, length)
        self._observer.note(f"stage: {stage}")
        release_memory()
        train(settings, run.path, resume=resume, batches=batches, observer=self._observer)
        release_memory()

    def _identity(self) -> Identity:
        return read_record(Identity, self._out / _IDENTITY)

    def _on_device(self, source: str | Path) -> Model:
        return load(source, self._world.device, teacher_dtype(self._config))

    def _write_text(self) -> None:
        config, folder = self._config, self._out / "written"
        if config.text.tokens and not folder.exists():
            learnt, held_out = config.text.tokens, self._own_held_out
            self._observer.note(
                f"the teacher writes {learnt:,} tokens, and {held_out:,} to hold out"
            )
            settings = Sampling(
                temperature=config.text.temperature, ignore_eos=True, seed=config.seed
            )
            teacher, length = self._on_device(self._source), config.shape[1]
            write_text(
                teacher, folder, learnt + held_out, length, settings, self._observer.preparing
            )

    @property
    def _own_held_out(self) -> int:
        """Apart from `report.tokens`, which may change when a conversion resumes."""
        return max(
            min(cast(int, self._config.text.tokens) // 16, 1 << 16), 4 * self._config.shape[1]
        )

    @cached_property
    def _data(self) -> Mixture | None:
        identity = self._identity()
        fingerprints = identity.data_fingerprint, identity.validation_fingerprint
        return open_sources(self._config.data, RunFolder(self._out), *fingerprints)

    @cached_property
    def _texts(self) -> dict[str, Split]:
        texts = dict(self._data.splits) if self._data else {}
        if self._config.text.tokens:
            written = Corpus(self._out / "written")
            texts[OWN_TEXT] = split(written, self._own_held_out / written.manifest.tokens, False)
        return texts

    @cached_property
    def _rows(self) -> Rows:
        config, own = self._config, self._config.text.share or 0
        shares = [(1 - own) * float(share) for share in self._data.shares] if self._data else []
        parts = [text.training for text in self._texts.values()]
        return Rows(
            parts, shares + [own] * bool(own), self._tokenizer, config.text.recall, config.seed
        )
