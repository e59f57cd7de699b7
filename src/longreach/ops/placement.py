"""Devices and types, from the names that users give them."""

import torch

from longreach.errors import LongreachError, unknown

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "float64": torch.float64,
}


def resolve_device(name: str | torch.device) -> torch.device:
    """`cpu`, `cuda`, `cuda:N`, or `auto` for the GPU if there is one."""
    text = str(name)
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = text.partition(":")
    if text == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (number and not number.isdecimal()):
        raise unknown("device", text, ["auto", "cpu", "cuda", "cuda:0"])
    if int(number or 0) >= torch.cuda.device_count():
        raise LongreachError(f"there is no {text}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def resolve_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """A floating-point type; `auto` is bfloat16 on a GPU and float32 on a CPU."""
    if name == "auto":
        return runnable(torch.bfloat16, device)
    text = str(name).removeprefix("torch.")
    if text not in _DTYPES:
        raise unknown("dtype", text, ["auto", *_DTYPES])
    return _DTYPES[text]


def runnable(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The type in which `device` runs weights of `dtype` by default: a CPU in at least float32, and
    a card without bfloat16, such as a T4 or a V100, in float16."""
    if device.type != "cuda":
        return torch.promote_types(dtype, torch.float32)
    lacking = dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if lacking else dtype
