"""The log-likelihood of a continuation given a context, under either objective.

    autoregression   Σᵢ log p(xᵢ | x_<i)     exact
    diffusion        −Σ_b E[ℓ_b]             a lower bound, over the continuation's tokens alone

Text goes through the cache in chunks, so it may have any length. Options that share a context fork
one prefill of it, and the noised copies of a block all read one cached prefix, so a sample costs a
block and not a context.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from longreach.errors import LongreachError
from longreach.network import Network
from longreach.objectives.noise import as_seeds, mask_weights
from longreach.state.cache import Cache, CachedSequence, pages_for

Pair = tuple[Sequence[int], Sequence[int]]


class Likelihood(NamedTuple):
    """For each token of a continuation: its share of the log-likelihood, and whether it is the
    model's likeliest token given those before it."""

    log_probs: ndarray
    likeliest: ndarray

    @property
    def log_prob(self) -> float:
        return float(self.log_probs.sum())

    @property
    def greedy(self) -> bool:
        return bool(self.likeliest.all())


class Feed(NamedTuple):
    """Tokens for one pair's sequence, whose first row predicts the continuation's token `first`.

    Each row has a weight, and is `checked` if it sees exactly the tokens before its target.
    """

    pair: int
    first: int
    ids: ndarray
    targets: ndarray
    weights: ndarray
    checked: ndarray

    @property
    def rows(self) -> ndarray:
        """The rows whose logits matter."""
        return np.flatnonzero((self.weights > 0) | self.checked)


class Stage(NamedTuple):
    """Feeds that only read a sequence's cache, and then those that are committed to it."""

    read: list[Feed]
    commit: list[Feed]


def _unscored(pair: int, ids: ndarray) -> Feed:
    return Feed(pair, 0, ids, ids, np.zeros(len(ids)), np.zeros(len(ids), dtype=bool))


def _prefill_stages(pair: int, ids: Sequence[int], chunk: int) -> Iterator[Stage]:
    for start in range(0, len(ids), chunk):
        yield Stage([], [_unscored(pair, np.array(ids[start : start + chunk], dtype=np.int64))])


def _next_token_stages(pair: int, tokens: ndarray, chunk: int) -> Iterator[Stage]:
    """`tokens` are the context's last and the continuation."""
    for start in range(0, len(tokens) - 1, chunk):
        ids, targets = tokens[:-1][start : start + chunk], tokens[1:][start : start + chunk]
        ones = np.ones(len(ids))
        yield Stage([], [Feed(pair, start, ids, targets, ones, ones > 0)])


class Noiser(NamedTuple):
    """Plans diffusion's stages: each block is read under many masks, and then committed clean."""

    size: int
    mask_id: int
    samples: int
    seed: int

    def stages(self, pair: int, tokens: ndarray, given: int) -> Iterator[Stage]:
        """`tokens` start a block, and the first `given` are context."""
        size, end = self.size, len(tokens)
        tokens = np.pad(tokens, (0, -end % size), constant_values=self.mask_id)
        for index, start in enumerate(range(0, end, size)):
            block, places = tokens[start : start + size], np.arange(start, start + size)
            copies = zip(*self._masks((given <= places) & (places < end), index), strict=True)
            noised = [
                Feed(pair, start - given, np.where(masked, self.mask_id, block), block, *scoring)
                for masked, *scoring in copies
            ]
            yield Stage(noised, [_unscored(pair, block)] if start + size < end else [])

    def _masks(self, scored: ndarray, index: int) -> tuple[ndarray, ndarray, ndarray]:
        """The distinct masks of one block, with their weights and the places to check.

        Every masked count is drawn equally often, and equal draws are merged, so a one-token answer
        takes one copy. The masks of a left-to-right reading come too, with no weight.
        """
        places = np.flatnonzero(scored)
        draws = len(places) * -(-self.samples // len(places))
        drawn = mask_weights(
            np.tile(scored, (draws, 1)),
            np.arange(draws) % len(places) + 1,
            as_seeds([self.seed + (index << 32)] * draws),
            np.arange(draws),
        )
        reading = scored & (np.arange(self.size) >= places[:, None])
        masks, copy = np.unique(np.concatenate([drawn > 0, reading]), axis=0, return_inverse=True)
        copy = copy.reshape(-1)
        weights, checked = np.zeros(masks.shape), np.zeros_like(masks)
        np.add.at(weights, copy[:draws], drawn / draws)
        checked[copy[draws:], places] = True
        return masks, weights, checked


@torch.no_grad()
def likelihoods(
    network: Network,
    pairs: Sequence[Pair],
    *,
    batch_size: int = 16,
    samples: int = 32,
    seed: int | Sequence[int] = 0,
    step_tokens: int = 4096,
) -> list[Likelihood]:
    """Score each (context, continuation) of token ids.

    Diffusion draws at least `samples` masks for each block. Draws depend only on the block's place
    and on `seed`, one for all pairs or one each: give the options of a question the same.
    `batch_size` sequences are cached at once and `step_tokens` run at once; neither changes a
    result beyond rounding.
    """
    spec = network.spec
    mask_id, last = spec.mask_token_id, spec.output_vocab_size - 1
    if min(batch_size, samples, step_tokens) < 1:
        raise LongreachError("batch_size, samples and step_tokens must be at least 1")
    for context, continuation in pairs:
        if mask_id is None and not len(context):
            raise LongreachError("an autoregressive model needs a context of at least one token")
        for token in (*context, *continuation):
            if not 0 <= token <= last:
                raise LongreachError(f"token id {token} is outside the model's ids, 0 to {last}")
    seeds = seed if isinstance(seed, Collection) else [seed] * len(pairs)
    if not all(isinstance(each, Integral) for each in seeds):
        raise LongreachError(f"seed must be a whole number, got {seed!r:.60}")
    if len(seeds) != len(pairs):
        raise LongreachError(f"there are {len(seeds)} seeds for {len(pairs)} pairs")
    chunk = max(1, step_tokens // spec.block_size) * spec.block_size
    results = [Likelihood(np.zeros(len(b)), np.zeros(len(b), dtype=bool)) for _, b in pairs]

    def prefix(pair: int) -> tuple[int, ...]:
        """The part of the context that predicts nothing."""
        context = pairs[pair][0]
        held_back = 1 if mask_id is None else len(context) % spec.block_size
        return tuple(context[: len(context) - held_back])

    def stages(pair: int, cached: int) -> Iterator[Stage]:
        context, continuation = pairs[pair]
        tokens = np.array([*context[cached:], *continuation], dtype=np.int64)
        if mask_id is None:
            return _next_token_stages(pair, tokens, chunk)
        noiser = Noiser(spec.block_size, mask_id, samples, int(seeds[pair]))
        return noiser.stages(pair, tokens, len(context) - cached)

    prefixes = {pair: prefix(pair) for pair in range(len(pairs)) if len(pairs[pair][1])}
    order = sorted(prefixes, key=lambda pair: (-len(prefixes[pair]), prefixes[pair]))
    for first in range(0, len(order), batch_size):
        group = order[first : first + batch_size]
        pages = sum(pages_for(sum(map(len, pairs[pair]))) for pair in group)
        cache = Cache(spec, len(group), pages, network.dtype, network.device)
        leaders = {prefixes[pair]: pair for pair in group}
        sequences = {pair: cache.open() for pair in leaders.values()}
        prefills = [_prefill_stages(pair, ids, chunk) for ids, pair in leaders.items()]
        _advance(network, cache, sequences, prefills, chunk, results)
        for pair in group:
            if pair not in sequences:
                sequences[pair] = cache.fork(sequences[leaders[prefixes[pair]]])
        scorings = [stages(pair, len(prefixes[pair])) for pair in group]
        _advance(network, cache, sequences, scorings, chunk, results)
    return results


def _advance(
    network: Network,
    cache: Cache,
    sequences: dict[int, CachedSequence],
    plans: list[Iterator[Stage]],
    step_tokens: int,
    results: list[Likelihood],
) -> None:
    """Run several pairs' stages side by side, and add what they score to `results`."""
    for together in zip_longest(*plans, fillvalue=Stage([], [])):
        reads = (feed for stage in together for feed in stage.read)
        commits = (feed for stage in together for feed in stage.commit)
        for feeds, keep in ((reads, False), (commits, True)):
            for pack in _packs(feeds, step_tokens):
                fed = [sequences[feed.pair] for feed in pack]
                _record(results, pack, *_run(network, cache, fed, pack, keep))


def _packs(feeds: Iterable[Feed], limit: int) -> Iterator[list[Feed]]:
    """Consecutive feeds with at most `limit` tokens together."""
    pack: list[Feed] = []
    tokens = 0
    for feed in feeds:
        if tokens + len(feed.ids) > limit:
            yield pack
            pack, tokens = [], 0
        pack.append(feed)
        tokens += len(feed.ids)
    if pack:
        yield pack


def _run(
    network: Network, cache: Cache, sequences: list[CachedSequence], feeds: list[Feed], keep: bool
) -> tuple[ndarray, ndarray]:
    """For each row that matters: its target's log-probability, and whether that is the highest."""

    def on_device(parts: Iterable[ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(parts))).to(network.device)

    counts, rows = [len(feed.ids) for feed in feeds], [feed.rows for feed in feeds]
    kept = counts if keep else [0] * len(feeds)
    wanted = [count if len(r) else 0 for count, r in zip(counts, rows, strict=True)]
    step = cache.step(sequences, counts, kept, None if wanted == counts else wanted)
    hidden = network(on_device(feed.ids for feed in feeds), step).hidden
    for sequence, count in zip(sequences, kept, strict=True):
        sequence.length += count

    starts = np.cumsum(wanted) - wanted
    chosen = on_device(start + r for start, r in zip(starts, rows, strict=True))
    targets = on_device(feed.targets[r] for feed, r in zip(feeds, rows, strict=True))
    ids, log_probs = network.log_probs(hidden[chosen], targets, top=1)
    return log_probs[:, 0].cpu().numpy(), (ids[:, 1] == targets).cpu().numpy()


def _record(
    results: list[Likelihood], feeds: list[Feed], log_probs: ndarray, likeliest: ndarray
) -> None:
    end = 0
    for feed in feeds:
        result, rows = results[feed.pair], feed.rows
        start, end = end, end + len(rows)
        result.log_probs[feed.first + rows] += feed.weights[rows] * log_probs[start:end]
        result.likeliest[feed.first + rows] |= feed.checked[rows] & likeliest[start:end]
