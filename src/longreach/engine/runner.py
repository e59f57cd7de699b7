"""Runs a network against a cache: chunks of prefill, and passes that sample on the device."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from longreach.engine.batch import (
    ChunkShape,
    Draws,
    Feed,
    Layout,
    Packed,
    PassShape,
    pack_chunk,
    pack_pass,
)
from longreach.engine.buckets import ChunkBuckets, PassBuckets
from longreach.engine.budget import Budget
from longreach.engine.flight import Flight
from longreach.engine.graphs import Graphs
from longreach.engine.scoring import Scores, score
from longreach.engine.settings import Sampling
from longreach.engine.unmasking import reveal
from longreach.network import Network
from longreach.ops.compiled.recording import Replayer
from longreach.ops.sampling import sample
from longreach.state import CachedSequence, History, Rows, Sequences, Step
from longreach.state.cache import pages_for

EAGER_CHUNKS = 2
"""Capturing costs about two chunks, so without a warm-up that many of each shape run eagerly."""

_GREEDY = Sampling(temperature=0)
_FEW_TOKENS = 16  # A CPU spends a larger pass on arithmetic, and gains little from replaying it.


class Runner:
    """Samples ids below `limit`, for feeds with at most `drafts` drafts.

    One slot and one page of its cache belong to the sequence that pads a call to a graph's shape.
    """

    def __init__(
        self, network: Network, budget: Budget, limit: int, drafts: int, graphs: bool
    ) -> None:
        spec, device, block = network.spec, network.device, network.spec.block_size
        self.network, self.cache, self._limit = network, budget.cache(network), limit
        self._max_context = budget.max_context + -budget.max_context % block
        chunk_tokens = min(budget.chunk_tokens, budget.max_batch * self._max_context)
        self._chunk_buckets = ChunkBuckets(budget.max_batch, block, chunk_tokens)
        self._pass_buckets = PassBuckets(
            budget.max_batch, block, spec.objective == "diffusion", drafts
        )
        self._chunk_graphs = Graphs("prefill", network.head_weight, graphs)
        self._pass_graphs = Graphs("decoding", network.head_weight, graphs)
        self._chunks_seen: Counter[ChunkShape] = Counter()
        self._replayer = Replayer[tuple[Tensor, ...]]() if graphs and device.type == "cpu" else None
        # Each id at its own index, and then each slot's latest samples: one gather resolves a
        # feed's ids, whether the host knew them or not.
        self._stride, slots = max(block, drafts + 1), self.cache.slot_count
        self._tokens = torch.arange(spec.vocab_size + slots * self._stride, device=device)
        self._tokens[spec.vocab_size :] = 0
        # The padding's page is page 0, so its row of zeros has room for any amount of filler.
        width = pages_for(max(self._max_context, chunk_tokens)) if self.cache.paged else 1
        self._pages = torch.zeros(slots, width, dtype=torch.int32, device=device)
        self._padding = self.cache.open()
        self.cache.reserve(self._padding, 1)

    @property
    def graph_count(self) -> int:
        return len(self._chunk_graphs) + len(self._pass_graphs)

    def attach(self, sequence: CachedSequence) -> None:
        """Tell the device a sequence's pages, all of which are reserved before it runs."""
        if sequence.pages:
            pages = torch.tensor(sequence.pages, dtype=torch.int32)
            self._pages[sequence.slot, : len(pages)].copy_(pages, non_blocking=True)

    def prefill(self, sequences: Sequence[CachedSequence], chunks: Sequence[Sequence[int]]) -> None:
        """Commit a chunk to each sequence."""
        shape = self._chunk_buckets.fit([len(chunk) for chunk in chunks])
        if shape is None or not self._replays_chunk(shape):
            self.prefill_with_rows(sequences, chunks, [0] * len(chunks))
            return
        self._chunk_graphs.replay(shape, pack_chunk(sequences, chunks, shape, self._padding))
        _advance(sequences, chunks)

    def prefill_with_rows(
        self,
        sequences: Sequence[CachedSequence],
        chunks: Sequence[Sequence[int]],
        wanted: Sequence[int],
    ) -> tuple[Tensor, ...]:
        """`prefill` without a graph. Returns the hidden rows of each chunk's last `wanted`."""
        counts = [len(chunk) for chunk in chunks]
        step = self.cache.step(sequences, counts, counts, wanted)
        ids = torch.tensor([token for chunk in chunks for token in chunk], device=self.cache.device)
        hidden = self.network(ids, step).hidden
        _advance(sequences, chunks)
        return hidden.split(list(wanted))

    def score(self, hidden: Tensor, tokens: Tensor, top: int) -> Scores:
        return score(self.network, hidden, tokens.to(hidden.device), top, self._limit)

    def launch(self, feeds: Sequence[Feed]) -> Flight:
        """Start a pass, and count its kept tokens as committed. Nothing waits for its results."""
        order = sorted(range(len(feeds)), key=lambda index: -len(feeds[index].ids))
        feeds = [feeds[index] for index in order]
        shape = self._pass_buckets.fit([len(feed.ids) for feed in feeds])
        if self._capture_pass(shape):
            tokens, probability, hidden = self._pass_graphs.replay(shape, self._pack(feeds, shape))
        else:
            tokens, probability, hidden = self._unpadded_pass(feeds)
        scores = {}
        for row, feed in enumerate(feeds):
            feed.sequence.length += feed.keep
            if feed.sampling.logprobs is not None:
                # Rows that are still masked get a stand-in; nobody reads their scores.
                chosen = tokens[row].clamp(max=self._limit - 1)
                scores[row] = self.score(hidden[row], chosen, feed.sampling.logprobs)
        return Flight(order, tokens, probability, scores)

    def capture_all(self) -> None:
        for chunk_shape in self._chunk_buckets:
            self._capture_chunk(chunk_shape)
        for pass_shape in self._pass_buckets:
            self._capture_pass(pass_shape)

    def _replays_chunk(self, shape: ChunkShape) -> bool:
        self._chunks_seen[shape] += 1
        worthwhile = shape in self._chunk_graphs or self._chunks_seen[shape] > EAGER_CHUNKS
        return worthwhile and self._capture_chunk(shape)

    def _capture_chunk(self, shape: ChunkShape) -> bool:
        only_padding = partial(pack_chunk, [], [], shape, self._padding)
        return self._chunk_graphs.capture(shape, partial(self._chunk, shape), only_padding)

    def _capture_pass(self, shape: PassShape) -> bool:
        only_padding = partial(self._pack, [], shape)
        return self._pass_graphs.capture(shape, partial(self._pass, shape), only_padding)

    def _pack(self, feeds: Sequence[Feed], shape: PassShape) -> Packed:
        padding = Feed(self._padding, [], int(shape.keeps == "all"), 0, _GREEDY, 0)
        padded = [*feeds, *[padding] * (len(shape.counts) - len(feeds))]
        return pack_pass(padded, shape, self.network.spec.vocab_size, self._stride)

    def _chunk(self, shape: ChunkShape, packed: Packed, buffer: Tensor) -> tuple[Tensor, ...]:
        layout = packed.layout(buffer)
        no_rows = Rows(
            layout.positions[:0], Sequences(torch.zeros_like(layout.cu_seqlens), 0, True)
        )
        sequences = Sequences(layout.cu_seqlens, shape.tokens)
        self.network(layout.ids, self._step(layout, sequences, "all", no_rows))
        return ()

    def _pass(self, shape: PassShape, packed: Packed, buffer: Tensor) -> tuple[Tensor, ...]:
        """Tokens, their probabilities and their hidden rows, each (sequences, rows, ...)."""
        return self._choose(shape, packed.draws(buffer), *self._logits(shape, packed, buffer))

    def _unpadded_pass(self, feeds: Sequence[Feed]) -> tuple[Tensor, ...]:
        shape = _exact_shape(feeds)
        packed = self._pack(feeds, shape)
        buffer = packed.buffer.to(self.cache.device, non_blocking=True)
        if self._replayer is None or sum(shape.counts) > _FEW_TOKENS:
            return self._pass(shape, packed, buffer)
        replayed = self._replayer(shape, partial(self._logits, shape, packed), buffer)
        return self._choose(shape, packed.draws(buffer), *replayed)

    def _logits(self, shape: PassShape, packed: Packed, buffer: Tensor) -> tuple[Tensor, ...]:
        """The ids fed, and the hidden rows and logits of those that are sampled."""
        layout, longest, wanted = packed.layout(buffer), max(shape.counts), None
        if longest > shape.rows:
            draws = packed.draws(buffer)
            wanted = Rows(draws.wanted, Sequences(draws.row_bounds, shape.rows, uniform=True))
        sequences = Sequences(layout.cu_seqlens, longest, uniform=min(shape.counts) == longest)
        ids = self._tokens.index_select(0, layout.ids)
        hidden = self.network(ids, self._step(layout, sequences, shape.keeps, wanted)).hidden
        return ids, hidden, self.network.logits(hidden)[:, : self._limit]

    def _choose(
        self, shape: PassShape, draws: Draws, ids: Tensor, hidden: Tensor, logits: Tensor
    ) -> tuple[Tensor, ...]:
        grid, mask = (len(shape.counts), shape.rows), self.network.spec.mask_token_id
        drawn = sample(logits, draws.keys, draws.temperature, draws.top_k, draws.top_p, draws.min_p)
        tokens, probability = (tensor.view(grid) for tensor in drawn)
        if mask is not None:
            block = (ids if len(ids) == len(hidden) else ids[draws.wanted]).view(grid)
            rank = torch.where(draws.at_random[:, None], draws.noise.view(grid), probability)
            revealed = reveal(block == mask, rank, draws.quota, draws.threshold)
            tokens = torch.where(revealed, tokens, block)
        self._tokens.index_copy_(0, draws.destinations, tokens.flatten())
        return tokens, probability, hidden.unflatten(0, grid)

    def _step(
        self,
        layout: Layout,
        sequences: Sequences,
        keeps: Literal["all", "none", "some"],
        wanted: Rows | None,
    ) -> Step:
        pages = self._pages.index_select(0, layout.slots)
        history = History(
            self.cache.storage, layout.slots, pages, layout.lengths, layout.keep, keeps,
            self._max_context,
        )  # fmt: skip
        return Step(sequences, layout.positions, self.network.spec.block_size, wanted, history)


def _advance(sequences: Sequence[CachedSequence], chunks: Sequence[Sequence[int]]) -> None:
    for sequence, chunk in zip(sequences, chunks, strict=True):
        sequence.length += len(chunk)


def _exact_shape(feeds: Sequence[Feed]) -> PassShape:
    rows = max(len(feed.ids) - feed.first for feed in feeds)
    counts = tuple(feed.first + rows for feed in feeds)
    keep = tuple(feed.keep for feed in feeds)
    return PassShape(counts, rows, "all" if keep == counts else "some" if any(keep) else "none")
