"""Runs a network against a cache: chunks of prefill, and passes that sample on the device.

A call reaches the device in a single copy. Its shape holds everything that kernel launches depend
on, so calls are padded to a few shapes, and those of one shape replay one CUDA graph.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from operator import le
from typing import cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from longreach.engine.budget import CacheBudget
from longreach.engine.constraints import Adjust, PendingMasks, mask_words
from longreach.engine.decoders import Decoder, PassShape, Scores
from longreach.engine.request import Logprob
from longreach.network import Network
from longreach.ops.backend import pick
from longreach.ops.compiled.recording import Replayer
from longreach.ops.cuda_graphs import capture_stream, captured, warn_uncaptured, watched
from longreach.ops.sampling import GOLDEN, forbid, sample, scramble
from longreach.state.cache import CachedSequence, PackedStep, keeps_of, upload

EAGER_CHUNKS = 2
"""Capturing costs about a chunk, so without a warm-up that many of each long shape run eagerly."""

_SHORT_CHUNK = 256  # Its launches take many times as long as its work.
_FEW_TOKENS = 16  # A CPU spends a larger pass on arithmetic, and gains little from replaying it.
# Enough to keep the device busy. With more, a new request would wait behind a whole long prompt.
_MOST_QUEUED = 2
_SETTINGS = ("temperature", "top_k", "top_p", "min_p")

Tensors = tuple[Tensor, ...]
Stage = Callable[..., Tensors]
Head = Callable[[Adjust | None, PendingMasks | None], Tensors]


class PendingOutput:
    """A pass's tokens, probabilities and any scores, on their way from the device to the host.

    Each sequence samples `rows` tokens. A pass that was launched without its head gets `masks`,
    or a function to `adjust` its logits, and must `sample` before the next is launched.
    """

    def __init__(self, batch: ndarray, rows: int, head: Head) -> None:
        self.batch, self.rows, self._head = batch, rows, head
        self.adjust: Adjust | None = None
        self.masks: PendingMasks | None = None
        self._tensors: list[Tensor] = []

    def sample(self) -> None:
        if not self._tensors:
            tensors = self._head(self.adjust, self.masks)
            self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            device, on_gpu = tensors[0].device, tensors[0].is_cuda
            self._copied = torch.cuda.current_stream(device).record_event() if on_gpu else None

    def wait(self) -> tuple[ndarray, ndarray, Scores]:
        """By row, tokens and whether logits were finite; and any scores. Later passes run on."""
        self.sample()
        if self._copied is not None:
            self._copied.synchronize()
        (tokens, probability, *scored), batch, scores = self._tensors, self.batch, {}
        if scored:
            asking = batch[["id", "logprobs"]][batch["logprobs"] >= 0].tolist()
            rows = zip(asking, *scored, strict=True)
            scores = {id_: _logprobs(ids, values, top) for (id_, top), ids, values in rows}
        finite = np.isfinite(probability.numpy()[: len(batch)]).all(1)
        return tokens.numpy()[: len(batch)], finite, scores


class Graphs:
    """The graphs for one kind of `work`, each captured once for a shape, over its own buffer.

    They share one memory pool, so a replay's outputs last only until the next replay.
    """

    def __init__(self, work: str, network: Network, enabled: bool) -> None:
        self._work, self._device = work, network.device
        like = torch.empty(0, dtype=network.dtype, device=network.device)
        # Portable code reads lengths on the host.
        self.enabled = enabled and like.is_cuda and pick(like) == "triton"
        self._pool = torch.cuda.graph_pool_handle() if self.enabled else None
        self.captured: dict[
            Hashable, tuple[Tensor, list[tuple[torch.cuda.CUDAGraph, Tensors]]]
        ] = {}
        self._queued: deque[torch.cuda.Event] = deque()

    def capture(
        self, shape: Hashable, stages: Sequence[Stage], harmless: Callable[[], PackedStep]
    ) -> bool:
        """Whether `shape` can be replayed, after capturing a graph for each stage if need be.

        A stage takes a step, its buffer and the outputs of the first stage. All first get the
        `harmless` inputs. That compiles their kernels and shows whether they wait for the device.
        """
        if shape in self.captured or not self.enabled:
            return shape in self.captured
        packed = harmless()
        buffer = upload(packed.buffer, self._device)
        with capture_stream(self._device):
            # A first run may wait while it fills a cache.
            if all(watched(partial(run_stages, stages, packed, buffer))[1] for _ in range(2)):
                self.enabled = False
                warn_uncaptured(self._work)
                return False
            graphs, outputs = [], cast(Tensors, ())
            for stage in stages:
                graph, own = captured(partial(stage, packed, buffer, *outputs), self._pool)
                graphs.append((graph, own))
                outputs = outputs or own
        self.captured[shape] = buffer, graphs
        return True

    def replay(self, shape: Hashable, packed: PackedStep) -> Tensors:
        """The step's buffer, and the outputs of the first stage."""
        if len(self._queued) == _MOST_QUEUED:
            self._queued.popleft().synchronize()
        buffer = self.captured[shape][0]
        buffer.copy_(torch.from_numpy(packed.buffer).pin_memory(), non_blocking=True)
        outputs = self.follow(shape, 0)
        self._queued.append(torch.cuda.current_stream(self._device).record_event())
        return buffer, *outputs

    def follow(self, shape: Hashable, stage: int) -> Tensors:
        """The outputs of a stage, on the step that was last replayed."""
        graph, outputs = self.captured[shape][1][stage]
        graph.replay()
        return outputs


def run_stages(stages: Sequence[Stage], packed: PackedStep, buffer: Tensor) -> None:
    outputs = stages[0](packed, buffer)
    for stage in stages[1:]:
        stage(packed, buffer, *outputs)


class Runner:
    """Runs the passes of a `decoder`, which sample ids below `limit`.

    The first slot and page of its cache belong to the sequence that pads a call to a graph's shape.
    """

    def __init__(self, network: Network, decoder: Decoder, budget: CacheBudget, limit: int) -> None:
        spec, device, block = network.spec, network.device, network.spec.block_size
        self._network, self._decoder, self._device, self._limit = network, decoder, device, limit
        self._max_context = budget.max_context + -budget.max_context % block
        batch = budget.max_batch
        most = min(budget.chunk_tokens, batch * self._max_context)
        sizes = (n + -n % block for n in (128, 256, 512, 1024, 1536, *range(2048, most, 1024)))
        # Even an empty sequence has its recurrent state copied, so no chunk has room for many.
        counts = _up_to(min(batch, 32), (1, 8))
        self._chunk_shapes = [(size, count) for size in _up_to(most, sizes) for count in counts]
        quarters = (n << power for power in range(4, batch.bit_length()) for n in (4, 5, 6, 7))
        self._batch_sizes = _up_to(batch, (1, 2, 4, 8, 12, 16, 24, 32, 48, *quarters))
        self._chunk_graphs = Graphs("prefill", network, budget.graphs)
        self._pass_graphs = Graphs("decoding", network, budget.graphs)
        self._chunks_seen: Counter[tuple[int, int]] = Counter()
        self._replayer = Replayer[Tensors]() if budget.graphs and device.type == "cpu" else None
        self._cache = cache = decoder.cache
        cache.reserve(cache.open(), 1)
        # The padding's page is page 0, so its row of zeros has room for any amount of filler.
        cache.page_table(max(self._max_context, most))
        # Each id at its own index, and then each slot's latest samples: one gather resolves a
        # pass's ids, whether the host knew them or not.
        self._samples_at = spec.vocab_size + np.arange(cache.slot_count)[:, None] * decoder.rows
        ids = torch.arange(spec.vocab_size, device=device)
        self._tokens = torch.cat([ids, ids.new_zeros(cache.slot_count * decoder.rows)])
        # The buffer that `Masks` fills. Its bits stay aligned to 16 bytes.
        rows = batch * decoder.rows * (spec.objective == "ar")
        self.maskable_rows = rows = rows + -rows % 4
        self._masks = ids.new_empty(rows * (1 + mask_words(limit)), dtype=torch.int32)
        self._masks[:rows] = -1

    @property
    def graph_count(self) -> int:
        return len(self._chunk_graphs.captured) + len(self._pass_graphs.captured)

    def capture_all(self) -> None:
        """Largest first, so that later captures reuse the memory of earlier ones."""
        self._cache.page_table()
        for chunk_shape in reversed(self._chunk_shapes):
            self._capture_chunk(chunk_shape)
        for size in reversed(self._batch_sizes):
            for shape in reversed(self._decoder.shapes(size)):
                self._capture_pass(shape)

    def prefill(
        self,
        sequences: Sequence[CachedSequence],
        chunks: Sequence[Sequence[int]],
        wanted: list[int],
    ) -> Tensors:
        """Commit a chunk to each sequence. Returns the hidden rows of each one's last `wanted`."""
        self._cache.page_table()
        slots, counts = [sequence.slot for sequence in sequences], [len(ids) for ids in chunks]
        ids = [token for chunk in chunks for token in chunk]
        rows: Tensors = ()
        if not any(wanted) and (shape := self._chunk_shape(len(ids), len(chunks))):
            packed = self._pack_chunk(slots, counts, ids, shape)
            self._chunks_seen[shape] += 1
            due = shape[0] <= _SHORT_CHUNK or self._chunks_seen[shape] > EAGER_CHUNKS
            if shape in self._chunk_graphs.captured or (due and self._capture_chunk(shape)):
                self._chunk_graphs.replay(shape, packed)
            else:  # Padded all the same, so that a repeated call rounds as the first did.
                self._chunk(packed, upload(packed.buffer, self._device))
        else:
            step = self._cache.step(sequences, counts, counts, wanted)
            rows = self._network(upload(np.array(ids), self._device), step).hidden.split(wanted)
        self._cache.lengths[slots] += counts
        return rows

    def score(self, hidden: Tensor, tokens: ndarray, top: int) -> list[Logprob]:
        chosen = upload(tokens, self._device)
        return _logprobs(*self._network.log_probs(hidden, chosen, top, self._limit), top)

    def launch(self, batch: ndarray, with_head: bool = True) -> PendingOutput:
        """Start a pass, and count its kept tokens as committed. Nothing waits for its results."""
        self._cache.page_table()
        rest: Sequence[Tensor]
        if replayed := self._capture_pass(shape := self._padded_shape(batch)):
            packed = self._pack(batch, shape)
            buffer, fed, hidden, *rest = self._pass_graphs.replay(shape, packed)
        else:
            packed = self._pack(batch, shape := _exact_shape(batch))
            buffer = upload(packed.buffer, self._device)
            forward = partial(self._forward, shape, packed)
            replayer = self._replayer if sum(shape.counts) <= _FEW_TOKENS else None
            fed, hidden, *rest = replayer(shape, forward, buffer) if replayer else forward(buffer)
        self._cache.lengths[batch["slot"]] += batch["keep"]
        if packed.backlog:
            packed.backlog.advance(batch["slot"])

        def head(adjust: Adjust | None, pending: PendingMasks | None) -> Tensors:
            if pending:
                masks = pending.result()
                self._masks[: len(masks)].copy_(masks, non_blocking=True)
            if replayed and not adjust:
                tokens, probability = self._pass_graphs.follow(shape, 2 if pending else 1)
            else:
                tokens, probability = self._head(
                    packed, buffer, fed, hidden, *rest, adjust=adjust, masked=bool(pending)
                )
            return tokens, probability, *self._scores(batch, hidden, tokens)

        output = PendingOutput(batch, shape.rows, head)
        if with_head:
            output.sample()
        return output

    def _chunk_shape(self, tokens: int, sequences: int) -> tuple[int, int] | None:
        shapes = self._chunk_shapes if self._chunk_graphs.enabled else ()
        return next(
            (shape for shape in shapes if shape[0] >= tokens and shape[1] >= sequences), None
        )

    def _capture_chunk(self, shape: tuple[int, int]) -> bool:
        only_padding = partial(self._pack_chunk, [], [], [], shape)
        return self._chunk_graphs.capture(shape, [self._chunk], only_padding)

    def _pack_chunk(
        self, slots: list[int], counts: list[int], ids: list[int], shape: tuple[int, int]
    ) -> PackedStep:
        """The padding stands in for each missing sequence, and once more to take the filler."""
        filler, missing = shape[0] - len(ids), [0] * (shape[1] - len(slots))
        fed = np.array([*counts, *missing, filler])
        packed = PackedStep(self._cache, np.array([*slots, *missing, 0]), fed, fed, 0 * fed)
        packed.arrays["ids"] = np.array(ids + [0] * filler, np.int64)
        return packed

    def _chunk(self, packed: PackedStep, buffer: Tensor) -> Tensors:
        self._network(packed.unpack(buffer)["ids"], packed.step(buffer, "all", self._max_context))
        return ()

    def _padded_shape(self, batch: ndarray) -> PassShape:
        """The first of the decoder's shapes that holds a batch."""
        size = self._batch_sizes[bisect_left(self._batch_sizes, len(batch))]
        counts, commits = batch["count"].tolist(), all(batch["keep"].tolist())
        shapes = (s for s in self._decoder.shapes(size) if commits or s.keeps != "all")
        return next(shape for shape in shapes if all(map(le, counts, shape.counts)))

    def _capture_pass(self, shape: PassShape) -> bool:
        def only_padding() -> PackedStep:
            self._masks[: self.maskable_rows] = -1  # The last pass may have had more rows.
            return self._pack(self._decoder.table[:0], shape)

        stages: list[Stage] = [partial(self._body, shape), self._head]
        if self.maskable_rows:
            stages.append(partial(self._head, masked=True))
        return self._pass_graphs.capture(shape, stages, only_padding)

    def _pack(self, batch: ndarray, shape: PassShape) -> PackedStep:
        counts, wanted, offsets, fed = _layout(shape, self._decoder.width)
        if len(batch) < len(counts):
            real, batch = batch, np.zeros(len(counts), batch.dtype)
            batch["keep"] = shape.keeps == "all"
            batch[: len(real)] = real
        slots, first, ids = batch["slot"], batch["first"], batch["ids"]
        backlog = self._cache.backlog
        if backlog and not (len(counts) >= backlog.least_batch and shape.is_plain):
            backlog = None
        packed = PackedStep(self._cache, slots, counts, batch["keep"], wanted, first, backlog)
        arrays, rows = packed.arrays, shape.rows
        samples = self._samples_at.take(slots, 0)
        arrays["ids"] = np.where(ids < 0, samples + ~ids, ids)[fed]
        # A draw's key comes from what identifies it within its request, and from nothing else.
        draws = (batch["step"] << 40 | arrays["lengths"] + first)[:, None] + offsets
        keys = scramble(batch["seed"][:, None] + draws.view(np.uint64) + GOLDEN)
        arrays["keys"], arrays["destinations"] = keys.view(np.int64), samples + offsets
        arrays |= {name: batch[name].repeat(rows) for name in _SETTINGS}
        arrays |= self._decoder.inputs(batch, keys)
        return packed

    def _body(self, shape: PassShape, packed: PackedStep, buffer: Tensor) -> Tensors:
        """The ids fed, and the hidden rows of those that are sampled."""
        fed = self._tokens.index_select(0, packed.unpack(buffer)["ids"])
        return fed, self._network(fed, packed.step(buffer, shape.keeps, self._max_context)).hidden

    def _forward(self, shape: PassShape, packed: PackedStep, buffer: Tensor) -> Tensors:
        """The same and the logits, which a CPU's recording covers too."""
        fed, hidden = self._body(shape, packed, buffer)
        return fed, hidden, self._network.logits(hidden)

    def _head(
        self,
        packed: PackedStep,
        buffer: Tensor,
        fed: Tensor,
        hidden: Tensor,
        logits: Tensor | None = None,
        *,
        adjust: Adjust | None = None,
        masked: bool = False,
    ) -> Tensors:
        """Tokens and their probabilities, each (sequences, rows)."""
        logits = (self._network.logits(hidden) if logits is None else logits)[:, : self._limit]
        inputs = packed.unpack(buffer)
        settings = {name: inputs[name] for name in ("keys", *_SETTINGS)}
        logits = adjust(logits) if adjust else logits
        if masked:
            words = self._masks[self.maskable_rows :].view(self.maskable_rows, -1)
            forbid(logits, self._masks[: len(logits)], words)
        drawn = sample(logits, **settings)
        samples, probability = (tensor.view(len(inputs["slots"]), -1) for tensor in drawn)
        tokens = self._decoder.choose(inputs, fed, samples, probability)
        self._tokens.index_copy_(0, inputs["destinations"], tokens.flatten())
        return tokens, probability

    def _scores(self, batch: ndarray, hidden: Tensor, tokens: Tensor) -> Tensors:
        """Ids and log-probabilities (sequences, rows, 1 + top), for the sequences that ask."""
        if (top := int(batch["logprobs"].max())) < 0:
            return ()
        asking = upload((batch["logprobs"] >= 0).nonzero()[0], self._device)
        hidden = hidden.unflatten(0, tokens.shape)[asking].flatten(0, 1)
        # Places that are still masked get a stand-in; nobody reads their scores.
        chosen = tokens[asking].clamp(max=self._limit - 1)
        scores = self._network.log_probs(hidden, chosen.flatten(), top, self._limit)
        return tuple(tensor.unflatten(0, chosen.shape) for tensor in scores)


def _logprobs(ids: Tensor, values: Tensor, top: int) -> list[Logprob]:
    rows = zip(ids[:, : top + 1].tolist(), values[:, : top + 1].tolist(), strict=True)
    return [Logprob(i[0], v[0], tuple(zip(i[1:], v[1:], strict=True))) for i, v in rows]


def _up_to(largest: int, sizes: Iterable[int]) -> list[int]:
    return sorted({largest, *(size for size in sizes if size < largest)})


@lru_cache
def _layout(shape: PassShape, width: int) -> tuple[ndarray, ndarray | None, ndarray, ndarray]:
    """Tokens fed, rows wanted unless all are, those rows' offsets, and which of a batch's ids."""
    counts, rows = np.array(shape.counts), shape.rows
    wanted = np.full(len(counts), rows) if max(shape.counts) > rows else None
    return counts, wanted, np.arange(rows), np.arange(width) < counts[:, None]


def _exact_shape(batch: ndarray) -> PassShape:
    rows = int((batch["count"] - batch["first"]).max())
    counts = batch["first"] + rows
    return PassShape(tuple(counts.tolist()), rows, keeps_of(batch["keep"], counts))
