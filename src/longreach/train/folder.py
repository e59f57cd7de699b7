"""The run folder.

run.json         format, version, architecture and fingerprints; its presence makes a run
config.yaml      the resolved config
metrics.jsonl    one line a step
checkpoints/     what a resumed run needs
model/           the latest weights, as a saved model
result.json      the figures of a finished run
tokenizer/, corpus/, validation/    the tokenizer, and the tokens of raw data
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import yaml

from longreach.data.stored import read_record, write_atomically
from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record
from longreach.train.config import TrainConfig, load_config
from longreach.train.lock import locked


class Identity(Record):
    """What a run keeps from its first step to its last."""

    format: Literal["longreach-run"] = "longreach-run"
    version: Literal[1] = 1
    spec: ModelSpec
    tokenizer_fingerprint: str
    data_fingerprint: str | None = None
    validation_fingerprint: str | None = None


class RunFolder:
    """The paths of a run's entries."""

    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path).expanduser()
        self.identity = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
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

    def read_identity(self) -> Identity:
        return read_record(Identity, self.identity)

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
            entries += [self.config, self.corpus, self.validation, self.tokenizer]
        for entry in entries:
            if entry.exists():
                raise LongreachError(
                    f"{self.path} already holds {entry.name} and is not a run; choose another --out"
                )

    def _clear_unfinished_start(self) -> None:
        if self.holds_run:
            return
        self.config.unlink(missing_ok=True)
        for folder in (self.corpus, self.validation, self.tokenizer):
            for entry in (folder, *self.path.glob(f".{folder.name}.*")):
                shutil.rmtree(entry, ignore_errors=True)
