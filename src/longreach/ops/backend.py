"""Chooses between Triton kernels, portable code and the references, and the type they work in."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["triton", "portable", "reference"]

_log = logging.getLogger("longreach")
_forced: Backend | None = None


@contextmanager
def forced(backend: Backend | None) -> Iterator[None]:
    """Run every operation of this process on one backend. For checks, not for serving."""
    global _forced
    previous, _forced = _forced, backend
    try:
        yield
    finally:
        _forced = previous


def pick(tensor: Tensor) -> Backend:
    """The backend for an operation on `tensor`. The references run only when they are forced."""
    if _forced is not None:
        return _forced
    if tensor.is_cuda and tensor.dtype != torch.float64 and _triton_runs():
        return "triton"
    return "portable"


@cache
def triton_obstacle() -> str | None:
    """Why Triton kernels cannot run on this machine's GPU, with the remedy; None if they can."""
    if not torch.cuda.is_available():
        return "torch sees no CUDA device"
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    if find_spec("triton") is None:
        return "Triton is not installed; run `pip install triton`"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    if not (Path(sysconfig.get_paths()["include"]) / "Python.h").exists():
        return "Triton needs Python's headers; install python3-dev"
    return None


def _triton_runs() -> bool:
    obstacle = triton_obstacle()
    if obstacle:
        warn_slow(f"using slow portable code on the GPU: {obstacle}")
    return obstacle is None


# This is all that `torch.compiler.assume_constant_result` does, after seconds spent on imports.
_triton_runs._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def warn_slow(message: str) -> None:
    """Say once that a slow path is in use. The message names the remedy."""
    _log.warning(message)


def upcast(tensor: Tensor) -> Tensor:
    """`tensor` in fp32, or as it is if it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type in which a product with `weight` runs: autocast's, or the weight's own."""
    device = weight.device.type
    if weight.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


def fuses_by_hand(tensor: Tensor) -> bool:
    """Whether a pointwise operation takes its kernel. The compiler does better with the formula,
    which it fuses with its neighbours."""
    return not torch.compiler.is_compiling() and tensor.numel() > 0 and pick(tensor) == "triton"
