"""The records of JSON, CSV, Parquet and Hugging Face datasets, each with its place."""

import csv
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from longreach.data.files import TextFile, optional_module
from longreach.errors import LongreachError

Located = tuple[str, Any]
"""A record after the words that say where it stands."""

MESSAGES = re.compile(r"""\s*\[\s*{\s*["'](role|content|from|value)["']""")
"""The start of what may be a list of messages."""

_PARQUET_ROWS = 256


class Row(dict[str, str]):
    """A record of a table, whose first line may be data that was taken for the header."""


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
        if first and line.lstrip().startswith("[") and not _is_conversation(line):
            items = _parse(f"{line}\n{file.read()}", file.path, number)
            yield from ((f"{file.path}, item {n}", item) for n, item in enumerate(items, 1))
        else:
            yield f"{file.path}, line {number}", _parse(line, file.path, number)
        first = False


def _is_conversation(line: str) -> bool:
    """Whether a first line that opens an array is a list of messages, and so a record itself."""
    if not MESSAGES.match(line) or not line.endswith("]"):
        return False
    try:
        return bool(json.loads(line, strict=False)[0].keys() & {"role", "from"})
    except (ValueError, RecursionError):
        return False


def table_records(file: TextFile, tabs: bool) -> Iterator[Located]:
    """The rows below the header of a CSV or TSV file, quoted as spreadsheets do it."""
    lines = iter(file.readline, "")
    header = next((line for line in lines if line.strip(" ,;\t\n")), "")
    if stated := re.fullmatch(r"sep=(.)\n", header):  # Excel's hint.
        delimiter, header = stated[1], next(lines, "")
    else:
        delimiter = "\t" if tabs else max(",;\t", key=re.sub(r'"[^"]*"', "", header).count)
    rows = csv.reader(chain([header], lines), delimiter=delimiter, strict=True)
    names: list[str] = []
    place = f"{file.path}, line {file.line - header.count(chr(10))}"
    while (cells := _next_row(rows, place)) is not None:
        if not names:
            names = [cell.strip() for cell in cells]
            lower = [name.lower() for name in names]
            if twice := [name for name in lower if name and lower.count(name) > 1]:
                raise LongreachError(f"{place}: two columns are named {twice[0]!r}")
        elif any(map(str.strip, cells)) and [cell.strip("\ufeff ") for cell in cells] != names:
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise LongreachError(
                    f"{place}: {len(cells)} cells under a header of {len(names)}; the first line "
                    f"must name the columns, and a text with {delimiter!r} in it needs quotes"
                )
            yield place, Row(zip(names, cells, strict=False))
        place = f"{file.path}, line {file.line}"


def _next_row(rows: Iterator[list[str]], place: str) -> list[str] | None:
    limit = csv.field_size_limit(2**31 - 1)  # It holds for the whole process.
    try:
        return next(rows, None)
    except csv.Error as error:
        raise LongreachError(
            f"{place}: bad quoting ({error}); a cell with a quotation mark at its start must be "
            "in quotes itself, with its own marks doubled"
        ) from None
    finally:
        csv.field_size_limit(limit)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise LongreachError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}: column "
            f"{error.colno}); JSON Lines has one whole record on each line"
        ) from None
    except (ValueError, RecursionError) as error:
        raise LongreachError(f"{path}, line {line}: cannot read the record: {error}") from None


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
