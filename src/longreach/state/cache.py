"""Pools of slots and pages, and the sequences that hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.spec.layer import Page, Slot, Storage
from longreach.spec.model import ModelSpec
from longreach.state.step import History, Rows, Sequences, Step

PAGE_SIZE = 64


@dataclass
class CachedSequence:
    """One sequence's share of a cache: a slot, its pages in order, and its committed tokens."""

    slot: int
    pages: list[int] = field(default_factory=list)
    length: int = 0


class Cache:
    """Every block's storage: slot tensors (slots, ...) and page tensors (pages, PAGE_SIZE, ...).

    A slot is zeroed when a sequence opens. Pages are not: nothing reads past a sequence's length.
    """

    def __init__(
        self, spec: ModelSpec, slots: int, pages: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spec, self.dtype, self.device = spec, dtype, device
        self._layout = spec.storage()
        self.paged = spec.token_bytes() > 0
        self.slot_count, self.page_count = slots, pages
        self.storage = [
            {name: self._allocate(entry) for name, entry in block.items()} for block in self._layout
        ]
        self.free_slots = list(reversed(range(slots)))
        self.free_pages = list(reversed(range(pages)))

    def _allocate(self, entry: Storage) -> Tensor:
        precise = torch.promote_types(self.dtype, torch.float32)
        dtype = {"model": self.dtype, "precise": precise, "index": torch.int32}[entry.dtype]
        leading = (self.page_count, PAGE_SIZE) if isinstance(entry, Page) else (self.slot_count,)
        with torch.inference_mode(False):
            return torch.empty(*leading, *entry.shape, dtype=dtype, device=self.device)

    def tensors(self, kind: type[Storage]) -> Iterator[Tensor]:
        """All slot tensors, or all page tensors."""
        for layout, held in zip(self._layout, self.storage, strict=True):
            yield from (held[name] for name, entry in layout.items() if isinstance(entry, kind))

    def grow(self, pages: int) -> None:
        """Add `pages` free pages. The page tensors move."""
        old = self.page_count
        self.page_count += pages
        for layout, held in zip(self._layout, self.storage, strict=True):
            for name, entry in layout.items():
                if isinstance(entry, Page):
                    larger = self._allocate(entry)
                    larger[:old] = held[name]
                    held[name] = larger
        self.free_pages[:0] = reversed(range(old, self.page_count))

    def open(self) -> CachedSequence:
        sequence = CachedSequence(self.free_slots.pop())
        for tensor in self.tensors(Slot):
            tensor[sequence.slot].zero_()
        return sequence

    def release(self, sequence: CachedSequence) -> None:
        self.free_slots.append(sequence.slot)
        self.free_pages.extend(reversed(sequence.pages))

    def pages_needed(self, sequence: CachedSequence, tokens: int) -> int:
        """Free pages that `sequence` must take before it commits `tokens` more."""
        total = -(-(sequence.length + tokens) // PAGE_SIZE) if self.paged else 0
        return max(0, total - len(sequence.pages))

    def reserve(self, sequence: CachedSequence, tokens: int) -> None:
        for _ in range(self.pages_needed(sequence, tokens)):
            sequence.pages.append(self.free_pages.pop())

    def step(
        self,
        sequences: Sequence[CachedSequence],
        counts: Sequence[int],
        keep: Sequence[int],
        wanted: Sequence[int] | None = None,
    ) -> Step:
        """The step that feeds each sequence `counts` tokens and commits the first `keep`.

        Logits come for the last `wanted` tokens of each, or for all. Pages are reserved here; the
        caller adds `keep` to each sequence's length once the step has run.
        """
        size = self.spec.block_size
        for count, kept in zip(counts, keep, strict=True):
            if not 0 <= kept <= count:
                raise LongreachError(
                    f"keep is {kept}, but must be from 0 to the {count} tokens fed"
                )
            if kept % size:
                raise LongreachError(
                    f"a diffusion model commits whole blocks of {size} tokens, not {kept}; "
                    f"pass keep={kept - kept % size} and feed the rest again with its block"
                )
        for sequence, kept in zip(sequences, keep, strict=True):
            self.reserve(sequence, kept)
        widest = max(1, *(len(sequence.pages) for sequence in sequences))
        table = [
            [s.slot, s.length, kept, *s.pages, *[0] * (widest - len(s.pages))]
            for s, kept in zip(sequences, keep, strict=True)
        ]
        columns = torch.tensor(table, dtype=torch.int32, device=self.device)
        slots, lengths, kept_counts = columns[:, :3].T.contiguous()
        keeps: Literal["all", "none", "some"] = (
            "all" if list(keep) == list(counts) else "some" if any(keep) else "none"
        )
        longest = max(sequence.length for sequence in sequences)
        pages = columns[:, 3:].contiguous()
        history = History(self.storage, slots, pages, lengths, kept_counts, keeps, longest)
        packed = Sequences.of_lengths(counts, self.device)
        owner, offset = packed.locate(sum(counts))
        rows = None if wanted is None else Rows.last(wanted, counts, self.device)
        return Step(packed, lengths[owner] + offset, size, rows, history)
