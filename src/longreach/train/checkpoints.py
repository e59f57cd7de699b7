"""Checkpoints, which appear whole or not at all, and load on any number of ranks.

A checkpoint is a folder `step-N` in torch's distributed format, plus `progress.json`.
"""

import os
import shutil
from pathlib import Path
from typing import Literal

import torch
from torch.distributed import checkpoint as dcp

from longreach.checkpoint import write_model
from longreach.data.stored import commit, read_record, write_record
from longreach.errors import LongreachError
from longreach.spec.schema import Record
from longreach.text import Tokenizer
from longreach.train.learner import Learner
from longreach.train.run import Diverged, RunFolder
from longreach.train.world import gathered, local_shard

_PROGRESS = "progress.json"


class Position(Record):
    """How far a run has come. The schedule, the data and all randomness follow from it.

    `metrics_bytes` is the size of metrics.jsonl at that step, and `files` has the checkpoint's own.
    """

    format: Literal["longreach-checkpoint"] = "longreach-checkpoint"
    version: Literal[1] = 1
    step: int = 0
    seconds: float = 0.0
    metrics_bytes: int = 0
    files: dict[str, int] = {}  # noqa: RUF012 (pydantic copies defaults)


def saved(run: RunFolder) -> list[Path]:
    """The run's checkpoints, oldest first."""
    found = [path for path in run.checkpoints.glob("step-*") if path.name[5:].isdecimal()]
    return sorted(found, key=lambda path: int(path.name[5:]))


def save(run: RunFolder, learner: Learner, position: Position, keep: int) -> None:
    world, partial = learner.world, run.checkpoints / ".partial"
    path = run.checkpoints / f"step-{position.step:08}"
    weights = map(local_shard, learner.network.parameters())
    finite = torch.stack([weight.isfinite().all() for weight in weights]).all()
    if world.max([not finite])[0]:
        raise Diverged(f"step {position.step} left weights that are not finite; {kept(run)}")

    def finish() -> None:
        files = {file.name: file.stat().st_size for file in partial.iterdir()}
        write_record(partial / _PROGRESS, position.replace(files=files))
        commit(partial, path)
        for old in saved(run)[:-keep]:
            shutil.rmtree(old.replace(partial))  # Renamed first, so never found half deleted.

    try:
        world.first(lambda: shutil.rmtree(partial, ignore_errors=True))
        dcp.save(learner.tensors(), checkpoint_id=partial, process_group=world.host)
        world.first(finish)
    except (dcp.CheckpointException, OSError, LongreachError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise LongreachError(f"cannot write {path}: {_cause(error)}; {kept(run)}") from None


def latest(run: RunFolder, steps: int) -> tuple[Path | None, Position]:
    """The checkpoint from which a run of `steps` steps goes on, if any, and its position."""
    if not (checkpoints := saved(run)):
        if run.model.exists():
            raise LongreachError(
                f"{run.path} has a model but no checkpoint to resume from; start a new run from "
                "it with --init"
            )
        return None, Position()
    path = checkpoints[-1]
    position = read_record(Position, path / _PROGRESS)
    if position.step > steps:
        raise LongreachError(f"the run is at step {position.step}, past steps={steps}")
    for name, expected in position.files.items():
        found = (path / name).stat().st_size if (path / name).exists() else 0
        if found != expected:
            raise _damaged(path, f"{name} has {found:,} of its {expected:,} bytes")
    return path, position


def load(path: Path, learner: Learner) -> None:
    try:
        dcp.load(learner.tensors(), checkpoint_id=path, process_group=learner.world.host)
    except dcp.CheckpointException as error:
        raise _damaged(path, _cause(error)) from None


def export(run: RunFolder, learner: Learner, tokenizer: Tokenizer) -> None:
    """Bring the run's saved model up to date."""
    weights = {}
    for name, tensor in learner.network.state_dict().items():
        tensor = gathered(tensor)
        if learner.world.rank == 0:
            weights[name] = tensor.cpu()
    try:
        learner.world.first(
            lambda: write_model(run.model, learner.network.spec, weights, tokenizer)
        )
    except LongreachError as error:
        raise LongreachError(f"{error}; {kept(run)}") from None


def kept(run: RunFolder) -> str:
    """The end of a failure's message, which says what can be resumed."""
    checkpoints = saved(run)
    if not checkpoints:
        return "the run has no checkpoint yet"
    return f"{checkpoints[-1]} is whole, and --resume continues from it"


def _damaged(path: Path, cause: str) -> LongreachError:
    return LongreachError(
        f"the checkpoint {path} is damaged: {cause}; delete it to resume from the one before"
    )


def _cause(error: BaseException) -> str:
    """The system's words for a failure, which torch wraps in errors of its own."""
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, OSError) and inner.errno:
            return os.strerror(inner.errno)
        inner = inner.__context__
    return str(error).partition("\n")[0]
