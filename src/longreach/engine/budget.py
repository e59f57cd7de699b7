"""Divides a memory budget into slots for requests, slots for snapshots, and pages."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from longreach.engine.settings import Options
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.state.cache import PAGE_SIZE, Cache, pages_for

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_LONGEST_CONTEXT = 1 << 20
_MOST_PAGES = 1 << 18
# One for the sequences that pad a batch, and one for the unfinished page of a snapshot in use.
_SPARE_PAGES = 2


@dataclass(frozen=True)
class Budget:
    max_batch: int
    max_context: int
    chunk_tokens: int
    snapshots: int
    pages: int

    @classmethod
    def plan(cls, networks: Sequence[Network], options: Options) -> Self:
        """For a network and its draft model, if any, which gets as many slots and pages."""
        block, on_gpu = networks[0].spec.block_size, networks[0].device.type == "cuda"
        chunk = options.chunk_tokens or (4096 if on_gpu else 512)
        chunk = max(block, chunk - chunk % block)
        memory = options.memory or _spare_memory(networks[0], chunk, options)
        slot = sum(n.spec.slot_bytes(n.dtype.itemsize) for n in networks)
        page = sum(n.spec.token_bytes(n.dtype.itemsize) for n in networks) * PAGE_SIZE

        def pages(tokens: int) -> int:
            return pages_for(tokens + -tokens % block)

        least = 2 * slot + page * (pages(options.max_context or 1) + _SPARE_PAGES)
        if memory < least:
            raise LongreachError(
                f"a request of {options.max_context or 1:,} tokens needs {least / 2**20:,.1f} MiB "
                f"of cache, but the budget is {max(memory, 0) / 2**20:,.1f} MiB; "
                "ask for fewer tokens, or set a larger memory"
            )
        context, rest = options.max_context or _LONGEST_CONTEXT, memory - least
        snapshots = min(options.snapshots, rest // 4 // max(slot, 1))
        rest -= snapshots * slot
        # A slot is of no use without pages for a short request beside it.
        batch = min(options.max_batch, 1 + rest // max(1, slot + page * pages(min(context, 256))))
        if not page:
            return cls(batch, context, chunk, snapshots, 0)
        affordable = (memory - (batch + snapshots + 1) * slot) // page - _SPARE_PAGES
        useful = min((batch + snapshots) * pages(context), max(_MOST_PAGES, pages(context)))
        count = min(affordable, useful)
        context = min(context, count * PAGE_SIZE // block * block)
        return cls(batch, context, chunk, snapshots, count + _SPARE_PAGES)

    def cache(self, network: Network) -> Cache:
        slots = self.max_batch + self.snapshots + 1
        return Cache(network.spec, slots, self.pages, network.dtype, network.device)


def _spare_memory(network: Network, chunk: int, options: Options) -> int:
    """What a GPU has free, less room for the activations of a chunk and the logits of a pass.

    On a CPU, half of what the weights leave. Pages there take no memory until they are used.
    """
    spec, device = network.spec, network.device
    if device.type != "cuda":
        weights = spec.parameter_count() * network.dtype.itemsize
        return max(_host_memory() - weights, 1 << 30) // 2
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + unused
    rows = options.max_batch * max(spec.block_size, options.draft_tokens + 1)
    chunk = min(chunk, options.max_batch * (options.max_context or chunk))
    activations = (chunk + 2 * rows) * spec.width * 48 + (2 * rows + 1024) * spec.vocab_size
    return int(0.92 * free) - activations * network.dtype.itemsize


def _host_memory() -> int:
    """The machine's memory or its container's, in bytes; 8 GiB if the system does not say."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=8 << 30)
