"""Splits a corpus into training and held-out text, and packs either into rows of equal length.

All randomness is a pure function of its keys, so that any rank can resume at any step.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Sequence
from functools import cache, partial
from hashlib import blake2b
from itertools import accumulate
from math import ceil
from typing import NamedTuple

import numpy as np

from longreach.data.corpus import Corpus, Span

_MOST_HELD_OUT_TOKENS = 1 << 23
_MOST_DRAWS = 1 << 16
# Documents are drawn whole only where at least this many of their size would be held out.
_FEWEST_DRAWN = 8
_SHORTEST_END = 32
_ROUNDS = 4


class Part:
    """Some stretches of a corpus, end to end."""

    def __init__(self, corpus: Corpus, spans: Sequence[Span]) -> None:
        self.corpus = corpus
        self.spans = [(start, end) for start, end in spans if start < end]
        self._offsets = [0, *accumulate(end - start for start, end in self.spans)]
        self.tokens = self._offsets[-1]
        self.packed = cache(partial(Packed, self))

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


class Packed:
    """A part's conversations in rows of at most `length` tokens, by best fit, the longest first.

    Only one that is longer than a row is cut, at the row's end. Of these `cut`, those that then
    score nothing are `dropped`.
    """

    def __init__(self, part: Part, length: int) -> None:
        corpus, ends = part.corpus, part.corpus.ends
        starts = np.r_[0, ends[:-1]]
        own = np.searchsorted(np.ravel(part.spans), starts, side="right") % 2 == 1
        sizes = np.minimum(ends - starts, length)
        kept = np.flatnonzero(own & (corpus.first_scored() < starts + sizes))
        self.conversations, self.tokens = int(own.sum()), int(sizes[kept].sum())
        self.cut = int((own & (ends - starts > length)).sum())
        self.dropped = self.conversations - len(kept)
        self.longest = int((ends - starts)[own].max(initial=0))

        # Those of one size come in a random order, so that a row's are not neighbours in the file.
        kept = kept[np.lexsort((np.random.PCG64(0).random_raw(len(kept)), -sizes[kept]))]
        rows = np.fromiter(_best_fit(sizes[kept].tolist(), length), np.int64, len(kept))
        kept = kept[np.argsort(rows, kind="stable")]
        self._spans = np.stack([starts[kept], starts[kept] + sizes[kept]], 1)
        self._offsets = np.r_[0, np.bincount(rows).cumsum()]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> list[Span]:
        return [
            (a, b) for a, b in self._spans[self._offsets[row] : self._offsets[row + 1]].tolist()
        ]


def _best_fit(sizes: Sequence[int], length: int) -> Iterator[int]:
    """For each size, the fullest row that has room for it, or a new one."""
    rooms: list[int] = []
    rows: dict[int, list[int]] = {}
    count = 0
    for size in sizes:
        if (index := bisect_left(rooms, size)) == len(rooms):
            row, room, count = count, length, count + 1
        else:
            row = rows[room := rooms[index]].pop()
            if not rows[room]:
                del rows[room], rooms[index]
        if room - size not in rows:
            insort(rooms, room - size)
        rows.setdefault(room - size, []).append(row)
        yield row


class Split(NamedTuple):
    training: Part
    held_out: Part
    description: str


def whole(corpus: Corpus) -> Part:
    return Part(corpus, [(0, corpus.manifest.tokens)])


def split(corpus: Corpus, fraction: float, proportional: bool = True) -> Split:
    """Hold out about `fraction` of the tokens, as whole documents drawn at random.

    If `proportional`, each document that is too long to be drawn fairly gives its share from its
    end. Otherwise only one that is nearly the whole corpus does. No conversation is cut. The
    choice depends on the corpus alone, so runs with different seeds are scored on the same text.
    """
    tokens, documents = corpus.manifest.tokens, corpus.manifest.documents
    quota, cuttable = (
        min(ceil(fraction * tokens), _MOST_HELD_OUT_TOKENS),
        not corpus.manifest.conversations,
    )
    long = _long_documents(corpus, quota) if proportional and cuttable else set()
    ends = [(end - -(-(end - start) * quota // tokens), end) for start, end in long]
    rate, quota = quota / tokens, quota - sum(end - start for start, end in ends)
    held: list[Span] = []
    too_long: list[Span] = []
    count = 0
    for draw in range(min(documents, _MOST_DRAWS)):
        if count >= quota:
            break
        start, end = corpus.span(shuffled(draw, documents, 0))
        if (start, end) in long:
            continue
        if count + end - start <= min(2 * quota, tokens // 2):
            held.append((start, end))
            count += end - start
        else:
            too_long.append((start, end))
    description = None
    if long:
        which = f"each of {len(long):,} long documents" if len(long) > 1 else "the longest document"
        description = f"the last {100 * rate:.2g}% of {which}"
        if others := documents - len(long):
            description += f", and {len(held):,} of the {others:,} others"
        description = description if documents > 1 else "the end of the only document"
        held += ends
    elif 4 * count < quota and too_long:
        start, end = min(too_long, key=lambda span: span[1] - span[0])
        if 2 * (end - start) <= tokens:
            held.append((start, end))
        elif cuttable:
            held = [(max(end - quota, start), end)]
            description = f"the end of the {'only' if documents == 1 else 'longest'} document"
    held.sort()
    edges = [0, *(edge for span in held for edge in span), tokens]
    return Split(
        Part(corpus, list(zip(edges[::2], edges[1::2], strict=True))),
        Part(corpus, held),
        description
        or f"{len(held):,} of {documents:,} {'documents' if cuttable else 'conversations'}",
    )


def _long_documents(corpus: Corpus, quota: int) -> set[Span]:
    """Each covers a multiple of the least length, so a few searches find them among any number."""
    tokens = corpus.manifest.tokens
    least = max(quota // _FEWEST_DRAWN, _SHORTEST_END * tokens // quota)
    met = {corpus.span(corpus.document_at(position)) for position in range(0, tokens, least)}
    return {(start, end) for start, end in met if end - start >= least}


class ShuffledRows:
    """An endless run of rows of `length` tokens; each epoch has every token, in a new order.

    Each epoch moves the cuts between rows. The first and last rows are pushed inside the text
    rather than padded, so they repeat a few of their neighbours' tokens. Conversations keep the
    rows into which they were packed, which may be shorter.
    """

    def __init__(self, part: Part, length: int, seed: int) -> None:
        self._part, self._length, self._seed = part, length, seed
        self._packed = part.packed(length) if part.corpus.manifest.conversations else None
        self.per_epoch = len(self._packed) if self._packed else -(-part.tokens // length) + 1

    def __call__(self, row: int) -> list[Span]:
        epoch, index = divmod(row, self.per_epoch)
        key = mix(self._seed, "epoch", epoch)
        index = shuffled(index, self.per_epoch, key)
        if self._packed:
            return self._packed[index]
        offset = index * self._length - key % self._length
        offset = min(max(offset, 0), self._part.tokens - self._length)
        return list(self._part.pieces(offset, self._length))


def spaced_rows(part: Part, length: int, most_tokens: int) -> list[list[Span]]:
    """All rows of `part`, or as many as `most_tokens` allows, evenly spread over it."""
    packed = part.packed(length) if part.corpus.manifest.conversations else None
    rows = -(-part.tokens // length) if packed is None else len(packed)
    taken = min(rows, -(-most_tokens // length))
    if packed is not None:  # These are ordered by length, so each is taken from a stretch's middle.
        return [packed[(2 * i + 1) * rows // (2 * taken)] for i in range(taken)]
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
