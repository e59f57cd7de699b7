"""The operations and memory that a run needs, and those that its device has."""

import os
import sys
import time
from functools import cache

import torch

from longreach.errors import LongreachError
from longreach.spec.model import ModelSpec
from longreach.train.config import TrainConfig
from longreach.train.world import World

# Dense bf16 TFLOP/s from the makers' data sheets. The first name that is in the device's counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def training_flops(spec: ModelSpec, length: int, form: str) -> int:
    """Forward and backward operations for one token of a row of `length`, without recomputation."""
    # Scoring all blocks at once runs a clean and a noisy copy of each token, with one head.
    copies = 2 if spec.objective == "diffusion" and form == "all-blocks" else 1
    head = 2 * spec.vocab_size * spec.width
    return 3 * (copies * (spec.flops_per_token(length // 2) - head) + head)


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


def require_memory(spec: ModelSpec, config: TrainConfig, world: World) -> None:
    """Weights, gradients and AdamW's two moments take 16 bytes a parameter."""
    if world.device.type == "cuda":
        room = torch.cuda.get_device_properties(world.device).total_memory
    elif hasattr(os, "sysconf"):
        room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    needed = 16 * spec.parameter_count() / (world.size if config.system.parallel == "fsdp" else 1)
    if needed > room:
        raise LongreachError(
            f"training {spec.parameter_count():,} parameters takes at least {needed / 1e9:,.0f} "
            f"GB, and {world.device} has {room / 1e9:,.0f}; choose a smaller size, or shard over "
            "more GPUs with system.parallel=fsdp"
        )


def out_of_memory(config: TrainConfig, world: World) -> LongreachError:
    """The error for a step that did not fit on the GPU, with the settings that would help."""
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
