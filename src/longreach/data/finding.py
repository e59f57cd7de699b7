"""The files of a source: each of them once, in the order of their paths."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from longreach.errors import LongreachError

# A pipe that the shell has connected. One with a name might never get a writer.
_PIPE = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")

_log = logging.getLogger("longreach")


def find_files(
    source: str | Path, exclude: Sequence[str] = (), *, warn: bool = False
) -> list[Path]:
    """A file, the files below a folder, or those that a glob matches.

    Folders are searched without their hidden entries. A pattern of `exclude` matches the end of a
    file's or folder's path, and with `warn` one that matches nothing gets a notice.
    """
    path, search = Path(source).expanduser(), _Search(exclude)
    if not str(source):
        raise LongreachError("the data path is empty")
    if _PIPE.fullmatch(str(path)):
        return [path]
    if path.exists():
        matches = [path] * search.keeps(path)
    elif re.search(r"[*?\[]", str(path)):
        matches = list(search.matches(Path(), path.parts))
    else:
        raise LongreachError(f"{source} does not exist")
    found = sorted({file for match in matches for file in search.files(match)})
    files: dict[str, Path] = {}
    for file in found:
        if not file.is_file():
            kind = "a pipe or a device" if file.exists() else "a broken link"
            remedy = "give a stream as /dev/stdin" if file == path else how_to_exclude(file)
            raise LongreachError(f"{file} is {kind}, and not a file; {remedy}")
        files.setdefault(os.path.realpath(file), file)
    if not files:
        left = " that are not excluded" * bool(search.used)
        raise LongreachError(f"{source} {'holds' if path.exists() else 'matches'} no files{left}")
    for pattern in sorted({*exclude} - search.used) if warn else ():
        _log.warning("%s: the pattern %r excludes nothing", source, pattern)
    return list(files.values())


def how_to_exclude(path: Path) -> str:
    pattern = glob.escape(path.name)
    return f"leave it out with data.exclude (--exclude {pattern!r} in prepare), or with a glob"


class _Search:
    """`used` has the patterns that have excluded something."""

    def __init__(self, exclude: Sequence[str]) -> None:
        self._patterns = {pattern: Path(pattern).expanduser().parts for pattern in exclude}
        self.used: set[str] = set()

    def keeps(self, path: Path) -> bool:
        parts = Path(os.path.abspath(path)).parts if self._patterns else ()
        hits = {pattern for pattern, own in self._patterns.items() if _ends_with(parts, own)}
        self.used |= hits
        return not hits

    def matches(self, place: Path, parts: Sequence[str]) -> Iterator[Path]:
        """As `glob` does it, except that `**` enters no folder twice."""
        if not parts or (parts == ("**",) and place.is_dir()):
            yield place
        elif place.is_dir() and parts[0] == "**":
            for folder, _ in self._walk(place, set()):
                yield from self.matches(folder, parts[1:])
        elif place.is_dir():
            for name in glob.glob(parts[0], root_dir=place):
                if self.keeps(place / name):
                    yield from self.matches(place / name, parts[1:])

    def files(self, path: Path) -> list[Path]:
        if not path.is_dir():
            return [path]
        if _is_our_own(path):
            raise LongreachError(
                f"{path} is a run, a comparison or a prepared corpus, and not text"
            )
        return [file for _, files in self._walk(path, set()) for file in files]

    def _walk(self, folder: Path, seen: set[Path]) -> Iterator[tuple[Path, list[Path]]]:
        if (real := folder.resolve()) in seen:
            return
        seen.add(real)
        try:
            visible = sorted(p for p in folder.iterdir() if not p.name.startswith("."))
        except OSError as error:
            raise LongreachError(
                f"cannot read {folder}: {error.strerror}; {how_to_exclude(folder)}"
            ) from None
        is_folder = {path: path.is_dir() for path in visible if self.keeps(path)}
        yield folder, [path for path, inner in is_folder.items() if not inner]
        for path, inner in is_folder.items():
            if inner and not _is_our_own(path):
                yield from self._walk(path, seen)


def _ends_with(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (pattern and parts):
        return not pattern
    if pattern[-1] == "**":
        return any(_ends_with(parts[:count], pattern[:-1]) for count in range(len(parts) + 1))
    return fnmatchcase(parts[-1], pattern[-1]) and _ends_with(parts[:-1], pattern[:-1])


def _is_our_own(folder: Path) -> bool:
    """Whether Longreach wrote `folder`, which is then no part of the text around it."""
    records = (folder / name for name in ("run.json", "plan.json", "corpus.json"))
    for path in filter(Path.is_file, records):
        with path.open("rb") as file:
            if b'"format": "longreach-' in file.read(64):
                return True
    return False
