"""What a run keeps in its folder, and what it tells its caller.

run.json         format, version, architecture and fingerprints; its presence makes a run
config.yaml      the resolved config
metrics.jsonl    one line a step
checkpoints/     what a resumed run needs
model/           the latest weights, as a saved model
result.json      the figures of a finished run
first-weights/   a model that was in memory, or the random base of a LoRA run
tokenizer/, corpus/, validation/    the tokenizer, and the tokens of raw data
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import yaml
from pydantic import Field

from longreach.checkpoint.adapters import AdapterManifest
from longreach.data.mixture import Mixture
from longreach.data.stored import locked, read_record, write_atomically, write_record
from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record
from longreach.text import Tokenizer, load_tokenizer
from longreach.train.config import TrainConfig, load_config
from longreach.train.sources import open_sources
from longreach.train.validation import HeldOut

_MOST_POINTS = 100


class Diverged(LongreachError):
    """Training stopped at a loss or gradient that is not finite."""


class Result(Record):
    """A finished run.

    `seconds` counts its steps, with any compilation but without validation and saving.
    `tokens_per_second` is that of the median step.
    """

    steps: int
    parameters: int
    tokens: int
    seconds: float
    tokens_per_second: float
    loss: float
    held_out: HeldOut | None
    data_fingerprint: str | None
    held_out_by_source: dict[str, HeldOut] = Field(default_factory=dict)


class Observer:
    """Receives a run's progress, on the first rank. Override the methods that you need."""

    def note(self, text: str) -> None:
        """A line for a person who watches the run."""

    def preparing(self, tokens: int) -> None:
        """`tokens` tokens of raw data have been prepared so far."""

    def started(self, config: TrainConfig, step: int) -> None:
        """Training goes on after `step` finished steps, with the resolved `config`."""

    def stepped(self, metrics: dict[str, Any]) -> None:
        """A step has ended with this line of metrics.jsonl."""


class RunIdentity(Record):
    """What a run keeps from its first step to its last.

    Version 3 adds the `context` that its model states, and the checksum of its teacher.
    """

    format: Literal["longreach-run"] = "longreach-run"
    version: Literal[1, 2, 3] = 3
    spec: ModelSpec
    tokenizer_fingerprint: str
    data_fingerprint: str | None = None
    validation_fingerprint: str | None = None
    adapters: AdapterManifest | None = None
    context: int | None = None
    teacher_checksum: str | None = None


class RunFolder:
    """The paths of a run's entries."""

    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path).expanduser()
        self.identity = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.wandb = path / "wandb"
        self.base = path / "first-weights"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.result = path / "result.json"
        self.plot = path / "loss.png"
        self.tokenizer = path / "tokenizer"
        self.corpus = path / "corpus"
        self.validation = path / "validation"
        self._lock = path / ".run.lock"

    @property
    def holds_run(self) -> bool:
        return self.identity.exists()

    @property
    def has_trained(self) -> bool:
        """Whether a step has finished here. Until one has, the run holds nothing worth keeping."""
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return logged or self.checkpoints.exists() or self.model.exists()

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Be the one process that writes this run. A start that fails leaves nothing behind.

        Without `resume`, a run that failed before its first step ended is replaced.
        """
        self._refuse_foreign_files()
        with locked(self._lock, "training"):
            if self.holds_run and not resume:
                if self.has_trained:
                    raise LongreachError(
                        f"{self.path} already holds a run; continue it with --resume, or choose "
                        "another --out"
                    )
                self.metrics.unlink(missing_ok=True)
                self.identity.unlink()
            self._clear_unfinished_start()
            try:
                yield
            finally:
                self._clear_unfinished_start()

    def read_identity(self) -> RunIdentity:
        return read_record(RunIdentity, self.identity)

    def read_config(self) -> TrainConfig:
        return load_config(self.config)

    def write_config(self, config: TrainConfig) -> None:
        write_atomically(
            self.config, yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
        )

    def _refuse_foreign_files(self) -> None:
        if self.holds_run:
            return
        entries = [self.metrics, self.result, self.checkpoints, self.model, self.plot]
        entries += [self.path / "config.json", self.path / "corpus.json"]
        if not self._lock.exists():  # Beside a lock, these are left from a start that was killed.
            entries += [self.config, self.corpus, self.validation, self.tokenizer, self.base]
        for entry in entries:
            if entry.exists():
                raise LongreachError(
                    f"{self.path} already holds {entry.name} and is not a run; choose another --out"
                )

    def _clear_unfinished_start(self) -> None:
        if self.holds_run:
            return
        self.config.unlink(missing_ok=True)
        for folder in (self.corpus, self.validation, self.tokenizer, self.base):
            for entry in (folder, *self.path.glob(f".{folder.name}.*")):
                shutil.rmtree(entry, ignore_errors=True)


class TrainingRun(NamedTuple):
    """`text` is None if the run learns from batches that its caller makes."""

    folder: RunFolder
    config: TrainConfig
    identity: RunIdentity
    tokenizer: Tokenizer
    text: Mixture | None

    def reopen(self) -> None:
        """Mark the run as unfinished, and delete any model that a killed process was writing."""
        identity = self.identity.replace(tokenizer_fingerprint=self.tokenizer.fingerprint)
        write_record(self.folder.identity, identity.replace(version=3))
        self.folder.write_config(self.config)
        self.folder.result.unlink(missing_ok=True)
        for abandoned in list(self.folder.path.glob("**/.saving-*")):
            shutil.rmtree(abandoned)


def open_run(folder: RunFolder, config: TrainConfig | None = None) -> TrainingRun:
    """The run in `folder`, under `config` or else its saved one."""
    identity, config = folder.read_identity(), config or folder.read_config()
    fingerprints = identity.data_fingerprint, identity.validation_fingerprint
    text = open_sources(config.data, folder, *fingerprints)
    tokenizer = load_tokenizer(folder.tokenizer)
    if identity.version > 1 and tokenizer.fingerprint != identity.tokenizer_fingerprint:
        raise LongreachError(
            f"{folder.tokenizer} is damaged or was edited: it does not match the fingerprint in "
            f"{folder.identity.name}; restore its files, of which {folder.model} has copies"
        )
    return TrainingRun(folder, config, identity, tokenizer, text)


class MetricsLog:
    """Appends to metrics.jsonl, after cutting off the steps that a killed run never saved."""

    def __init__(self, run: RunFolder, size: int) -> None:
        self._path = run.metrics
        self._file = run.metrics.open("ab", buffering=0)
        self._file.truncate(min(size, run.metrics.stat().st_size))

    def write(self, metrics: dict[str, Any]) -> None:
        line = memoryview(f"{json.dumps(metrics)}\n".encode())
        while line:
            line = line[self._file.write(line) :]

    def sync(self) -> int:
        """Make the lines so far durable, and return their size."""
        os.fsync(self._file.fileno())
        return self._path.stat().st_size

    def close(self) -> None:
        self._file.close()


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a metrics.jsonl, without a last one that is still being written."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n"):
                    yield json.loads(line)
            except ValueError:
                raise LongreachError(f"{path}, line {number}: not valid JSON") from None


def plot_loss(run: RunFolder, title: str) -> None:
    """Write the run's loss.png: the loss of each step, its local mean, and the held-out loss."""
    from matplotlib.ticker import EngFormatter  # matplotlib is slow to import.

    from longreach.plots import COLORS, panels

    points, held_out, samples = [], [], []
    for line in read_metrics(run.metrics):
        points.append((line["tokens"], line["loss"]))
        if "held_out" in line:
            test = HeldOut.parse(line["held_out"])
            held_out.append((line["tokens"], test.loss))
            samples.append(test.sample)
    final = held_out.pop() if len(set(samples[-2:])) > 1 else None
    steps = np.array(points)
    stretches = np.array_split(steps, min(len(steps), _MOST_POINTS))
    means = np.array([stretch.mean(0) for stretch in stretches])
    with panels(run.plot) as (axes,):
        axes.plot(*steps.T, color=COLORS[0], alpha=0.25, linewidth=0.6)
        axes.plot(*means.T, color=COLORS[0], label="training")
        if held_out:
            axes.plot(*np.array(held_out).T, "o--", color=COLORS[1], label="held out")
        if final:
            axes.plot(*final, "o", color=COLORS[1], mfc="none", label="final, on another sample")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(title=title, xlabel="tokens", ylabel="loss (nats per token)")
        axes.legend()
