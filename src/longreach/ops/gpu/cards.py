"""All that a launch may know of its GPU, so that a test can put another GPU in its place."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

# The shared memory that tiles may count on, in a data-centre card of each generation.
AMPERE_MEMORY, HOPPER_MEMORY = 160 * 1024, 227 * 1024


class Card(NamedTuple):
    """`shared_memory` is the most bytes that one program may use."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int


_INTERPRETER = Card((8, 0), 4, 2**18)
_pretended: Card | None = None


def card(device: torch.device) -> Card:
    """The GPU that runs the kernels for tensors on `device`."""
    return _pretended or _installed(device)


@contextmanager
def pretending(other: Card) -> Iterator[None]:
    """Choose every launch of this process as for an `other` GPU. For checks, not for serving."""
    global _pretended
    previous, _pretended = _pretended, other
    try:
        yield
    finally:
        _pretended = previous


@cache
def _installed(device: torch.device) -> Card:
    if device.type != "cuda":
        return _INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    return Card(
        (gpu.major, gpu.minor), gpu.multi_processor_count, gpu.shared_memory_per_block_optin
    )
