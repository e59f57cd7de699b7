"""Phonebook: look up one number in a list of them.

Zyqo Vuxe: 7305518264        the book, as long as fits
…
                             a blank line, and two entries again as examples
…
                             a blank line
Kipa Doxy:                   the question
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import ClassVar

from pydantic import NonNegativeInt

from longreach.evals.tasks import words
from longreach.evals.tasks.task import Draft, Haystack, TextTask


class Phonebook(TextTask):
    name: str = "phonebook"
    digits: words.Digits = 10
    examples: NonNegativeInt = 2

    has_depth: ClassVar[bool] = True
    reply_tokens: ClassVar[int] = 20

    def draft(self, rng: Random, haystack: Haystack, depth: float) -> Draft:
        entries = self._entries(rng)
        asked = next(entries)
        shown = [next(entries) for _ in range(self.examples)]
        name, number = asked.split(": ")
        return Draft(
            preamble="",
            hay=entries,
            needles=[(depth, asked), *((rng.random(), entry) for entry in shown)],
            question="\n\n" + "\n\n".join(filter(None, ["\n".join(shown), f"{name}:"])),
            answer=f" {number}\n",
            expected=[number],
            separator="\n",
            teach_question=True,
        )

    def mark(self, reply: str, expected: Sequence[str]) -> float:
        return float(reply.strip().partition("\n")[0].strip() == expected[0])

    def _entries(self, rng: Random) -> Iterator[str]:
        taken = set()
        while True:
            if (name := words.name(rng)) not in taken:
                taken.add(name)
                yield f"{name}: {words.number(rng, self.digits, first=6)}"
