"""The text that needles hide in."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from random import Random
from textwrap import wrap

from longreach.data import Reading, read_documents
from longreach.errors import LongreachError

_FILLER = (
    "The tide comes in.",
    "A gull lands.",
    "The boats rock.",
    "Rain falls on the pier.",
    "The tide goes out.",
)
_LONGEST_SENTENCE = 200
_ENOUGH_SENTENCES = 500_000


class Haystack:
    """Sentences, read in order from a random start and round again if they run out."""

    def __init__(self, sentences: Sequence[str] = _FILLER) -> None:
        self.sentences = sentences

    @classmethod
    def of_source(cls, source: str | None, reading: Reading) -> "Haystack":
        """The text of a file, a folder or a glob, or without one the filler."""
        return cls() if source is None else cls.of_text(read_documents(source, reading))

    @classmethod
    def of_text(cls, documents: Iterable[str]) -> "Haystack":
        """The first half million sentences. Long ones are cut up, so that any length can be met."""
        sentences: list[str] = []
        for document in documents:
            for sentence in re.split(r"(?<=[.!?]) ", " ".join(document.split())):
                long = len(sentence) > _LONGEST_SENTENCE
                sentences += wrap(sentence, _LONGEST_SENTENCE) if long else filter(None, [sentence])
            if len(sentences) >= _ENOUGH_SENTENCES:
                break
        if not sentences:
            raise LongreachError("the text for the haystack is empty")
        return cls(sentences[:_ENOUGH_SENTENCES])

    def read(self, rng: Random) -> Iterator[str]:
        size = len(self.sentences)
        return (self.sentences[index % size] for index in count(rng.randrange(size)))
