"""A device's free memory, and whether a model's weights fit it."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from longreach.errors import LongreachError

# A container's limit, under version 2 and version 1 of Linux's control groups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return free


def check_fits(label: str, parameters: int, dtype: torch.dtype, device: torch.device) -> None:
    needed, free = parameters * dtype.itemsize, free_bytes(device)
    if needed > free:
        remedy = "; quantised to int8 it would fit" if parameters <= free else ""
        remedy = "; in bfloat16 it would fit" if 2 * parameters <= free else remedy
        raise LongreachError(
            f"{label} is too large for this machine: its {parameters:,} parameters need "
            f"{needed / 2**30:,.1f} GiB of memory in {str(dtype).removeprefix('torch.')}, and "
            f"{device} has {free / 2**30:,.1f} GiB free{remedy}"
        )
