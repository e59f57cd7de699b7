"""One run, from its config to its result."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median_high

import torch
from torch import Tensor

from longreach.data.packing import ShuffledRows
from longreach.data.stored import read_record, write_record
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.network.network import build_parts
from longreach.objectives import objective_for
from longreach.spec.model import ModelSpec
from longreach.train import checkpoints
from longreach.train.batches import Batches, corpus_batches
from longreach.train.config import TrainConfig
from longreach.train.folder import RunFolder
from longreach.train.learner import Learner
from longreach.train.loop import Loop
from longreach.train.metrics import check_tensorboard, read_metrics
from longreach.train.process import deferred_signals, own_randomness, reseed
from longreach.train.resources import out_of_memory
from longreach.train.results import Observer, Result
from longreach.train.resuming import copy_run, reconciled
from longreach.train.run import Run, open_run
from longreach.train.starting import Pretrained, create, initial_model
from longreach.train.world import World, joined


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

    SIGTERM and Ctrl-C save a checkpoint, and then raise SystemExit or KeyboardInterrupt.
    """
    check_tensorboard(config)
    folder = RunFolder(out)
    earlier = folder if resume and folder.holds_run else RunFolder(origin) if origin else None
    settings = reconciled(earlier, config, Observer()) if earlier else config
    initial: Pretrained | None = None

    with ExitStack() as stack:
        world = stack.enter_context(joined(settings.system.device))
        watcher = observer if observer and world.rank == 0 else Observer()

        def claim() -> TrainConfig:
            nonlocal initial
            if earlier not in (None, folder):
                copy_run(earlier, folder.path, settings)
            stack.enter_context(folder.claimed(resume or earlier is not None))
            if not folder.holds_run:
                if resume:
                    watcher.note(f"{folder.path} holds no run yet, so this one starts there")
                initial = initial_model(config)
                create(folder, config, initial, world, batches is None, watcher)
            return reconciled(folder, config, watcher)

        run = open_run(folder, world.first(claim))
        if (batches is None) == (run.text is None):
            source = "text" if run.text else "generated examples"
            raise LongreachError(f"{folder.path} was started on {source}, and needs the same")
        last, progress = world.first(lambda: checkpoints.latest(folder, run.config.budget.steps))
        if progress.step == run.config.steps and folder.result.exists():
            watcher.note(f"{folder.path} has finished its {progress.step:,} steps")
            return read_record(Result, folder.result)
        world.first(lambda: _reopen(run))

        stop = stack.enter_context(deferred_signals())
        stack.enter_context(own_randomness(world.device, run.config.system.deterministic))
        try:
            learner = _learner(run, world)
            if last is None:
                reseed(world.device, run.config.seed)
                learner.fill(
                    _first_weights(run.identity.spec, initial or initial_model(run.config))
                )
            else:
                checkpoints.load(last, learner)
                watcher.note(f"resuming from {last}")
            initial = None  # Frees its memory.
            Loop(run, learner, batches or _batches(run, learner), watcher, stop).run(progress)
        except torch.OutOfMemoryError:
            raise out_of_memory(run.config, world) from None
        return world.first(lambda: _finish(run))


def _reopen(run: Run) -> None:
    """Mark the run as unfinished, and delete any model that a killed process was writing."""
    run.folder.write_config(run.config)
    run.folder.result.unlink(missing_ok=True)
    for abandoned in list(run.folder.path.glob("**/.saving-*")):
        shutil.rmtree(abandoned)


def _learner(run: Run, world: World) -> Learner:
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


def _batches(run: Run, learner: Learner) -> Batches:
    assert run.text is not None
    part, seed = run.text.training, run.config.seed
    rows = ShuffledRows(part, run.config.budget.length, seed)
    return corpus_batches(part.corpus, rows, run.tokenizer, learner.objective, seed)


def _finish(run: Run) -> Result:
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
    )
    write_record(run.folder.result, result)
    return result
