"""Where a run computes: its ranks, their shares of the weights, and what their devices have."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from longreach.checkpoint.memory import free_bytes
from longreach.errors import LongreachError
from longreach.ops.placement import resolve_device, runnable
from longreach.train.config import System, TrainConfig
from longreach.train.watchdog import Watchdog

T = TypeVar("T")

# Ranks wait this long for downloads and for the tokens of a corpus. Later a watchdog ends a wait.
_TIMEOUT = timedelta(days=1)
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
# Dense bf16 TFLOP/s from the makers' data sheets. The first name that is in the device's counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


@dataclass(frozen=True)
class World:
    """`host` is a Gloo group of all ranks, for decisions; without one the process is alone."""

    device: torch.device
    rank: int = 0
    size: int = 1
    host: Any = None
    watchdog: Watchdog = field(default_factory=Watchdog)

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

    def each(self, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank. All get all the results, or the first error."""
        if not self.distributed:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            own: object = work()
        except (LongreachError, OSError) as error:
            own = LongreachError(str(error))
        dist.all_gather_object(outcomes, own, self.host)
        self.watchdog.feed()
        for outcome in outcomes:
            if isinstance(outcome, LongreachError):
                raise outcome
        return outcomes

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank alone. Every rank gets its result, or its error."""
        return cast(T, self.each(lambda: None if self.rank else work())[0])

    def shares(self, rows: range, micro_rows: int) -> list[range]:
        """This rank's micro-batches of `rows`. All ranks get as many, so some may be empty."""
        count = -(-len(rows) // (self.size * micro_rows))
        return [_share(_share(rows, self.rank, self.size), i, count) for i in range(count)]


def _share(rows: range, index: int, count: int) -> range:
    return rows[len(rows) * index // count : len(rows) * (index + 1) // count]


@contextmanager
def joined(system: System) -> Iterator[World]:
    """This process's place: in the group that exists, in torchrun's, or alone.

    Its device, random state, warnings, environment and torch's flags are put back afterwards.
    """
    launched = {"RANK", "WORLD_SIZE"} <= os.environ.keys()
    device = resolve_device(system.device)
    with ExitStack() as undo:
        if device.type == "cuda":
            if launched and ":" not in system.device:
                device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
            undo.enter_context(torch.cuda.device(device))
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        undo.enter_context(warnings.catch_warnings())
        # One is about changing a block's outputs in place, which the network never does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        warnings.filterwarnings("ignore", "torch.distributed is .*unavailable")
        if system.deterministic:
            if _WORKSPACE not in os.environ:
                os.environ[_WORKSPACE] = ":4096:8"
                undo.callback(os.environ.pop, _WORKSPACE, None)
            before = torch.are_deterministic_algorithms_enabled()
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, before, warn_only=warn_only)
            torch.use_deterministic_algorithms(True)
        if not (launched or dist.is_initialized()):
            yield World(device)
            return
        watchdog = Watchdog()
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])
        undo.enter_context(watchdog.watching(system.timeout_minutes, rank))
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
            undo.callback(dist.destroy_process_group)
        host = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        undo.callback(dist.destroy_process_group, host)
        yield World(device, rank, dist.get_world_size(), host, watchdog)


def reseed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def shard(root: nn.Module, blocks: Iterable[nn.Module], world: World) -> None:
    """Split weights, gradients and optimiser state over the ranks, gathering a block at a time.

    Weights are gathered in fp32 and autocast does the rest, so that decay rates and the residual
    stream keep their precision and a sharded run computes what a single process does.
    """
    mesh = init_device_mesh(world.device.type, (world.size,))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(root, mesh=mesh)


def reshard(root: nn.Module) -> None:
    """FSDP keeps the root's weights gathered for a backward pass; this says that none will come."""
    if isinstance(root, FSDPModule):
        root.reshard()


def gathered(tensor: Tensor) -> Tensor:
    """All ranks must call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def share_of(like: Tensor, whole: Tensor) -> Tensor:
    """The part of `whole`, which every rank has, that this rank holds of `like`."""
    if isinstance(like, DTensor):
        whole = distribute_tensor(
            whole.detach(), like.device_mesh, like.placements, src_data_rank=None
        )
    return local_shard(whole)


@torch.no_grad()
def assign_shard(target: Tensor, whole: Tensor) -> None:
    local_shard(target).copy_(share_of(target, whole))


def has_bf16(device: torch.device) -> bool:
    """A CPU, a T4 and a V100 train in fp32: float16 would need its loss scaled."""
    return runnable(torch.bfloat16, device) == torch.bfloat16


def default_precision(device: torch.device) -> Literal["bf16", "fp32"]:
    return "bf16" if has_bf16(device) else "fp32"


@cache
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


def training_bytes(network: nn.Module, config: TrainConfig, world: World) -> int:
    """A weight that learns takes 16 bytes with its gradient and moments, or 12 under Muon."""
    weights = list(network.parameters())
    learning = 12 if config.optimizer.kind == "muon" else 16
    needed = sum(w.numel() * (learning if w.requires_grad else w.itemsize) for w in weights)
    return needed // (world.size if config.system.parallel == "fsdp" else 1)


def require_memory(
    network: nn.Module, config: TrainConfig, world: World, teacher_bytes: int
) -> None:
    room, needed = free_bytes(world.device), training_bytes(network, config, world) + teacher_bytes
    parameters = sum(weight.numel() for weight in network.parameters())
    if needed > room:
        beside = " beside a teacher" * bool(teacher_bytes)
        lora = "" if config.lora.rank else "train adapters with lora.rank, "
        raise LongreachError(
            f"training {parameters:,} parameters{beside} takes at least "
            f"{needed / 1e9:,.0f} GB, and {world.device} has {room / 1e9:,.0f} free; choose a "
            f"smaller size, {lora}or shard over more GPUs with system.parallel=fsdp"
        )


def out_of_memory(config: TrainConfig, world: World) -> LongreachError:
    """The error for a step that did not fit on the GPU, with the settings that would help."""
    total = torch.cuda.get_device_properties(world.device).total_memory
    held, free = torch.cuda.memory_allocated(world.device), free_bytes(world.device)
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
