"""Files of numbers, mapped into memory and checked against a CRC-32 for each block.

A block is checked when it is first read, so the cost follows the reading and not the file's size.
"""

import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from longreach.errors import LongreachError

BLOCK_BYTES = 1 << 16


def checksums(path: Path) -> Iterator[int]:
    with path.open("rb") as file:
        yield from map(zlib.crc32, iter(partial(file.read, BLOCK_BYTES), b""))


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def require_size(path: Path, expected: int) -> None:
    found = path.stat().st_size if path.exists() else 0
    if found != expected:
        raise LongreachError(
            f"{path} has {found:,} of its {expected:,} bytes; prepare the corpus again"
        )


def mapped(path: Path, dtype: str, count: int) -> np.ndarray:
    require_size(path, count * np.dtype(dtype).itemsize)
    return np.asarray(np.memmap(path, dtype, "r") if count else [], dtype)


class CheckedArray:
    """Without `sums`, nothing is checked."""

    def __init__(self, path: Path, dtype: str, count: int, sums: np.ndarray | None) -> None:
        self._path, self._values, self._sums = path, mapped(path, dtype, count), sums
        self._block = BLOCK_BYTES // self._values.itemsize
        self._checked = bytearray(block_count(self._values.nbytes))

    def __getitem__(self, stretch: slice) -> np.ndarray:
        start, stop, _ = stretch.indices(len(self._values))
        for block in range(start // self._block, -(-stop // self._block)):
            self.check(block)
        return self._values[stretch]

    def rank(self, value: int) -> int:
        """How many of the values, which ascend, are at most `value`.

        Whatever a search met on its way, it was right if the two values at which it ended are.
        """
        index = int(self._values.searchsorted(value, side="right"))
        self[max(index - 1, 0) : index + 1]
        return index

    def check(self, block: int) -> None:
        if self._sums is None or self._checked[block]:
            return
        values = self._values[block * self._block : (block + 1) * self._block]
        if zlib.crc32(values.data) != self._sums[block]:
            raise LongreachError(
                f"{self._path} is damaged: the block at byte {block * BLOCK_BYTES:,} does not "
                "match its checksum; restore the file, or prepare the corpus again"
            )
        self._checked[block] = True
