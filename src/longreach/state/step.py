"""One call of the network: which packed tokens belong to which sequence, and what is kept.

Tensors here live on the model's device. Plain fields are bounds known on the host, so kernels can
be launched, and captured in a CUDA graph, without reading anything back.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor

from longreach.errors import LongreachError

T = TypeVar("T")
Keeps = Literal["all", "none", "some"]


@dataclass(frozen=True)
class Sequences:
    """Sequence s holds the packed tokens `cu_seqlens[s]:cu_seqlens[s + 1]`, and may be empty.

    None is longer than `longest`; if `uniform`, each has exactly that length.
    """

    bounds: Tensor  # The released name of `cu_seqlens`.
    longest: int
    uniform: bool = False

    @classmethod
    def equal(cls, count: int, length: int, device: torch.device) -> Self:
        return cls(torch.arange(count + 1, dtype=torch.int32, device=device) * length, length, True)

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], device: torch.device) -> Self:
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        return cls(bounds, max(lengths), len(set(lengths)) == 1)

    @classmethod
    def of_batch(
        cls, batch: int, length: int, cu_seqlens: Tensor | None, device: torch.device
    ) -> Self:
        """The rows of a user's batch, or the sequences that their `cu_seqlens` packs in one row."""
        if cu_seqlens is None:
            return cls.equal(batch, length, device)
        cu_seqlens = torch.as_tensor(cu_seqlens)
        if batch != 1:
            raise LongreachError(f"cu_seqlens needs a batch of one packed row, got {batch} rows")
        if cu_seqlens.ndim != 1 or len(cu_seqlens) < 2 or cu_seqlens.is_floating_point():
            raise LongreachError("cu_seqlens must be a vector of two or more integers")
        if torch.compiler.is_compiling() or (
            cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            return cls(cu_seqlens.to(device, torch.int32).contiguous(), length)
        bounds = cu_seqlens.tolist()
        lengths = [end - start for start, end in pairwise(bounds)]
        if bounds[0] != 0 or bounds[-1] != length or min(lengths) < 0:
            raise LongreachError(f"cu_seqlens must rise from 0 to the length, {length}")
        return cls.of_lengths(lengths, device)

    @property
    def cu_seqlens(self) -> Tensor:
        return self.bounds

    @property
    def count(self) -> int:
        return self.cu_seqlens.shape[0] - 1

    def spans(self) -> list[tuple[int, int]]:
        """Each sequence's start and end. Waits for the device."""
        return list(pairwise(self.cu_seqlens.tolist()))

    def locate(self, tokens: int) -> tuple[Tensor, Tensor]:
        """For each of the packed `tokens`, its sequence and its offset in that sequence."""
        index = torch.arange(tokens, device=self.cu_seqlens.device)
        owner = torch.bucketize(index, self.cu_seqlens[1:-1], right=True)
        return owner, index - self.cu_seqlens[owner]


@dataclass(frozen=True)
class Rows:
    """The tokens whose logits are wanted: rising indices, and their split into sequences."""

    index: Tensor
    sequences: Sequences

    @classmethod
    def last(cls, counts: Sequence[int], lengths: Sequence[int], device: torch.device) -> Self:
        """The last `counts[s]` tokens of each sequence."""
        ends = zip(counts, accumulate(lengths), strict=True)
        index = [row for count, end in ends for row in range(end - count, end)]
        rows = torch.tensor(index, dtype=torch.int64, device=device)
        return cls(rows, Sequences.of_lengths(counts, device))


@dataclass(frozen=True)
class Deferred:
    """Of a pass that uses the `Backlog`: how many tokens wait for each sequence, and where the
    `updates` of each tensor of states are."""

    counts: Tensor
    updates: Mapping[Tensor, Tensor]


@dataclass(frozen=True)
class History:
    """Where each sequence's earlier tokens are cached, and how many new ones join them.

    Sequence s has `lengths[s]` committed tokens, owns entry `slots[s]` of every slot tensor, and
    has position p at `[pages[s, p // page_size], p % page_size]` of every page tensor. Its first
    `keep[s]` new tokens are committed; the rest leave no trace. `keeps` is what the host knows of
    `keep`, and no sequence has more than `longest` committed tokens. Tensors are int32.
    """

    storage: Sequence[Mapping[str, Tensor]]
    slots: Tensor
    pages: Tensor
    lengths: Tensor
    keep: Tensor
    keeps: Keeps
    longest: int
    deferred: Deferred | None = None


@dataclass(frozen=True)
class Step:
    """Packed tokens, each of which sees its own block and the earlier ones of its sequence.

    With `history` the sequences continue cached ones. With `two_streams` the tokens come twice,
    clean and then noised, `sequences` describes the first half in whole blocks, and a noised block
    sees itself and the clean blocks before it.
    """

    sequences: Sequences
    positions: Tensor
    block_size: int = 1
    wanted: Rows | None = None
    history: History | None = None
    two_streams: bool = False
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def whole(
        cls, sequences: Sequences, tokens: int, block_size: int = 1, wanted: Rows | None = None
    ) -> Self:
        """Sequences that start here and leave nothing behind, as in training."""
        return cls(sequences, sequences.locate(tokens)[1], block_size, wanted)

    @classmethod
    def clean_and_noised(cls, sequences: Sequences, tokens: int, block_size: int) -> Self:
        """Two streams of `tokens` each, of which the noised one is wanted."""
        positions = sequences.locate(tokens)[1].repeat(2)
        noised = Rows(torch.arange(tokens, 2 * tokens, device=positions.device), sequences)
        return cls(sequences, positions, block_size, noised, two_streams=True)

    @property
    def tokens(self) -> int:
        return self.positions.shape[0]

    def derive(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Something that follows from the step alone, computed once for all layers."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def block_spans(self) -> tuple[Tensor, Tensor]:
        """For each token, the packed indices at which its block starts and ends."""

        def compute() -> tuple[Tensor, Tensor]:
            index = torch.arange(self.tokens, device=self.positions.device)
            start = index - self.positions % self.block_size
            end = start + self.block_size
            if not self.two_streams:
                owner, _ = self.sequences.locate(self.tokens)
                end = torch.minimum(end, self.sequences.cu_seqlens[owner + 1])
            return start, end

        return self.derive("block spans", compute)

    def reversed_blocks(self) -> tuple["Step", Tensor]:
        """A step whose sequences are this one's blocks, and the index that reverses each block."""

        def compute() -> tuple[Step, Tensor]:
            size, device, sequences = self.block_size, self.positions.device, self.sequences
            start, end = self.block_spans()
            index = torch.arange(self.tokens, device=device)
            if self.two_streams or (sequences.uniform and sequences.longest % size == 0):
                blocks = Sequences.equal(self.tokens // size, size, device)
            else:  # At most one short block a sequence; the surplus ones are empty.
                most = self.tokens // size + sequences.count
                starts = torch.nonzero_static(start == index, size=most + 1, fill_value=self.tokens)
                blocks = Sequences(starts.flatten().int(), size)
            return Step(blocks, self.positions), start + end - 1 - index

        return self.derive("reversed blocks", compute)
