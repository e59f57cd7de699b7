"""One run, from its config to its result: it starts anew, resumes, or continues in a copy."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.data.stored import new_folder, read_record, write_record
from longreach.errors import LongreachError
from longreach.interop.loading import load_network
from longreach.network import Network
from longreach.network.network import build_parts
from longreach.objectives import objective_for
from longreach.spec.model import ModelSpec, warn_if_one_way
from longreach.text import Tokenizer
from longreach.train import checkpoints
from longreach.train.config import TrainConfig, model_spec, resolved
from longreach.train.learner import Learner
from longreach.train.loop import TrainingLoop, deferred_signals
from longreach.train.run import (
    Identity,
    Observer,
    Result,
    RunFolder,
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
from longreach.train.world import World, has_bf16, joined, out_of_memory, require_memory, reseed

# A resumed run may change these. The rest fix the model and the order of the data.
_CHANGEABLE = {"steps", "batch.micro_rows", "tensorboard"}
_CHANGEABLE_SECTIONS = {"optimizer", "schedule", "validation", "checkpoint", "system"}


class Pretrained(NamedTuple):
    network: Network
    tokenizer: Tokenizer


def train(
    config: TrainConfig,
    out: str | Path,
    *,
    resume: bool = False,
    origin: str | Path | None = None,
    batches: Batches | None = None,
    observer: Observer | None = None,
) -> Result:
    """Train the run that `config` describes, in the folder `out`.

    With `resume`, a run already there continues from its last checkpoint, under its saved config
    and the values that `config` sets. With `origin`, a copy of that run does. `batches` takes the
    place of `config.data`.

    SIGTERM and Ctrl-C save a checkpoint, and then raise SystemExit or KeyboardInterrupt. However
    the run ends, the process has the settings that it had before.
    """
    if config.tensorboard and find_spec("tensorboard") is None:
        raise LongreachError("tensorboard is not installed; run `pip install 'longreach[track]'`")
    folder = RunFolder(out)
    earlier = folder if resume and folder.holds_run else RunFolder(origin) if origin else None
    settings = _reconciled(earlier, config, Observer()) if earlier else config
    initial: Pretrained | None = None

    with ExitStack() as stack:
        world = stack.enter_context(joined(settings.system))
        if world.device.type == "cuda" and not has_bf16(world.device):
            config = config.with_defaults({"system.precision": "fp32"})
        watcher = observer if observer and world.rank == 0 else Observer()

        def claim() -> TrainConfig:
            nonlocal initial
            if earlier not in (None, folder):
                _copy_run(earlier, folder.path, settings)
            stack.enter_context(folder.claimed(resume or earlier is not None))
            if not folder.holds_run:
                if resume:
                    watcher.note(f"{folder.path} holds no run yet, so this one starts there")
                initial = initial_model(config)
                _create(folder, config, initial, world, batches is None, watcher)
            return _reconciled(folder, config, watcher)

        run = open_run(folder, world.first(claim))
        if (batches is None) == (run.text is None):
            source = "text" if run.text else "generated examples"
            raise LongreachError(f"{folder.path} was started on {source}, and needs the same")
        last, position = world.first(lambda: checkpoints.latest(folder, run.config.budget.steps))
        if position.step == run.config.steps and folder.result.exists():
            watcher.note(f"{folder.path} has finished its {position.step:,} steps")
            return read_record(Result, folder.result)
        world.first(lambda: _reopen(run))
        world.first(lambda: warn_if_one_way(run.identity.spec))

        signals = stack.enter_context(deferred_signals())
        try:
            learner = _learner(run, world)
            if last is None:
                reseed(world.device, run.config.seed)
                initial = initial or initial_model(run.config)
                learner.fill(_first_weights(run.identity.spec, initial))
            else:
                checkpoints.load(last, learner)
                watcher.note(f"resuming from {last}")
            initial = None  # Frees its memory.
            batches = batches or training_batches(run, learner.objective)
            TrainingLoop(run, learner, batches, watcher, signals).run(position)
        except torch.OutOfMemoryError:
            raise out_of_memory(run.config, world) from None
        return world.first(lambda: _finish(run))


def _reopen(run: TrainingRun) -> None:
    """Mark the run as unfinished, and delete any model that a killed process was writing."""
    run.folder.write_config(run.config)
    run.folder.result.unlink(missing_ok=True)
    for abandoned in list(run.folder.path.glob("**/.saving-*")):
        shutil.rmtree(abandoned)


def _learner(run: TrainingRun, world: World) -> Learner:
    """A learner whose weights have no values yet."""
    spec, config, diffusion = run.identity.spec, run.config, run.config.diffusion
    objective = objective_for(spec, run.tokenizer.eos_id, diffusion.form, diffusion.mask_rates)
    with torch.device("meta"):
        network = Network(spec)
    return Learner(network, objective, config.optimizer, config.system, world, config.budget.length)


def _first_weights(spec: ModelSpec, initial: Pretrained | None) -> Iterator[tuple[str, Tensor]]:
    """New weights are drawn on the CPU a module at a time, the same on any device and ranks."""
    if initial is not None:
        yield from initial.network.state_dict().items()
        return
    for path, module in build_parts(spec):
        yield from module.state_dict(prefix=f"{path}.").items()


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


def initial_model(config: TrainConfig) -> Pretrained | None:
    """The model that `config.init` names, if any."""
    if config.init is None:
        return None
    return Pretrained(*load_network(config.init, "cpu", "float32", tokenizer=config.tokenizer))


def run_tokenizer(config: TrainConfig, initial: Pretrained | None) -> Tokenizer:
    """The initial model's, or the one named, or that of a prepared corpus, or bytes."""
    return initial.tokenizer if initial else sources_tokenizer(config.tokenizer, config.data)


def _create(
    folder: RunFolder,
    config: TrainConfig,
    initial: Pretrained | None,
    world: World,
    with_data: bool,
    observer: Observer,
) -> None:
    """Write all that a run needs for its first step. Mistakes show before any text is tokenised."""
    data, device = config.data, world.device.type
    if initial is None and not prepared_sources(data):
        config = config.with_defaults({"tokenizer": "bytes"})
    tokenizer = run_tokenizer(config, initial)
    spec = model_spec(config, tokenizer.size, initial.network.spec if initial else None)
    objective_for(spec, tokenizer.eos_id, config.diffusion.form, config.diffusion.mask_rates)
    require_memory(spec, config, world)
    length = resolved(config, spec, device).budget.length

    tokens = training = validation = None
    if with_data:
        tokens, training, validation = prepare_sources(
            data, folder, tokenizer, length, observer.preparing
        )
    tokenizer.save(folder.tokenizer)
    folder.write_config(resolved(config, spec, device, tokens).with_absolute_paths())
    identity = Identity(
        spec=spec,
        tokenizer_fingerprint=tokenizer.fingerprint,
        data_fingerprint=training,
        validation_fingerprint=validation,
    )
    write_record(folder.identity, identity)


def _reconciled(folder: RunFolder, config: TrainConfig, observer: Observer) -> TrainConfig:
    """The saved config with the values that `config` sets, if the run can change them."""
    if not folder.holds_run:
        raise LongreachError(f"{folder.path} holds no run to continue")
    saved, given = folder.read_config(), config.with_absolute_paths().given()
    before = saved.flat()
    if given.get("steps", saved.steps) != saved.steps:
        # The warm-up is stored as a share of the steps, and should last as many as before.
        warmup_steps = round((saved.schedule.warmup or 0) * saved.budget.steps)
        given.setdefault("schedule.warmup", float(f"{min(warmup_steps / given['steps'], 1):.6g}"))
    changes = {key: value for key, value in given.items() if before.get(key) != value}
    for key, value in changes.items():
        changeable = key in _CHANGEABLE or key.partition(".")[0] in _CHANGEABLE_SECTIONS
        if not (changeable or has_moved(folder, saved, changes, key)):
            raise LongreachError(
                f"{folder.path} was started with {key} {before.get(key)!r:.80}, and cannot resume "
                f"with {value!r:.80}; leave it out, or start a new run with --init"
            )
    for key, value in changes.items():
        observer.note(f"{key} changes from {before[key]} to {value}")
    return saved.overridden(changes)


def _copy_run(origin: RunFolder, target: Path, config: TrainConfig) -> None:
    """Copy what `origin` needs to go on under `config`, once that is known to be possible."""
    if open_run(origin, config).text is None:
        raise LongreachError(f"{origin.path} learnt a generated task, which only compare can train")
    last, _ = checkpoints.latest(origin, config.budget.steps)
    # Metrics come after the checkpoint, so they reach its step even if `origin` is still training.
    entries = [last, origin.metrics, origin.identity, origin.config, origin.tokenizer]
    with new_folder(target) as partial:
        for entry in (*entries, origin.corpus, origin.validation):
            if entry is not None and entry.exists():
                copy = shutil.copytree if entry.is_dir() else shutil.copy
                copy(entry, partial / entry.relative_to(origin.path))
