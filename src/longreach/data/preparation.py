"""Tokenises a source into a corpus folder, a bounded group of passages at a time."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from longreach.data import corpus
from longreach.data.corpus import Corpus, Manifest
from longreach.data.documents import Passage, Reading, read_passages
from longreach.data.stored import new_folder, write_record
from longreach.errors import LongreachError
from longreach.text import ByteTokenizer, Tokenizer

SHARD_TOKENS = 1 << 28
_GROUP_CHARACTERS = 1 << 21
_GROUP_PASSAGES = 1 << 13
_LEAD_CHARACTERS = 64

_log = logging.getLogger("longreach")


def prepare(
    source: str | Path,
    folder: Path,
    tokenizer: Tokenizer,
    reading: Reading | None = None,
    *,
    max_tokens: int | None = None,
    shard_tokens: int = SHARD_TOKENS,
    progress: Callable[[int], None] = lambda tokens: None,
) -> Corpus:
    """Write the corpus of `source` to `folder`, which appears whole or not at all.

    With `max_tokens`, reading stops after the passage that reaches that count.
    """
    with new_folder(folder) as partial:
        writer = _Writer(partial, tokenizer, shard_tokens)
        for group in _tokenised(read_passages(source, reading), tokenizer):
            for passage, ids in group:
                full = max_tokens is not None and writer.tokens + len(ids) >= max_tokens
                writer.add(ids, len(passage.text.encode()), passage.last or full)
                if full:
                    break
            writer.flush()
            progress(writer.tokens)
            if full:
                _log.warning("%s: stopped reading at %s tokens", source, f"{writer.tokens:,}")
                break
        writer.finish(str(source))
    return Corpus(folder)


def _tokenised(
    passages: Iterable[Passage], tokenizer: Tokenizer
) -> Iterator[list[tuple[Passage, np.ndarray]]]:
    """Groups of passages with their ids. A subword tokenizer spreads a group over all cores."""

    def encoded() -> list[tuple[Passage, np.ndarray]]:
        return list(zip(group, _encode(leads, [p.text for p in group], tokenizer), strict=True))

    group: list[Passage] = []
    leads: list[str] = []
    lead, size = "", 0
    for passage in passages:
        group.append(passage)
        leads.append(lead)
        lead = "" if passage.last else passage.text[-_LEAD_CHARACTERS:]
        size += len(passage.text)
        if size >= _GROUP_CHARACTERS or len(group) >= _GROUP_PASSAGES:
            yield encoded()
            group, leads, size = [], [], 0
    if group:
        yield encoded()


def _encode(leads: list[str], texts: list[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The ids of each text, as encoded after its lead: the end of the passage before it.

    Some tokenizers mark the start of a text, and a passage from mid-document must not get the mark.
    """
    if isinstance(tokenizer, ByteTokenizer):
        yield from (np.frombuffer(text.encode(), np.uint8) for text in texts)
        return
    joined = tokenizer.encode_batch([lead + text for lead, text in zip(leads, texts, strict=True)])
    for lead, text, ids in zip(leads, texts, joined, strict=True):
        before = tokenizer.encode(lead) if lead else []
        apart = ids[: len(before)] == before
        yield np.array(ids[len(before) :] if apart else tokenizer.encode(text), np.uint32)


def _separator(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is not None:
        return tokenizer.eos_id
    if not (newline := tokenizer.encode("\n")):
        raise LongreachError("the tokenizer has no token that could end a document")
    _log.warning("the tokenizer has no end-of-text token, so a newline ends each document")
    return newline[-1]


class _Writer:
    """Collects ids, and appends them to the shards and the fingerprint at each `flush`."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, shard_tokens: int) -> None:
        self.folder, self.tokens = folder, 0
        self._tokenizer, self._shard_tokens = tokenizer, shard_tokens
        self._dtype = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
        self._eos = np.array([_separator(tokenizer)], self._dtype)
        self._documents = self._bytes = 0
        self._ids: list[np.ndarray] = []
        self._ends: list[int] = []
        self._token_digest, self._end_digest = hashlib.sha256(), hashlib.sha256()

    def add(self, ids: np.ndarray, text_bytes: int, last: bool) -> None:
        self._ids.append(ids)
        self._bytes += text_bytes
        self.tokens += len(ids) + last
        if last:
            self._ids.append(self._eos)
            self._ends.append(self.tokens)

    def flush(self) -> None:
        ids, ends = np.concatenate(self._ids).astype(self._dtype), np.array(self._ends, "<i8")
        self._ids, self._ends = [], []
        self._documents += len(ends)
        self._token_digest.update(ids.data)
        self._end_digest.update(ends.data)
        self._append(corpus.ENDS, ends)
        while len(ids):
            index, offset = divmod(self.tokens - len(ids), self._shard_tokens)
            head, ids = np.split(ids, [self._shard_tokens - offset])
            self._append(corpus.shard_name(index), head)

    def finish(self, source: str) -> None:
        digests = self._token_digest.digest() + self._end_digest.digest()
        manifest = Manifest.parse(
            {
                "source": source,
                "documents": self._documents,
                "tokens": self.tokens,
                "bytes": self._bytes,
                "dtype": self._dtype.str,
                "shard_tokens": self._shard_tokens,
                "eos_id": int(self._eos[0]),
                "fingerprint": hashlib.sha256(digests).hexdigest(),
                "tokenizer_fingerprint": self._tokenizer.fingerprint,
            }
        )
        self._tokenizer.save(self.folder / corpus.TOKENIZER)
        write_record(self.folder / corpus.MANIFEST, manifest)

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(values.data)
