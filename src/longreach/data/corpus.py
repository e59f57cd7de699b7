"""A tokenised corpus on disk.

corpus.json         format, version, counts, fingerprints
tokens-00000.bin    the documents end to end, each closed by the end-of-document token
ends.bin            for each document, the position after its last token (int64)
tokenizer/          the tokenizer's files
"""

from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from longreach.data.stored import read_record
from longreach.errors import LongreachError
from longreach.spec.schema import Record
from longreach.text import Tokenizer, load_tokenizer

MANIFEST, ENDS, TOKENIZER = "corpus.json", "ends.bin", "tokenizer"


class Manifest(Record):
    format: Literal["longreach-corpus"] = "longreach-corpus"
    version: Literal[1] = 1
    source: str
    documents: PositiveInt
    tokens: PositiveInt
    bytes: PositiveInt
    dtype: Literal["<u2", "<u4"]
    shard_tokens: PositiveInt
    eos_id: NonNegativeInt
    fingerprint: str
    """SHA-256 of the tokens and the documents' ends, whatever files they came from."""
    tokenizer_fingerprint: str


def shard_name(index: int) -> str:
    return f"tokens-{index:05}.bin"


def is_corpus(source: str | Path) -> bool:
    folder = Path(source).expanduser()
    return (folder / MANIFEST).is_file() and any(folder.glob("*.bin"))


class Corpus:
    """Reads any stretch of a prepared folder's tokens, through memory maps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.expanduser()
        self.manifest = manifest = read_record(Manifest, folder / MANIFEST)
        self._check_size(ENDS, 8 * manifest.documents)
        for index, start in enumerate(range(0, manifest.tokens, manifest.shard_tokens)):
            count = min(manifest.shard_tokens, manifest.tokens - start)
            self._check_size(shard_name(index), count * np.dtype(manifest.dtype).itemsize)
        self.ends: np.ndarray = np.asarray(np.memmap(folder / ENDS, "<i8", "r"))
        self._shard = lru_cache(maxsize=256)(self._map)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / TOKENIZER)

    def span(self, document: int) -> tuple[int, int]:
        """The positions at which a document starts and ends."""
        return int(self.ends[document - 1]) if document else 0, int(self.ends[document])

    def document_at(self, position: int) -> int:
        return int(np.searchsorted(self.ends, position, side="right"))

    def begins_document(self, position: int) -> bool:
        return self.span(self.document_at(position))[0] == position

    def read(self, start: int, end: int) -> np.ndarray:
        """The tokens at `start:end`, as int64. Before position 0 stands the end of a document."""
        parts: list[np.ndarray] = [np.full(max(-start, 0), self.manifest.eos_id)]
        position = max(start, 0)
        while position < end:
            index, offset = divmod(position, self.manifest.shard_tokens)
            parts.append(self._shard(index)[offset : offset + end - position])
            position += len(parts[-1])
        return np.concatenate(parts, dtype=np.int64)

    def _map(self, index: int) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / shard_name(index), self.manifest.dtype, "r"))

    def _check_size(self, name: str, expected: int) -> None:
        path = self.folder / name
        found = path.stat().st_size if path.exists() else 0
        if found != expected:
            raise LongreachError(
                f"{path} has {found:,} of its {expected:,} bytes; prepare the corpus again"
            )
