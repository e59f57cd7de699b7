"""A run's metrics: JSON Lines, TensorBoard, and the rates and memory that they report."""

import json
import os
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.train.config import TrainConfig
from longreach.train.folder import RunFolder

# Dense bf16 TFLOP/s from the makers' data sheets; the first name found in the device's counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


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

    def settle(self) -> int:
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
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def training_flops(spec: ModelSpec, length: int, streams: int = 1) -> int:
    """Forward and backward operations for one token of a row, without recomputation."""
    head = 2 * spec.vocab_size * spec.width
    return 3 * (streams * (spec.flops_per_token(length // 2) - head) + head)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's rate where we know it; elsewhere that of a matrix product, measured now."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(device)
        if peak := next((peak for known, peak in _PEAKS.items() if known in name), None):
            return peak * 1e12
    size = 4096 if on_gpu else 512
    matrix = torch.ones(size, size, dtype=dtype, device=device)

    def seconds() -> float:
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds() for _ in range(4))


def peak_memory(device: torch.device) -> int | None:
    """The most bytes that tensors have taken on a GPU, or that the process has on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
