"""One call of the network as data: what each sequence is fed, and all of it in one buffer.

A call is either a chunk of prefill or a pass, which samples. It reaches the device in a single
copy. Its shape holds everything that kernel launches depend on, so calls of one shape can replay
one CUDA graph.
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

_COLDEST = 1e-30  # Any lower temperature would round to zero in fp32, which means greedy.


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


class PassShape(NamedTuple):
    """Each sequence's tokens, and the rows that each samples.

    A shorter feed is filled up at its end, where no real token can see the filler.
    """

    counts: tuple[int, ...]
    rows: int
    keeps: Literal["all", "none", "some"]


class ChunkShape(NamedTuple):
    """Room for `tokens` tokens of `sequences` sequences. One more sequence takes the filler."""

    tokens: int
    sequences: int


class Layout(NamedTuple):
    """What any call feeds: two tensors per token, and the rest per sequence."""

    ids: Tensor
    positions: Tensor
    cu_seqlens: Tensor
    slots: Tensor
    lengths: Tensor
    keep: Tensor


class Draws(NamedTuple):
    """How a pass samples: per sequence, and from `wanted` on per sampled row."""

    row_bounds: Tensor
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
    """The arrays of a `Layout`, and for a pass those of its `Draws`, as bytes on the host."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        # Triton compiles again for a pointer that is not aligned to 16 bytes.
        sizes = [array.nbytes + -array.nbytes % 16 for array in arrays]
        self._starts = [0, *accumulate(sizes[:-1])]
        parts = zip(arrays, sizes, strict=True)
        data = bytearray().join(array.tobytes().ljust(size, b"\0") for array, size in parts)
        self.buffer = torch.frombuffer(data, dtype=torch.uint8)

    def layout(self, buffer: Tensor) -> Layout:
        """Views of a copy of `self.buffer`, or of the buffer of any call of the same shape."""
        return Layout._make(self._views(buffer, slice(len(Layout._fields))))

    def draws(self, buffer: Tensor) -> Draws:
        return Draws._make(self._views(buffer, slice(len(Layout._fields), None)))

    def _views(self, buffer: Tensor, which: slice) -> list[Tensor]:
        return [
            buffer[start : start + array.nbytes].view(getattr(torch, array.dtype.name))
            for array, start in zip(self._arrays[which], self._starts[which], strict=True)
        ]


def pack_chunk(
    sequences: Sequence[CachedSequence],
    chunks: Sequence[Sequence[int]],
    shape: ChunkShape,
    padding: CachedSequence,
) -> Packed:
    """Every token is kept. The `padding` sequence stands in for each that is missing."""
    ids = [token for chunk in chunks for token in chunk]
    missing, filler = shape.sequences - len(chunks), shape.tokens - len(ids)
    counts = [*map(len, chunks), *[0] * missing, filler]
    everyone = [*sequences, *[padding] * (missing + 1)]
    return Packed(_layout(everyone, ids + [0] * filler, counts, counts))


def pack_pass(feeds: Sequence[Feed], shape: PassShape, vocabulary: int, stride: int) -> Packed:
    """Ids index the runner's token table: the `vocabulary`, then `stride` samples for each slot."""
    samples = [vocabulary + feed.sequence.slot * stride for feed in feeds]
    ids: list[int] = []
    for feed, count, own in zip(feeds, shape.counts, samples, strict=True):
        ids += [token if token >= 0 else own + ~token for token in feed.ids]
        ids += [0] * (count - len(feed.ids))
    sequences, keep = [feed.sequence for feed in feeds], [feed.keep for feed in feeds]
    layout = _layout(sequences, ids, shape.counts, keep)
    return Packed(layout + _draws(feeds, shape, np.array(samples), vocabulary))


def _layout(
    sequences: Sequence[CachedSequence], ids: list[int], counts: Sequence[int], keep: Sequence[int]
) -> list[np.ndarray]:
    cu_seqlens = np.array([0, *accumulate(counts)], np.int32)
    lengths = np.array([sequence.length for sequence in sequences], np.int32)
    return [
        np.array(ids, np.int64),
        np.arange(len(ids), dtype=np.int64) + np.repeat(lengths - cu_seqlens[:-1], counts),
        cu_seqlens,
        np.array([sequence.slot for sequence in sequences], np.int32),
        lengths,
        np.array(keep, np.int32),
    ]


def _draws(
    feeds: Sequence[Feed], shape: PassShape, samples: np.ndarray, vocabulary: int
) -> list[np.ndarray]:
    def for_each_row(values: list[float], dtype: type) -> np.ndarray:
        return np.array(values, dtype).repeat(shape.rows)

    lengths, first, step, quota = np.array(
        [(feed.sequence.length, feed.first, feed.step, feed.quota) for feed in feeds]
    ).T
    settings = [feed.sampling for feed in feeds]
    starts, row = np.array([0, *accumulate(shape.counts[:-1])]), np.arange(shape.rows)
    seeds = np.array([feed.seed for feed in feeds], np.uint64)
    keys = _keys(seeds[:, None], (lengths + first)[:, None] + row, step[:, None])
    thresholds = [s.threshold if s.unmasking == "threshold" else np.inf for s in settings]
    temperatures = [s.temperature and max(s.temperature, _COLDEST) for s in settings]
    return [
        np.arange(len(feeds) + 1, dtype=np.int32) * shape.rows,
        quota.astype(np.int32),
        np.array(thresholds, np.float32),
        np.array([s.unmasking == "random" for s in settings]),
        (starts + first)[:, None] + row,
        samples[:, None] + row,
        keys.view(np.int64),
        (_scramble(keys) >> 40).astype(np.float32) * np.float32(2**-24),
        for_each_row(temperatures, np.float32),
        for_each_row([min(s.top_k, vocabulary) for s in settings], np.int32),
        for_each_row([s.top_p for s in settings], np.float32),
        for_each_row([s.min_p for s in settings], np.float32),
    ]


def _keys(seeds: np.ndarray, positions: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A key for each draw, from what identifies it within its request and nothing else."""
    return _scramble(_scramble(seeds) + (steps << 40 | positions).astype(np.uint64))


def _scramble(x: np.ndarray) -> np.ndarray:
    """One step of SplitMix64, on an array of uint64."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
