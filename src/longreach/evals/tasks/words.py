"""Made-up names, keys and values for the generated tasks."""

from collections.abc import Callable
from random import Random
from string import ascii_uppercase
from typing import Annotated, Literal
from uuid import UUID

from pydantic import Field

from longreach.errors import LongreachError

Spelling = Literal["words", "digits", "uuid"]
Digits = Annotated[int, Field(ge=1, le=1000)]

_SYLLABLES = [onset + vowel for onset in "bdfgkpqvxz" for vowel in "aeiouy"]
_ADJECTIVES = """
amber brisk calm damp eager faint grand hollow icy jolly keen lofty mellow narrow oval plain quiet
rusty steep tidy upper vivid woven young ashen bitter coarse dusty early frozen gentle humble
""".split()  # noqa: SIM905
_NOUNS = """
anchor barrel candle desk engine fence garden harbour island jacket kettle ladder meadow needle
orchard pebble quarry ribbon saddle tunnel urn valley wagon yard apron bridge cellar drum easel
flute gate helmet
""".split()  # noqa: SIM905


def name(rng: Random) -> str:
    """Two words of random syllables, such as `Zyqo Vuxe`."""
    return " ".join("".join(rng.choices(_SYLLABLES, k=2)).capitalize() for _ in range(2))


def number(rng: Random, digits: int, first: int = 1) -> str:
    """`digits` digits, of which the leading one is at least `first`."""
    return str(rng.randrange(first * 10 ** (digits - 1), 10**digits))


def variable(rng: Random) -> str:
    return "".join(rng.choices(ascii_uppercase, k=5))


def spelled(rng: Random, spelling: Spelling) -> str:
    if spelling == "words":
        return f"{rng.choice(_ADJECTIVES)}-{rng.choice(_NOUNS)}"
    return (
        number(rng, 7) if spelling == "digits" else str(UUID(int=rng.getrandbits(128), version=4))
    )


def distinct(count: int, draw: Callable[[], str]) -> list[str]:
    found: dict[str, None] = {}
    for _ in range(100 * count):
        found[draw()] = None
        if len(found) == count:
            return list(found)
    raise LongreachError(f"the task needs {count} different keys or values, more than it can spell")
