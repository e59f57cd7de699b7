"""Runs a network against a cache: chunks of prefill, and passes that sample on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.engine.batch import Feed, Inputs, Packed, Shape
from longreach.engine.events import Logprob
from longreach.engine.graphs import Buckets, graphs_for
from longreach.engine.scoring import Scores, score
from longreach.engine.settings import Sampling
from longreach.engine.unmasking import reveal
from longreach.network import Network
from longreach.ops.backend import warn_slow
from longreach.ops.compiled.recording import Replayer
from longreach.ops.sampling import sample
from longreach.state import Cache, CachedSequence, History, Rows, Sequences, Step
from longreach.state.cache import pages_for

_GREEDY = Sampling(temperature=0)
_FEW_TOKENS = 16  # A CPU spends a larger pass on arithmetic, and gains little from replaying it.


class Result(NamedTuple):
    """A feed's samples, or under diffusion its block as it now stands."""

    tokens: list[int]
    finite: bool
    logprobs: list[Logprob]


class Flight:
    """A launched pass whose results are on their way to the host."""

    def __init__(
        self, order: Sequence[int], tokens: Tensor, finite: Tensor, scores: dict[int, Scores]
    ) -> None:
        def fetch(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", non_blocking=True)

        self._order = order
        self._tokens, self._finite = fetch(tokens), fetch(finite)
        self._scores = {row: Scores._make(map(fetch, pair)) for row, pair in scores.items()}
        self._landed = (
            torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        )

    def wait(self) -> list[Result]:
        """The results in the order of the feeds. Later passes keep running meanwhile."""
        if self._landed is not None:
            self._landed.synchronize()
        tokens, finite = self._tokens.tolist(), self._finite.isfinite().all(1).tolist()
        return [
            Result(
                tokens[row], finite[row], self._scores[row].read() if row in self._scores else []
            )
            for row in sorted(range(len(self._order)), key=self._order.__getitem__)
        ]


class Runner:
    """Samples ids below `limit`, for feeds with at most `drafts` drafts.

    It takes one slot and one page of the cache for the sequences that pad a graph's batch.
    """

    def __init__(
        self,
        network: Network,
        cache: Cache,
        limit: int,
        max_batch: int,
        max_context: int,
        drafts: int,
        graphs: bool,
    ) -> None:
        spec, device = network.spec, network.device
        self.network, self.cache, self._limit = network, cache, limit
        self._max_context = max_context + -max_context % spec.block_size
        self._buckets = Buckets(max_batch, spec.block_size, spec.objective == "diffusion", drafts)
        self._graphs = graphs_for(network.head_weight) if graphs else None
        self._replayer = Replayer[tuple[Tensor, ...]]() if graphs and device.type == "cpu" else None
        # Each id at its own index, and then each slot's latest samples: one gather resolves a
        # feed's ids, whether the host knew them or not.
        self._stride = max(spec.block_size, drafts + 1)
        self._tokens = torch.arange(
            spec.vocab_size + cache.slot_count * self._stride, device=device
        )
        self._tokens[spec.vocab_size :] = 0
        width = pages_for(self._max_context) if cache.paged else 1
        self._pages = torch.zeros(cache.slot_count, width, dtype=torch.int32, device=device)
        self._padding = cache.open()
        cache.reserve(self._padding, 1)
        self.attach(self._padding)

    @property
    def graph_count(self) -> int:
        return len(self._graphs.captured) if self._graphs else 0

    def attach(self, sequence: CachedSequence) -> None:
        """Tell the device a sequence's pages, all of which are reserved before it decodes."""
        if sequence.pages:
            pages = torch.tensor(sequence.pages, dtype=torch.int32)
            self._pages[sequence.slot, : len(pages)].copy_(pages, non_blocking=True)

    def prefill(
        self,
        sequences: Sequence[CachedSequence],
        chunks: Sequence[Sequence[int]],
        wanted: Sequence[int],
    ) -> tuple[Tensor, ...]:
        """Commit a chunk to each sequence; return the hidden rows of its last `wanted` tokens."""
        counts = [len(chunk) for chunk in chunks]
        step = self.cache.step(sequences, counts, counts, wanted)
        ids = torch.tensor([token for chunk in chunks for token in chunk], device=self.cache.device)
        hidden = self.network(ids, step).hidden
        for sequence, count in zip(sequences, counts, strict=True):
            sequence.length += count
        return hidden.split(list(wanted))

    def score(self, hidden: Tensor, tokens: Tensor, top: int) -> Scores:
        return score(self.network, hidden, tokens.to(hidden.device), top, self._limit)

    def launch(self, feeds: Sequence[Feed]) -> Flight:
        """Start a pass, and count its kept tokens as committed. Nothing waits for the device."""
        order = sorted(range(len(feeds)), key=lambda index: -len(feeds[index].ids))
        feeds = [feeds[index] for index in order]
        shape = self._buckets.fit([len(feed.ids) for feed in feeds])
        self._capture(shape)
        if self._graphs:
            tokens, probability, hidden = self._graphs.replay(shape, self._pack(feeds, shape))
        else:
            tokens, probability, hidden = self._unpadded(feeds)
        scores = {}
        for row, feed in enumerate(feeds):
            feed.sequence.length += feed.keep
            if feed.sampling.logprobs is not None:
                # Rows that are still masked get a stand-in; nobody reads their scores.
                chosen = tokens[row].clamp(max=self._limit - 1)
                scores[row] = self.score(hidden[row], chosen, feed.sampling.logprobs)
        return Flight(order, tokens, probability, scores)

    def capture_all(self) -> None:
        for shape in self._buckets:
            self._capture(shape)

    def _capture(self, shape: Shape) -> None:
        if self._graphs is None or shape in self._graphs.captured:
            return
        if not self._graphs.capture(self._forward, shape, self._pack([], shape)):
            self._graphs = None
            warn_slow(
                "decoding without CUDA graphs, because a layer waits for the device; "
                'torch.cuda.set_sync_debug_mode("error") shows where'
            )

    def _pack(self, feeds: Sequence[Feed], shape: Shape) -> Packed:
        padding = Feed(self._padding, [], int(shape.keeps == "all"), 0, _GREEDY, 0)
        padded = [*feeds, *[padding] * (len(shape.counts) - len(feeds))]
        return Packed(padded, shape, self.network.spec.vocab_size, self._stride)

    def _unpadded(self, feeds: Sequence[Feed]) -> tuple[Tensor, ...]:
        shape = _exact_shape(feeds)
        packed = self._pack(feeds, shape)
        inputs = packed.views(packed.buffer.to(self.cache.device, non_blocking=True))
        if self._replayer is None or sum(shape.counts) > _FEW_TOKENS:
            return self._forward(inputs, shape)
        read = self._replayer(shape, lambda b: self._read(packed.views(b), shape), packed.buffer)
        return self._choose(inputs, shape, *read)

    def _forward(self, inputs: Inputs, shape: Shape) -> tuple[Tensor, ...]:
        """Tokens, their probabilities and their hidden rows, each (sequences, rows, ...)."""
        return self._choose(inputs, shape, *self._read(inputs, shape))

    def _read(self, inputs: Inputs, shape: Shape) -> tuple[Tensor, ...]:
        """The ids fed, and the hidden rows and logits of those that are sampled."""
        ids = self._tokens.index_select(0, inputs.ids)
        hidden = self.network(ids, self._step(inputs, shape)).hidden
        return ids, hidden, self.network.logits(hidden)[:, : self._limit]

    def _choose(
        self, inputs: Inputs, shape: Shape, ids: Tensor, hidden: Tensor, logits: Tensor
    ) -> tuple[Tensor, ...]:
        network, grid = self.network, (len(shape.counts), shape.rows)
        settings = inputs.temperature, inputs.top_k, inputs.top_p, inputs.min_p
        drawn = sample(logits, inputs.keys, *settings)
        tokens, probability = (tensor.view(grid) for tensor in drawn)
        if network.spec.mask_token_id is not None:
            block = (ids if len(ids) == len(hidden) else ids[inputs.wanted]).view(grid)
            rank = torch.where(inputs.at_random[:, None], inputs.noise.view(grid), probability)
            masked = block == network.spec.mask_token_id
            tokens = torch.where(
                reveal(masked, rank, inputs.quota, inputs.threshold), tokens, block
            )
        self._tokens.index_copy_(0, inputs.destinations, tokens.flatten())
        return tokens, probability, hidden.unflatten(0, grid)

    def _step(self, inputs: Inputs, shape: Shape) -> Step:
        counts, slots = shape.counts, inputs.slots
        pages = self._pages.index_select(0, slots)
        history = History(
            self.cache.storage, slots, pages, inputs.lengths, inputs.keep, shape.keeps,
            self._max_context,
        )  # fmt: skip
        sequences = Sequences(inputs.bounds, max(counts), len(set(counts)) == 1)
        rows = Rows(inputs.wanted, Sequences(inputs.row_bounds, shape.rows, uniform=True))
        wanted = rows if max(counts) > shape.rows else None
        return Step(sequences, inputs.positions, self.network.spec.block_size, wanted, history)


def _exact_shape(feeds: Sequence[Feed]) -> Shape:
    rows = max(len(feed.ids) - feed.first for feed in feeds)
    counts = tuple(feed.first + rows for feed in feeds)
    keep = tuple(feed.keep for feed in feeds)
    return Shape(counts, rows, "all" if keep == counts else "some" if any(keep) else "none")
