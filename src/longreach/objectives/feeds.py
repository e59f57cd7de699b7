"""What `likelihood` feeds to the network, in order, to score one continuation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from longreach.objectives.noise import as_seeds, mask_weights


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


def prefill_stages(pair: int, ids: Sequence[int], chunk: int) -> Iterator[Stage]:
    for start in range(0, len(ids), chunk):
        yield Stage([], [_unscored(pair, np.array(ids[start : start + chunk], dtype=np.int64))])


def next_token_stages(pair: int, tokens: ndarray, chunk: int) -> Iterator[Stage]:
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
