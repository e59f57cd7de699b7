"""The language model: embedding, blocks, norm, head."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from longreach.network.block import Block, Stream, residual_norm
from longreach.network.cross_decoder import first_narrowed_block
from longreach.network.mup import initialize_block, initialize_embedding, initialize_head
from longreach.ops.backend import upcast
from longreach.ops.cross_entropy import cross_entropy
from longreach.ops.linear import linear
from longreach.spec.model import ModelSpec
from longreach.state.step import Step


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
        yield "head", initialize_head(nn.Linear(spec.width, spec.vocab_size, bias=False), spec)


class Network(nn.Module):
    """Maps a step's packed token ids to hidden rows; `logits` maps those to scores."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        parts = dict(build_parts(spec))
        self.embedding = cast(nn.Embedding, parts["embedding"])
        self.blocks = nn.ModuleList(parts[f"blocks.{index}"] for index in range(spec.depth))
        self.norm = parts["norm"]
        self.head = cast(nn.Linear | None, parts.get("head"))
        self._logit_multiplier = spec.parameterization.width_multiplier(spec.width)
        self._first_narrowed = first_narrowed_block(spec)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.weight.dtype

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def forward(self, ids: Tensor, step: Step) -> Output:
        stream = Stream(upcast(self.embedding(ids)), None, {})
        reports = defaultdict(list)
        for index, block in enumerate(self.blocks):
            rows = step.wanted if index >= self._first_narrowed else None
            cast(Block, block).mixer.prepare(self.embedding.weight, step, rows)
            storage = step.history.storage[index] if step.history else {}
            stream, reported = block(stream, step, storage, rows)
            for name, value in reported.items():
                reports[name].append(value)
            if stream.residual.shape[0] == 0:
                break
        hidden, _ = self.norm(stream.residual, stream.update)
        if self._logit_multiplier != 1:
            hidden = hidden * self._logit_multiplier
        return Output(hidden, {name: torch.stack(v).mean(0) for name, v in reports.items()})

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.head_weight)

    def cross_entropy(
        self, hidden: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Σ weights · −log p(targets), and its detached terms. It never holds all logits."""
        head, size = self.head_weight, self.spec.output_vocab_size
        return cross_entropy(hidden, head if size == len(head) else head[:size], targets, weights)
