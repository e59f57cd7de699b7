"""One run, from its config to its result: it starts anew, resumes, or continues in a copy."""

import shutil
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING, Any

import torch

from longreach.checkpoint.adapters import address
from longreach.checkpoint.weights import StoredWeights
from longreach.data.stored import new_folder, read_record, write_record
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.network.adapters import first_factors
from longreach.objectives import objective_for
from longreach.source import open_source
from longreach.spec.model import ModelSpec, warn_if_one_way
from longreach.text import Tokenizer
from longreach.train import checkpoints, initial
from longreach.train.config import Diffusion, TrainConfig, model_spec, refuse_changes, resolved
from longreach.train.initial import Pretrained
from longreach.train.learner import Learner, replays
from longreach.train.loop import TrainingLoop, deferred_signals
from longreach.train.optimizers import adapt, freeze
from longreach.train.progress import default_observer
from longreach.train.run import (
    Observer,
    Result,
    RunFolder,
    RunIdentity,
    TrainingRun,
    open_run,
    read_metrics,
)
from longreach.train.sources import (
    Batches,
    has_moved,
    prepare_sources,
    prepared_sources,
    sources_tokenizer,
    training_batches,
)
from longreach.train.teacher import (
    freeze_untaught,
    taught,
    teacher_dtype,
    teacher_spec,
    with_same_teacher,
)
from longreach.train.trackers import require_trackers
from longreach.train.world import World, has_bf16, joined, out_of_memory, require_memory, reseed

if TYPE_CHECKING:
    from longreach.api import Model


def train(
    config: TrainConfig,
    out: str | Path,
    *,
    resume: bool = False,
    origin: str | Path | None = None,
    batches: Batches | None = None,
    observer: Observer | None = None,
    model: "Model | None" = None,
) -> Result:
    """Train the run that `config` describes, in the folder `out`.

    With `resume`, a run already there continues from its last checkpoint, under its saved config
    and the values that `config` sets. With `origin`, a copy of that run does. `batches` takes the
    place of `config.data`, and a `model` in memory that of `config.init`; it has the trained
    weights when the run has finished.

    SIGTERM and Ctrl-C save a checkpoint, and then raise SystemExit or KeyboardInterrupt. However
    the run ends, the process has the settings that it had before.
    """
    config = config if model is None else initial.config_for(model, config)
    folder = RunFolder(out)
    earlier = folder if resume and folder.holds_run else RunFolder(origin) if origin else None
    settings = _reconciled(earlier, config) if earlier else config
    require_trackers(settings)
    if earlier and model is not None:
        _require_same_model(earlier, settings, model)

    with ExitStack() as stack:
        world = stack.enter_context(joined(settings.system))
        if world.device.type == "cuda" and not has_bf16(world.device):
            config = config.with_defaults({"system.precision": "fp32"})
        watcher = Observer() if world.rank else observer or default_observer()

        def claim() -> TrainConfig:
            copying = earlier not in (None, folder)
            if earlier and copying:
                _allow_changes(earlier, config, watcher)
                _copy_run(earlier, folder.path, settings)
            stack.enter_context(folder.claimed(resume or earlier is not None))
            if not folder.holds_run:
                if resume:
                    watcher.note(f"{folder.path} holds no run yet, so this one starts there")
                _create(folder, config, model, world, batches is None, watcher)
            elif not copying:
                _allow_changes(folder, config, watcher)
            return _reconciled(folder, config)

        with world.watchdog.paused():
            run = open_run(folder, world.first(claim))
        if (batches is None) == (run.text is None):
            source = "text" if run.text else "generated examples"
            raise LongreachError(f"{folder.path} was started on {source}, and needs the same")
        try:
            result = _continue(run, world, batches, watcher, stack)
        except torch.OutOfMemoryError:
            raise out_of_memory(run.config, world) from None
        if model is not None:
            with world.watchdog.paused():
                initial.take_weights(model, folder)
        return result


def _continue(
    run: TrainingRun, world: World, batches: Batches | None, observer: Observer, stack: ExitStack
) -> Result:
    """Take the steps that the run still lacks. Signals are held until `stack` closes."""
    folder, config, spec = run.folder, run.config, run.identity.spec
    base: list[StoredWeights | None] = []
    with world.watchdog.paused():
        last, position = world.first(lambda: checkpoints.latest(folder, config.budget.steps))
        if moved := world.first(lambda: _with_moved_base(run)):
            run = run._replace(identity=moved)
        elif position.step == config.steps and folder.result.exists():
            observer.note(f"{folder.path} has finished its {position.step:,} steps")
            return read_record(Result, folder.result)
        fills = last is None or bool(config.lora.rank)
        world.first(lambda: initial.require_same_base(run))
        run = run._replace(identity=world.first(lambda: with_same_teacher(run)))
        world.each(lambda: base.append(initial.base_weights(run) if fills else None))
    world.first(lambda: warn_if_one_way(spec))

    signals = stack.enter_context(deferred_signals())
    diffusion, network = config.diffusion, _network(spec, config, base[0])
    objective = objective_for(spec, run.tokenizer.eos_id, diffusion.form, diffusion.mask_rates)
    freeze_untaught(
        network, teacher_spec(config.teacher, spec, run.tokenizer, objective), config.teacher
    )
    with world.watchdog.paused():
        objective = taught(objective, config, world.device)
    length = config.budget.length
    learner = Learner(network, objective, config.optimizer, config.system, world, length)
    if fills:
        reseed(world.device, config.seed)
        learner.fill(chain(initial.first_weights(spec, base[0]), first_factors(network)))
    if last is not None:
        checkpoints.load(last, learner)
        observer.note(f"resuming from {last}")
    batches = batches or training_batches(run, objective)
    TrainingLoop(run, learner, batches, observer, signals).run(position)
    return world.first(lambda: _finish(run))


def _network(spec: ModelSpec, config: TrainConfig, base: StoredWeights | None) -> Network:
    """The run's network with its adapters, whose weights have no memory yet."""
    network = initial.without_memory(spec)
    if config.lora.rank:
        autocast = config.system.precision == "bf16"
        adapt(network, config.lora, initial.frozen_dtype(config, base), autocast)
    return network


def _with_moved_base(run: TrainingRun) -> RunIdentity | None:
    """The identity of a LoRA run that has been given another place for its base."""
    adapters, init = run.identity.adapters, run.config.init
    if adapters is None or init is None or init == run.folder.read_config().init:
        return None
    return run.identity.replace(adapters=adapters.replace(base=address(open_source(init))))


def _require_same_model(folder: RunFolder, config: TrainConfig, model: "Model") -> None:
    identity = folder.read_identity()
    spec = model_spec(config, model.tokenizer.size, model.spec) if config.init else model.spec
    if (spec, model.tokenizer.fingerprint) != (identity.spec, identity.tokenizer_fingerprint):
        raise LongreachError(f"{folder.path} trains another architecture or tokenizer than model's")


def _finish(run: TrainingRun) -> Result:
    rates = []
    for last in read_metrics(run.folder.metrics):
        rates.append(last["tokens_per_second"])
    if not rates:
        raise LongreachError(f"{run.folder.metrics} has lost its lines")
    result = Result(
        steps=last["step"],
        parameters=run.identity.spec.parameter_count(),
        tokens=last["tokens"],
        seconds=last["seconds"],
        tokens_per_second=median_high(rates),
        loss=last["loss"],
        held_out=last.get("held_out"),
        data_fingerprint=run.identity.data_fingerprint,
        held_out_by_source=last.get("held_out_by_source", {}),
    )
    write_record(run.folder.result, result)
    return result


def run_tokenizer(config: TrainConfig, start: Pretrained | None) -> Tokenizer:
    """The initial model's, or the one named, or that of a prepared corpus, or bytes."""
    return start.tokenizer if start else sources_tokenizer(config.tokenizer, config.data)


def checked_network(
    config: TrainConfig, spec: ModelSpec, tokenizer: Tokenizer
) -> tuple[Network, ModelSpec | None]:
    """The run's network at its smallest and without memory, and its teacher's architecture.

    This refuses a faulty layer, a pattern that matches nothing and a teacher that does not suit.
    """
    own = objective_for(spec, tokenizer.eos_id, config.diffusion.form, config.diffusion.mask_rates)
    teacher = teacher_spec(config.teacher, spec, tokenizer, own)
    network = _network(spec, config.overridden({"system.precision": "bf16"}), None)
    freeze(network, config.optimizer)
    freeze_untaught(network, teacher, config.teacher)
    return network, teacher


def _create(
    folder: RunFolder,
    config: TrainConfig,
    model: "Model | None",
    world: World,
    with_data: bool,
    observer: Observer,
) -> None:
    """Write all that a run needs for its first step. Mistakes show before any text is tokenised."""
    data, device, start = config.data, world.device.type, initial.initial_model(config)
    if model is not None:
        start = Pretrained(model.spec, model.tokenizer, model.stated_context)
        config = config.overridden({"init": str(folder.base.absolute())})
    if start is None and not prepared_sources(data):
        config = config.with_defaults({"tokenizer": "bytes"})
    tokenizer = run_tokenizer(config, start)
    spec = model_spec(config, tokenizer.size, start.spec if start else None)
    planned = resolved(config, spec, device)
    network, teacher = checked_network(planned, spec, tokenizer)
    beside = teacher.parameter_count() * teacher_dtype(planned).itemsize if teacher else 0
    require_memory(network, config, world, beside)
    if config.lora.rank and start is None:
        observer.note("there is no --init, so the adapters learn beside frozen random weights")
    if spec.objective == "ar" and config.diffusion != Diffusion():
        observer.note("the settings under diffusion have no effect on an autoregressive model")
    if config.system.graphs and not replays(planned.system, world):
        observer.note(
            "system.graphs has no effect: it takes one process on a GPU, with Triton, and neither "
            "system.compile nor system.recompute"
        )

    tokens = training = validation = None
    if with_data:
        tokens, training, validation = prepare_sources(
            data, folder, tokenizer, planned.budget.length, observer.preparing
        )
    tokenizer.save(folder.tokenizer)
    folder.write_config(resolved(config, spec, device, tokens).with_absolute_paths())
    identity = RunIdentity(
        spec=spec,
        tokenizer_fingerprint=tokenizer.fingerprint,
        data_fingerprint=training,
        validation_fingerprint=validation,
        adapters=initial.keep_base(folder, planned, Pretrained(spec, tokenizer), model),
        context=start.context_after(spec, planned.budget.length) if start else None,
    )
    write_record(folder.identity, identity)


def _reconciled(folder: RunFolder, config: TrainConfig) -> TrainConfig:
    """The saved config with the values that `config` sets."""
    saved, changes = _changes(folder, config)
    return saved.overridden(changes)


def _changes(folder: RunFolder, config: TrainConfig) -> tuple[TrainConfig, dict[str, Any]]:
    if not folder.holds_run:
        raise LongreachError(f"{folder.path} holds no run to continue")
    saved, given = folder.read_config(), config.with_absolute_paths().given()
    before = saved.flat()
    if given.get("steps", saved.steps) != saved.steps:
        # The warm-up is stored as a share of the steps, and should last as many as before.
        warmup_steps = round((saved.schedule.warmup or 0) * saved.budget.steps)
        given.setdefault("schedule.warmup", float(f"{min(warmup_steps / given['steps'], 1):.6g}"))
    return saved, {key: value for key, value in given.items() if before.get(key) != value}


def _allow_changes(folder: RunFolder, config: TrainConfig, observer: Observer) -> None:
    """Announce what `config` changes, unless the run cannot go on with it."""
    saved, changes = _changes(folder, config)

    def may_change(key: str) -> bool:
        special = {
            # These two decide which weights have what state in a checkpoint.
            "optimizer.kind": False,
            "optimizer.rate_scales": False,
            "optimizer.momentum": saved.optimizer.kind == "muon",
            # A run may be told where its base or teacher has gone, which a checksum then confirms.
            "init": bool(saved.lora.rank),
            "teacher.model": bool(saved.teacher.model),
        }
        usual = key.partition(".")[0] in ("steps", "optimizer", "schedule", "validation")
        return special.get(key, usual) or has_moved(folder, saved, changes, key)

    refuse_changes(folder.path, saved, changes, may_change, "start a new run with --init")
    before = saved.flat()
    for key, value in changes.items():
        observer.note(f"{key} changes from {before[key]} to {value}")


def _copy_run(origin: RunFolder, target: Path, config: TrainConfig) -> None:
    """Copy what `origin` needs to go on under `config`, once that is known to be possible."""
    if open_run(origin, config).text is None:
        raise LongreachError(f"{origin.path} learnt a generated task, which only compare can train")
    last, _ = checkpoints.latest(origin, config.budget.steps)
    # Metrics come after the checkpoint, so they reach its step even if `origin` is still training.
    entries = [last, origin.metrics, origin.identity, origin.config, origin.tokenizer]
    with new_folder(target) as partial:
        for entry in (*entries, origin.corpus, origin.validation, origin.base):
            if entry is not None and entry.exists():
                copy = shutil.copytree if entry.is_dir() else shutil.copy
                copy(entry, partial / entry.relative_to(origin.path))
