"""Pools of slots and pages, the sequences that hold them, and the steps that continue those."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from longreach.errors import LongreachError
from longreach.spec.layer import Page, Slot, Storage
from longreach.spec.model import ModelSpec
from longreach.state.backlog import Backlog
from longreach.state.step import Deferred, History, Keeps, Rows, Sequences, Step

PAGE_SIZE = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def upload(array: ndarray, device: torch.device) -> Tensor:
    """An array on `device`, without waiting for the work that is queued there."""
    tensor, on_gpu = torch.from_numpy(array), device.type == "cuda"
    return (tensor.pin_memory() if on_gpu else tensor).to(device, non_blocking=on_gpu)


@dataclass(eq=False)
class CachedSequence:
    """One sequence's share of a cache: a slot, its pages in order, and its committed tokens."""

    slot: int
    _lengths: ndarray
    pages: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return int(self._lengths[self.slot])

    @length.setter
    def length(self, length: int) -> None:
        self._lengths[self.slot] = length


class Cache:
    """Every block's storage: slot tensors (slots, ...) and page tensors (pages, PAGE_SIZE, ...).

    A slot is zeroed when a sequence opens. Pages are not: nothing reads past a sequence's length.
    What is committed is never written again, so saved prefixes and sequences share pages.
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
        # How many sequences, and how many saved prefixes, hold each page that is not free.
        self._users: Counter[int] = Counter()
        self._savers: Counter[int] = Counter()
        self._slot_views: dict[int, list[Tensor]] = {}
        self.lengths = np.zeros(slots, np.int32)
        self._table = torch.empty(slots, 0, dtype=torch.int32, device=device)
        self._unsent: dict[tuple[int, int], int] = {}  # entries that the table has yet to get
        self.backlog: Backlog | None = None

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
        self.settle([sequence.slot])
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

    def settle(self, slots: Sequence[int] | ndarray) -> None:
        """Bring these slots' states up to their lengths."""
        if self.backlog:
            self.backlog.settle(np.asarray(slots))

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

    def page_table(self, tokens: int = 1) -> Tensor:
        """Each slot's pages, on the device. It moves only to make room for `tokens` a slot."""
        width = max(1, pages_for(tokens) * self.paged, *(index + 1 for _, index in self._unsent))
        if width > self._table.shape[1]:
            with torch.inference_mode(False):
                self._table = torch.nn.functional.pad(self._table, (0, width))
        if self._unsent:
            entries = np.array([(*at, page) for at, page in self._unsent.items()], np.int32)
            slots, indices, pages = upload(entries, self.device).T
            self._table[slots, indices] = pages
            self._unsent.clear()
        return self._table

    def _take_slot(self, length: int, pages: list[int]) -> CachedSequence:
        sequence = CachedSequence(self.free_slots.pop(), self.lengths)
        sequence.length = length
        self._append(sequence, pages)
        return sequence

    def _append(self, sequence: CachedSequence, pages: list[int]) -> None:
        self._users.update(pages)
        for index, page in enumerate(pages, len(sequence.pages)):
            self._unsent[sequence.slot, index] = page
        sequence.pages += pages

    def open(self) -> CachedSequence:
        sequence = self._take_slot(0, [])
        if entries := self._slot_bytes(sequence.slot):
            torch._foreach_zero_(entries)
        return sequence

    def save(self, sequence: CachedSequence) -> tuple[list[int], Tensor | None]:
        """The pages of a sequence's tokens, held until `discard`, and the bytes of its slot."""
        self.settle([sequence.slot])
        pages = sequence.pages[: pages_for(sequence.length)]
        entries = self._slot_bytes(sequence.slot)
        state = torch.cat(entries) if entries else None
        self._savers.update(pages)
        return pages, state

    def resume(self, length: int, pages: list[int], state: Tensor | None) -> CachedSequence:
        """A new sequence from what `save` gave. Without slot storage it may have any `length`.

        It takes a free page for its copy of an unfinished one.
        """
        sequence = self._take_slot(length, pages[: length // PAGE_SIZE])
        if state is not None:
            entries = self._slot_bytes(sequence.slot)
            state = state.to(self.device, non_blocking=True)
            torch._foreach_copy_(entries, state.split([len(entry) for entry in entries]))
        if self.paged and length % PAGE_SIZE:
            self.reserve(sequence, 0)
            source, target = pages[length // PAGE_SIZE], sequence.pages[-1]
            held = list(self.tensors(Page))
            torch._foreach_copy_([t[target] for t in held], [t[source] for t in held])
        return sequence

    def fork(self, source: CachedSequence) -> CachedSequence:
        pages, state = self.save(source)
        self.discard(pages)
        return self.resume(source.length, pages, state)

    def discard(self, pages: list[int]) -> None:
        self._let_go(pages, self._savers)

    def release(self, sequence: CachedSequence) -> None:
        if self.backlog:
            self.backlog.counts[sequence.slot] = 0
        self.free_slots.append(sequence.slot)
        self._let_go(sequence.pages, self._users)
        sequence.pages = []

    def _let_go(self, pages: list[int], holders: Counter[int]) -> None:
        for page in reversed(pages):
            holders[page] -= 1
            if not holders[page]:
                holders.pop(page)
                if page not in self._users and page not in self._savers:
                    self.free_pages.append(page)

    def spare_pages(self, besides: Iterable[int] = ()) -> int:
        """The pages that no sequence holds: free ones, and those of saved prefixes alone."""
        return self.page_count - len(self._users) - sum(page not in self._users for page in besides)

    def pages_needed(self, sequence: CachedSequence, tokens: int) -> int:
        """Free pages that `sequence` must take before it commits `tokens` more."""
        total = pages_for(sequence.length + tokens) if self.paged else 0
        return max(0, total - len(sequence.pages))

    def reserve(self, sequence: CachedSequence, tokens: int) -> None:
        if count := self.pages_needed(sequence, tokens):
            self._append(sequence, [self.free_pages.pop() for _ in range(count)])

    def _slot_bytes(self, slot: int) -> list[Tensor]:
        """Flat views of a slot's entries. Making them takes longer than a GPU's copy of them."""
        if slot not in self._slot_views:
            entries = (tensor[slot].view(-1) for tensor in self.tensors(Slot))
            self._slot_views[slot] = [entry.view(torch.uint8) for entry in entries if len(entry)]
        return self._slot_views[slot]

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
        slots = np.array([sequence.slot for sequence in sequences])
        rows = None if wanted is None else np.array(wanted)
        packed = PackedStep(self, slots, np.array(counts), np.array(keep), rows)
        return packed.step(upload(packed.buffer, self.device))


class PackedStep:
    """A step of a cache as arrays on the host, which reach the device in one buffer.

    The sequences in `slots` are fed `counts` tokens each and commit `keep`. Logits come for all,
    or for `wanted` tokens from `first` on, by default the last. A caller may add `arrays` of its
    own before it reads `buffer`. A step that has the cache's `backlog` may add to it, and must
    feed and keep one token a sequence. For any other, the slots are settled here.
    """

    def __init__(
        self,
        cache: Cache,
        slots: ndarray,
        counts: ndarray,
        keep: ndarray,
        wanted: ndarray | None = None,
        first: ndarray | None = None,
        backlog: Backlog | None = None,
    ) -> None:
        self._cache, self._counts, self._wanted, self.backlog = cache, counts, wanted, backlog
        lengths = cache.lengths[slots]
        cu_seqlens, positions = _ranges(lengths, counts)
        self.arrays = {
            "cu_seqlens": cu_seqlens,
            "positions": positions,
            "slots": slots.astype(np.int32),
            "lengths": lengths,
            "keep": keep.astype(np.int32),
        }
        if wanted is not None:
            starts = cu_seqlens[:-1] + (counts - wanted if first is None else first)
            self.arrays["cu_rows"], self.arrays["rows"] = _ranges(starts, wanted)
        if backlog:
            self.arrays["waiting"] = backlog.counts[slots]
        else:
            cache.settle(slots)

    @cached_property
    def buffer(self) -> ndarray:
        # Triton compiles again for a pointer that is not aligned to 16 bytes.
        parts = (array.tobytes() + bytes(-array.nbytes % 16) for array in self.arrays.values())
        return np.frombuffer(bytearray().join(parts), np.uint8)

    def unpack(self, buffer: Tensor) -> dict[str, Tensor]:
        """The arrays, flat, in a copy of `self.buffer` or in that of any step of the same shape."""
        views, at = {}, 0
        for name, array in self.arrays.items():
            views[name] = buffer[at : at + array.nbytes].view(getattr(torch, array.dtype.name))
            at += array.nbytes + -array.nbytes % 16
        return views

    def step(self, buffer: Tensor, keeps: Keeps | None = None, longest: int | None = None) -> Step:
        """The step in `buffer`. One that is to be replayed on other buffers states the `keeps` and
        the `longest` history of them all, and needs the cache's `page_table` up to date."""
        cache, lengths, keep = self._cache, self.arrays["lengths"], self.arrays["keep"]
        views, table, rows = self.unpack(buffer), cache.page_table(), None
        if longest is None:
            longest = int(lengths.max())
            table = table[:, : max(1, pages_for(int((lengths + keep).max())))]
        history = History(
            cache.storage, views["slots"], table.index_select(0, views["slots"]), views["lengths"],
            views["keep"], keeps or keeps_of(keep, self._counts), longest,
            Deferred(views["waiting"], self.backlog.updates) if self.backlog else None,
        )  # fmt: skip
        if self._wanted is not None:
            rows = Rows(views["rows"], _sequences(views["cu_rows"], self._wanted))
        sequences = _sequences(views["cu_seqlens"], self._counts)
        return Step(sequences, views["positions"], cache.spec.block_size, rows, history)


def keeps_of(keep: ndarray, counts: ndarray) -> Keeps:
    return "all" if (keep == counts).all() else "some" if keep.any() else "none"


def _ranges(starts: ndarray, counts: ndarray) -> tuple[ndarray, ndarray]:
    """The bounds of ranges of `counts` numbers from `starts`, and those ranges end to end."""
    bounds = np.zeros(len(counts) + 1, np.int32)
    bounds[1:] = counts.cumsum()
    shifts = (starts - bounds[:-1]).repeat(counts)
    return bounds, np.arange(len(shifts), dtype=np.int64) + shifts


def _sequences(cu_seqlens: Tensor, counts: ndarray) -> Sequences:
    longest = int(counts.max())
    return Sequences(cu_seqlens, longest, int(counts.min()) == longest)
