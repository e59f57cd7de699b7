"""Records, pages, files and folders that appear whole or not at all, and their locks."""

import glob
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from filelock import FileLock, Timeout
from jinja2 import Environment, PackageLoader, StrictUndefined

from longreach.checkpoint.folder import flush
from longreach.errors import LongreachError
from longreach.spec.schema import Record, dotted

R = TypeVar("R", bound=Record)


def read_record(kind: type[R], path: Path) -> R:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise LongreachError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise LongreachError(f"cannot read {path}, which is not JSON: {error}") from None
    return kind.parse(data, lambda place: f"{path}: {dotted(place)}".removesuffix(": "))


def write_record(path: Path, record: Record) -> None:
    write_atomically(path, record.model_dump_json(indent=1) + "\n")


def write_page(
    path: Path, package: str, filters: Mapping[str, Callable[..., Any]] = {}, **values: Any
) -> None:
    """Fill the HTML template that `package` has under the name of `path`. Values are escaped."""
    templates = Environment(
        loader=PackageLoader(package, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= filters
    write_atomically(path, templates.get_template(path.name).render(values))


def write_atomically(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then replaces `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        commit(partial, path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, which then becomes `folder`.

    What a killed process had written for the same folder is deleted first.
    """
    require_vacant(folder)
    target = folder.resolve()
    partial = target.with_name(f".{target.name}.{uuid4().hex[:8]}")
    try:
        with locked(target.with_name(f".{target.name}.writing"), f"writing {target.name}"):
            for left in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}"):
                shutil.rmtree(left, ignore_errors=True)
            try:
                partial.mkdir()
                yield partial
                commit(partial, target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise _unwritable(folder, error) from None


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LongreachError(f"{folder} already exists and is not empty; choose another folder")


def commit(partial: Path, path: Path) -> None:
    """Rename a file or folder into place, so that even a power cut leaves it whole or absent."""
    for entry in (*partial.rglob("*"), partial):
        flush(entry)
    partial.replace(path)
    flush(path.parent)


def _unwritable(path: Path, error: OSError) -> LongreachError:
    return LongreachError(f"cannot write {path}: {error.strerror or error}")


@contextmanager
def locked(lock_file: Path, doing: str) -> Iterator[None]:
    """Hold the folder of `lock_file`, making it if need be, and removing it again if it is unused.

    The lock file outlasts only a process that was killed.
    """
    folder = lock_file.parent
    is_new = not folder.exists()
    if not (is_new or folder.is_dir()):
        raise LongreachError(f"{folder} is a file, where a folder is needed")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise LongreachError(f"another process is {doing} in {folder}") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes the file on release, and not before.
            lock_file.unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                folder.rmdir()
