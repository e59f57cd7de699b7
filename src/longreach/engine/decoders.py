"""How requests advance: what they feed to the next pass, its shape, and what its samples mean.

    decode      [last token]                      keep 1
    verify      [accepted tokens | drafts]        keep the accepted      (speculation.py)
    denoise     [noisy block]                     keep 0
    commit      [finished block | masked block]   keep the finished

A decoder has a table with a row for each slot, and a batch is an array of copies of such rows. The
id `~i` stands for sample i of the sequence's last pass, which the device still holds. A decoder
that feeds those can plan a pass without the result of the last, and the device never waits.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from longreach.engine.request import Logprob, Request, Sampling
from longreach.errors import LongreachError
from longreach.ops.sampling import GOLDEN, scramble
from longreach.spec.model import ModelSpec
from longreach.state.cache import Cache
from longreach.state.step import Keeps

_COLDEST = 1e-30  # Any lower temperature would round to zero in fp32, which means greedy.

Scores = Mapping[int, list[Logprob]]  # by request
Outcomes = Iterable[tuple[list[int], Sequence[Logprob], list[int | None] | None]]


class PassShape(NamedTuple):
    """Each sequence's tokens, and the rows that each samples.

    A shorter feed is filled up at its end, where no real token can see the filler.
    """

    counts: tuple[int, ...]
    rows: int
    keeps: Keeps

    @property
    def is_plain(self) -> bool:
        """Whether every sequence feeds one token, and keeps it."""
        return self.keeps == "all" and max(self.counts) == 1


class Decoder:
    """Decodes a token a pass, for the `requests` in each slot. Other ways are its subclasses.

    In a pass a sequence feeds at most `width` tokens, and samples or commits at most `rows`.
    """

    columns = (
        ("id", "i8"), ("slot", "i8"), ("end", "i8"), ("seed", "u8"), ("temperature", "f4"),
        ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4"), ("logprobs", "i4"),
        # What changes its logits: a grammar, penalties, or holding back stops up to a length.
        ("lane", "i8"), ("penalised", "?"), ("early_until", "i8"), ("early", "?"),
        # A `quiet` request needs nothing but its tokens from a `routine` pass, which is neither
        # its first nor its last, unless it draws a stop.
        ("quiet", "?"), ("routine", "?"),
        # The `step`-th pass at a position feeds `count` ids, commits `keep`, samples from `first`.
        ("step", "i8"), ("count", "i4"), ("keep", "i4"), ("first", "i4"),
    )  # fmt: skip
    plans_ahead = True
    # Scoring a prompt takes the path that has no graphs, whose kernels would otherwise be missed.
    warm_up_sampling = Sampling(max_tokens=2, seed=0, logprobs=1, prompt_logprobs=1)

    def __init__(self, cache: Cache, rows: int = 1, width: int = 1, *more: tuple[str, str]) -> None:
        self.cache, self.rows, self.width = cache, rows, width
        row = np.dtype([*self.columns, *more, ("ids", "i8", (width,))], align=True)
        self.table = np.zeros(cache.slot_count, row)
        self.requests: dict[int, Request] = {}
        self.matchers = np.full(cache.slot_count, None)

    @property
    def slots(self) -> ndarray:
        return np.fromiter(self.requests, np.int64, len(self.requests))

    def check(self, prompt: ndarray, sampling: Sampling) -> None:
        """Refuse a request that this way of decoding cannot serve."""
        if not prompt.size:
            raise LongreachError(
                "the prompt is empty; an autoregressive model needs a token to follow"
            )
        for name in ("steps", "unmasking", "threshold"):
            if getattr(sampling, name) != Sampling.model_fields[name].default:
                raise LongreachError(f"{name} is for diffusion models; this one is autoregressive")

    def prefill_end(self, length: int) -> int:
        """How much of a prompt of this length is committed before the first pass."""
        return length - 1

    def start(self, request: Request, slot: int) -> None:
        """Take on a prefilled request."""
        self.requests[slot], self.matchers[slot] = request, request.matcher
        row, sampling, most = self.table[slot], request.sampling, self.cache.spec.vocab_size
        row["id"], row["slot"], row["end"] = request.id, slot, request.end
        row["seed"] = scramble(np.array([request.seed], np.uint64) + GOLDEN)[0]
        row["temperature"] = sampling.temperature and max(sampling.temperature, _COLDEST)
        row["top_k"], row["top_p"] = min(sampling.top_k, most), sampling.top_p
        row["min_p"], row["routine"] = sampling.min_p, False
        row["lane"], row["penalised"] = request.lane, bool(request.penalties)
        row["early_until"] = sampling.min_tokens and request.start + sampling.min_tokens
        watched = sampling.stop_token_ids or (sampling.stop and request.detokenizer)
        row["quiet"] = not watched and sampling.logprobs is None
        row["logprobs"] = -1 if sampling.logprobs is None else min(sampling.logprobs, most)
        row["ids"], row["count"], row["keep"] = request.tokens[-1:].tolist() or 0, 1, 1

    def forget(self, request: Request) -> None:
        """Free whatever was kept for a request."""
        self.requests.pop(request.sequence.slot, None)
        self.table["id"][request.sequence.slot], self.matchers[request.sequence.slot] = -1, None

    def interrupt(self) -> None:
        """Learn that other work comes before the next pass."""

    def plan(self) -> ndarray:
        """The next batch. It leaves out those that the passes launched so far will finish."""
        table, slots = self.table, self.slots
        left = table["end"][slots] - self.cache.lengths[slots] - 1
        table["routine"][slots] &= left > 1
        batch = self._take(slots[left > 0])
        table["ids"][slots], table["routine"][slots] = ~0, table["quiet"][slots]
        return batch

    def running(self, batch: ndarray) -> ndarray:
        """The rows whose requests have not ended or been set aside since they were planned."""
        return cast(ndarray, self.table["id"][batch["slot"]] == batch["id"])

    def shapes(self, size: int) -> list[PassShape]:
        """The shapes that batches of up to `size` are padded to, smallest first."""
        return [PassShape((1,) * size, 1, "all")]

    def drafts(self, batch: ndarray) -> dict[int, list[int]]:
        """By row: the guesses that its later samples follow."""
        return {}

    def inputs(self, batch: ndarray, keys: ndarray) -> dict[str, ndarray]:
        """What `choose` needs on the device."""
        return {}

    def choose(
        self, inputs: Mapping[str, Tensor], fed: Tensor, samples: Tensor, probability: Tensor
    ) -> Tensor:
        """A pass's tokens (sequences, rows), from the ids `fed` and the samples, on the device."""
        return samples

    def read(self, batch: ndarray, tokens: ndarray, scores: Scores) -> Outcomes:
        """For each row: the tokens that became final, their scores, and any unfinished block."""
        rows = zip(batch["id"].tolist(), tokens.tolist(), strict=True)
        return ((own, scores.get(id_, ()), None) for id_, own in rows)

    def warm_up(self) -> None:
        """Do ahead of time what would delay the first requests."""

    def _take(self, slots: ndarray | list[int]) -> ndarray:
        batch = self.table.take(slots)
        batch["early"] = self.cache.lengths[slots] < batch["early_until"]
        return batch


class BlockDecoder(Decoder):
    """Denoises a block at a time. The first starts with what prefill left of the prompt.

    A block begins with `fresh` masks, of which `masked` remain after the passes planned. Every
    rule for unmasking is `reveal` with a score, a quota and a threshold:

        rule         score                          quota      threshold
        random       uniform noise                  `quota`    ∞
        confidence   its candidate's probability    `quota`    ∞
        threshold    its candidate's probability    1          the user's
    """

    warm_up_sampling = Sampling(max_tokens=2, seed=0, logprobs=1, steps=1)

    def __init__(self, cache: Cache) -> None:
        size, self._mask = cache.spec.block_size, cast(int, cache.spec.mask_token_id)
        counts = ((name, "i4") for name in ("steps", "fresh", "masked", "quota"))
        super().__init__(cache, size, 2 * size, *counts, ("threshold", "f4"), ("at_random", "?"))
        self._revealed: dict[int, dict[int, Logprob]] = {}

    def check(self, prompt: ndarray, sampling: Sampling) -> None:
        if (prompt == self._mask).any():
            raise LongreachError(f"the prompt holds the mask token, {self._mask}")
        if sampling.json_schema or sampling.grammar:
            name = "grammar" if sampling.grammar else "json_schema"
            raise LongreachError(f"{name} is for autoregressive models; this is a diffusion model")
        if sampling.prompt_logprobs is not None:
            raise LongreachError("a diffusion model has no exact log-probabilities for a prompt")
        if (sampling.steps or 1) > self.rows:
            raise LongreachError(f"steps is {sampling.steps}, but a block has {self.rows} tokens")
        if sampling.unmasking == "threshold" and sampling.steps:
            raise LongreachError(
                "the threshold rule takes as many steps as it needs; leave steps out"
            )
        if sampling.unmasking != "threshold" and sampling.threshold != Sampling().threshold:
            raise LongreachError("threshold needs the unmasking rule 'threshold'")

    def prefill_end(self, length: int) -> int:
        return length - length % self.rows

    def start(self, request: Request, slot: int) -> None:
        super().start(request, slot)
        row, sampling = self.table[slot], request.sampling
        given = request.tokens[request.prefill_end :].tolist()
        row["ids"] = given + [self._mask] * (self.width - len(given))
        row["fresh"] = row["masked"] = self.rows - len(given)
        row["step"], row["at_random"] = 0, sampling.unmasking == "random"
        row["steps"], row["threshold"] = sampling.steps or max(1, self.rows // 2), np.inf
        if sampling.unmasking == "threshold":
            row["steps"], row["threshold"] = self.rows, sampling.threshold
        self._revealed[request.id] = {}

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._revealed.pop(request.id, None)

    def plan(self) -> ndarray:
        table, slots, size = self.table, self.slots, self.rows
        whole = table["masked"][slots] == 0
        commits = slots[whole & (self.cache.lengths[slots] + size < table["end"][slots])]
        table["step"][commits], table["fresh"][commits], table["masked"][commits] = 0, size, size
        slots = np.concatenate([commits, slots[~whole]])
        batch = self._take(slots)
        batch["keep"] = batch["first"] = size * (np.arange(len(slots)) < len(commits))
        batch["count"] = batch["keep"] + size
        batch["quota"] = quota(batch["fresh"], batch["steps"], batch["step"])
        table["ids"][slots, :size] = ~np.arange(size)
        table["step"][slots] += 1
        table["masked"][slots] -= batch["quota"]
        # Only a result can tell how many places passed a threshold.
        self.plans_ahead = bool(np.isinf(batch["threshold"]).all())
        return batch

    def shapes(self, size: int) -> list[PassShape]:
        """Feeds that commit come first, so requests out of phase do not all pay for their width."""
        rows, commits = self.rows, sorted({0, -(-size // 4), size})
        return [
            PassShape((2 * rows,) * n + (rows,) * (size - n), rows, "some" if n else "none")
            for n in commits
        ]

    def inputs(self, batch: ndarray, keys: ndarray) -> dict[str, ndarray]:
        noise = (scramble(keys + GOLDEN) >> 40).astype(np.float32) * np.float32(2**-24)
        return {"noise": noise} | {n: batch[n] for n in ("quota", "threshold", "at_random")}

    def choose(
        self, inputs: Mapping[str, Tensor], fed: Tensor, samples: Tensor, probability: Tensor
    ) -> Tensor:
        block = (fed[inputs["rows"]] if "rows" in inputs else fed).view_as(samples)
        rank = inputs["noise"].view_as(samples).where(inputs["at_random"][:, None], probability)
        revealed = reveal(block == self._mask, rank, inputs["quota"], inputs["threshold"])
        return samples.where(revealed, block)

    def read(self, batch: ndarray, tokens: ndarray, scores: Scores) -> Outcomes:
        counted = np.isfinite(batch["threshold"])
        self.table["masked"][batch["slot"][counted]] = (tokens[counted] == self._mask).sum(1)
        rows = zip(batch["id"].tolist(), batch["fresh"].tolist(), tokens.tolist(), strict=True)
        for id_, fresh, own in rows:
            block = [None if token == self._mask else token for token in own[-fresh:]]
            revealed = self._revealed.get(id_, {})
            for index, logprob in enumerate(scores.get(id_, [])[-fresh:]):
                if block[index] is not None:
                    revealed.setdefault(index, logprob)
            if None in block:
                yield [], (), block
            else:
                yield own[-fresh:], [revealed.pop(index) for index in sorted(revealed)], None


def decoder_for(spec: ModelSpec) -> type[Decoder]:
    return Decoder if spec.objective == "ar" else BlockDecoder


def quota(masked: ndarray, steps: ndarray, step: ndarray) -> ndarray:
    """Places to reveal at `step`, from 0, so that `steps` steps reveal all that began `masked`."""
    return masked // steps + (step < masked % steps)


def reveal(masked: Tensor, score: Tensor, quota: Tensor, threshold: Tensor) -> Tensor:
    """Each row's `quota` best masked places, and every other whose score reaches its `threshold`.

    `masked`, `score` and the result are (rows, G); `quota` and `threshold` are (rows,). Ties go to
    the left. Nothing waits for the device.
    """
    # A NaN must not hold a place back, or its block would never finish.
    score = score.nan_to_num().masked_fill_(~masked, -torch.inf)
    order = score.argsort(dim=1, descending=True, stable=True)
    leading = torch.arange(score.shape[1], device=score.device) < quota[:, None]
    best = torch.empty_like(masked).scatter_(1, order, leading)
    return masked & (best | (score >= threshold[:, None]))
