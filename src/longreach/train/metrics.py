"""A run's metrics: one JSON line a step, and the same for TensorBoard."""

import json
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from longreach.errors import LongreachError
from longreach.train.config import TrainConfig
from longreach.train.folder import RunFolder


class MetricsLog:
    """Appends to metrics.jsonl, after cutting off the steps that a killed run never saved."""

    def __init__(self, run: RunFolder, step: int, size: int, tensorboard: bool) -> None:
        self._path, self._board = run.metrics, None
        self._file = run.metrics.open("ab", buffering=0)
        self._file.truncate(min(size, run.metrics.stat().st_size))
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(run.tensorboard), purge_step=step + 1)

    def write(self, metrics: dict[str, Any]) -> None:
        line = memoryview(f"{json.dumps(metrics)}\n".encode())
        while line:
            line = line[self._file.write(line) :]
        if self._board:
            held_out = {f"held_out/{k}": v for k, v in metrics.get("held_out", {}).items()}
            for name, value in (metrics | held_out).items():
                if isinstance(value, float):
                    self._board.add_scalar(name, value, metrics["step"])

    def sync(self) -> int:
        """Make the lines so far durable, and return their size."""
        os.fsync(self._file.fileno())
        return self._path.stat().st_size

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


def check_tensorboard(config: TrainConfig) -> None:
    if config.tensorboard and find_spec("tensorboard") is None:
        raise LongreachError("tensorboard is not installed; run `pip install 'longreach[track]'`")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a metrics.jsonl, without a last one that is still being written."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n"):
                    yield json.loads(line)
            except ValueError:
                raise LongreachError(f"{path}, line {number}: not valid JSON") from None
