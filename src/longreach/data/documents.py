"""The one way in for text: a source's documents, whole or in passages of bounded size."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import field_validator

from longreach.data import records
from longreach.data.files import COMPRESSED_SUFFIXES, TextFile, find_files, open_bytes
from longreach.errors import LongreachError
from longreach.spec.schema import Record

PYTHON_DOCS = "python-docs"
"""The source that needs no file: the help topics that ship with Python."""

PASSAGE_CHARACTERS = 1 << 16
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Tokenizers split before the space between two words, so a cut there changes no token.
_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\n(?=\S)"))

_log = logging.getLogger("longreach")


class Reading(Record):
    """How to read files where they do not show it: the text's field, and the encoding."""

    field: str | None = None
    encoding: str | None = None

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise LongreachError(f"unknown encoding {encoding!r}") from None
        return encoding


class Passage(NamedTuple):
    """A stretch of a document, and whether it is the last."""

    text: str
    last: bool


def read_documents(source: str | Path, reading: Reading | None = None) -> Iterator[str]:
    """The documents of a file, a folder, a glob or `hf:NAME[:CONFIG[:SPLIT]]`.

    A text file is one document; JSON Lines and Parquet have one a record.
    """
    parts = []
    for text, last in read_passages(source, reading):
        parts.append(text)
        if last:
            yield "".join(parts)
            parts.clear()


def read_passages(source: str | Path, reading: Reading | None = None) -> Iterator[Passage]:
    """The same documents in passages, so that a file of any size takes little memory."""
    found, empty, begun = 0, 0, False
    for passage in _passages(str(source), reading or Reading()):
        if passage.text or begun:
            yield passage
            found, begun = found + passage.last, not passage.last
        else:
            empty += 1
    if not found:
        raise LongreachError(f"{source} is empty: it holds no text")
    if empty:
        _log.warning("%s: skipped %d empty of %d documents", source, empty, empty + found)


def is_named_source(source: str) -> bool:
    """Whether `source` names text that is not in the user's files."""
    return source == PYTHON_DOCS or source.startswith("hf:")


def _passages(source: str, reading: Reading) -> Iterator[Passage]:
    if source == PYTHON_DOCS:
        from pydoc_data.topics import topics

        yield from _each_cut(dict.fromkeys(topics.values()))
    elif is_named_source(source):
        yield from _each_cut(records.texts(records.dataset_records(source), reading.field))
    else:
        for path in find_files(source):
            yield from _file_passages(path, reading)


def _file_passages(path: Path, reading: Reading) -> Iterator[Passage]:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix
    with open_bytes(path) as stream:
        head = stream.peek(5)
        if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
            located = records.parquet_records(path, stream)
        elif suffix in _JSON_SUFFIXES or (not suffix and head.startswith(b'{"')):
            located = records.json_records(TextFile(path, stream, reading.encoding))
        else:
            file = TextFile(path, stream, reading.encoding)
            yield from _cut(iter(lambda: file.read(PASSAGE_CHARACTERS), ""))
            return
        yield from _each_cut(records.texts(located, reading.field))


def _each_cut(documents: Iterable[str]) -> Iterator[Passage]:
    size = PASSAGE_CHARACTERS
    for text in documents:
        yield from _cut(text[start : start + size] for start in range(0, len(text), size))


def _cut(blocks: Iterable[str]) -> Iterator[Passage]:
    """One document's blocks, cut again between words where it has any."""
    held = ""
    for block in blocks:
        if held:
            cut = next((match.end() for c in _CUTS if (match := c.match(held))), len(held))
            yield Passage(held[:cut], False)
            held = held[cut:]
        held += block
    yield Passage(held, True)
