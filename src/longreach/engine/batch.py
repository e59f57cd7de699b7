"""One decoding pass as data: what each sequence is fed, and all of it in one buffer.

A pass reaches the device in a single copy. Its `Shape` holds everything that kernel launches
depend on, so passes of one shape can replay one CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longreach.engine.settings import Sampling
from longreach.state import CachedSequence

_COLDEST = 1e-30


@dataclass
class Feed:
    """A sequence's part of a pass: it commits `keep` of `ids`, and samples from `first` on.

    The id `~i` stands for sample i of the sequence's previous pass, which is still on the device.
    A denoising pass is the `step`-th of its block, and reveals `quota` positions.
    """

    sequence: CachedSequence
    ids: list[int]
    keep: int
    first: int
    sampling: Sampling
    seed: int
    step: int = 0
    quota: int = 0


class Shape(NamedTuple):
    """Each sequence's tokens, and the rows that each samples. Filler at a feed's end is never kept,
    and being later than everything else, changes nothing."""

    counts: tuple[int, ...]
    rows: int
    keeps: Literal["all", "none", "some"]


class Inputs(NamedTuple):
    """Views of a pass's buffer: per token, per sequence, and from `wanted` on per sampled row."""

    ids: Tensor
    positions: Tensor
    bounds: Tensor
    row_bounds: Tensor
    slots: Tensor
    lengths: Tensor
    keep: Tensor
    quota: Tensor
    threshold: Tensor
    at_random: Tensor
    wanted: Tensor
    destinations: Tensor
    keys: Tensor
    noise: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


class Packed:
    """A pass's inputs as bytes on the host.

    Ids are indices into the runner's token table, whose `stride` entries a slot start at `base`.
    """

    def __init__(self, feeds: Sequence[Feed], shape: Shape, base: int, stride: int) -> None:
        self._arrays = _arrays(feeds, shape, base, stride)
        # Triton compiles apart for pointers that are not aligned to 16 bytes.
        sizes = [array.nbytes + -array.nbytes % 16 for array in self._arrays]
        self._starts = [0, *accumulate(sizes)]
        parts = zip(self._arrays, sizes, strict=True)
        data = bytearray().join(array.tobytes().ljust(size, b"\0") for array, size in parts)
        self.buffer = torch.frombuffer(data, dtype=torch.uint8)

    def views(self, buffer: Tensor) -> Inputs:
        """The inputs in a copy of `self.buffer`, or in that of any pass of the same shape."""
        return Inputs._make(
            buffer[start : start + array.nbytes].view(getattr(torch, array.dtype.name))
            for array, start in zip(self._arrays, self._starts, strict=False)
        )


def _arrays(feeds: Sequence[Feed], shape: Shape, base: int, stride: int) -> list[np.ndarray]:
    ids: list[int] = []
    for feed, count in zip(feeds, shape.counts, strict=True):
        held = base + feed.sequence.slot * stride
        ids += [token if token >= 0 else held + ~token for token in feed.ids]
        ids += [0] * (count - len(feed.ids))
    slots, lengths, keep, first, step, quota = np.array(
        [(f.sequence.slot, f.sequence.length, f.keep, f.first, f.step, f.quota) for f in feeds]
    ).T
    settings = [feed.sampling for feed in feeds]
    bounds, row = np.array([0, *accumulate(shape.counts)]), np.arange(shape.rows)
    seeds = np.array([feed.seed for feed in feeds], np.uint64)
    keys = _keys(seeds[:, None], (lengths + first)[:, None] + row, step[:, None])
    thresholds = [s.threshold if s.unmasking == "threshold" else np.inf for s in settings]
    temperatures = [s.temperature and max(s.temperature, _COLDEST) for s in settings]
    return [
        np.array(ids, np.int64),
        np.arange(len(ids)) + np.repeat(lengths - bounds[:-1], shape.counts),
        bounds.astype(np.int32),
        np.arange(len(feeds) + 1, dtype=np.int32) * shape.rows,
        *(column.astype(np.int32) for column in (slots, lengths, keep, quota)),
        np.array(thresholds, np.float32),
        np.array([s.unmasking == "random" for s in settings]),
        (bounds[:-1] + first)[:, None] + row,
        (base + slots * stride)[:, None] + row,
        keys.view(np.int64),
        (_scramble(keys) >> np.uint64(40)).astype(np.float32) * np.float32(2**-24),
        np.array(temperatures, np.float32).repeat(shape.rows),
        np.array([min(s.top_k, base) for s in settings], np.int32).repeat(shape.rows),
        np.array([s.top_p for s in settings], np.float32).repeat(shape.rows),
        np.array([s.min_p for s in settings], np.float32).repeat(shape.rows),
    ]


def _keys(seeds: np.ndarray, positions: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A key for each draw, from what identifies it within its request and nothing else."""
    return _scramble(_scramble(seeds) + (steps << 40 | positions).astype(np.uint64))


def _scramble(x: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
