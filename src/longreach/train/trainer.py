"""One run, from its config to its result."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median_high

import torch
from torch import Tensor

from longreach.data.packing import ShuffledRows
from longreach.data.stored import read_record
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.network.network import build_parts
from longreach.objectives import Objective, objective_for
from longreach.spec.model import ModelSpec
from longreach.train import checkpoints, setup
from longreach.train.batches import Batches, corpus_batches
from longreach.train.checkpoints import Progress
from longreach.train.config import TrainConfig
from longreach.train.folder import RunFolder, write_record
from longreach.train.learner import Learner
from longreach.train.loop import Loop
from longreach.train.metrics import check_tensorboard, read_metrics
from longreach.train.process import deferred_signals, own_randomness, reseed
from longreach.train.results import Observer, Result
from longreach.train.setup import Initial, Run
from longreach.train.world import World, joined


def train(
    config: TrainConfig,
    out: str | Path,
    *,
    resume: bool = False,
    initial: Initial | None = None,
    load: Callable[[TrainConfig], Initial] | None = None,
    batches: Batches | None = None,
    objective: Objective | None = None,
    observer: Observer | None = None,
) -> Result:
    """Train the run that `config` describes, in the folder `out`.

    With `resume`, a run already there continues from its last checkpoint, under its saved config
    and the values that `config` sets. A run starts from a copy of `initial`, or of the model that
    `load` finds for `config.init`, or from new weights. `batches` takes the place of
    `config.data`, and `objective` that of the spec's own.

    SIGTERM and Ctrl-C save a checkpoint, and then raise SystemExit or KeyboardInterrupt.
    """
    folder = RunFolder(Path(out).expanduser())
    check_tensorboard(config)

    def start(settings: TrainConfig) -> Initial | None:
        nonlocal initial
        if initial is None and settings.init is not None:
            if load is None:
                raise LongreachError(
                    f"pass the network and tokenizer of {settings.init} as initial"
                )
            initial = load(settings)
        return initial

    with ExitStack() as stack:
        device = config.system.device
        if resume and folder.identity.exists():
            device = setup.reconciled(folder, config, Observer()).system.device
        world = stack.enter_context(joined(device))
        watcher = observer if observer and world.rank == 0 else Observer()
        with_data = batches is None

        def settle() -> TrainConfig:
            stack.enter_context(folder.claimed(resume))
            if not folder.identity.exists():
                if resume:
                    watcher.note(f"{folder.path} holds no run yet, so this one starts there")
                setup.create(folder, config, start(config), world, with_data, watcher)
            return setup.reconciled(folder, config, watcher)

        run = setup.opened(folder, world.first(settle), with_data)
        last, progress = world.first(lambda: _position(run))
        if progress.step == run.config.steps and folder.result.exists():
            watcher.note(f"{folder.path} has finished its {progress.step:,} steps")
            return read_record(Result, folder.result)
        world.first(lambda: _reopen(run))

        request = stack.enter_context(deferred_signals())
        stack.enter_context(own_randomness(world.device, run.config.system.deterministic))
        try:
            learner = _learner(run, objective, world)
            if last is not None:
                checkpoints.load(last, learner)
                watcher.note(f"resuming from {last}")
            else:
                reseed(world.device, run.config.seed)
                learner.fill(_first_weights(run.identity.spec, start(run.config)))
            initial = None
            Loop(run, learner, batches or _batches(run, learner), watcher, request).go(progress)
        except torch.OutOfMemoryError:
            raise _out_of_memory(run.config, world) from None
        return world.first(lambda: _finish(run))


def _position(run: Run) -> tuple[Path | None, Progress]:
    saved = checkpoints.saved(run.folder)
    if not saved:
        if run.folder.model.exists():
            raise LongreachError(
                f"{run.folder.path} has a model but no checkpoint to resume from; start a new run "
                "from it with --init"
            )
        return None, Progress()
    progress = checkpoints.read_progress(saved[-1])
    if progress.step > (run.config.steps or 0):
        raise LongreachError(f"the run is at step {progress.step}, past steps={run.config.steps}")
    return saved[-1], progress


def _reopen(run: Run) -> None:
    run.folder.write_config(run.config)
    run.folder.result.unlink(missing_ok=True)
    for abandoned in list(run.folder.path.glob("**/.saving-*")):
        shutil.rmtree(abandoned)


def _learner(run: Run, objective: Objective | None, world: World) -> Learner:
    spec, config = run.identity.spec, run.config
    objective = objective or objective_for(
        spec, run.tokenizer.eos_id, config.diffusion.form, config.diffusion.mask_rates
    )
    with torch.device("meta"):
        network = Network(spec)
    return Learner(
        network, objective, config.optimizer, config.system, world, config.batch.length or 0
    )


def _first_weights(spec: ModelSpec, initial: Initial | None) -> Iterator[tuple[str, Tensor]]:
    """New weights are drawn on the CPU a module at a time, the same on any device and ranks."""
    if initial is not None:
        yield from initial[0].state_dict().items()
        return
    for path, module in build_parts(spec):
        yield from module.state_dict(prefix=f"{path}.").items()


def _batches(run: Run, learner: Learner) -> Batches:
    assert run.text is not None and run.config.batch.length is not None
    part, seed = run.text.training, run.config.seed
    rows = ShuffledRows(part, run.config.batch.length, seed)
    return corpus_batches(part.corpus, rows, run.tokenizer, learner.objective, seed)


def _out_of_memory(config: TrainConfig, world: World) -> LongreachError:
    free, total = torch.cuda.mem_get_info(world.device)
    held = torch.cuda.memory_reserved(world.device)
    rows = config.batch.micro_rows or 1
    remedies = {
        f"batch.micro_rows below {rows}": rows > 1,
        "system.recompute=true": not config.system.recompute,
        "system.parallel=fsdp on more GPUs": True,
    }
    return LongreachError(
        f"out of GPU memory: of {total / 1e9:.1f} GB this run holds {held / 1e9:.1f}, and others "
        f"{(total - free - held) / 1e9:.1f}; resume with "
        + ", or ".join(remedy for remedy, applies in remedies.items() if applies)
    )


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
