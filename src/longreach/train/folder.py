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
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import yaml
from filelock import FileLock, Timeout

from longreach.checkpoint.folder import flush
from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.spec.schema import Record
from longreach.train.config import TrainConfig


class Identity(Record):
    """What a run keeps from its first step to its last."""

    format: Literal["longreach-run"] = "longreach-run"
    version: Literal[1] = 1
    spec: ModelSpec
    tokenizer_fingerprint: str
    data_fingerprint: str | None = None
    validation_fingerprint: str | None = None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity, self.config = path / "run.json", path / "config.yaml"
        self.metrics, self.result = path / "metrics.jsonl", path / "result.json"
        self.checkpoints, self.model = path / "checkpoints", path / "model"
        self.corpus, self.validation = path / "corpus", path / "validation"
        self.tokenizer, self.plot = path / "tokenizer", path / "loss.png"
        self.tensorboard, self._lock = path / "tensorboard", path / ".run.lock"

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Be the one process that writes this run. A start that fails leaves nothing behind."""
        if self.path.exists() and not self.path.is_dir():
            raise LongreachError(f"{self.path} is a file; a run needs a folder")
        self._refuse_foreign_files()
        new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._lock, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise LongreachError(f"another process is training in {self.path}") from None
        try:
            if not self.identity.exists():
                self._clear_start()
            elif not resume:
                raise LongreachError(
                    f"{self.path} already holds a run; continue it with --resume, or choose "
                    "another --out"
                )
            yield
        finally:
            if not self.identity.exists():
                self._clear_start()
                self._lock.unlink(missing_ok=True)
            lock.release()
            if new:
                with suppress(OSError):
                    self.path.rmdir()

    def write_config(self, config: TrainConfig) -> None:
        write_atomically(
            self.config, yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
        )

    def _refuse_foreign_files(self) -> None:
        if self.identity.exists():
            return
        # With a lock file but no run, the first four are left from a start that was killed.
        own = [self.config, self.corpus, self.validation, self.tokenizer]
        later = [self.metrics, self.result, self.checkpoints, self.model, self.plot]
        others = [self.path / "config.json", self.path / "corpus.json"]
        for entry in ([] if self._lock.exists() else own) + later + others:
            if entry.exists():
                raise LongreachError(
                    f"{self.path} already holds {entry.name} and is not a run; choose another --out"
                )

    def _clear_start(self) -> None:
        self.config.unlink(missing_ok=True)
        for folder in (self.corpus, self.validation, self.tokenizer):
            for entry in (folder, *self.path.glob(f".{folder.name}.*")):
                shutil.rmtree(entry, ignore_errors=True)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        commit(partial, path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise LongreachError(f"cannot write {path}: {error.strerror}") from None


def commit(partial: Path, path: Path) -> None:
    """Rename a file or folder into place, so that even a power cut leaves it whole or absent."""
    for entry in (*partial.glob("*"), partial):
        flush(entry)
    partial.replace(path)
    flush(path.parent)


def write_record(path: Path, record: Record) -> None:
    write_atomically(path, record.model_dump_json(indent=1) + "\n")
