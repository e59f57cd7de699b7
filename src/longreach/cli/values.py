"""What options mean as people type them: settings, lists, token counts, models and devices."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from longreach.errors import LongreachError
from longreach.spec import preset_names
from longreach.spec.architecture_file import is_architecture_file
from longreach.spec.document import BoundedLoader

if TYPE_CHECKING:
    import torch


def parse_settings(assignments: Iterable[str] | None) -> dict[str, Any]:
    """The `key=value` pairs of `--set`, with values read as YAML."""
    settings = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not (key.strip() and equals):
            raise LongreachError(f"{assignment!r} is not key=value, as in batch.length=256")
        try:
            settings[key.strip()] = yaml.load(text, BoundedLoader)
        except (yaml.YAMLError, ValueError, RecursionError):
            settings[key.strip()] = text  # A glob such as *.txt is not YAML.
    return settings


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None}


def items(text: str, option: str) -> list[str]:
    """The entries between commas."""
    entries = [entry.strip() for entry in text.split(",")]
    if not all(entries):
        raise LongreachError(f"{option} has an empty entry: {text!r}")
    return entries


def token_count(text: str, option: str) -> int:
    """A count such as `512`, `4k` or `1m`, where k is 1,024."""
    match = re.fullmatch(r"([0-9]+)([km]?)", text.strip().lower().replace("_", ""))
    if not match or not int(match[1]):
        raise LongreachError(f"{option} needs a count of tokens such as 512 or 4k, got {text!r}")
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


def token_counts(text: str, option: str) -> list[int]:
    return [token_count(entry, option) for entry in items(text, option)]


def numbers(text: str, option: str) -> list[float]:
    try:
        return [float(entry) for entry in text.split(",")]
    except ValueError:
        raise LongreachError(f"{option} needs numbers between commas, got {text!r}") from None


def names_architecture(source: str) -> bool:
    """Whether it is no saved model. A preset wins over a folder, which `./name` reaches."""
    is_model = "/" in source or Path(source).exists()
    return source in preset_names() or is_architecture_file(source) or not is_model


def placement(device: str, dtype: str) -> tuple["torch.device", "torch.dtype"]:
    """What --device and --dtype come to on this machine."""
    from longreach.ops.placement import resolve_device, resolve_dtype

    place = resolve_device(device)
    return place, resolve_dtype(dtype, place)


def tune_heap(device: str) -> None:
    """Suit the allocator to training there. It cannot be undone, so only a command does it."""
    from longreach.ops.compiled.memory import keep_freed_memory, return_freed_memory
    from longreach.ops.placement import resolve_device

    if resolve_device(device).type == "cpu":
        (return_freed_memory if "WORLD_SIZE" in os.environ else keep_freed_memory)()
