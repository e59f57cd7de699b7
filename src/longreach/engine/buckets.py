"""Rounds calls up to a few shapes, so that a few CUDA graphs serve them all.

Shapes are listed largest first, so that later captures reuse the memory of earlier ones.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from longreach.engine.batch import ChunkShape, PassShape


class PassBuckets:
    """A narrow feed is one block: a token to decode, or a block to denoise. A wide one also
    commits what came before: a finished block, or the drafts last accepted.

    Wide feeds come first, so requests that are out of phase do not all pay for the width of one.
    """

    def __init__(self, max_batch: int, block_size: int, diffusion: bool, drafts: int) -> None:
        self._sizes = _up_to(max_batch, (1, 2, 4, 8, 12, 16, 24, *range(32, max_batch, 16)))
        self._block_size, self._diffusion, self._drafts = block_size, diffusion, drafts

    def fit(self, counts: Sequence[int]) -> PassShape:
        """The least shape that holds feeds of these falling `counts`."""
        size = next(size for size in self._sizes if size >= len(counts))
        wide = sum(count > self._block_size for count in counts)
        return self._shape(size, next(n for n in self._wide_counts(size) if n >= wide))

    def __iter__(self) -> Iterator[PassShape]:
        for size in reversed(self._sizes):
            yield from (self._shape(size, wide) for wide in reversed(self._wide_counts(size)))

    def _wide_counts(self, size: int) -> list[int]:
        if self._diffusion:
            return sorted({0, -(-size // 4), size})
        return [0, size] if self._drafts else [0]

    def _shape(self, size: int, wide: int) -> PassShape:
        block = self._block_size
        if self._diffusion:
            counts = (2 * block,) * wide + (block,) * (size - wide)
            return PassShape(counts, block, "some" if wide else "none")
        if wide:
            return PassShape((2 * self._drafts + 1,) * size, self._drafts + 1, "some")
        return PassShape((1,) * size, 1, "all")


class ChunkBuckets:
    """Even an empty sequence has its recurrent state copied, so no shape has room for many."""

    def __init__(self, max_batch: int, block_size: int, most_tokens: int) -> None:
        sizes = (128, 256, 512, 1024, 1536, *range(2048, most_tokens, 1024))
        self._tokens = _up_to(most_tokens, sorted({size + -size % block_size for size in sizes}))
        self._sequences = _up_to(min(max_batch, 32), (1, 8))

    def fit(self, counts: Sequence[int]) -> ChunkShape | None:
        """The least shape that holds chunks of these `counts`, if any does."""
        tokens = next(size for size in self._tokens if size >= sum(counts))
        shapes = (ChunkShape(tokens, size) for size in self._sequences if size >= len(counts))
        return next(shapes, None)

    def __iter__(self) -> Iterator[ChunkShape]:
        return map(ChunkShape._make, product(self._tokens[::-1], self._sequences[::-1]))


def _up_to(largest: int, sizes: Sequence[int]) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]
