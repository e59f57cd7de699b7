"""Perplexity and bits per byte of text, overall and by position in the context.

Each document is cut into windows of `context` tokens that do not overlap, so every token is
predicted exactly once, from the tokens before it in its window.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from math import exp, log

import numpy as np
import torch

from longreach.api import Model
from longreach.engine import Sampling
from longreach.errors import LongreachError
from longreach.evals.statistics import Estimate, flat_json, mean, ratio
from longreach.objectives import Batch, likelihoods, objective_for

Window = tuple[Sequence[int], Sequence[int]]
"""The ids that a window is given, and those that it predicts."""


@dataclass(frozen=True)
class Stretch:
    """The loss in nats a token at the positions from `first` to `last`, counted from 1."""

    first: int
    last: int
    tokens: int
    loss: Estimate


@dataclass(frozen=True)
class Perplexity:
    """Standard errors treat windows as independent. Under diffusion all are upper bounds."""

    loss: Estimate
    tokens: int
    bytes: int
    context: int
    upper_bound: bool
    by_position: list[Stretch]

    @property
    def perplexity(self) -> Estimate:
        return Estimate(1.0, self.loss.stderr, self.loss.freedom).scaled(exp(self.loss.mean))

    @property
    def bits_per_byte(self) -> Estimate:
        return self.in_bits_per_byte(self.loss)

    def in_bits_per_byte(self, loss: Estimate) -> Estimate:
        return loss.scaled(self.tokens / self.bytes / log(2))

    def as_json(self) -> dict[str, object]:
        bits = self.in_bits_per_byte
        return {
            **flat_json(bits_per_byte=bits(self.loss), perplexity=self.perplexity, loss=self.loss),
            "tokens": self.tokens,
            "bytes": self.bytes,
            "context": self.context,
            "upper_bound": self.upper_bound,
            "by_position": [
                {
                    "first": s.first,
                    "last": s.last,
                    "tokens": s.tokens,
                    "perplexity": exp(s.loss.mean),
                }
                | flat_json(bits_per_byte=bits(s.loss), loss=s.loss)
                for s in self.by_position
            ],
        }


def perplexity(
    model: Model,
    texts: str | Iterable[str],
    context: int = 1024,
    *,
    max_tokens: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
) -> Perplexity:
    """Score a text, or each of several as a document, as `longreach eval` does."""
    if not isinstance(model, Model):
        raise LongreachError(f"expected a Model, as `load` returns, got {type(model).__name__}")
    counts = {"context": context, "batch_size": batch_size}
    counts |= {} if max_tokens is None else {"max_tokens": max_tokens}
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise LongreachError(f"{name} must be a positive number, got {count!r}")
    documents = texts if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    return measure_perplexity(
        model, documents, context, max_tokens=max_tokens, batch_size=batch_size, seed=seed
    )


def measure_perplexity(
    model: Model,
    documents: Iterable[str],
    context: int,
    *,
    max_tokens: int | None = None,
    batch_size: int = 8,
    draws: int = 4,
    seed: int = 0,
    progress: Callable[[int], None] = lambda tokens: None,
) -> Perplexity:
    """Score `documents`, or their first `max_tokens`. Diffusion averages over `draws` noisings."""
    if context % model.spec.block_size:
        raise LongreachError(
            f"the context, {context}, must be a multiple of the model's block size, "
            f"{model.spec.block_size}"
        )
    edges = _edges(context, model.spec.block_size)
    reader = WindowReader(model, context, max_tokens)
    windows = reader.windows(documents)
    totals: list[list[float]] = []
    counts: list[list[int]] = []
    while group := list(islice(windows, batch_size)):
        if model.spec.objective == "ar":
            scores = likelihoods(model.network, group, batch_size=batch_size)
            losses = [-scored.log_probs for scored in scores]
        else:
            first = (seed << 40) + len(totals) * draws
            losses = _bounds(model, group, range(first, first + len(group) * draws))
        for nats in losses:
            totals.append([float(nats[start:end].sum()) for start, end in pairwise(edges)])
            counts.append([len(nats[start:end]) for start, end in pairwise(edges)])
        progress(sum(map(len, losses)))
    if not totals:
        raise LongreachError("there is no text to score")
    total, count = np.array(totals), np.array(counts)
    if not total.sum() < 700 * count.sum():
        raise LongreachError("the model's loss is not finite; check its weights, or try float32")

    def loss(stretches: slice) -> Estimate:
        nats, tokens = total[:, stretches].sum(1), count[:, stretches].sum(1)
        return ratio(nats[tokens > 0].tolist(), tokens[tokens > 0].tolist())

    by_position = [
        Stretch(start + 1, start + int(held.max()), int(held.sum()), loss(slice(at, at + 1)))
        for at, (start, held) in enumerate(zip(edges[:-1], count.T, strict=True))
        if held.any()
    ]
    bounded = model.spec.objective == "diffusion"
    return Perplexity(
        loss(slice(None)), int(count.sum()), reader.bytes, context, bounded, by_position
    )


def _edges(context: int, block_size: int) -> list[int]:
    """Stretches of whole blocks, each as long as all before it."""
    edges = [0, block_size * -(-8 // block_size)]
    while edges[-1] < context:
        edges.append(2 * edges[-1])
    return edges


@dataclass
class WindowReader:
    """Cuts documents into windows, and counts the bytes that those cover."""

    model: Model
    context: int
    room: int | None
    bytes: int = 0

    def windows(self, documents: Iterable[str]) -> Iterator[Window]:
        tokenizer, spec = self.model.tokenizer, self.model.spec
        # A model of 256 bytes has no token that starts a document, and gets a line break.
        has_start = tokenizer.eos_id is not None or tokenizer.bos_id is not None
        start = tokenizer.encode_prompt("" if has_start else "\n")
        for text in documents:
            if not isinstance(text, str):
                raise LongreachError(f"a text must be a string, got {type(text).__name__}")
            ids, size = tokenizer.encode(text), len(text.encode())
            if self.room is not None:
                if len(ids) > self.room:
                    ids = ids[: self.room]
                    size = len(tokenizer.decode_bytes(ids))
                self.room -= len(ids)
            self.bytes += size
            if ids and max(ids) >= spec.output_vocab_size:
                raise LongreachError(f"the text has token {max(ids)}, which the model lacks")
            for at in range(0, len(ids), self.context):
                yield (ids[at - 1 : at] or start), ids[at : at + self.context]
            if self.room == 0:
                return


@torch.no_grad()
def _bounds(model: Model, windows: Sequence[Window], seeds: range) -> list[np.ndarray]:
    """Each token's share of diffusion's bound, from the training loss: two passes a draw."""
    objective, draws = objective_for(model.spec), len(seeds) // len(windows)
    documents = [torch.tensor(ids) for _, ids in windows]
    batches = (Batch(documents, seeds[draw::draws]) for draw in range(draws))
    losses = (objective.loss(model.network, objective.collate(b, model.device)) for b in batches)
    terms = torch.stack([loss.terms.double() for loss in losses]).mean(0).cpu()
    padded = [len(ids) + -len(ids) % model.spec.block_size for ids in documents]
    return [t[: len(ids)].numpy() for t, ids in zip(terms.split(padded), documents, strict=True)]


@dataclass(frozen=True)
class Judgement:
    """Generative perplexity: how probable a judge model finds the text that a model writes.

    Repeating one word pleases any judge, so the samples' entropy stands beside the score.
    """

    judged: Perplexity
    entropy: Estimate
    texts: list[str]

    def as_json(self) -> dict[str, object]:
        return self.judged.as_json() | flat_json(entropy=self.entropy) | {"texts": self.texts}


def judge_samples(
    model: Model,
    judge: Model,
    sampling: Sampling,
    *,
    samples: int,
    context: int = 1024,
    batch_size: int = 8,
    seed: int = 0,
) -> Judgement:
    """Sample from an empty prompt, and score each text as a document of its own."""
    if judge.spec.objective != "ar":
        raise LongreachError("the judge must be autoregressive: diffusion gives only a bound")
    each = [sampling.replace(seed=seed * samples + index) for index in range(samples)]
    written = model.complete([""] * samples, each, max_batch=batch_size)
    texts = [completion.text for completion in written if completion.text]
    if not texts:
        raise LongreachError(f"all {samples} samples are empty, so there is nothing to judge")
    return Judgement(
        measure_perplexity(judge, texts, context, batch_size=batch_size),
        mean([_entropy(judge.tokenizer.encode(text)) for text in texts]),
        texts,
    )


def _entropy(ids: Sequence[int]) -> float:
    """In nats, of the frequencies of the tokens within one text."""
    return sum(count / len(ids) * log(len(ids) / count) for count in Counter(ids).values())
