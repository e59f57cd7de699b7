"""Pools of slots and pages, and the sequences that hold them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.spec.layer import Page, Slot, Storage
from longreach.spec.model import ModelSpec
from longreach.state.step import History, Rows, Sequences, Step

PAGE_SIZE = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass
class CachedSequence:
    """One sequence's share of a cache: a slot, its pages in order, and its committed tokens."""

    slot: int
    pages: list[int] = field(default_factory=list)
    length: int = 0


class Cache:
    """Every block's storage: slot tensors (slots, ...) and page tensors (pages, PAGE_SIZE, ...).

    A slot is zeroed when a sequence opens. Pages are not: nothing reads past a sequence's length.
    Forked sequences share their full pages, which are never written again.
    """

    def __init__(
        self, spec: ModelSpec, slots: int, pages: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spec, self.dtype, self.device = spec, dtype, device
        self._layout = spec.storage()
        self.paged = spec.token_bytes() > 0
        self.slot_count, self.page_count = slots, pages if self.paged else 0
        self.storage = [
            {name: self._allocate(entry) for name, entry in block.items()} for block in self._layout
        ]
        self.free_slots = list(reversed(range(slots)))
        self.free_pages = list(reversed(range(self.page_count)))
        self._holders: Counter[int] = Counter()

    def _allocate(self, entry: Storage) -> Tensor:
        precise = torch.promote_types(self.dtype, torch.float32)
        dtype = {"model": self.dtype, "precise": precise, "index": torch.int32}[entry.dtype]
        leading = (self.page_count, PAGE_SIZE) if isinstance(entry, Page) else (self.slot_count,)
        with torch.inference_mode(False):
            return torch.empty(*leading, *entry.shape, dtype=dtype, device=self.device)

    def tensors(self, kind: type[Storage]) -> Iterator[Tensor]:
        """All slot tensors, or all page tensors."""
        return (held for _, paged, held in self.named_tensors() if paged == (kind is Page))

    def named_tensors(self) -> Iterator[tuple[str, bool, Tensor]]:
        """Every tensor, after its name `block.entry` and whether it is paged."""
        for index, (layout, held) in enumerate(zip(self._layout, self.storage, strict=True)):
            for name, entry in layout.items():
                yield f"{index}.{name}", isinstance(entry, Page), held[name]

    def read(self, sequence: CachedSequence) -> dict[str, Tensor]:
        """What a sequence has committed: views of its slots, and its tokens' entries in order."""
        addresses = self._addresses(sequence)
        return {
            name: held[addresses if paged else sequence.slot]
            for name, paged, held in self.named_tensors()
        }

    def write(self, sequence: CachedSequence, length: int, tensors: Mapping[str, Tensor]) -> None:
        """Give an empty sequence what `read` gave for one of `length` tokens, in any cache."""
        self.reserve(sequence, length)
        sequence.length = length
        addresses = self._addresses(sequence)
        for name, paged, held in self.named_tensors():
            held[addresses if paged else sequence.slot] = tensors[name].to(held)

    def _addresses(self, sequence: CachedSequence) -> tuple[Tensor, Tensor]:
        """The page and the place in it of each of a sequence's committed tokens."""
        pages = torch.tensor(sequence.pages, dtype=torch.int64, device=self.device)
        positions = torch.arange(sequence.length * self.paged, device=self.device)
        return pages[positions // PAGE_SIZE], positions % PAGE_SIZE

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
        if entries := self._entries(Slot, sequence.slot):
            torch._foreach_zero_(entries)
        return sequence

    def fork(self, source: CachedSequence, length: int | None = None) -> CachedSequence:
        """A new sequence in the same state. Without slot storage, it may stop at a `length`."""
        length = source.length if length is None else length
        shared = source.pages[: length // PAGE_SIZE]
        self._holders.update(shared)
        sequence = CachedSequence(self.free_slots.pop(), shared, length)
        self._copy(Slot, source.slot, sequence.slot)
        if self.pages_to_fork(length):
            self.reserve(sequence, 0)
            self._copy(Page, source.pages[length // PAGE_SIZE], sequence.pages[-1])
        return sequence

    def pages_to_fork(self, length: int) -> int:
        """Free pages that a fork takes: one for the copy of an unfinished page."""
        return int(self.paged and length % PAGE_SIZE > 0)

    def trim(self, sequence: CachedSequence, length: int | None = None) -> None:
        """Let go of the pages beyond `length`, by default beyond the committed tokens."""
        needed = pages_for(sequence.length if length is None else length)
        while len(sequence.pages) > needed:
            page = sequence.pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                self.free_pages.append(page)

    def release(self, sequence: CachedSequence) -> None:
        self.free_slots.append(sequence.slot)
        self.trim(sequence, 0)

    def held_only_by(self, sequences: Sequence[CachedSequence]) -> int:
        """Pages that releasing `sequences` would free."""
        held = Counter(chain.from_iterable(sequence.pages for sequence in sequences))
        return sum(self._holders[page] == count for page, count in held.items())

    def pages_needed(self, sequence: CachedSequence, tokens: int) -> int:
        """Free pages that `sequence` must take before it commits `tokens` more."""
        total = pages_for(sequence.length + tokens) if self.paged else 0
        return max(0, total - len(sequence.pages))

    def reserve(self, sequence: CachedSequence, tokens: int) -> None:
        taken = [self.free_pages.pop() for _ in range(self.pages_needed(sequence, tokens))]
        self._holders.update(taken)
        sequence.pages += taken

    def _entries(self, kind: type[Storage], index: int) -> list[Tensor]:
        return [tensor[index] for tensor in self.tensors(kind)]

    def _copy(self, kind: type[Storage], source: int, target: int) -> None:
        if entries := self._entries(kind, target):
            torch._foreach_copy_(entries, self._entries(kind, source))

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
