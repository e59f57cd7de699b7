"""The one way in for text: a source's documents, whole or in passages of bounded size."""

import io
import logging
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import field_validator

from longreach.data import files, records
from longreach.data.fields import Dialogue, contents
from longreach.data.files import TextFile
from longreach.data.finding import find_files, how_to_exclude
from longreach.errors import LongreachError
from longreach.spec.schema import Record

PYTHON_DOCS = "python-docs"
"""The source that needs no file: the help topics that ship with Python."""

PASSAGE_CHARACTERS = 1 << 16
_FORMATS = dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | {".csv": "csv", ".tsv": "tsv"}
# Tokenizers split before the space between two words, so a cut there changes no token.
_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\n(?=\S)"))

_log = logging.getLogger("longreach")


class Reading(Record):
    """How to read files where they do not show it.

    `field` holds a record's text or messages, or is a prompt's and a reply's with commas between.
    """

    field: str | None = None
    encoding: str | None = None
    exclude: tuple[str, ...] | None = None
    special_tokens: bool | None = None
    loss_on: Literal["assistant", "all"] | None = None

    @field_validator("exclude", mode="before")
    @classmethod
    def _one_pattern(cls, exclude: Any) -> Any:
        return [exclude] if isinstance(exclude, str) else exclude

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

    A text file is one document; JSON Lines, CSV and Parquet have one a record.
    """
    parts = []
    for text, last in read_passages(source, reading):
        parts.append(text)
        if last:
            yield "".join(parts)
            parts.clear()


def read_passages(source: str | Path, reading: Reading | None = None) -> Iterator[Passage]:
    """The same documents in passages, so that a file of any size takes little memory."""
    reading = reading or Reading()
    refuse_idle_field(source, reading)
    for item in read_items(source, reading):
        if isinstance(item, Dialogue):
            raise LongreachError(
                f"{item.place} is a conversation, where text is needed; only prepare, train and "
                "compare read conversations, and --field can name a text"
            )
        yield item


def read_items(source: str | Path, reading: Reading) -> Iterator[Passage | Dialogue]:
    """A source's passages, or its conversations."""
    found, empty, begun = 0, 0, False
    kinds: dict[type, str] = {}
    for place, item in _items(str(source), reading):
        if isinstance(item, Passage) and not (item.text or begun):
            empty += 1
            continue
        kinds.setdefault(type(item), place)
        if len(kinds) > 1:
            raise LongreachError(
                f"{kinds[Dialogue]} is a conversation, and {kinds[Passage]} is text; give each "
                "kind as a source of its own, or leave files out with data.exclude (--exclude)"
            )
        yield item
        begun = isinstance(item, Passage) and not item.last
        found += not begun
    if not found:
        raise LongreachError(f"{source} is empty: it holds no text")
    if empty:
        _log.warning("%s: skipped %d empty of %d documents", source, empty, empty + found)


def is_named_source(source: str) -> bool:
    """Whether `source` names text that is not in the user's files."""
    return source == PYTHON_DOCS or source.startswith("hf:")


def has_records(source: str | Path, reading: Reading) -> bool:
    """Whether a field could apply. A pipe can be read only once, so it is taken on trust."""
    if is_named_source(str(source)):
        return source != PYTHON_DOCS
    paths = find_files(source, reading.exclude or ())
    return any(not path.is_file() or _checked_format(path, source, reading) for path in paths)


def refuse_idle_field(source: str | Path, reading: Reading) -> None:
    if reading.field is not None and not has_records(source, reading):
        raise LongreachError(
            f"{source} is plain text, which has no field {reading.field!r}; records are read from "
            f"files named {', '.join(_FORMATS)} or .parquet"
        )


def _items(source: str, reading: Reading) -> Iterator[tuple[str, Passage | Dialogue]]:
    if is_named_source(source):
        yield from _record_items(_named_records(source), reading)
        return
    paths = find_files(source, reading.exclude or (), warn=True)
    for path in paths if len(paths) > 1 else ():  # Before hours are spent on the others.
        _checked_format(path, source, reading)
    for path in paths:
        with files.open_bytes(path) as stream:
            if (kind := _format(path, stream)) == "parquet":
                yield from _record_items(records.parquet_records(path, stream), reading)
                continue
            file = TextFile(path, stream, reading.encoding)
            if kind == "json":
                yield from _record_items(records.json_records(file), reading)
            elif kind:
                yield from _record_items(records.table_records(file, kind == "tsv"), reading)
            else:
                blocks = iter(partial(file.read, PASSAGE_CHARACTERS), "")
                yield from zip(repeat(str(path)), _cut(blocks))


def _named_records(source: str) -> Iterator[records.Located]:
    if source != PYTHON_DOCS:
        return records.dataset_records(source)
    from pydoc_data.topics import topics

    return zip(repeat(source), dict.fromkeys(topics.values()))


def _format(path: Path, stream: io.BufferedReader) -> str | None:
    """That of a file's records, or None for plain text."""
    name, head = Path(path.name.lower()), stream.peek(5)
    suffix = Path(name.stem).suffix if name.suffix in files.COMPRESSED_SUFFIXES else name.suffix
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        return "parquet"
    return "json" if not suffix and head.startswith(b'{"') else _FORMATS.get(suffix)


def _checked_format(path: Path, source: str | Path, reading: Reading) -> str | None:
    """A file's format, if its start can be read."""
    try:
        with files.open_bytes(path) as stream:
            if (kind := _format(path, stream)) != "parquet":
                TextFile(path, stream, reading.encoding).read(1024)
            return kind
    except LongreachError as error:
        if path == Path(source).expanduser():
            raise
        raise LongreachError(f"{error}; or {how_to_exclude(path)}") from None


def _record_items(
    located: Iterable[records.Located], reading: Reading
) -> Iterator[tuple[str, Passage | Dialogue]]:
    size = PASSAGE_CHARACTERS
    for place, content in contents(located, reading.field):
        if isinstance(content, Dialogue):
            yield place, content
        else:
            blocks = (content[start : start + size] for start in range(0, len(content), size))
            yield from zip(repeat(place), _cut(blocks))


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
