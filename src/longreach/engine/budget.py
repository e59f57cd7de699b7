"""An engine's limits, and how its memory divides into slots, snapshots and pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from longreach.checkpoint.memory import free_bytes
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.ops.backend import pick
from longreach.ops.cuda_graphs import release_cached
from longreach.spec.schema import Record
from longreach.state.backlog import Backlog, backlog_bytes, least_batch
from longreach.state.cache import PAGE_SIZE, Cache, pages_for

_LONGEST_CONTEXT = 1 << 20
_MOST_PAGES = 1 << 18
_MOST_SNAPSHOTS = 1 << 16
# A conversation of this length decides how memory is shared between states and pages.
_USUAL_TOKENS = 2048
# One for the sequences that pad a batch, and one for the unfinished page of a snapshot in use.
_SPARE_PAGES = 2


class Options(Record):
    """An engine's limits. None leaves the choice to the engine.

    `memory` is the cache's budget in bytes, and `max_batch` shrinks to fit it. Idle states beyond
    it take up to `host_memory`. `snapshots` limits saved prefixes further, and 0 turns reuse off.
    `max_context` bounds a request's prompt and output together. A step prefills at most
    `chunk_tokens`. `graphs` allows CUDA graphs, and on a CPU recorded passes.
    """

    max_batch: PositiveInt = 32
    max_context: PositiveInt | None = None
    memory: PositiveInt | None = None
    chunk_tokens: PositiveInt | None = None
    snapshots: NonNegativeInt | None = None
    host_memory: NonNegativeInt | None = None
    draft_tokens: int = Field(4, ge=1, le=31)
    graphs: bool = True


@dataclass(frozen=True)
class CacheBudget:
    """`Options` with every choice made, and the memory counted out."""

    max_batch: int
    max_context: int
    chunk_tokens: int
    snapshots: int
    host_snapshots: int
    pages: int
    draft_tokens: int
    graphs: bool

    @classmethod
    def plan(cls, networks: Sequence[Network], options: Options) -> Self:
        """For a network and its draft model, if any, which gets as many slots and pages."""
        block, on_gpu = networks[0].spec.block_size, networks[0].device.type == "cuda"
        chunk = options.chunk_tokens or (4096 if on_gpu else 512)
        chunk = max(block, chunk - chunk % block)
        release_cached(networks[0].device)
        memory = options.memory or _spare_memory(networks[0], chunk, options)
        slot = sum(n.spec.slot_bytes(n.dtype.itemsize) for n in networks)
        slot += sum(backlog_bytes(n.spec) for n in networks if _defers(n, options.max_batch))
        page = sum(n.spec.token_bytes(n.dtype.itemsize) for n in networks) * PAGE_SIZE

        def pages(tokens: int) -> int:
            return pages_for(tokens + -tokens % block)

        least = 2 * slot + page * (pages(options.max_context or 1) + _SPARE_PAGES)
        if memory < least:
            request, remedy = "the shortest request", "set a larger memory (--cache-gb in serve)"
            if options.max_context:
                request = f"a request of {options.max_context:,} tokens"
                remedy = f"ask for fewer tokens, or {remedy}"
            raise LongreachError(
                f"{request} needs {least / 2**20:,.1f} MiB of cache, but the budget is "
                f"{max(memory, 0) / 2**20:,.1f} MiB; {remedy}"
            )
        context, rest = options.max_context or _LONGEST_CONTEXT, memory - least
        state = networks[0].spec.slot_bytes(networks[0].dtype.itemsize)
        wanted = _MOST_SNAPSHOTS if options.snapshots is None else options.snapshots
        snapshots = min(wanted, rest // 4 // state) if state else wanted
        rest -= snapshots * state
        # A slot is of no use without pages for a short request beside it.
        batch = min(options.max_batch, 1 + rest // max(1, slot + page * pages(min(context, 256))))
        on_host = 0
        if state:
            idle, usual = (
                memory - least - (batch - 1) * slot,
                page * pages(min(context, _USUAL_TOKENS)),
            )
            fitting = idle // (state + max(state, usual) if page else state)
            snapshots = min(wanted, max(snapshots, fitting))
            on_host = min(wanted - snapshots, _host_states(state, options.host_memory, on_gpu))
        count = 0
        if page:
            affordable = (memory - (batch + 1) * slot - snapshots * state) // page - _SPARE_PAGES
            holders = batch + snapshots + on_host
            useful = min(holders * pages(context), max(_MOST_PAGES, pages(context)))
            count = min(affordable, useful) + _SPARE_PAGES
            context = min(context, (count - _SPARE_PAGES) * PAGE_SIZE // block * block)
        drafts, graphs = options.draft_tokens, options.graphs
        return cls(batch, context, chunk, snapshots, on_host, count, drafts, graphs)

    def cache(self, network: Network) -> Cache:
        cache = Cache(network.spec, self.max_batch + 1, self.pages, network.dtype, network.device)
        if _defers(network, self.max_batch):
            from longreach.ops.scans.ssd.kernel_backlog import settle

            cache.backlog = Backlog(network.spec, cache.storage, cache.slot_count, settle)
        return cache


def _defers(network: Network, batch: int) -> bool:
    """Whether a cache for this many requests gets a backlog, which only the GPU kernels use."""
    return batch >= least_batch(network.spec) and pick(network.like) == "triton"


def _host_states(state: int, memory: int | None, on_gpu: bool) -> int:
    """How many states of this size the host takes. torch pins memory in powers of two."""
    if not on_gpu:
        return (memory or 0) // state
    memory = free_bytes(torch.device("cpu")) // 4 if memory is None else memory
    return max(0, memory) >> (state - 1).bit_length()


def _spare_memory(network: Network, chunk: int, options: Options) -> int:
    """What a GPU has free, less room for the activations of a chunk and the logits of a pass.

    On a CPU, half of what is free. Pages there take no memory until they are used.
    """
    spec, device = network.spec, network.device
    if device.type != "cuda":
        return max(free_bytes(device), 1 << 30) // 2
    # What torch still caches after a release, such as other graphs' pools, is of no use.
    free = torch.cuda.mem_get_info(device)[0]
    rows = options.max_batch * max(spec.block_size, options.draft_tokens + 1)
    chunk = min(chunk, options.max_batch * (options.max_context or chunk))
    activations = (chunk + 2 * rows) * spec.width * 48 + (2 * rows + 1024) * spec.vocab_size
    return int(0.92 * free) - activations * network.dtype.itemsize
