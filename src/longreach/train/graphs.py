"""Replays a micro-batch's forward and backward passes from CUDA graphs.

A small model's step is a thousand kernels of a few microseconds, and launching them takes ten times
as long as running them. A graph holds one shape of problem, so the documents' bounds are padded to
a few counts. A shape runs twice in the ordinary way before it is captured, on the same padded
problem, so that a result never depends on whether its step was replayed.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.objectives import Problem
from longreach.ops.cuda_graphs import capture_stream, captured, warn_uncaptured, watched
from longreach.state.step import Rows, Sequences

Passes = Callable[..., dict[str, Tensor]]
"""Takes a problem and some scalars, adds to the weights' gradients, and returns figures."""

_REHEARSALS = 2  # The first may wait for the device while it fills a cache.
_MOST_GRAPHS = 32


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    figures: dict[str, Tensor]


class GraphedPasses:
    """Runs `passes` on problems that were posed on the host, in rows of `length` tokens.

    The gradients must stay the same tensors, and the figures last only until the next call.
    """

    def __init__(self, passes: Passes, device: torch.device, length: int) -> None:
        self._passes, self._device, self._length = passes, device, length
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, _Graph] = {}
        self._rehearsed: Counter[Hashable] = Counter()
        self._room = _MOST_GRAPHS

    def __call__(self, problem: Problem, *scalars: Tensor) -> dict[str, Tensor]:
        problem = padded(problem, self._length)
        own, shape = _tensors(problem), _shape(problem)
        sources = [*(tensor.pin_memory() for tensor in own), *scalars]
        if shape not in self._graphs:
            inputs = [tensor.to(self._device, non_blocking=True, copy=True) for tensor in sources]

            def run() -> dict[str, Tensor]:
                return self._passes(_with_tensors(problem, inputs), *inputs[len(own) :])

            if len(self._graphs) >= self._room:
                return run()
            if self._rehearsed[shape] < _REHEARSALS:
                return self._rehearse(shape, run)
            gc.collect()  # An earlier pass's autograd nodes would tie the capture to their stream.
            torch.cuda.empty_cache()
            with capture_stream(self._device):
                graph, figures = captured(run, self._pool)
            self._graphs[shape] = _Graph(graph, inputs, figures)
        graph, inputs, figures = self._graphs[shape]
        for target, source in zip(inputs, sources, strict=True):
            target.copy_(source, non_blocking=True)
        graph.replay()
        return figures

    def _rehearse(self, shape: Hashable, run: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        with capture_stream(self._device):
            figures, waited = watched(run)
        self._rehearsed[shape] += 1
        if waited and self._rehearsed[shape] == _REHEARSALS:
            self._room = 0
            warn_uncaptured("training")
        return figures


def padded(problem: Problem, length: int) -> Problem:
    """The same problem, with empty documents added up to a power of two."""

    def pad(sequences: Sequences) -> Sequences:
        cu_seqlens, count = sequences.cu_seqlens, sequences.count
        extra = (1 << (count - 1).bit_length()) - count
        cu_seqlens = F.pad(cu_seqlens, (0, extra), value=int(cu_seqlens[-1]))
        return Sequences(cu_seqlens, max(sequences.longest, length))

    step, wanted = problem.step, problem.step.wanted
    if step.sequences.uniform:
        return problem
    wanted = wanted and Rows(wanted.index, pad(wanted.sequences))
    return replace(problem, step=replace(step, sequences=pad(step.sequences), wanted=wanted))


def _shape(problem: Problem) -> Hashable:
    """All that the host reads of a problem."""
    step = problem.step
    splits = [step.sequences, *([step.wanted.sequences] if step.wanted else [])]
    return *(len(t) for t in _tensors(problem)), *((s.longest, s.uniform) for s in splits)


def _tensors(problem: Problem) -> list[Tensor]:
    step = problem.step
    wanted = [step.wanted.index, step.wanted.sequences.cu_seqlens] if step.wanted else []
    rows = [problem.ids, problem.targets, problem.weights, step.positions]
    return [*rows, step.sequences.cu_seqlens, *wanted]


def _with_tensors(problem: Problem, tensors: Sequence[Tensor]) -> Problem:
    """`problem` made of other `_tensors`, with nothing derived from them yet."""
    ids, targets, weights, positions, cu_seqlens, *rest = tensors
    step, wanted = problem.step, problem.step.wanted
    wanted = wanted and Rows(rest[0], replace(wanted.sequences, bounds=rest[1]))
    sequences = replace(step.sequences, bounds=cu_seqlens)
    step = replace(step, sequences=sequences, positions=positions, wanted=wanted)
    return Problem(ids, step, targets, weights)
