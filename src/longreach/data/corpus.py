"""A tokenised corpus on disk.

corpus.json         format, version, counts, fingerprints
tokens-00000.bin    the documents end to end, each closed by the end-of-document token
ends.bin            for each document, the position after its last token (int64)
mask.bin            if some tokens are not scored: where scoring stops and resumes, in turn (int64)
tokenizer/          the tokenizer's files
"""

import hashlib
import logging
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from longreach.data.stored import read_record, write_record
from longreach.errors import LongreachError
from longreach.spec.schema import Record
from longreach.text import Tokenizer, load_tokenizer

Span = tuple[int, int]

MANIFEST, ENDS, MASK, TOKENIZER = "corpus.json", "ends.bin", "mask.bin", "tokenizer"
SHARD_TOKENS = 1 << 28

_log = logging.getLogger("longreach")


class Manifest(Record):
    format: Literal["longreach-corpus"] = "longreach-corpus"
    version: Literal[1, 2] = 2
    source: str
    documents: PositiveInt
    tokens: PositiveInt
    bytes: PositiveInt
    dtype: Literal["<u2", "<u4"]
    shard_tokens: PositiveInt
    eos_id: NonNegativeInt
    fingerprint: str
    """SHA-256 of the tokens, the documents' ends and any mask, whatever files they came from."""
    tokenizer_fingerprint: str
    mask_edges: NonNegativeInt = 0
    """The positions in mask.bin, which version 1 lacks."""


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
        self.ends = self._positions(ENDS, manifest.documents)
        self._edges = self._positions(MASK, manifest.mask_edges)
        for index, start in enumerate(range(0, manifest.tokens, manifest.shard_tokens)):
            count = min(manifest.shard_tokens, manifest.tokens - start)
            self._check_size(shard_name(index), count * np.dtype(manifest.dtype).itemsize)
        self._shard = lru_cache(maxsize=256)(self._map)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / TOKENIZER)

    def span(self, document: int) -> Span:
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

    def scored(self, start: int, end: int) -> np.ndarray:
        """Whether the loss counts each token at `start:end`."""
        return np.searchsorted(self._edges, np.arange(start, end), side="right") % 2 == 0

    def _positions(self, name: str, count: int) -> np.ndarray:
        self._check_size(name, 8 * count)
        return np.asarray(np.memmap(self.folder / name, "<i8", "r") if count else [], "<i8")

    def _map(self, index: int) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / shard_name(index), self.manifest.dtype, "r"))

    def _check_size(self, name: str, expected: int) -> None:
        path = self.folder / name
        found = path.stat().st_size if path.exists() else 0
        if found != expected:
            raise LongreachError(
                f"{path} has {found:,} of its {expected:,} bytes; prepare the corpus again"
            )


class CorpusWriter:
    """Collects ids, and appends them to the shards and the fingerprint at each `flush`."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.folder, self.tokens, self._tokenizer = folder, 0, tokenizer
        self._dtype = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
        self._eos = np.array([_separator(tokenizer)], self._dtype)
        self._bytes, self._scoring = 0, True
        self._ids: list[np.ndarray] = []
        self._positions: dict[str, list[int]] = {ENDS: [], MASK: []}
        self._counts = {ENDS: 0, MASK: 0}
        self._digests = {name: hashlib.sha256() for name in ("tokens", ENDS, MASK)}

    def add(self, ids: np.ndarray, text_bytes: int, last: bool, scored: bool = True) -> None:
        """Add a stretch of a document. The token that closes the `last` is scored as that is."""
        if scored != self._scoring and (len(ids) or last):
            self._positions[MASK].append(self.tokens)
            self._scoring = scored
        self._ids.append(ids)
        self._bytes += text_bytes
        self.tokens += len(ids) + last
        if last:
            self._ids.append(self._eos)
            self._positions[ENDS].append(self.tokens)

    def flush(self) -> None:
        for name, positions in self._positions.items():
            if positions:
                self._append(name, values := np.array(positions, "<i8"))
                self._digests[name].update(values.data)
                self._counts[name] += len(values)
                positions.clear()
        ids, self._ids = np.concatenate(self._ids).astype(self._dtype), []
        self._digests["tokens"].update(ids.data)
        while len(ids):
            index, offset = divmod(self.tokens - len(ids), SHARD_TOKENS)
            head, ids = np.split(ids, [SHARD_TOKENS - offset])
            self._append(shard_name(index), head)

    def finish(self, source: str) -> None:
        """Write the tokenizer and the manifest, after the last `flush`."""
        parts = ("tokens", ENDS, MASK) if self._counts[MASK] else ("tokens", ENDS)
        digests = b"".join(self._digests[name].digest() for name in parts)
        manifest = Manifest.parse(
            {
                "source": source,
                "documents": self._counts[ENDS],
                "tokens": self.tokens,
                "bytes": self._bytes,
                "dtype": self._dtype.str,
                "shard_tokens": SHARD_TOKENS,
                "eos_id": int(self._eos[0]),
                "fingerprint": hashlib.sha256(digests).hexdigest(),
                "tokenizer_fingerprint": self._tokenizer.fingerprint,
                "mask_edges": self._counts[MASK],
            }
        )
        self._tokenizer.save(self.folder / TOKENIZER)
        write_record(self.folder / MANIFEST, manifest)

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(values.data)


def _separator(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is not None:
        return tokenizer.eos_id
    if not (newline := tokenizer.encode("\n")):
        raise LongreachError("the tokenizer has no token that could end a document")
    _log.warning("the tokenizer has no end-of-text token, so a newline ends each document")
    return newline[-1]
