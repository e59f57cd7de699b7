"""Several corpora as one endless run of rows, to which each gives its share."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain
from math import floor

from longreach.data.corpus import Corpus, Span
from longreach.data.packing import ShuffledRows, Split, mix
from longreach.errors import LongreachError


class Mixture:
    """Named sources, each split into training and held-out text.

    Without `weights`, all sources take equally long over an epoch.
    """

    def __init__(self, splits: dict[str, Split], weights: Sequence[float] | None = None) -> None:
        self.splits = splits
        sizes = [split.training.tokens for split in splits.values()]
        self.tokens = sum(sizes)
        exact = [Fraction(str(weight)) for weight in weights or sizes]
        self.shares = [weight / sum(exact) for weight in exact]

    @property
    def held_out_tokens(self) -> int:
        return sum(split.held_out.tokens for split in self.splits.values())

    def held_out_texts(self) -> Iterator[str]:
        parts = [split.held_out for split in self.splits.values()]
        if any(part.corpus.manifest.conversations for part in parts):
            raise LongreachError(
                "the run held out conversations, whose scores are in its result.json; name a text "
                "with --data"
            )
        return chain.from_iterable(part.texts() for part in parts)

    def describe(self, tokens: int, length: int | None = None) -> list[str]:
        """A line for each source, in a run that takes `tokens` in all, in rows of `length`."""
        lines = []
        for (training, held_out, how), share in zip(self.splits.values(), self.shares, strict=True):
            manifest, size, fill, note = training.corpus.manifest, training.tokens, 1.0, ""
            if manifest.conversations and length:
                packed = training.packed(length)
                size, fill = packed.tokens, packed.tokens / len(packed) / length
                note = f" ({packed.conversations:,} conversations, in rows {fill:.0%} full)"
            line = f"{float(share):.1%} of the rows, " if share < 1 else ""
            line += f"{float(share) * tokens * fill / size:,.3g} epochs of {size:,} "
            line += f"from {manifest.source}{note}"
            lines.append(line + f"; {held_out.tokens:,} held out ({how})" * bool(held_out.tokens))
        return lines


class MixedRows:
    """The sources take turns, so any stretch of rows has their shares to within a few rows."""

    def __init__(self, mixture: Mixture, length: int, seed: int) -> None:
        parts = [split.training for split in mixture.splits.values()]
        self._corpora = [part.corpus for part in parts]
        self._rows = [
            ShuffledRows(part, length, mix(seed, "source", index) if index else seed)
            for index, part in enumerate(parts)
        ]
        # Each source's share of the rows that the sources before it leave.
        shares = mixture.shares
        self._rates = [share / sum(shares[index:]) for index, share in enumerate(shares)]

    def __call__(self, row: int) -> tuple[Corpus, list[Span]]:
        for corpus, rows, rate in zip(self._corpora, self._rows, self._rates, strict=True):
            before, after = (floor(n * rate + Fraction(1, 2)) for n in (row, row + 1))
            if after > before:
                return corpus, rows(before)
            row -= before
        raise AssertionError("the last source takes every row that is left")
