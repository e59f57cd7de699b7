"""Needles in a haystack: the passkey task, and RULER's retrieval and variable-tracking tasks.

The structure and scoring are RULER's (Hsieh et al., 2024); the wording is ours.
"""

from collections.abc import Iterator
from itertools import pairwise
from random import Random
from typing import ClassVar, Self

from pydantic import PositiveInt, model_validator

from longreach.errors import LongreachError
from longreach.evals.tasks import words
from longreach.evals.tasks.task import Draft, Haystack, TextTask


class Passkey(TextTask):
    """A small pretrained model takes the bare question for one about the word, and defines it.

    With `cued`, the text says that a number is asked for.
    """

    name: str = "passkey"
    digits: words.Digits = 5
    cued: bool = False

    has_depth: ClassVar[bool] = True
    maps_depths: ClassVar[bool] = True
    has_haystack: ClassVar[bool] = True
    reply_tokens: ClassVar[int] = 16

    def draft(self, rng: Random, haystack: Haystack, depth: float) -> Draft:
        key = words.number(rng, self.digits)
        lead, question = "The passkey is", "What is the passkey?"
        if self.cued:
            lead, question = "Passkey number:", "What was the passkey number?"
        needles, question = [(depth, f"{lead} {key}.")], f"\n{question} {lead}"
        return Draft("", haystack.read(rng), needles, question, f" {key}.", [key])


class Needle(TextTask):
    """`keys` keys have `values` values each, and `asked` of the keys are asked for.

    With `distractors` the hay is more such sentences, about other keys. A depth places the first
    needle that is asked for; the others lie at random.
    """

    name: str = "needle"
    keys: PositiveInt = 1
    values: PositiveInt = 1
    asked: PositiveInt = 1
    key_spelling: words.Spelling = "words"
    value_spelling: words.Spelling = "digits"
    distractors: bool = False

    has_depth: ClassVar[bool] = True
    has_haystack: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.asked > self.keys:
            raise LongreachError(f"cannot ask for {self.asked} of {self.keys} keys")
        if self.keys > 500:
            raise LongreachError("keys is at most 500; distractors=true fills the hay with more")
        return self

    def draft(self, rng: Random, haystack: Haystack, depth: float) -> Draft:
        keys = words.distinct(self.keys, lambda: words.spelled(rng, self.key_spelling))
        values = words.distinct(
            self.keys * self.values, lambda: words.spelled(rng, self.value_spelling)
        )
        needles = [
            (rng.random() if index else depth, _binding(keys[index // self.values], value))
            for index, value in enumerate(values)
        ]
        expected, subject = values[: self.asked * self.values], " and ".join(keys[: self.asked])
        if self.values > 1:  # A key's values are answered in the order in which they appear.
            order = sorted(range(len(expected)), key=lambda i: (i // self.values, needles[i][0]))
            expected = [expected[index] for index in order]
        noun, verb = ("code", "is") if len(expected) == 1 else ("codes", "are")
        return Draft(
            preamble="Remember the secret codes in this text.\n",
            hay=self._distractors(rng, keys) if self.distractors else haystack.read(rng),
            needles=needles,
            question=f"\nWhat {verb} the {noun} for {subject}? The {noun} for {subject} {verb}",
            answer=f" {', '.join(expected)}.",
            expected=expected,
        )

    def _distractors(self, rng: Random, taken: list[str]) -> Iterator[str]:
        while True:
            if (key := words.spelled(rng, self.key_spelling)) not in taken:
                yield _binding(key, words.spelled(rng, self.value_spelling))


class MultiKey(Needle):
    name: str = "multi-key"
    keys: PositiveInt = 4


class MultiValue(Needle):
    name: str = "multi-value"
    values: PositiveInt = 4

    has_depth: ClassVar[bool] = False


class MultiQuery(Needle):
    name: str = "multi-query"
    keys: PositiveInt = 4
    asked: PositiveInt = 4

    has_depth: ClassVar[bool] = False


class VariableTracking(TextTask):
    """Each chain hands a number on through `hops` assignments. One chain's names are asked for."""

    name: str = "variable-tracking"
    chains: PositiveInt = 1
    hops: PositiveInt = 4

    has_haystack: ClassVar[bool] = True
    reply_tokens: ClassVar[int] = 48

    def draft(self, rng: Random, haystack: Haystack, depth: float) -> Draft:
        links = self.hops + 1
        names = words.distinct(self.chains * links, lambda: words.variable(rng))
        numbers = words.distinct(self.chains, lambda: words.number(rng, 5))
        needles: list[tuple[float, str]] = []
        for index, number in enumerate(numbers):
            chain = [number, *names[index * links : (index + 1) * links]]
            lines = [f"Let {name} = {source}." for source, name in pairwise(chain)]
            needles += zip(sorted(rng.random() for _ in lines), lines, strict=True)
        return Draft(
            preamble="Follow the assignments in this text.\n",
            hay=haystack.read(rng),
            needles=needles,
            question=f"\nWhich variables equal {numbers[0]}? The {links} variables are",
            answer=f" {', '.join(names[:links])}.",
            expected=names[:links],
        )


def _binding(key: str, value: str) -> str:
    return f"A code for {key} is {value}."
