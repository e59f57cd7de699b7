"""What every generated task does: draw an example of a given length, and mark a model on it."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random
from textwrap import wrap
from typing import ClassVar, Protocol

from longreach.data import Reading, read_documents
from longreach.errors import LongreachError
from longreach.spec.schema import Record
from longreach.text import Tokenizer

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
    """The sentences that needles hide in, read in order from a random start, round and round."""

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


@dataclass(frozen=True)
class Example:
    """A problem with its ideal answer, as ids.

    `scored` are the positions worth training on. Text tasks ask for all from `answer_at` on, and
    a right reply holds the `expected` strings.
    """

    ids: list[int]
    scored: Sequence[int]
    answer_at: int
    expected: Sequence[str] = ()


@dataclass(frozen=True)
class Materials:
    """What examples are made from."""

    tokenizer: Tokenizer
    haystack: Haystack = field(default_factory=Haystack)


class Solver(Protocol):
    """What answers a task."""

    def complete(self, prompts: Sequence[list[int]], max_tokens: int) -> list[str]:
        """The greedy continuation of each prompt."""

    def predicts(self, examples: Sequence[Example]) -> list[list[bool]]:
        """For each scored position, whether its token is the one thought likeliest."""


class Task(Record):
    """A task's settings. Subclasses give `name` its value."""

    name: str
    has_depth: ClassVar[bool] = False
    """Whether one fact is asked for, whose place in the context can be chosen."""
    maps_depths: ClassVar[bool] = False
    """Whether results are given by depth unless the user says otherwise."""
    has_haystack: ClassVar[bool] = False

    @abstractmethod
    def draw(self, rng: Random, materials: Materials, length: int, depth: float | None) -> Example:
        """An example of at most `length` tokens, answer included, and as near to that as fits."""

    @abstractmethod
    def marks(self, solver: Solver, examples: Sequence[Example]) -> list[float]:
        """A score between 0 and 1 for each example."""

    def record(self, example: Example, materials: Materials) -> dict[str, object]:
        """The example as a line of a training set."""
        return {"ids": example.ids, "scored": list(example.scored)}

    def example(
        self, materials: Materials, length: int, key: object, depth: float | None = None
    ) -> Example:
        """The example that `key` names: the same on any machine, in any order and batch."""
        return self.draw(self._rng(length, key), materials, length, depth)

    def several(self, materials: Materials, length: int, key: object, count: int) -> list[Example]:
        """The `count` examples that `key` names."""
        rng = self._rng(length, key)
        return [self.draw(rng, materials, length, None) for _ in range(count)]

    def _rng(self, length: int, key: object) -> Random:
        return Random(f"{self.name}/{length}/{key}")


@dataclass(frozen=True)
class Draft:
    """A text problem before it has a length.

    Each needle has a depth, from 0 at the start of the hay to 1 at its end. If `teach_question`,
    the question holds worked examples, which training scores like the answer.
    """

    preamble: str
    hay: Iterator[str]
    needles: Sequence[tuple[float, str]]
    question: str
    answer: str
    expected: Sequence[str]
    separator: str = " "
    teach_question: bool = False

    def prompt(self, hay: Sequence[str]) -> str:
        pieces = list(hay)
        for depth, needle in sorted(self.needles, key=lambda entry: entry[0])[::-1]:
            pieces.insert(round(depth * len(hay)), needle)
        return self.preamble + self.separator.join(pieces) + self.question

    def filled(self, encode: Callable[[str], list[int]], room: int) -> list[int]:
        """The prompt's ids, with as much hay as fits in `room` tokens.

        Pieces are counted apart, which errs either way where a tokenizer joins them, so the
        count is corrected on the whole text.
        """
        costed = ((piece, max(1, len(encode(self.separator + piece)))) for piece in self.hay)
        hay: list[str] = []
        piece, cost = next(costed)
        while (used := len(ids := encode(self.prompt(hay)))) + cost <= room:
            while (used := used + cost) <= room:
                hay.append(piece)
                piece, cost = next(costed)
        while len(ids) > room:
            del hay[-max(1, len(hay) * (len(ids) - room) // len(ids)) :]
            ids = encode(self.prompt(hay))
        return ids


class TextTask(Task):
    """Facts among other text, then a question that the model answers by generating."""

    reply_tokens: ClassVar[int] = 128

    @abstractmethod
    def draft(self, rng: Random, haystack: Haystack, depth: float) -> Draft: ...

    def mark(self, reply: str, expected: Sequence[str]) -> float:
        """The share of the expected strings that the reply holds, in any case."""
        return sum(text.lower() in reply.lower() for text in expected) / len(expected)

    def draw(self, rng: Random, materials: Materials, length: int, depth: float | None) -> Example:
        drawn = rng.random()
        draft = self.draft(rng, materials.haystack, drawn if depth is None else depth)
        encode, opening = materials.tokenizer.encode, materials.tokenizer.prefix_ids
        # A token's id can depend on what precedes it, so the answer is encoded after the question.
        asked = len(question := encode(draft.question))
        answer = materials.tokenizer.encode_after(draft.answer, question, special=False)
        room = length - len(opening) - len(answer)
        used = len(encode(draft.prompt([])))
        if used > room:
            raise LongreachError(
                f"a length of {length} is too short for {self.name}: its facts, question and "
                f"answer alone take about {length - room + used} tokens"
            )
        prompt = draft.filled(encode, room)
        ids = [*opening, *prompt, *answer]
        answer_at = len(ids) - len(answer)
        scored = range(answer_at - asked * draft.teach_question, len(ids))
        return Example(ids, scored, answer_at, draft.expected)

    def record(self, example: Example, materials: Materials) -> dict[str, object]:
        text = materials.tokenizer.decode(example.ids)
        prompt = materials.tokenizer.decode(example.ids[: example.answer_at])
        return {"text": text, "answer": text[len(prompt) :]}

    def marks(self, solver: Solver, examples: Sequence[Example]) -> list[float]:
        # Each reply gets an allowance of its own, so that a score never depends on its batch.
        allowances = [
            self.reply_tokens * -(-(len(e.ids) - e.answer_at) // self.reply_tokens)
            for e in examples
        ]
        scores = [0.0] * len(examples)
        for allowance in set(allowances):
            chosen = [index for index, own in enumerate(allowances) if own == allowance]
            prompts = [examples[index].ids[: examples[index].answer_at] for index in chosen]
            for index, reply in zip(chosen, solver.complete(prompts, allowance), strict=True):
                scores[index] = self.mark(reply, examples[index].expected)
        return scores
