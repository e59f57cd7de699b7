"""Splits a corpus into training and held-out text, and packs either into rows of equal length.

All randomness is a pure function of its keys, so that any rank can resume at any step.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from longreach.data.corpus import Corpus, Span

_MOST_HELD_OUT_TOKENS = 1 << 23
_MOST_DRAWS = 1 << 16
_ROUNDS = 4


class Part:
    """Some stretches of a corpus, end to end."""

    def __init__(self, corpus: Corpus, spans: Sequence[Span]) -> None:
        self.corpus = corpus
        self.spans = [(start, end) for start, end in spans if start < end]
        self._offsets = [0, *accumulate(end - start for start, end in self.spans)]
        self.tokens = self._offsets[-1]

    def pieces(self, offset: int, count: int) -> Iterator[Span]:
        """The corpus positions of `count` tokens from `offset` on, cut where documents end."""
        stop = min(offset + count, self.tokens)
        while offset < stop:
            index = bisect_right(self._offsets, offset) - 1
            start = self.spans[index][0] + offset - self._offsets[index]
            _, document_end = self.corpus.span(self.corpus.document_at(start))
            end = min(document_end, self.spans[index][1], start + stop - offset)
            yield start, end
            offset += end - start

    def texts(self) -> Iterator[str]:
        """The text of each document, or of the piece of it that this part has."""
        decode = self.corpus.tokenizer().decode
        for span in self.pieces(0, self.tokens):
            # A piece may begin or end inside a character.
            yield decode(self.corpus.read(*span).tolist()).strip("\ufffd")


class Split(NamedTuple):
    training: Part
    held_out: Part
    description: str


def whole(corpus: Corpus) -> Part:
    return Part(corpus, [(0, corpus.manifest.tokens)])


def split(corpus: Corpus, fraction: float) -> Split:
    """Hold out about `fraction` of the tokens, as whole documents drawn at random.

    Where one document is nearly the whole corpus, its end is held out instead. The choice depends
    on the corpus alone, so runs with different seeds are scored on the same text.
    """
    tokens, documents = corpus.manifest.tokens, corpus.manifest.documents
    quota = min(ceil(fraction * tokens), _MOST_HELD_OUT_TOKENS)
    held: list[Span] = []
    too_long: list[Span] = []
    count = 0
    for draw in range(min(documents, _MOST_DRAWS)):
        if count >= quota:
            break
        start, end = corpus.span(shuffled(draw, documents, 0))
        if count + end - start <= min(2 * quota, tokens // 2):
            held.append((start, end))
            count += end - start
        else:
            too_long.append((start, end))
    description = None
    if 4 * count < quota and too_long:
        start, end = min(too_long, key=lambda span: span[1] - span[0])
        if 2 * (end - start) <= tokens:
            held.append((start, end))
        else:
            held = [(max(end - quota, start), end)]
            description = f"the end of the {'only' if documents == 1 else 'longest'} document"
    held.sort()
    edges = [0, *(edge for span in held for edge in span), tokens]
    return Split(
        Part(corpus, list(zip(edges[::2], edges[1::2], strict=True))),
        Part(corpus, held),
        description or f"{len(held):,} of {documents:,} documents",
    )


class ShuffledRows:
    """An endless run of rows of `length` tokens; each epoch has every token, in a new order.

    Each epoch moves the cuts between rows. The first and last rows are pushed inside the text
    rather than padded, so they repeat a few of their neighbours' tokens.
    """

    def __init__(self, part: Part, length: int, seed: int) -> None:
        self._part, self._length, self._seed = part, length, seed
        self.per_epoch = -(-part.tokens // length) + 1

    def __call__(self, row: int) -> list[Span]:
        epoch, index = divmod(row, self.per_epoch)
        key = mix(self._seed, "epoch", epoch)
        offset = shuffled(index, self.per_epoch, key) * self._length - key % self._length
        offset = min(max(offset, 0), self._part.tokens - self._length)
        return list(self._part.pieces(offset, self._length))


def spaced_rows(part: Part, length: int, most_tokens: int) -> list[list[Span]]:
    """All rows of `part`, or as many as `most_tokens` allows, evenly spread over it."""
    rows = -(-part.tokens // length)
    taken = min(rows, -(-most_tokens // length))
    return [list(part.pieces(i * rows // taken * length, length)) for i in range(taken)]


def mix(*keys: int | str) -> int:
    """A 63-bit number that looks random and depends on `keys` alone."""
    text = " ".join(map(str, keys))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def shuffled(index: int, count: int, key: int) -> int:
    """Item `index` of a random order of `range(count)`, in constant memory.

    A Feistel network permutes the next power of four; values past `count` go through it again.
    """
    bits = (count.bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (mix(key, turn, right) & mask)
        index = left << bits | right
        if index < count:
            return index
