"""The error that a user's mistake raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class LongreachError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits 2."""


def unknown(what: str, name: object, choices: Iterable[str]) -> LongreachError:
    """The error for a name that is not among `choices`, with the nearest one if any is near."""
    known = sorted(choices)
    nearest = get_close_matches(str(name).lower(), known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return LongreachError(f"unknown {what} {name!r}; {hint}")
