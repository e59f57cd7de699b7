"""Lists and token counts as people type them."""

import re

from longreach.errors import LongreachError


def items(text: str, option: str) -> list[str]:
    """The entries between commas."""
    entries = [entry.strip() for entry in text.split(",")]
    if not all(entries):
        raise LongreachError(f"{option} has an empty entry: {text!r}")
    return entries


def token_count(text: str, option: str) -> int:
    """A count such as `512`, `4k` or `1m`, where k is 1,024."""
    match = re.fullmatch(r"([0-9]+)([km]?)", text.strip().lower().replace("_", ""))
    if not match or not int(match[1]):
        raise LongreachError(f"{option} needs a count of tokens such as 512 or 4k, got {text!r}")
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


def token_counts(text: str, option: str) -> list[int]:
    return [token_count(entry, option) for entry in items(text, option)]


def numbers(text: str, option: str) -> list[float]:
    try:
        return [float(entry) for entry in text.split(",")]
    except ValueError:
        raise LongreachError(f"{option} needs numbers between commas, got {text!r}") from None
