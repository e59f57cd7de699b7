"""The one way in for text: a source's documents, whole or in passages of bounded size."""

import io
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import field_validator

from longreach.data import files
from longreach.data.files import TextFile, optional_module
from longreach.errors import LongreachError
from longreach.spec.schema import Record

PYTHON_DOCS = "python-docs"
"""The source that needs no file: the help topics that ship with Python."""

PASSAGE_CHARACTERS = 1 << 16
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Tokenizers split before the space between two words, so a cut there changes no token.
_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\n(?=\S)"))

Located = tuple[str, Any]
"""A record after the words that say where it stands."""

_TEXT_FIELDS = ("text", "content", "body", "document", "article")
_PARQUET_ROWS = 256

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
        yield from _each_cut(_texts(_dataset_records(source), reading.field))
    else:
        for path in files.find_files(source):
            yield from _file_passages(path, reading)


def _file_passages(path: Path, reading: Reading) -> Iterator[Passage]:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in files.COMPRESSED_SUFFIXES else name.suffix
    with files.open_bytes(path) as stream:
        head = stream.peek(5)
        if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
            located = _parquet_records(path, stream)
        elif suffix in _JSON_SUFFIXES or (not suffix and head.startswith(b'{"')):
            located = _json_records(TextFile(path, stream, reading.encoding))
        else:
            file = TextFile(path, stream, reading.encoding)
            yield from _cut(iter(lambda: file.read(PASSAGE_CHARACTERS), ""))
            return
        yield from _each_cut(_texts(located, reading.field))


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


def _texts(records: Iterable[Located], field: str | None) -> Iterator[str]:
    """Each record's text. Without a `field`, the first record decides which one holds it."""
    for place, record in records:
        text = record
        if isinstance(record, Mapping):
            field = field or _guess_field(place, record)
            key = _find(field, record)
            if key is None:
                raise LongreachError(f"{place}: no field {field!r} among {_listed(record)}")
            place, text = f"{place}, field {key!r}", record[key]
        if not isinstance(text, str):
            found = "null" if text is None else f"{type(text).__name__} {text!r:.40}"
            raise LongreachError(f"{place}: expected text, found {found}")
        if files.first_surrogate(text) is not None:
            raise LongreachError(f"{place}: the text holds half of a surrogate pair")
        yield text


def _find(field: str, record: Mapping[str, Any]) -> str | None:
    if field in record:
        return field
    return next((key for key in record if key.strip().lower() == field.strip().lower()), None)


def _guess_field(place: str, record: Mapping[str, Any]) -> str:
    usual = [name for name in _TEXT_FIELDS if _find(name, record)]
    if "text" in usual:
        return "text"
    candidates = usual or [key for key, value in record.items() if isinstance(value, str)]
    if len(candidates) != 1:
        raise LongreachError(
            f"{place}: no field 'text' among {_listed(record)}; name the one to read with "
            "data.field or --field"
        )
    _log.warning("%s: reading the text from the field %r", place, candidates[0])
    return candidates[0]


def _listed(record: Mapping[str, Any]) -> str:
    return ", ".join(map(repr, record)) or "(none)"


def _json_records(file: TextFile) -> Iterator[Located]:
    """The values of JSON Lines, or the items of a file that is one JSON array."""
    first = True
    while True:
        number, line = file.line, file.readline()
        if not line:
            return
        # Files joined by `cat` have byte-order marks in the middle.
        line = line.lstrip("\ufeff").rstrip()
        if not line:
            continue
        if first and line.lstrip().startswith("["):
            items = _parse(f"{line}\n{file.read()}", file.path, number)
            yield from ((f"{file.path}, item {n}", item) for n, item in enumerate(items, 1))
        else:
            yield f"{file.path}, line {number}", _parse(line, file.path, number)
        first = False


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise LongreachError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}: column "
            f"{error.colno}); JSON Lines has one whole record on each line"
        ) from None


def _parquet_records(path: Path, stream: io.BufferedReader) -> Iterator[Located]:
    arrow = optional_module("pyarrow", f"reading {path}")
    parquet = optional_module("pyarrow.parquet", f"reading {path}")
    with ExitStack() as stack:
        source: Any = stream
        if not isinstance(stream.raw, io.FileIO):  # Parquet is read from its end.
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, source)
        try:
            file = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            rows = (row for batch in file.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
            yield from ((f"{path}, row {n}", row) for n, row in enumerate(rows, 1))
        except (arrow.ArrowException, UnicodeDecodeError) as error:
            raise LongreachError(f"cannot read {path} as Parquet: {error}") from None


def _dataset_records(source: str) -> Iterator[Located]:
    """The rows of `hf:NAME[:CONFIG[:SPLIT]]`, streamed."""
    datasets = optional_module("datasets", f"streaming {source}")
    name, config, split = [*source.split(":", 3)[1:], "", ""][:3]
    try:
        rows = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        yield from ((f"{source}, row {n}", row) for n, row in enumerate(rows, 1))
    except Exception as error:  # The library's failures share no base class.
        raise LongreachError(f"cannot stream {source}: {error}") from None
