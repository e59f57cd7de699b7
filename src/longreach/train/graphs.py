"""Replays a micro-batch's forward and backward passes from CUDA graphs.

A small model's step is a thousand kernels of a few microseconds, and launching them takes ten times
as long as running them. A graph holds one shape of inputs, so the documents are padded to a few
counts. A shape runs twice in the ordinary way before it is captured, on the same padded inputs, so
that a result never depends on whether its step was replayed.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from longreach.objectives import ModelInputs
from longreach.ops.cuda_graphs import (
    capture_stream,
    captured,
    release_cached,
    warn_uncaptured,
    watched,
)
from longreach.state.step import Sequences

T = TypeVar("T")
Passes = Callable[..., dict[str, Tensor]]
"""Takes model inputs and some scalars, adds to the weights' gradients, and returns figures."""

_WARM_UPS = 2  # The first may wait for the device while it fills a cache.
_MOST_GRAPHS = 32
_CONTAINERS = (tuple, list, dict)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    buffers: list[Tensor]
    figures: dict[str, Tensor]


class GraphedPasses:
    """Runs `passes` on inputs that were collated on the host, in rows of `length` tokens.

    The gradients must stay the same tensors, and the figures last only until the next call.
    """

    def __init__(self, passes: Passes, device: torch.device, length: int) -> None:
        self._passes, self._device, self._length = passes, device, length
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, _Graph] = {}
        self._warmed: Counter[Hashable] = Counter()
        self._room = _MOST_GRAPHS

    def __call__(self, inputs: ModelInputs, *scalars: Tensor) -> dict[str, Tensor]:
        inputs = padded(inputs, self._length)
        leaves = tree_leaves(inputs)
        shape = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        sources = [*(leaf.pin_memory() for leaf in leaves if isinstance(leaf, Tensor)), *scalars]
        if shape not in self._graphs:
            buffers = [tensor.to(self._device, non_blocking=True, copy=True) for tensor in sources]

            def run() -> dict[str, Tensor]:
                rest = iter(buffers)  # The scalars are those that the tree leaves over.
                return self._passes(tree_map(Tensor, lambda _: next(rest), inputs), *rest)

            if len(self._graphs) >= self._room:
                return run()
            if self._warmed[shape] < _WARM_UPS:
                return self._warm_up(shape, run)
            gc.collect()  # An earlier pass's autograd nodes would tie the capture to their stream.
            release_cached(self._device)
            with capture_stream(self._device):
                graph, figures = captured(run, self._pool)
            self._graphs[shape] = _Graph(graph, buffers, figures)
        graph, buffers, figures = self._graphs[shape]
        for target, source in zip(buffers, sources, strict=True):
            target.copy_(source, non_blocking=True)
        graph.replay()
        return figures

    def _warm_up(self, shape: Hashable, run: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        with capture_stream(self._device):
            figures, waited = watched(run)
        self._warmed[shape] += 1
        if waited and self._warmed[shape] == _WARM_UPS:
            self._room = 0
            warn_uncaptured("training")
        return figures


def padded(inputs: ModelInputs, length: int) -> ModelInputs:
    """The same inputs, with empty documents added up to a power of two."""

    def pad(sequences: Sequences) -> Sequences:
        cu_seqlens, count = sequences.cu_seqlens, sequences.count
        extra = (1 << (count - 1).bit_length()) - count
        cu_seqlens = F.pad(cu_seqlens, (0, extra), value=int(cu_seqlens[-1]))
        return Sequences(cu_seqlens, max(sequences.longest, length))

    return inputs if inputs.step.sequences.uniform else tree_map(Sequences, pad, inputs)


# These two see through dataclasses without registering them with torch, under which FSDP would
# rebuild a `Step` for every block, and drop what the earlier ones derived from it.
def tree_map(kind: type[T], function: Callable[[T], T], tree: Any) -> Any:
    """A copy of a pytree in which `function` has replaced every `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, _CONTAINERS):
        return pytree.tree_map(partial(tree_map, kind, function), tree)
    parts = {n: tree_map(kind, function, getattr(tree, n)) for n in _field_names(tree.__class__)}
    return tree.__class__(**parts) if parts else tree


def tree_leaves(tree: Any) -> list[Any]:
    """A pytree's tensors and constants, in the order of `tree_map`."""
    if isinstance(tree, _CONTAINERS):
        return [leaf for part in pytree.tree_leaves(tree) for leaf in tree_leaves(part)]
    names = _field_names(tree.__class__)
    return [leaf for name in names for leaf in tree_leaves(getattr(tree, name))] or [tree]


@cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind) if field.init] if is_dataclass(kind) else []
