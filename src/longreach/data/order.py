"""Randomness that is a pure function of its keys, so that any rank can resume at any step."""

from hashlib import blake2b

_ROUNDS = 4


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
