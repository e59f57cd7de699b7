"""The language model: embedding, blocks, norm, head; and why it can read a prompt in linear time.

A step has T tokens and wants the logits of R of them. In a prefill R is 1, or 0 for a chunk that
is not the prompt's last. Let block c be the last that caches anything:

    blocks before c    the self-decoder     all T rows
    block c            the full attention   keys and values for T rows; all else for R rows
    blocks after c     the cross-decoder    R rows

A mixer that caches nothing reads only its own token's row and what earlier blocks export: a gated
memory unit a memory, and cross-attention keys and values. So from block c's output on, an unwanted
row affects no other and can be dropped. If the self-decoder has only scans and windows, no layer is
left that costs T × T. In a transformer, c is simply the top block.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from longreach.layers.linear import Linear, QuantizedEmbedding, TiedHead, is_plain
from longreach.layers.norm import ResidualNorm
from longreach.network.block import Block, Stream, residual_norm
from longreach.network.mup import initialize_block, initialize_embedding, initialize_head
from longreach.ops.backend import upcast
from longreach.ops.cross_entropy import SoftTargets, cross_entropy, cross_entropy_through
from longreach.ops.quantized import Matrix
from longreach.spec.model import ModelSpec
from longreach.state.step import Step

_TILE = 256


class Output(NamedTuple):
    """The wanted rows, ready for the head, and the layers' reports, each averaged over layers."""

    hidden: Tensor
    reports: dict[str, Tensor]


def build_parts(spec: ModelSpec) -> Iterator[tuple[str, nn.Module]]:
    """A new network's modules by path, initialised, one at a time.

    From the same random state these equal `Network(spec)`'s, so a sharded network can be filled
    without ever being whole in one place.
    """
    yield "embedding", initialize_embedding(nn.Embedding(spec.vocab_size, spec.width), spec)
    for block, site in spec.sites():
        yield f"blocks.{site.index}", initialize_block(Block(spec, block, site), spec)
    yield "norm", residual_norm(spec)
    if not spec.tie_embeddings:
        yield "head", initialize_head(Linear(spec.width, spec.vocab_size, bias=False), spec)


class Network(nn.Module):
    """Maps a step's packed token ids to hidden rows; `logits` maps those to scores."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        parts = dict(build_parts(spec))
        self.embedding = cast(nn.Embedding, parts["embedding"])
        self.blocks = nn.ModuleList(parts[f"blocks.{index}"] for index in range(spec.depth))
        self.norm = cast(ResidualNorm, parts["norm"])
        self.head = TiedHead() if spec.tie_embeddings else parts["head"]
        by_width = spec.parameterization.width_multiplier(spec.width)
        self._logit_multiplier = spec.logit_multiplier * by_width
        self._last_cached = max((c for c, held in enumerate(spec.storage()) if held), default=0)

    @property
    def quantization(self) -> str | None:
        return "int8" if isinstance(self.embedding, QuantizedEmbedding) else None

    @property
    def like(self) -> Tensor:
        """A tensor of the model's type, on its device."""
        table = self._table
        return table if isinstance(table, Tensor) else table.scale

    @property
    def _table(self) -> Matrix:
        held: Any = self.embedding
        return held.quantized if self.quantization else held.weight

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    def forward(self, ids: Tensor, step: Step) -> Output:
        embedded = _scaled(upcast(self.embedding(ids)), self.spec.embedding_multiplier)
        stream = Stream(embedded, None, {})
        reports, like = defaultdict(list), self.like
        for index, block in enumerate(self.blocks):
            rows = step.wanted if index >= self._last_cached else None
            if (mixer := cast(Block, block).mixer) is not None:
                mixer.prepare(like, step, rows)
            storage = step.history.storage[index] if step.history else {}
            stream, reported = block(stream, step, storage, rows)
            for name, value in reported.items():
                reports[name].append(value)
            if stream.residual.shape[0] == 0:
                break
        hidden = _scaled(self.norm(stream.residual, stream.update)[0], self._logit_multiplier)
        return Output(hidden, {name: torch.stack(v).mean(0) for name, v in reports.items()})

    def logits(self, hidden: Tensor) -> Tensor:
        if self.spec.tie_embeddings:
            return self.head(hidden, self._table)
        return self.head(hidden)

    def log_probs(
        self, hidden: Tensor, tokens: Tensor, top: int, limit: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Ids and their log-probabilities, each (rows, 1 + top): a row's token, and then its `top`
        likeliest ids below `limit`. Logits exist for a tile of rows at a time."""
        ids, values = [], []
        for rows, chosen in zip(hidden.split(_TILE), tokens.split(_TILE), strict=True):
            scores = upcast(self.logits(rows)[:, : self.spec.output_vocab_size]).log_softmax(1)
            known = scores[:, :limit]
            # Among equals, only argmax is sure to pick the id that greedy decoding does.
            best = known.argmax(1, True) if top == 1 else known.topk(min(top, known.shape[1]))[1]
            ids.append(torch.cat([chosen[:, None], best], dim=1))
            values.append(scores.gather(1, ids[-1]))
        return torch.cat(ids), torch.cat(values)

    def cross_entropy(
        self, hidden: Tensor, targets: Tensor, weights: Tensor, soft: SoftTargets | None = None
    ) -> tuple[Tensor, Tensor]:
        """Σ weights · −log p(targets), and its detached terms. It never holds all logits."""
        size = self.spec.output_vocab_size
        if self.quantization or not is_plain(self.head):
            return cross_entropy_through(self.logits, size, hidden, targets, weights, soft)
        head = cast(Tensor, (self.embedding if self.spec.tie_embeddings else self.head).weight)
        head = head if size == len(head) else head[:size]
        return cross_entropy(hidden, head, targets, weights, soft)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Collects from a pass the stream before the first block and after each, and its norm."""
        found: list[Tensor] = []

        def after_block(block: nn.Module, inputs: tuple[Stream], output: tuple[Stream]) -> None:
            if block is self.blocks[0]:
                found.append(inputs[0].residual)
            found.append(output[0].summed(self.norm.multiplier))

        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(after_block))
            hooks.enter_context(self.norm.register_forward_hook(lambda *io: found.append(io[2][0])))
            yield found


def _scaled(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x * multiplier
