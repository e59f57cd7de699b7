"""Formats with one document a record: JSON Lines, Parquet and Hugging Face datasets."""

import io
import json
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from longreach.data.files import TextFile, first_surrogate, optional_module
from longreach.errors import LongreachError

Located = tuple[str, Any]
"""A record after the words that say where it stands."""

_TEXT_FIELDS = ("text", "content", "body", "document", "article")
_PARQUET_ROWS = 256

_log = logging.getLogger("longreach")


def texts(records: Iterable[Located], field: str | None) -> Iterator[str]:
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
        if first_surrogate(text) is not None:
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


def json_records(file: TextFile) -> Iterator[Located]:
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


def parquet_records(path: Path, stream: io.BufferedReader) -> Iterator[Located]:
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


def dataset_records(source: str) -> Iterator[Located]:
    """The rows of `hf:NAME[:CONFIG[:SPLIT]]`, streamed."""
    datasets = optional_module("datasets", f"streaming {source}")
    name, config, split = [*source.split(":", 3)[1:], "", ""][:3]
    try:
        rows = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        yield from ((f"{source}, row {n}", row) for n, row in enumerate(rows, 1))
    except Exception as error:  # The library's failures share no base class.
        raise LongreachError(f"cannot stream {source}: {error}") from None
