"""Checkpoints, which appear whole or not at all, and load on any number of ranks.

A checkpoint is a folder `step-N` in torch's distributed format, plus `progress.json` with
the checksum of every file and of itself.
"""

import hashlib
import os
import pickle
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp

from longreach.checkpoint.folder import checksum, write_model
from longreach.data.stored import commit, read_record, write_record
from longreach.errors import LongreachError
from longreach.spec.schema import Record
from longreach.train.learner import Learner
from longreach.train.run import Diverged, RunFolder, TrainingRun
from longreach.train.world import gathered, local_shard

_PROGRESS, _INDEX = "progress.json", ".metadata"
# All that an index of tensors is made of. An entry of bytes is left out, since torch unpickles it.
_INDEX_PARTS = {
    "torch": {
        "Size",
        "float32",
        "float64",
        "bfloat16",
        "float16",
        "int64",
        "int32",
        "uint8",
        "bool",
    },
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata"),
        *("TensorStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


class Position(Record):
    """How far a run has come. The schedule, the data and all randomness follow from it.

    `metrics_bytes` is the size of metrics.jsonl at that step, and `files` has the checkpoint's own.
    Version 1 has no checksums.
    """

    format: Literal["longreach-checkpoint"] = "longreach-checkpoint"
    version: Literal[1, 2] = 2
    step: int = 0
    seconds: float = 0.0
    metrics_bytes: int = 0
    files: dict[str, int] = {}  # noqa: RUF012 (pydantic copies defaults)
    checksums: dict[str, str] = {}  # noqa: RUF012

    def sealed(self) -> "Position":
        """With a checksum of everything else in it."""
        others = {name: value for name, value in self.checksums.items() if name != _PROGRESS}
        text = self.replace(checksums=others).model_dump_json()
        own = hashlib.sha256(text.encode()).hexdigest()
        return self.replace(checksums=others | {_PROGRESS: own})


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # The folder's first place, which nothing reads.
            return lambda *parts: None
        if name not in _INDEX_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's own would run whatever its index, a pickle, says. Tensors it reads safely."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        try:
            with Path(self.path, _INDEX).open("rb") as file:
                return _IndexUnpickler(file).load()
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise _damaged(Path(self.path), f"{_INDEX} is no index of tensors: {error}") from None


def saved(run: RunFolder) -> list[Path]:
    """The run's checkpoints, oldest first."""
    found = [path for path in run.checkpoints.glob("step-*") if path.name[5:].isdecimal()]
    return sorted(found, key=lambda path: int(path.name[5:]))


def save(run: RunFolder, learner: Learner, position: Position, keep: int) -> None:
    world, partial = learner.world, run.checkpoints / ".partial"
    path = run.checkpoints / f"step-{position.step:08}"
    weights = map(local_shard, learner.weights().values())
    finite = torch.stack([weight.isfinite().all() for weight in weights]).all()
    if world.max([not finite])[0]:
        raise Diverged(f"step {position.step} left weights that are not finite; {kept(run)}")

    def own_checksums() -> dict[str, str]:
        """Each rank reads back what it wrote, which its machine still has in memory."""
        files = [*partial.glob(f"__{world.rank}_*"), *[partial / _INDEX] * (world.rank == 0)]
        return {file.name: checksum(file) for file in files}

    def finish() -> None:
        files = {name: (partial / name).stat().st_size for name in sums}
        write_record(partial / _PROGRESS, position.replace(files=files, checksums=sums).sealed())
        commit(partial, path)
        for old in saved(run)[:-keep]:
            shutil.rmtree(old.replace(partial))  # Renamed first, so never found half deleted.

    try:
        world.first(lambda: shutil.rmtree(partial, ignore_errors=True))
        dcp.save(learner.tensors(), checkpoint_id=partial, process_group=world.host)
        sums = {name: value for own in world.each(own_checksums) for name, value in own.items()}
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
    if position.version > 1 and position != position.sealed():
        raise _damaged(path, f"{_PROGRESS} does not match its checksum")
    if position.step > steps:
        raise LongreachError(f"the run is at step {position.step}, past steps={steps}")
    for name, expected in position.files.items():
        found = (path / name).stat().st_size if (path / name).exists() else 0
        if found != expected:
            raise _damaged(path, f"{name} has {found:,} of its {expected:,} bytes")
    if names := [name for name in position.files if name in position.checksums]:
        with ThreadPoolExecutor(8) as pool:
            for name, digest in zip(
                names, pool.map(checksum, map(path.joinpath, names)), strict=True
            ):
                if digest != position.checksums[name]:
                    raise _damaged(path, f"{name} does not match its checksum")
    _Reader(path).read_metadata()
    return path, position


def load(path: Path, learner: Learner) -> None:
    try:
        dcp.load(learner.tensors(), storage_reader=_Reader(path), process_group=learner.world.host)
    except dcp.CheckpointException as error:
        raise _damaged(path, _cause(error)) from None


def export(run: TrainingRun, learner: Learner) -> None:
    """Bring the run's saved model up to date. Ranks gather one tensor at a time."""
    world, weights, identity = learner.world, learner.weights(), run.identity

    def gather() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights.items():
            yield name, gathered(tensor)
            world.watchdog.feed()

    def write() -> None:
        values = gather()
        try:
            if world.rank == 0:
                write_model(
                    run.folder.model, identity.spec, weights, run.tokenizer, values,
                    identity.adapters, context=identity.context,
                )  # fmt: skip
        finally:
            deque(values, maxlen=0)  # Every rank joins every gather, even once writing has failed.

    try:
        world.each(write)
    except LongreachError as error:
        raise LongreachError(f"{error}; {kept(run.folder)}") from None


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
