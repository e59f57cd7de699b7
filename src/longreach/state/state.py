"""A batch of sequences with a cache of their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from longreach.spec.model import ModelSpec
from longreach.state.cache import Cache
from longreach.state.step import Step


class State:
    """What a model remembers of a batch of sequences. Get one from `Model.new_state`."""

    def __init__(
        self, spec: ModelSpec, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.cache = Cache(spec, batch_size, 0, dtype, device)
        self.sequences = [self.cache.open() for _ in range(batch_size)]

    @property
    def batch_size(self) -> int:
        return len(self.sequences)

    @property
    def lengths(self) -> list[int]:
        """Committed tokens of each sequence."""
        return [sequence.length for sequence in self.sequences]

    @property
    def nbytes(self) -> int:
        """Bytes that the committed tokens occupy; room held for later ones is not counted."""
        spec, itemsize = self.cache.spec, self.cache.dtype.itemsize
        return sum(spec.state_bytes(length, itemsize) for length in self.lengths)

    @contextmanager
    def advancing(
        self, counts: Sequence[int], keep: Sequence[int], wanted: Sequence[int] | None = None
    ) -> Iterator[Step]:
        """Yield the step that feeds `counts` tokens, and count the kept ones once it has run."""
        cache = self.cache
        pairs = list(zip(self.sequences, keep, strict=True))
        needed = sum(cache.pages_needed(s, min(kept, max(counts))) for s, kept in pairs)
        if needed > len(cache.free_pages):
            cache.grow(max(needed - len(cache.free_pages), cache.page_count // 2))
        yield cache.step(self.sequences, counts, keep, wanted)
        for sequence, kept in pairs:
            sequence.length += kept
