"""A tokenised corpus on disk.

corpus.json         format, version, counts, fingerprints
tokens-00000.bin    the documents end to end, each closed by the end-of-document token
ends.bin            for each document, the position after its last token (int64)
mask.bin            if some tokens are not scored: where scoring stops and resumes, in turn (int64)
checksums.bin       a CRC-32 for each 64 KiB of ends.bin, mask.bin and the shards, in that order
tokenizer/          the tokenizer's files

A conversation is its chat template's tokens and no others. Version 1 has only the first three files
and the tokenizer.
"""

import hashlib
import logging
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from longreach.data.arrays import CheckedArray, block_count, checksums, mapped, require_size
from longreach.data.stored import read_record, write_record
from longreach.errors import LongreachError
from longreach.spec.schema import Record
from longreach.text import Tokenizer, load_tokenizer

Span = tuple[int, int]

MANIFEST, ENDS, MASK, TOKENIZER = "corpus.json", "ends.bin", "mask.bin", "tokenizer"
CHECKSUMS = "checksums.bin"
SHARD_TOKENS = 1 << 28
# Opening checks a corpus of up to 32 MiB whole, and as much of a larger one.
_BLOCKS_AT_OPENING = 512
# Version 1 has only its fingerprint to be checked by, which takes a reading of everything.
_MOST_HASHED_BYTES = 1 << 28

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
    """The positions in mask.bin."""
    conversations: bool = False
    reading: dict[str, Any] = Field(default_factory=dict)
    """The settings with which the source was read."""

    @property
    def files(self) -> dict[str, tuple[str, int]]:
        """The type and number of the values in each file that has checksums."""
        starts = range(0, self.tokens, self.shard_tokens)
        return {ENDS: ("<i8", self.documents), MASK: ("<i8", self.mask_edges)} | {
            shard_name(index): (self.dtype, min(self.shard_tokens, self.tokens - start))
            for index, start in enumerate(starts)
        }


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
        self._files, self._blocks, count = manifest.files, {}, 0
        for name, (dtype, values) in self._files.items():
            require_size(folder / name, size := values * np.dtype(dtype).itemsize)
            self._blocks[name] = slice(count, count := count + block_count(size))
        self._sums = mapped(folder / CHECKSUMS, "<u4", count) if manifest.version > 1 else None
        self._array = lru_cache(maxsize=256)(self._map)
        self._ends, self._edges = self._array(ENDS), self._array(MASK)
        if self._sums is None:
            self._check_fingerprint()
        for name, blocks in self._blocks.items() if self._sums is not None else ():
            for block in range(0, blocks.stop - blocks.start, -(-count // _BLOCKS_AT_OPENING)):
                self._array(name).check(block)

    @property
    def ends(self) -> np.ndarray:
        """The position after each document."""
        return self._ends[:]

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / TOKENIZER)

    def span(self, document: int) -> Span:
        """The positions at which a document starts and ends."""
        *before, end = self._ends[max(document - 1, 0) : document + 1].tolist()
        return before[0] if document else 0, end

    def document_at(self, position: int) -> int:
        return self._ends.rank(position)

    def begins_document(self, position: int) -> bool:
        return self.span(self.document_at(position))[0] == position

    def read(self, start: int, end: int) -> np.ndarray:
        """The tokens at `start:end`, as int64. Before position 0 stands the end of a document."""
        parts: list[np.ndarray] = [np.full(max(-start, 0), self.manifest.eos_id)]
        position = max(start, 0)
        while position < end:
            index, offset = divmod(position, self.manifest.shard_tokens)
            parts.append(self._array(shard_name(index))[offset : offset + end - position])
            position += len(parts[-1])
        return np.concatenate(parts, dtype=np.int64)

    def scored(self, start: int, end: int) -> np.ndarray:
        """Whether the loss counts each token at `start:end`."""
        first = self._edges.rank(start)
        edges = self._edges[first : self._edges.rank(end)]
        return (first + np.searchsorted(edges, np.arange(start, end), side="right")) % 2 == 0

    def first_scored(self) -> np.ndarray:
        """For each document, the first scored position at its start or after it."""
        starts, edges = np.r_[0, self.ends[:-1]], np.r_[self._edges[:], self.manifest.tokens]
        passed = np.searchsorted(edges, starts, side="right")
        return np.where(passed % 2, edges[passed], starts)

    def _map(self, name: str) -> CheckedArray:
        sums = None if self._sums is None else self._sums[self._blocks[name]]
        return CheckedArray(self.folder / name, *self._files[name], sums)

    def _check_fingerprint(self) -> None:
        manifest, shards = self.manifest, [*self._files][2:]
        if manifest.tokens * np.dtype(manifest.dtype).itemsize > _MOST_HASHED_BYTES:
            return
        tokens = hashlib.sha256()
        for name in shards:
            tokens.update(self._array(name)[:].data)
        digests = tokens.digest() + hashlib.sha256(self.ends.data).digest()
        if hashlib.sha256(digests).hexdigest() != manifest.fingerprint:
            raise LongreachError(
                f"{' or '.join(str(self.folder / name) for name in shards)} is damaged, or {ENDS} "
                "is: they do not match the fingerprint; restore them, or prepare the corpus again"
            )


class CorpusWriter:
    """Collects ids, and appends them to the shards and the fingerprint at each `flush`.

    Without a folder it only computes the fingerprint.
    """

    def __init__(self, folder: Path | None, tokenizer: Tokenizer) -> None:
        self.folder, self.tokens, self._tokenizer = folder, 0, tokenizer
        self._dtype = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
        self._eos = np.array([_separator(tokenizer)], self._dtype)
        self._bytes, self._scoring, self._conversations = 0, True, False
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

    def add_conversation(self, ids: np.ndarray, scored: np.ndarray, text_bytes: int) -> None:
        """Add a document that nothing leads or closes, and that rows keep whole.

        A corpus has only these, or none. Nothing predicts the first token, so it is never scored.
        """
        flags = np.concatenate([[self._scoring, False], scored[1:]])
        self._positions[MASK] += (self.tokens + np.flatnonzero(np.diff(flags))).tolist()
        self._scoring, self._conversations = bool(flags[-1]), True
        self._ids.append(ids)
        self._bytes += text_bytes
        self.tokens += len(ids)
        self._positions[ENDS].append(self.tokens)

    def flush(self) -> None:
        for name, positions in self._positions.items():
            if positions:
                self._append(name, values := np.array(positions, "<i8"))
                self._digests[name].update(values.data)
                self._counts[name] += len(values)
                positions.clear()
        ids, self._ids = np.concatenate([self._eos[:0], *self._ids]).astype(self._dtype), []
        self._digests["tokens"].update(ids.data)
        while len(ids):
            index, offset = divmod(self.tokens - len(ids), SHARD_TOKENS)
            head, ids = np.split(ids, [SHARD_TOKENS - offset])
            self._append(shard_name(index), head)

    @property
    def fingerprint(self) -> str:
        parts = ("tokens", ENDS, MASK) if self._counts[MASK] else ("tokens", ENDS)
        return hashlib.sha256(b"".join(self._digests[name].digest() for name in parts)).hexdigest()

    def finish(self, source: str, reading: Mapping[str, Any] | None = None) -> None:
        """Write the tokenizer, the checksums and the manifest, after the last `flush`."""
        assert self.folder is not None
        manifest = Manifest.parse(
            {
                "source": source,
                "documents": self._counts[ENDS],
                "tokens": self.tokens,
                "bytes": self._bytes,
                "dtype": self._dtype.str,
                "shard_tokens": SHARD_TOKENS,
                "eos_id": int(self._eos[0]),
                "fingerprint": self.fingerprint,
                "tokenizer_fingerprint": self._tokenizer.fingerprint,
                "mask_edges": self._counts[MASK],
                "conversations": self._conversations,
                "reading": reading or {},
            }
        )
        for name, (_, count) in manifest.files.items():
            if count:
                self._append(CHECKSUMS, np.fromiter(checksums(self.folder / name), "<u4"))
        self._tokenizer.save(self.folder / TOKENIZER)
        write_record(self.folder / MANIFEST, manifest)

    def _append(self, name: str, values: np.ndarray) -> None:
        if self.folder is not None:
            with (self.folder / name).open("ab") as file:
                file.write(values.data)


def _separator(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is not None:
        return tokenizer.eos_id
    if not (newline := tokenizer.encode("\n")):
        raise LongreachError("the tokenizer has no token that could end a document")
    _log.warning("the tokenizer has no end-of-text token, so a newline ends each document")
    return newline[-1]
