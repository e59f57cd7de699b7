"""The ranks of a run: one process, or all that torchrun started."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from longreach.errors import LongreachError
from longreach.ops.placement import resolve_device

T = TypeVar("T")

# The other ranks wait this long while the first tokenises a corpus.
_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class World:
    """`host` is a Gloo group of all ranks, for decisions; without one the process is alone."""

    device: torch.device
    rank: int = 0
    size: int = 1
    host: Any = None

    @property
    def distributed(self) -> bool:
        return self.host is not None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a device tensor over the ranks, in place and without waiting for it."""
        if self.distributed:
            dist.all_reduce(tensor)
        return tensor

    def max(self, values: Sequence[int]) -> list[int]:
        """The greatest of each value over the ranks."""
        tensor = torch.tensor(values, dtype=torch.int64)
        if self.distributed:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host)
        return tensor.tolist()

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank alone. Every rank gets its result, or its error."""
        if not self.distributed:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (LongreachError, OSError) as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome, 0, self.host)
        if outcome[1] is not None:
            raise LongreachError(outcome[1])
        return outcome[0]

    def shares(self, rows: range, micro_rows: int) -> list[range]:
        """This rank's micro-batches of `rows`. All ranks get as many, so some may be empty."""
        count = -(-len(rows) // (self.size * micro_rows))
        return [_share(_share(rows, self.rank, self.size), i, count) for i in range(count)]


def _share(rows: range, index: int, count: int) -> range:
    return rows[len(rows) * index // count : len(rows) * (index + 1) // count]


@contextmanager
def joined(device_name: str) -> Iterator[World]:
    """This process's place: in the group that exists, in torchrun's, or alone."""
    launched = {"RANK", "WORLD_SIZE"} <= os.environ.keys()
    device = resolve_device(device_name)
    if device.type == "cuda":
        if launched and ":" not in device_name:
            device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if not (launched or dist.is_initialized()):
        yield World(device)
        return
    owned = not dist.is_initialized()
    if owned:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    host = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    try:
        yield World(device, dist.get_rank(), dist.get_world_size(), host)
    finally:
        dist.destroy_process_group(None if owned else host)
